"""What current architectures add. tests/hf holds whole models of them to `transformers`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import base_layer
from praxis import layers as stock
from praxis.layers import attentions
from praxis.pax_fiddle import Config
from te_praxis.experiments import SmallModern, workloads

import te_praxis
from te_praxis import layers, ops
from te_praxis.job.experiment.sources import variant
from te_praxis.layers import templates
from tests.helpers.meshes import mesh_of
from tests.helpers.models import (
    assert_same_results,
    context,
    initial_variables,
    perturbed,
    step,
    total_loss,
)
from tests.helpers.numerics import assert_close, float64, native_calls

WINDOW, SCALE, TOKENS = 4, 0.3, 11
X = np.random.default_rng(0).standard_normal((2, TOKENS, 12), np.float32)
BATCH = workloads.packed_batch(0, 4, 24, 40, 3)


def attention(kind):
    own = {
        "separate": (layers.DotProductAttention, {"internal_enable_per_dim_scale": False}),
        "combined": (
            layers.DotProductAttention,
            {"internal_enable_per_dim_scale": False, "combine_qkv": True},
        ),
        "grouped": (layers.MultiQueryDotProductAttention, {"num_kv_heads": 2}),
    }
    cls, fields = own[kind]
    return Config(
        cls,
        name="attention",
        input_dim=12,
        hidden_dim=32,
        num_heads=4,
        dim_per_head=8,
        use_bias=True,
        use_output_bias=False,
        sliding_window=WINDOW,
        qk_norm_tpl=Config(layers.RmsNorm),
        learned_sinks=True,
        query_scale=SCALE,
        use_rotary_position_emb=True,
        rotary_position_emb_tpl=Config(
            layers.RotaryPositionalEmbedding,
            rotated_share=0.5,
            scaling=Config(ops.LinearScaling, factor=2.0),
        ),
        **fields,
    )


def definition(params):
    def project(number, name):
        both = params.get("combined_qkv")
        w, b = (both[key][number] if both else params[name][key] for key in "wb")
        heads = jnp.einsum("btd,dnh->btnh", X.astype(np.float64), w) + b
        return jnp.repeat(heads, 4 // heads.shape[2], axis=2)

    def prepare(x, norm):
        x = x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * params[norm]["scale"]
        angles = np.arange(TOKENS)[:, None, None] / 2.0 / np.array([1, 100])
        turned = (x[..., :2] + 1j * x[..., 2:4]) * np.exp(1j * angles)
        return jnp.concatenate([turned.real, turned.imag, x[..., 4:]], axis=-1)

    query, key = prepare(project(0, "query"), "query_norm"), prepare(project(1, "key"), "key_norm")
    distance = np.arange(TOKENS)[:, None] - np.arange(TOKENS)
    weights = jnp.exp(SCALE * jnp.einsum("btnh,bsnh->bnts", query, key))
    weights *= (distance >= 0) & (distance < WINDOW)
    weights /= weights.sum(-1, keepdims=True) + jnp.exp(params["sinks"])[:, None, None]
    return jnp.einsum("bnts,bsnh,dnh->btd", weights, project(2, "value"), params["post"]["w"])


def test_grouped_query_attention_has_them_too_and_decodes():
    """Against the multi-query layer, which the next test holds to the definition."""
    other, mask = attention("grouped"), attentions.causal_mask(X)
    other.set(
        use_output_bias=True, rotary_position_emb_tpl=Config(layers.RotaryPositionalEmbedding)
    )
    config = Config(layers.GroupedQueryAttention, rope_min_max_timescales=(1, 10_000))
    for name in other.__arguments__.keys() & config.cls.__dataclass_fields__.keys():
        if "split_dims_mapping" not in name:
            setattr(config, name, getattr(other, name))
    variables = {"params": perturbed(initial_variables(other, X, X, X, mask))["params"]}
    (compiled, found), (_, expected) = (step(c, variables, X, X, X, mask) for c in (config, other))
    assert "attention_backward" in native_calls(compiled)
    assert_same_results(found, expected)

    layer, mutable, last = base_layer.instantiate(config), [base_layer.DECODE_CACHE], TOKENS - 1

    @jax.jit
    def last_step():
        known = X * (np.arange(TOKENS) < last)[:, None]
        _, cache = layer.apply(variables, known, known, known, mask, mutable=mutable)
        given = {"atten_mask": mask[:, :, last], "time_step": last, "segment_pos": None}
        return layer.apply(
            variables | cache, X[:, last], method="extend_step", mutable=mutable, **given
        )[0]

    with context(do_eval=True):
        assert_close(last_step(), expected[0][0][:, last], 2e-5)


@pytest.mark.parametrize("kind", ["combined", "grouped", "separate"])
@pytest.mark.wide_after(2)
def test_every_field_at_once_equals_its_definition_and_decodes(kind):
    config, mask = attention(kind), attentions.causal_mask(X)
    variables = perturbed(initial_variables(config, X, X, X, mask))
    variables = {"params": variables["params"]}
    assert "b" not in variables["params"]["post"]
    compiled, ((found, _), gradients) = step(config, variables, X, X, X, mask)
    assert "attention_backward" in native_calls(compiled)
    with jax.enable_x64():
        expected, pullback = jax.vjp(jax.jit(definition), float64(variables["params"]))
        (wanted,) = pullback(np.cos(np.arange(expected.size)).reshape(expected.shape))
        expected, wanted = jax.device_get((expected, wanted))
    assert_same_results((found, gradients["params"]), (expected, wanted))

    layer, mutable = base_layer.instantiate(config), [base_layer.DECODE_CACHE]

    @jax.jit
    def extend(cache, time):
        row = jax.lax.dynamic_index_in_dim(mask, time, axis=2, keepdims=False)
        given = {"atten_mask": row, "time_step": time, "segment_pos": None}
        x = jnp.asarray(X)[:, time]
        return layer.apply(variables | cache, x, **given, method="extend_step", mutable=mutable)

    with context(do_eval=True):
        shapes = jax.eval_shape(lambda: layer.apply(variables, X, X, X, mask, mutable=mutable)[1])
        cache = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        for time in range(TOKENS):
            out, cache = extend(cache, time)
            assert_close(out, expected[:, time], 2e-5)


def patterned(**attributes):
    sizes = {"NUM_LAYERS": 4, "MODEL_DIMS": 32, "HIDDEN_DIMS": 48, "VOCAB_SIZE": 40}
    pattern = {"SLIDING_WINDOW": 3, "LAYER_PATTERN": "LG", "LOCAL_ROPE_THETA": 50.0}
    plain = {"ICI_MESH_SHAPE": [1, 1, 1], "ACCELERATE": False, "ATTENTION_SINKS": True}
    return variant(SmallModern(), **sizes | pattern | plain | attributes).task().model


@functools.cache
def unrolled():
    config = te_praxis.accelerate(patterned())
    variables = perturbed(initial_variables(config, BATCH))
    return variables, step(config, variables, BATCH, pick=total_loss)[1]


def in_two_blocks(tree, *path):
    """The variables of four layers, as those of a scan or a pipeline that has them under `path`."""
    lm = dict(tree["params"]["lm"])
    layer = [lm["transformer"][f"x_layers_{i}"] for i in range(4)]
    stack = {f"x_layers_{i}": jax.tree.map(lambda *x: np.stack(x), *layer[i::2]) for i in range(2)}
    for name in reversed(path):
        stack = {name: stack}
    return {"params": {"lm": lm | {"transformer": stack}}}


@pytest.mark.wide
def test_a_pattern_in_a_pipeline_equals_the_unrolled_one():
    config, (variables, (values, gradients)) = patterned(NUM_LAYERS=2), unrolled()
    config.lm_tpl.stacked_transformer_tpl = Config(
        stock.PipelinedTransformer,
        pipeline_stage=config.lm_tpl.stacked_transformer_tpl,
        num_pipeline_stages=2,
        num_pipeline_microbatches=2,
    )
    config.lm_tpl.stacked_transformer_tpl.weight_split_dims_mapping.stages = ["data"]
    compiled, found = step(
        te_praxis.accelerate(config),
        in_two_blocks(variables, "pipeline", "body"),
        BATCH,
        pick=total_loss,
    )
    assert "attention_backward" in native_calls(compiled)
    assert_same_results(found, (values, in_two_blocks(gradients, "pipeline", "body")))


@pytest.mark.parametrize("strategy", ["ring", "all_gather"])
@pytest.mark.wide_after(1)
def test_a_scanned_pattern_with_context_parallelism_equals_the_unrolled_one(strategy):
    variables, (values, gradients) = unrolled()
    config = patterned(USE_REPEATED_LAYER=True, ICI_MESH_SHAPE=[1, 1, 2])
    compiled, found = step(
        te_praxis.accelerate(config, context_parallel=strategy),
        in_two_blocks(variables, "repeat", "sub"),
        BATCH,
        pick=total_loss,
        mesh=mesh_of(replica=1, data=1, mdl=2),
    )
    assert "attention_backward" in native_calls(compiled)
    assert ("collective-permute" if strategy == "ring" else "all-gather") in compiled.as_text()
    assert_same_results(found, (values, in_two_blocks(gradients, "repeat", "sub")))


def test_at_its_defaults_modern_has_only_stock_layers():
    config = patterned(
        SLIDING_WINDOW=None,
        LAYER_PATTERN=None,
        LOCAL_ROPE_THETA=None,
        ATTENTION_SINKS=False,
        QK_NORM=False,
    )
    found = templates.of_class(config, base_layer.BaseLayer)
    assert all(node.cls.__module__.startswith("praxis.") for node in found)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"LAYER_PATTERN": "LX"}, "made of L, G and N"),
        ({"SLIDING_WINDOW": None}, "needs a SLIDING_WINDOW"),
        ({"LAYER_PATTERN": "G"}, "are for local layers"),
        ({"SLIDING_WINDOW": 0}, "positive integer"),
        ({"ROPE_SCALING": {"rope_type": "dynamic"}}, "rope_type of"),
        ({"ROPE_SCALING": {"rope_type": "yarn", "factor": 2}}, "original_max_position"),
        ({"ROPE_SHARE": 0.4}, "even number"),
        ({"OUTPUT_BIAS": True}, "needs QKV_BIAS"),
        ({"EXPERT_LAYERS": [1]}, "needs NUM_EXPERTS"),
        ({"CHOICE_BIAS": True}, "needs NUM_EXPERTS"),
        ({"ROTARY_DIMS": 8}, "need KEY_VALUE_RANK"),
        ({"KEY_VALUE_RANK": 8}, "has no SLIDING_WINDOW"),
    ],
)
def test_what_cannot_be_honoured_is_refused(attributes, message):
    with pytest.raises(ValueError, match=message):
        base_layer.instantiate(patterned(**attributes)).abstract_init_with_metadata(BATCH)


@pytest.mark.parametrize("cls", [layers.TransformerLayer, stock.Transformer])
def test_a_window_on_cross_attention_is_refused_at_equal_lengths_too(cls):
    config = Config(
        cls,
        name="layer",
        input_dims=12,
        hidden_dims=16,
        num_heads=2,
        use_cross_attention=True,
        cross_atten_tpl=Config(layers.DotProductAttention, sliding_window=WINDOW),
    )
    mask = np.zeros((1, 1, 1, TOKENS), np.float32)
    with context(), pytest.raises(ValueError, match="cross_attention has a sliding_window"):
        base_layer.instantiate(config).init(jax.random.key(0), X, 0 * X[..., 0], mask, X, mask)
