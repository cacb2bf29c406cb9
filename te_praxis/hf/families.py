"""How each architecture's config and tensors correspond to an experiment's."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

type Json = dict[str, Any]

_ACTIVATIONS = {
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu": "exact_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# These do not change the logits.
_HARMLESS = [
    "architectures",
    "model_type",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "initializer_range",
    "use_cache",
    "torch_dtype",
    "dtype",
    "transformers_version",
    "transformers.js_config",
    "task_specific_params",
    "id2label",
    "label2id",
    "attn_pdrop",
    "embd_pdrop",
    "resid_pdrop",
    "attention_dropout",
    "summary_activation",
    "summary_first_dropout",
    "summary_proj_to_labels",
    "summary_type",
    "summary_use_proj",
    "n_ctx",
    "reorder_and_upcast_attn",
    "gradient_checkpointing",
    "pretraining_tp",
    "is_llama_config",
    "max_length",
]


class Tensor(NamedTuple):
    """`theirs` and `ours` are einops patterns. `{}` in the name is a layer's number."""

    name: str
    theirs: str
    path: str
    ours: str


@dataclasses.dataclass(frozen=True)
class Family:
    """
    Attributes:
      experiment: the class that has the architecture.
      options: each config key's attribute, and its default; `...` if it is required.
      fixed: config keys that must have these values, which are also their defaults.
      prefix: what the names of tensors may start with, besides the head's.
    """

    experiment: str
    architecture: str
    options: dict[str, tuple[str, Any]]
    fixed: Json
    prefix: str
    layer_tensors: Callable[[Json], Iterator[Tensor]]
    other_tensors: Callable[[Json], Iterator[Tensor]]

    def attributes(self, config: Json) -> Json:
        config = _with_plain_rope(config)
        for key, value in config.items():
            known = key in self.options or key in _HARMLESS or key.startswith("_")
            if not known and value != self.fixed.get(key):
                only = f" It must be {self.fixed[key]!r}." if key in self.fixed else ""
                raise ValueError(f"The config option {key}={value!r} is not supported.{only}")
        found: Json = {}
        for key, (attribute, default) in self.options.items():
            if (value := config.get(key, default)) is ...:
                raise ValueError(f"The config lacks {key}.")
            if found.setdefault(attribute, value) != value:
                raise ValueError(
                    f"The config option {key}={value!r} is not supported unless its like is the "
                    "same."
                )
        if found["ACTIVATION"] not in _ACTIVATIONS:
            raise ValueError(f"The activation {found['ACTIVATION']!r} is not supported.")
        return found | {
            "ACTIVATION": _ACTIVATIONS[found["ACTIVATION"]],
            "HIDDEN_DIMS": found["HIDDEN_DIMS"] or 4 * found["MODEL_DIMS"],
            "SEPARATE_EMBEDDING": not found["SEPARATE_EMBEDDING"],
        }

    def config(self, attributes: Json) -> Json:
        theirs = attributes | {
            "ACTIVATION": next(
                name for name, ours in _ACTIVATIONS.items() if ours == attributes["ACTIVATION"]
            ),
            "SEPARATE_EMBEDDING": not attributes["SEPARATE_EMBEDDING"],
        }
        options = {key: theirs[attribute] for key, (attribute, _) in self.options.items()}
        return {"architectures": [self.architecture], **options}


def _with_plain_rope(config: Json) -> Json:
    """Newer configs hold the base of RoPE in a dict, beside any scaling."""
    config = dict(config)
    for key in ("rope_parameters", "rope_scaling"):
        rope = config.get(key) or {}
        if rope.get("rope_type") == "default" and rope.keys() <= {"rope_type", "rope_theta"}:
            config |= {
                name: value for name, value in config.pop(key).items() if name == "rope_theta"
            }
    return config


def _norm(name: str, path: str, *, bias: bool) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", "d", f"{path}.scale", "d")
    if bias:
        yield Tensor(f"{name}.bias", "d", f"{path}.bias", "d")


def _vocabulary(name: str, attributes: Json) -> Iterator[Tensor]:
    head = "softmax.logits_ffn.linear.w"
    if attributes["SEPARATE_EMBEDDING"]:
        yield Tensor(name, "v d", "embedding_lookup.emb_var", "v d")
    yield Tensor("lm_head.weight" if attributes["SEPARATE_EMBEDDING"] else name, "v d", head, "d v")


def _gpt2_layer(_: Json) -> Iterator[Tensor]:
    yield from _norm("h.{}.ln_1", "layer_norm", bias=True)
    yield from _norm("h.{}.ln_2", "ff_layer.layer_norm", bias=True)
    yield Tensor(
        "h.{}.attn.c_attn.weight", "d (three n h)", "self_attention.combined_qkv.w", "three d n h"
    )
    yield Tensor(
        "h.{}.attn.c_attn.bias", "(three n h)", "self_attention.combined_qkv.b", "three n h"
    )
    yield Tensor("h.{}.attn.c_proj.weight", "(n h) d", "self_attention.post.w", "d n h")
    yield Tensor("h.{}.attn.c_proj.bias", "d", "self_attention.post.b", "d")
    for name, path in (("c_fc", "ffn_layer1"), ("c_proj", "ffn_layer2")):
        yield Tensor(f"h.{{}}.mlp.{name}.weight", "i o", f"ff_layer.{path}.linear.w", "i o")
        yield Tensor(f"h.{{}}.mlp.{name}.bias", "o", f"ff_layer.{path}.bias.b", "o")


