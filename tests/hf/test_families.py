"""Each family against `transformers`, on tiny models whose every weight is random.

For each model, fixtures/families.tar.gz has what `transformers` 5.27 saved, the config as 4.57
spells it, and expected.safetensors: 23 ids, their float32 logits, the gradient of their mean loss
under each tensor's name, and the greedy continuation of the first 7. Windows have 5 tokens.

families_with_experts.tar.gz has more of them, without the older spelling. It also has two quantized
ones, each with what `transformers` makes of its quantized tensors in dequantized.safetensors.
"""

import functools
import json
import shutil

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
import transformers
from flax import traverse_util

from te_praxis.hf import choice, exporting, families, importing, places
from te_praxis.hf.families import quantization
from te_praxis.job.experiment import building
from te_praxis.job.folder.job_folder import JobFolder
from te_praxis.job.folder.record import Settings
from te_praxis.job.model import generation, sameness, weights
from te_praxis.options import UnusedSettingWarning
from tests.helpers import runner
from tests.helpers.hf import config_of, edited, tensors
from tests.helpers.models import context
from tests.helpers.numerics import native_calls

NAMES = "gemma3 qwen3_moe gpt2 llama2 llama3 mistral qwen2 qwen3 mixtral gemma2".split()  # noqa: SIM905
LATER = "deepseek_v3 gpt_oss deepseek_v3_lite glm4_moe qwen2_moe olmo2 smollm3".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = runner.unpack("families", tmp_path_factory.mktemp("families"))
    return runner.unpack("families_with_experts", folder)


def experiment_of(config):
    return _built(json.dumps(config))


@functools.cache
def _built(text):
    config = json.loads(text)
    family = families.of(config)
    attributes = family.attributes(config) | {"MAX_SEQ_LEN": 8}
    return building.from_settings(Settings(family.experiment, attributes=attributes))


def assert_same_model(job, other):
    """Fiddle's own comparison of two tasks takes seconds."""
    assert sameness.fields(job.model) == sameness.fields(other.model)
    assert not sameness.differences(job.model, other.model)


def test_every_family_has_a_model(models):
    found = {families.of(config_of(models / name)) for name in NAMES + LATER}
    assert found == set(families.FAMILIES)


@pytest.mark.parametrize("name", LATER + NAMES)
@pytest.mark.wide_after(2)
def test_logits_gradients_greedy_text_and_the_way_back(name, models, tmp_path):
    source, folder = models / name, JobFolder(tmp_path / "job")
    expected = safetensors.numpy.load_file(source / "expected.safetensors")
    importing.import_model(str(source), folder.path)
    model = weights.Model.of(runner.job(folder=folder.path))
    variables, ids = model.read(folder), expected["ids"]

    def loss(params):
        with context(do_eval=True):
            logits = model.task.model.apply(
                {**variables, **params}, method=lambda m: m.lm(ids[None], 0.0 * ids[None]).logits[0]
            )
        return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], ids[1:]).mean(), logits

    params = {"params": variables["params"]}
    compiled = jax.jit(jax.grad(loss, has_aux=True)).lower(params).compile()
    assert "attention_backward" in native_calls(compiled)
    gradients, logits = compiled(params)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)
    gradients = traverse_util.flatten_dict(dict(gradients), sep=".")
    family = families.of(config_of(source))
    found = places.of(family, model, model.job.experiment, family.prefix)
    found = [place for place in found if place.tensor.collection == "params"]
    assert {place.part.variable for place in found} == gradients.keys()
    for place in found:
        theirs = place.as_ours(expected[place.name])
        ours = gradients[place.part.variable][place.part.at]
        assert np.abs(ours - theirs).max() <= 1e-3 * np.abs(theirs).max() + 1e-7, place.name

    greedy = generation.continuation(
        model.task.model, variables, ids[:7], generation.Decoding(14), start=0, end=[]
    )
    assert greedy == expected["greedy"].tolist()

    exporting.export_model(folder, tmp_path / "out", shard_bytes=4000)
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    assert tensors(tmp_path / "out") == tensors(source)
    assert config_of(tmp_path / "out") == config_of(source)


