from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_praxis import kernels, ops
from te_praxis.kernels import backends, cudnn, loader
from te_praxis.ops import Visibility, selfcheck
from tests.ops import oracles
from tests.ops.harness import TOLERANCE, assert_close, float64, normal, with_gradients

CAUSAL = Visibility(causal=True)


@pytest.mark.parametrize(
    ("options", "dtype", "dim", "expected", "reason"),
    [
        ({}, jnp.bfloat16, 128, "cudnn", ""),
        ({"logit_cap": 50.0}, jnp.bfloat16, 128, "cuda", "no logit cap"),
        (
            {"visibility": Visibility(segment_ids=np.ones((1, 16), int))},
            jnp.float16,
            64,
            "cuda",
            "no segments",
        ),
        ({"sinks": 0.0}, jnp.bfloat16, 64, "cuda", "sinks"),
        ({}, jnp.bfloat16, 256, "cuda", "at most 128"),
        ({}, jnp.bfloat16, 320, "reference", "above 256"),
        ({}, jnp.float32, 64, "reference", "this is float32"),
    ],
)
def test_attention_on_a_gpu_takes_the_fastest_that_is_exact(
    monkeypatch, options, dtype, dim, expected, reason
):
    monkeypatch.setattr(cudnn, "_library_missing", lambda: None)
    monkeypatch.setattr(loader, "platforms", lambda: {"cpu", "cuda"})
    x = jnp.zeros((1, 16, 2, dim), dtype)
    (choice,) = kernels.choices(
        partial(ops.attention, **{"visibility": CAUSAL, **options}), x, x, x, platform="cuda"
    )
    assert choice.backend == expected and reason in " ".join(choice.passed_over.values())


def test_an_old_card_takes_the_reference(monkeypatch):
    monkeypatch.setattr(backends, "old_card", lambda: "T4 has compute capability 7.5, below 8.0")
    monkeypatch.setattr(loader, "platforms", lambda: {"cpu", "cuda"})
    (choice,) = kernels.choices(ops.rms_norm, jnp.ones((2, 8)), platform="cuda")
    assert choice.backend == "reference" and "7.5" in choice.passed_over["cuda"]


@pytest.mark.cuda
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_cudnn_computes_the_same():
    shapes = {"query": 4, "key": 2, "value": 2}
    arrays = {
        name: normal(i, 2, 130, n, 64, dtype=jnp.bfloat16)
        for i, (name, n) in enumerate(shapes.items())
    }
    expected, pull_back = oracles.attention(**float64(arrays), visible=np.tri(130, dtype=bool))
    found = with_gradients(partial(ops.attention, visibility=CAUSAL, backend="cudnn"))(
        arrays, arrays["query"]
    )
    gradients = pull_back(float64(arrays["query"]))
    assert_close(
        found, (expected, {name: gradients[name] for name in arrays}), TOLERANCE["bfloat16"]
    )


def test_the_check_before_training_refuses_a_wrong_kernel():
    def slightly_wrong(call, operands, _):
        results = call.reference(operands)
        return results | ({"dgamma": results["dgamma"] * 1.1} if "dgamma" in results else {})

    kernels.register_backend(kernels.Backend("wrong", None, lambda *_: None, slightly_wrong))
    with pytest.raises(RuntimeError, match=r"layer_norm disagrees.*--backend=reference"):
        selfcheck.require_agreement("wrong")