def _gpt2_others(attributes: Json) -> Iterator[Tensor]:
    yield from _vocabulary("wte.weight", attributes)
    yield from _norm("ln_f", "final_ln", bias=True)
    yield Tensor("wpe.weight", "t d", "position_emb.emb_var", "t d")


def _llama_layer(attributes: Json) -> Iterator[Tensor]:
    yield from _norm("layers.{}.input_layernorm", "layer_norm", bias=False)
    yield from _norm("layers.{}.post_attention_layernorm", "ff_layer.layer_norm", bias=False)
    keys = "h" if (attributes["NUM_KV_HEADS"] or attributes["NUM_HEADS"]) == 1 else "n h"
    linears = [
        ("self_attn.q_proj", "(n h)", "d", "self_attention.query", "d n h"),
        ("self_attn.k_proj", f"({keys})", "d", "self_attention.key", f"d {keys}"),
        ("self_attn.v_proj", f"({keys})", "d", "self_attention.value", f"d {keys}"),
        ("self_attn.o_proj", "d", "(n h)", "self_attention.post", "d n h"),
        ("mlp.gate_proj", "o", "i", "ff_layer.ffn_layer1_gate.linear", "i o"),
        ("mlp.up_proj", "o", "i", "ff_layer.ffn_layer1.linear", "i o"),
        ("mlp.down_proj", "o", "i", "ff_layer.ffn_layer2.linear", "i o"),
    ]
    for name, outputs, inputs, path, ours in linears:
        yield Tensor(f"layers.{{}}.{name}.weight", f"{outputs} {inputs}", f"{path}.w", ours)
        if attributes["USE_BIAS"]:
            yield Tensor(
                f"layers.{{}}.{name}.bias",
                outputs,
                f"{path.replace('.linear', '.bias')}.b",
                outputs.strip("()"),
            )


def _llama_others(attributes: Json) -> Iterator[Tensor]:
    yield from _vocabulary("embed_tokens.weight", attributes)
    yield from _norm("norm", "final_ln", bias=False)


GPT2 = Family(
    "te_praxis.experiments.imported.ImportedGpt",
    "GPT2LMHeadModel",
    {
        "n_layer": ("NUM_LAYERS", 12),
        "n_embd": ("MODEL_DIMS", 768),
        "n_inner": ("HIDDEN_DIMS", None),
        "n_head": ("NUM_HEADS", 12),
        "n_positions": ("MAX_POSITIONS", 1024),
        "vocab_size": ("VOCAB_SIZE", 50257),
        "activation_function": ("ACTIVATION", "gelu_new"),
        "layer_norm_epsilon": ("NORM_EPSILON", 1e-5),
        "tie_word_embeddings": ("SEPARATE_EMBEDDING", True),
    },
    {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    "transformer.",
    _gpt2_layer,
    _gpt2_others,
)
LLAMA = Family(
    "te_praxis.experiments.imported.ImportedLlama",
    "LlamaForCausalLM",
    {
        "num_hidden_layers": ("NUM_LAYERS", ...),
        "hidden_size": ("MODEL_DIMS", ...),
        "intermediate_size": ("HIDDEN_DIMS", ...),
        "num_attention_heads": ("NUM_HEADS", ...),
        "num_key_value_heads": ("NUM_KV_HEADS", None),
        "head_dim": ("DIMS_PER_HEAD", None),
        "max_position_embeddings": ("MAX_POSITIONS", 2048),
        "vocab_size": ("VOCAB_SIZE", ...),
        "hidden_act": ("ACTIVATION", "silu"),
        "rms_norm_eps": ("NORM_EPSILON", 1e-6),
        "rope_theta": ("ROPE_THETA", 10_000.0),
        "attention_bias": ("USE_BIAS", False),
        "mlp_bias": ("USE_BIAS", False),
        "tie_word_embeddings": ("SEPARATE_EMBEDDING", False),
    },
    {"rope_scaling": None, "rope_interleaved": False, "sliding_window": None},
    "model.",
    _llama_layer,
    _llama_others,
)


def of(config: Json) -> Family:
    kind = config.get("model_type")
    if kind == "mistral":  # Llama's architecture, with other defaults
        config.setdefault("sliding_window", 4096)
        config.setdefault("num_key_value_heads", 8)
    if kind not in ("gpt2", "llama", "mistral"):
        raise ValueError(
            f"The architecture {kind!r} ({', '.join(config.get('architectures') or [])}) is not "
            "supported: only gpt2, llama and mistral are."
        )
    return GPT2 if kind == "gpt2" else LLAMA