def test_keys_that_transformers_never_reads_are_named_and_change_nothing(models, tmp_path):
    original = config_of(models / "llama2")
    rope = original["rope_parameters"] | {"finetuned": True}
    change = {"unsloth_fixed": True, "rope_parameters": rope}
    source = edited(shutil.copytree(models / "llama2", tmp_path / "source"), change)
    with pytest.warns(UnusedSettingWarning, match="unsloth_fixed, rope_parameters.finetuned"):
        importing.import_model(str(source), tmp_path / "job")
    assert_same_model(experiment_of(config_of(source)), experiment_of(original))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_may_be_fused_as_in_transformers_5(name, models, tmp_path):
    source, family = (
        shutil.copytree(models / name, tmp_path / "in"),
        families.of(config_of(models / name)),
    )
    values = safetensors.numpy.load_file(source / "model.safetensors")
    for router in [key for key in values if key.endswith(f"{family.router}.weight")]:
        layer, experts = router.removesuffix(f"{family.router}.weight"), range(len(values[router]))
        gate, up, down = (
            np.stack([values.pop(f"{layer}{family.expert.format(e)}.{m}.weight") for e in experts])
            for m in family.expert_matrices
        )
        values[f"{layer}mlp.gate.weight"] = values.pop(router)
        values[f"{layer}mlp.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        values[f"{layer}mlp.experts.down_proj"] = down
    safetensors.numpy.save_file(values, source / "model.safetensors")
    importing.import_model(str(source), tmp_path / "job")
    exporting.export_model(JobFolder(tmp_path / "job"), tmp_path / "out")
    assert tensors(tmp_path / "out") == tensors(models / name)

    values[f"{layer}mlp.experts.down_proj"] = np.concatenate([down, down])
    safetensors.numpy.save_file(values, source / "model.safetensors")
    with pytest.raises(ValueError, match="down_proj has the shape"):
        importing.import_model(str(source), tmp_path / "more_experts")


@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "deepseek_v3_fp8"])
def test_quantized_weights_import_as_transformers_reads_them(name, models, tmp_path):
    importing.import_model(str(models / name), tmp_path / "job")
    exporting.export_model(JobFolder(tmp_path / "job"), tmp_path / "out")
    assert "quantization_config" not in config_of(tmp_path / "out")
    found = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    expected = safetensors.numpy.load_file(models / name / "dequantized.safetensors")
    assert expected
    for key, values in expected.items():
        np.testing.assert_array_equal(found[key], values, key)


def test_an_export_in_16_bits_keeps_the_routers_bias_whole(models, tmp_path):
    importing.import_model(str(models / "glm4_moe"), tmp_path / "job")
    exporting.export_model(JobFolder(tmp_path / "job"), tmp_path / "out", "bfloat16")
    found, source = tensors(tmp_path / "out"), tensors(models / "glm4_moe")
    unchanged = {name for name in source if found[name] == source[name]}
    assert unchanged == {name for name in source if "e_score_correction_bias" in name} != set()


def test_fp8_blocks_at_a_matrixs_edges_may_be_cut_short():
    codes, scales = np.ones((5, 3), jax.numpy.float8_e4m3fn), np.float32([[1, 2], [3, 4], [5, 6]])
    blocks = quantization.Fp8Blocks((2, 2))
    assert blocks.scales_shape(codes.shape) == scales.shape
    np.testing.assert_array_equal(
        blocks.values(codes, scales), np.kron(scales, np.ones((2, 2)))[:5, :3]
    )


