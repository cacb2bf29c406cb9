"""Which library a real job's attention and experts reach, on each card. Nothing here runs."""

import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax._src.interpreters import mlir

from te_praxis import kernels, ops
from te_praxis.kernels import inspection, targets
from tests.h100.steps import SMALL, step_of
from tests.helpers.runner import WORKLOADS

pytestmark = pytest.mark.h100
CUDNN = {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}
# Each scans its layers and recomputes them.
JOBS = {
    "Llama": (f"{WORKLOADS}.Llama", "HOST_BATCH=4"),
    "Gpt": (f"{WORKLOADS}.Gpt", "HOST_BATCH=4"),
    "Mixtral": (
        "Mixtral8x7B",
        "GLOBAL_BATCH=4",
        "NUM_HEADS=4",
        "NUM_KV_HEADS=2",
        "DCN_MESH_SHAPE=None",
    ),
}


def job_step(job, mesh="[1,1,1]", **options):
    return step_of(*JOBS[job], *SMALL, f"ICI_MESH_SHAPE={mesh}", **options)


def libraries_in(text):
    """The names of cuDNN's kernels and of Mosaic's, in a lowered program."""
    of_mosaic = "".join(line for line in text.splitlines() if "@mosaic_gpu" in line)
    names = r"flash_attention_sm\d+|FlashAttentionVjp|ragged_dot_sm\d+"
    return {*re.findall(r"__cudnn\$fmha\w+", text), *re.findall(names, of_mosaic)}


def expected_of(job, sm=90):
    if job == "Gpt":
        return {f"flash_attention_sm{sm}", "FlashAttentionVjp"}
    return CUDNN | ({f"ragged_dot_sm{sm}"} if job == "Mixtral" else set())


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_on_one_h100(job):
    assert libraries_in(job_step(job).trace().lower().as_text()) == expected_of(job)


@pytest.mark.parametrize("job", JOBS)
def test_on_an_a100_each_takes_our_kernels_and_says_why(job):
    traced = job_step(job, card="a100").trace()
    text = traced.lower().as_text()
    assert not libraries_in(text) and "te_praxis_attention_backward" in text
    choices = inspection.choices_in(traced.jaxpr, kernels.Target.named("a100"))
    reasons = {c.kernel: c.passed_over for c in choices if c.passed_over and c.kernel != "highest"}
    assert {c.backend for c in choices if c.kernel != "highest"} == {"cuda"}
    assert ("no logit cap" if job == "Gpt" else "need Hopper") in reasons["attention_forward"][
        "cudnn"
    ]
    assert all("compute capability 8.0" in why["mosaic"] for why in reasons.values())
    assert ("grouped_product" in reasons) == (job == "Mixtral")


@pytest.mark.parametrize("card", ["a100", "h100"])
def test_experts_multiply_in_fp8_only_for_a_card_that_can(card):
    traced = job_step("Mixtral", card=card, fp8="current").trace()
    choices = inspection.choices_in(traced.jaxpr, kernels.Target.named(card))
    of_experts = [c for c in choices if c.kernel.startswith("grouped")]
    assert {"fp8" in c.kernel for c in of_experts} == {card == "h100"}
    assert "reference" not in {c.backend for c in of_experts}


