"""The three attention kernels and their references.

Backward takes the forward results, `out` and `lse`, as given. They may come from more keys than
this call has, which is how ring attention uses it.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from te_praxis.kernels import Kernel
from te_praxis.kernels.backends import Arrays
from te_praxis.kernels.primitive import Call
from te_praxis.ops import _gradients, visibility
from te_praxis.ops._checks import widened

_MAX_CUDA_HEAD_DIM = 256


def _per_query_head(x: jax.Array, heads: int) -> jax.Array:
    return jnp.repeat(widened(x), heads // x.shape[2], axis=2)


def _logits(xs: Arrays, scale: float, logit_cap: float) -> jax.Array:
    keys = _per_query_head(xs["k"], xs["q"].shape[2])
    logits = jnp.einsum("btnh,bsnh->bnts", widened(xs["q"]), keys) * scale + xs.get("bias", 0)
    if logit_cap:
        logits = logit_cap * jnp.tanh(logits / logit_cap)
    visible = visibility.sees(xs["query_tags"], xs["key_tags"]) & xs.get("mask", True)
    return jnp.where(visible, logits, -jnp.inf)


def _log_sum_exp(logits: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """-inf, with a gradient of 0 and not NaN, where there is nothing to sum."""
    sink = -jnp.inf if sinks is None else sinks[..., None]
    peak = jax.lax.stop_gradient(jnp.maximum(jnp.max(logits, axis=-1, initial=-jnp.inf), sink))
    empty = peak == -jnp.inf
    base = jnp.where(empty, 0, peak)
    total = jnp.sum(jnp.exp(logits - base[..., None]), axis=-1) + jnp.exp(sink - base)
    return peak + jnp.log(jnp.where(empty, 1, total))


def _normalised(logits: jax.Array, lse: jax.Array) -> jax.Array:
    return jnp.exp(logits - jnp.where(lse == -jnp.inf, 0, lse)[..., None])


def _dropped(xs: Arrays, probabilities: jax.Array, rate: float) -> jax.Array:
    if "seeds" not in xs:
        return probabilities
    kept = visibility.kept(xs["seeds"], xs["query_tags"], xs["key_tags"], rate)
    return jnp.where(kept, probabilities / (1 - rate), 0)


def _weigh(probabilities: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.einsum("bnts,bsnv->btnv", probabilities, _per_query_head(v, probabilities.shape[1]))


def _forward(
    scale: float, logit_cap: float, dropout_rate: float, causal: bool, plain: bool, **xs: jax.Array
) -> Arrays:
    del causal, plain  # the tags hold the mask; these only tell cuDNN what it is
    logits = _logits(xs, scale, logit_cap)
    lse = _log_sum_exp(logits, xs.get("sinks"))
    probabilities = _dropped(xs, _normalised(logits, lse), dropout_rate)
    out = _weigh(probabilities, xs["v"]).astype(xs["q"].dtype)
    return {"out": out, "lse": lse, "probabilities": probabilities}


def _expected(out: jax.Array, dout: jax.Array) -> jax.Array:
    """Each query's mean of dout . v under its probabilities, [batch, heads, queries]."""
    return jnp.sum(widened(out) * widened(dout), axis=-1).transpose(0, 2, 1)


def _backward(
    scale: float, logit_cap: float, dropout_rate: float, causal: bool, plain: bool, **xs: jax.Array
) -> Arrays:
    del causal, plain

    def with_fixed_lse(**varied: jax.Array) -> Arrays:
        probabilities = _normalised(_logits({**xs, **varied}, scale, logit_cap), xs["lse"])
        out = _weigh(_dropped(xs, probabilities, dropout_rate), varied["v"])
        # The second term is the gradient that would have passed through lse.
        mass = jnp.sum(probabilities, axis=-1) * _expected(xs["out"], xs["dout"])
        return {"y": jnp.sum(out * xs["dout"]) - jnp.sum(mass)}

    varied = {name: xs.get(name) for name in ("q", "k", "v", "bias")}
    return _gradients.pull_back(with_fixed_lse, varied, jnp.ones_like(xs["lse"], shape=()))


def _cuda_refusal(_: Call, operands: Arrays) -> str | None:
    if operands["q"].dtype == jnp.float32:
        return "its attention runs on tensor cores, in bfloat16 or float16, and this is float32"
    if (dim := max(operands["q"].shape[-1], operands["v"].shape[-1])) > _MAX_CUDA_HEAD_DIM:
        return f"the head dimension is {dim}, above {_MAX_CUDA_HEAD_DIM}"
    return None


def _cuda_scratch(_: Call, operands: Arrays) -> int:
    """The size of `Workspace` in native/attention/cuda_logits.cuh."""
    *examples, queries, heads, _dim = operands["q"].shape
    spans = math.ceil(queries / 32) + math.ceil(operands["k"].shape[-3] / 32)
    statistics = heads * math.ceil(queries / 64) * 64 if "dout" in operands else 0
    return math.prod(examples) * (24 * spans + 8 * statistics)


# Keys' heads share the letter n: a mesh axis may split both if it divides both.
_INPUTS = (
    "q: b t n h, k: b s n h, v: b s n v, query_tags: b t f, key_tags: b s f, "
    "mask: b? n? t? s, bias: b? n? t s, sinks: b n, seeds: b n w"
)
_SAVED = f"{_INPUTS}, out: b t n v, lse: b n t, dout: b t n v"
_COMMON: dict[str, Any] = {
    "whole": "s h v f w",
    "cuda_refusal": _cuda_refusal,
    "cuda_scratch": _cuda_scratch,
}
FORWARD = Kernel("attention_forward", _forward, f"{_INPUTS} -> out: b t n v, lse: b n t", **_COMMON)
BACKWARD = Kernel(
    "attention_backward", _backward, f"{_SAVED} -> dq: b t n h, dk: b s n h, dv: b s n v", **_COMMON
)
# Apart from the others, so that a bias that is not learned costs nothing.
BIAS_GRADIENT = Kernel(
    "attention_bias_gradient", _backward, f"{_SAVED} -> dbias: b? n? t s", **_COMMON
)


def sink_gradient(sinks: jax.Array, out: jax.Array, lse: jax.Array, dout: jax.Array) -> jax.Array:
    share = jnp.exp(sinks[..., None] - jnp.where(lse == -jnp.inf, 0, lse))
    return -jnp.sum(share * _expected(out, dout), axis=-1)


def gradients(
    operands: Arrays, results: Arrays, dout: jax.Array, *, backend: str, **options: float
) -> dict[str, jax.Array]:
    """The cotangents of the float operands, by name."""
    saved = {**operands, **results, "dout": dout}
    found = _gradients.by_operand(BACKWARD(saved, backend=backend, **options))
    if "bias" in operands:
        found["bias"] = BIAS_GRADIENT(saved, backend=backend, **options)["dbias"]
    if "sinks" in operands:
        found["sinks"] = sink_gradient(operands["sinks"], results["out"], results["lse"], dout)
    return found