def test_a_layer_for_multi_token_prediction_is_left_out_and_said_to_be(models, tmp_path):
    source = shutil.copytree(models / "glm4_moe", tmp_path / "in")
    edited(source, {"num_hidden_layers": 2, "num_nextn_predict_layers": 1})
    with pytest.warns(UnusedSettingWarning, match="multi-token prediction is left out"):
        importing.import_model(str(source), tmp_path / "job")
    exporting.export_model(JobFolder(tmp_path / "job"), tmp_path / "out")
    assert tensors(tmp_path / "out") == {
        k: x for k, x in tensors(source).items() if "layers.2" not in k
    }
    assert config_of(tmp_path / "out")["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize(
    ("name", "billions", "bundled"),
    [
        ("DeepSeek-V3.1", 671.0, "DeepSeekV3"),
        ("gpt-oss-20b", 20.9, "GptOss20B"),
        ("GLM-4.5-Air", 106.9, None),
        ("Qwen1.5-MoE-A2.7B-Chat", 14.3, None),
        ("OLMo-2-7B-Instruct", 7.3, None),
        ("SmolLM3-3B", 3.1, None),
    ],
)
@pytest.mark.wide_after(1)
def test_published_configs_give_the_published_sizes(name, billions, bundled):
    config = json.loads((runner.FIXTURES / "published_configs.json").read_text())[name]
    job = experiment_of(config)
    assert families.of(config).unused_keys(config) == []
    count = sum(x.size for x in jax.tree.leaves(weights.Model.of(job).shapes()["params"]))
    assert round(count / 1e9, 1) == billions
    if bundled:
        assert not sameness.differences(runner.job(f"--exp={bundled}").model, job.model)


@pytest.mark.parametrize("name", NAMES)
def test_both_versions_spell_the_same_model(name, models):
    older = json.loads((models / name / "config_4.json").read_text())
    assert_same_model(experiment_of(older), experiment_of(config_of(models / name)))


@pytest.mark.parametrize("name", NAMES + LATER)
def test_the_config_that_we_write_means_the_same_to_transformers(name, models, tmp_path):
    original = config_of(models / name)
    job = experiment_of(original)
    family, config, _ = choice.choose(job, None)
    assert family.model_type == original["model_type"]
    transformers.AutoConfig.for_model(**config).save_pretrained(tmp_path)
    assert_same_model(experiment_of(config_of(tmp_path)), job)


@pytest.mark.parametrize(
    ("experiment", "model_type"),
    [
        ("Gpt3_126M", "gpt2"),
        ("Llama3_8B", "llama"),
        ("SmallModern", "qwen3"),
        ("SmallMixtral", "mixtral"),
        ("Qwen3_30B_A3B", "qwen3_moe"),
        ("Gemma3_27B", "gemma3_text"),
        ("SmallDeepSeek", "deepseek_v3"),
    ],
)
def test_a_bundled_experiment_finds_its_family(experiment, model_type):
    assert choice.choose(runner.job(f"--exp={experiment}"), None).family.model_type == model_type


@pytest.mark.parametrize("setting", ["ATTENTION_SINKS=True", "ROPE_SHARE=0.5", "POST_NORMS=True"])
def test_what_no_family_has_is_not_exported(setting):
    with pytest.raises(ValueError, match=r"cannot express.*(sinks|rotated_share|norm_policy)"):
        choice.choose(runner.job("--exp=SmallModern", f"--fdl.{setting}"), None)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama2", {"model_type": "mamba"}, "architecture 'mamba'"),
        ("llama2", {"model_type": "gemma3", "text_config": {}}, "language model alone"),
        ("llama2", {"rope_scaling": {"type": "dynamic", "factor": 8}}, "rope_scaling.type='dyn"),
        (
            "llama2",
            {"rope_scaling": {"rope_type": "llama3", "factor": 8}},
            "lacks rope_scaling.low",
        ),
        ("llama2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit=10.0"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v3_fp8", {"quantization_config": {"quant_method": "fp8"}}, "The scales of"),
        ("gpt_oss_mxfp4", {"quantization_config": None}, "lacks the tensor"),
        ("llama2", {"is_causal": False}, "is_causal=False"),
        ("gpt2", {"num_attention_heads": 1}, "num_attention_heads=1"),
        ("llama2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama2", {"sliding_window": 5}, "sliding_window=5"),
        ("llama2", {"hidden_act": "mish"}, "activation 'mish'"),
        ("llama2", {"hidden_size": "16"}, "hidden_size='16'.*positive number"),
        ("llama2", {"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ("llama2", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ("llama2", {"tie_word_embeddings": True}, "has the tensor lm_head.weight"),
        ("llama2", {"intermediate_size": 32}, r"up_proj.weight has the shape \[20, 16\]"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_what_we_lack_is_refused_by_name(models, name, change, message, tmp_path):
    source = edited(shutil.copytree(models / name, tmp_path / "source"), change)
    with pytest.raises(ValueError, match=message):
        importing.import_model(str(source), tmp_path / "job")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