def check_on_a_mesh(job, mesh, **options):
    """XLA has JAX lower what each device does only while it compiles, so those are collected."""
    texts, build = [], mlir.build_mlir_module_helper

    def collecting(*args, **kwargs):
        module = build(*args, **kwargs)
        texts.append(module.operation.get_asm())
        return module

    with mock.patch.object(mlir, "build_mlir_module_helper", collecting):
        step = job_step(job, mesh, **options)
        lowered = step.trace().lower()
        compiled = lowered.compile(step.compiler_options).as_text()
    found = libraries_in("\n".join([*texts, lowered.as_text()]))
    assert found == expected_of(job, sm=100 if "card" in options else 90)
    assert ("mosaic_gpu" in compiled) == (job != "Llama")


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        pytest.param(
            "[1,4,1]", {"rules": "fsdp", "sequence_parallel": False}, marks=pytest.mark.slow
        ),
        ("[1,2,2]", {"sequence_parallel": True}),
    ],
    ids=["fsdp", "fsdp_tp_sp"],
)
def test_on_a_mesh(caplog, job, mesh, options):
    check_on_a_mesh(job, mesh, **options)
    assert "Autotuning cache miss" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_on_a_mesh_of_b200s(capfd, job):
    """In a new process: Mosaic's assembler keeps the first kind of card that it compiled for."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(check_on_a_mesh, job, "[1,2,2]", sequence_parallel=True, card="b200").result()
    assert "Autotuning cache miss" not in capfd.readouterr().err


@pytest.mark.parametrize("card", ["h100", pytest.param("b200", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "job",
    [
        ("DeepSeekV3", "DCN_MESH_SHAPE=None", "GLOBAL_BATCH=8"),
        ("GptOss20B",),
        ("LlamaLongContext",),
        ("Qwen3_8B", "DIMS_PER_HEAD=256"),
    ],
    ids=lambda job: job[0],
)
def test_every_attention_layer_calls_a_library_both_ways(job, card):
    choices = inspection.choices_in(
        step_of(*job, card=card).trace().jaxpr, kernels.Target.named(card)
    )
    found = {(c.kernel, c.backend) for c in choices if c.kernel.startswith("attention")}
    assert found == {("attention_forward", "cudnn"), ("attention_backward", "cudnn")}


def gradient_of_attention(visibility, device, policy=None):
    def loss(q, k, v):
        return jnp.square(ops.attention(q, k, v, visibility)).astype(jnp.float32).sum()

    sharding = jax.sharding.SingleDeviceSharding(device)
    x = jax.ShapeDtypeStruct((2, 256, 4, 128), jnp.bfloat16, sharding=sharding)
    return jax.jit(jax.value_and_grad(jax.checkpoint(loss, policy=policy), (0, 1, 2))).lower(
        x, x, x
    )


def test_plain_causal_attention_is_cudnn_alone():
    text = gradient_of_attention(
        ops.Visibility(causal=True), targets.devices("h100", 1)[0]
    ).as_text()
    assert libraries_in(text) == CUDNN and "te_praxis_attention" not in text


def test_packed_attention_has_no_conditional_and_a_workspace_for_four_documents_a_row():
    def loss(x, ids):
        packed = ops.Visibility(causal=True, segment_ids=ids)
        return jnp.square(ops.attention(x, x, x, packed)).astype(jnp.float32).sum()

    sharding = jax.sharding.SingleDeviceSharding(targets.devices("h100", 1)[0])
    x = jax.ShapeDtypeStruct((2, 1024, 4, 128), jnp.bfloat16, sharding=sharding)
    ids = jax.ShapeDtypeStruct((2, 1024), jnp.int32, sharding=sharding)
    compiled = jax.jit(jax.grad(loss)).lower(x, ids).compile()
    assert " conditional(" not in compiled.as_text()
    assert compiled.as_text().count("served_queries") == 2
    dq_in_float32 = 4 * x.size
    assert 4 * dq_in_float32 < compiled.memory_analysis().temp_size_in_bytes < 8 * dq_in_float32


@pytest.mark.parametrize(("saved", "runs"), [("context", 1), ("nothing", 2)])
def test_cudnns_residuals_have_praxiss_remat_name(saved, runs):
    packed = ops.Visibility(causal=True, segment_ids=jnp.arange(256)[None] // 100)
    policy = jax.checkpoint_policies.save_only_these_names(saved)
    text = gradient_of_attention(packed, targets.devices("h100", 1)[0], policy).as_text()
    assert text.count('"__cudnn$fmhaSoftmax"') + text.count("@__cudnn$fmhaSoftmax(") == runs


@pytest.mark.parametrize("cap", [0.0, 50.0], ids=["cudnn", "mosaic"])
def test_inside_shard_map_and_vmap(cap):
    def loss(x, ids):
        packed = ops.Visibility(causal=True, segment_ids=ids)
        return ops.attention(x, x, x, packed, logit_cap=cap).astype(jnp.float32).sum()

    mesh = jax.sharding.Mesh(targets.devices("h100", 2), ("data",))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    x = jax.ShapeDtypeStruct((4, 2, 128, 2, 64), jnp.bfloat16, sharding=sharding)
    ids = jax.ShapeDtypeStruct((4, 2, 128), jnp.int32, sharding=sharding)
    specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
    text = (
        jax.jit(jax.shard_map(jax.vmap(jax.grad(loss)), mesh=mesh, **specs)).lower(x, ids).as_text()
    )
    assert libraries_in(text) == expected_of("Gpt" if cap else "Llama")


def test_few_queries_on_a_b200_keep_their_type_and_log_no_warning(caplog):
    """Tokamax's heuristic then splits the keys, and adds the parts in float32."""
    sharding = jax.sharding.SingleDeviceSharding(targets.devices("b200", 1)[0])
    x = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16, sharding=sharding)
    text = jax.jit(lambda x: x * ops.attention(x, x, x, logit_cap=50.0)).lower(x).as_text()
    assert libraries_in(text) == {"flash_attention_sm100"}
    assert "Autotuning cache miss" not in caplog.text


def test_each_host_of_eight_cards_is_its_own_nvlink_domain():
    domains = [device.coords[0] for device in targets.devices("h100", 24)]
    assert domains == [0] * 8 + [1] * 8 + [2] * 8


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("h100", "with no driver, a stand-in is compiled"),
        pytest.param(
            "a100", "not cudnn: packed and padded rows need Hopper", marks=pytest.mark.slow
        ),
        pytest.param("b200", "temporary, compiled for NVIDIA B200", marks=pytest.mark.slow),
    ],
)
def test_explain(card, expected):
    sizes = [f"--fdl.{size}" for size in (*SMALL, "FPROP_DTYPE=bfloat16")]
    command = ["explain", f"--exp={WORKLOADS}.Llama", f"--target={card}", *sizes]
    output = subprocess.run(
        [sys.executable, "-m", "te_praxis.cli", *command],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert expected in output and ("stand-in" in output) == (card != "a100")
