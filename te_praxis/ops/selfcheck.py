"""Checks each kernel against its reference, on the devices that are present."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_praxis import kernels, ops

# As a share of the largest magnitude: four units in the last place of the 16-bit types.
_TOLERANCE = {"float32": 1e-4, "bfloat16": 2**-5, "float16": 2**-8}

type Case = tuple[Callable[..., jax.Array], list[tuple[int, ...]]]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`error` is the largest in the value and the gradients. It is NaN if the kernel failed."""

    name: str
    dtype: str
    backends: str
    error: float
    note: str = ""

    @property
    def agrees(self) -> bool:
        return self.error <= _TOLERANCE[self.dtype]


def _cases() -> dict[str, Case]:
    partial = functools.partial
    rows, tokens = (37, 1032), 200
    packed = ops.Visibility(causal=True, segment_ids=jnp.arange(tokens)[None] // 75)

    def qkv(dim: int) -> list[tuple[int, ...]]:
        return [(2, tokens, heads, dim) for heads in (4, 2, 2)]

    def with_everything(q: Any, k: Any, v: Any, bias: Any, sinks: Any, backend: str) -> jax.Array:
        dropout: dict[str, Any] = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0)}
        return ops.attention(q, k, v, packed, bias=bias, sinks=sinks, backend=backend, **dropout)

    capped = partial(ops.attention, visibility=packed, logit_cap=5.0)
    return {
        "layer_norm": (ops.layer_norm, [rows, rows[1:], rows[1:]]),
        "rms_norm": (ops.rms_norm, [(9, 333), (333,)]),
        "bias_activation": (partial(ops.bias_activation, activation="gelu"), [rows, rows[1:]]),
        "gated_activation": (partial(ops.gated_activation, activation="silu"), [rows, rows]),
        "rope": (ops.rope, qkv(64)[:1]),
        "softmax": (partial(ops.softmax, causal=True, scale=0.5), [(2, 2, 70, 70)]),
        "attention, causal": (
            partial(ops.attention, visibility=ops.Visibility(causal=True)),
            qkv(128),
        ),
        **{f"attention, packed, head {dim}": (capped, qkv(dim)) for dim in (64, 128, 256)},
        "attention, bias and dropout": (with_everything, [*qkv(64), (4, tokens, tokens), (4,)]),
    }


def _value_and_gradients(function: Callable[..., jax.Array], backend: str, *xs: Any) -> list[Any]:
    y, pull_back = jax.vjp(functools.partial(function, backend=backend), *xs)
    weights = jnp.cos(jnp.arange(y.size) % 1009).reshape(y.shape)
    return [y, *pull_back(weights.astype(jnp.bfloat16).astype(y.dtype))]


def _check(name: str, case: Case, dtype: str, backend: str) -> Outcome:
    function, shapes = case
    rng = np.random.default_rng(0)
    xs = [rng.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in shapes]
    ours, reference = (
        functools.partial(_value_and_gradients, function, b) for b in (backend, "reference")
    )
    choices = kernels.choices(ours, *xs)
    backends = " and ".join(sorted({choice.backend for choice in choices}))
    reasons = {f"{b}: {why}" for choice in choices for b, why in choice.passed_over.items()}
    try:
        found = jax.device_get(jax.jit(ours)(*xs))
    except jax.errors.JaxRuntimeError as failure:
        return Outcome(name, dtype, backends, np.nan, str(failure))
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(jax.jit(reference)(*(x.astype(np.float32) for x in xs)))
    errors = [
        np.abs(np.float32(a) - e).max() / np.abs(e).max()
        for a, e in zip(found, expected, strict=True)
    ]
    return Outcome(name, dtype, backends, float(np.max(errors)), "; ".join(sorted(reasons)))


def outcomes(
    dtypes: tuple[str, ...] = tuple(_TOLERANCE), backend: str = "auto"
) -> Iterator[Outcome]:
    with jax.default_device(jax.local_devices()[0]):
        for name, case in _cases().items():
            for dtype in dtypes:
                yield _check(name, case, dtype, backend)


def require_agreement(backend: str = "auto") -> None:
    """The quick form, in bfloat16 alone."""
    for outcome in outcomes(("bfloat16",), backend):
        if not outcome.agrees:
            raise RuntimeError(
                f"The {outcome.backends} kernel for {outcome.name} disagrees with its reference on "
                f"this device (error {outcome.error:.2g}). {outcome.note} To train without the "
                "kernels, pass --backend=reference. `te-praxis doctor` gives details to report."
            )
