"""cuDNN's attention, for the calls where it computes exactly what our kernel does.

JAX's public wrapper keeps its residuals to itself, so a remat policy could not save them. This
binds the two primitives beneath it. The limits are those of `check_layout` and
`check_is_flash_attention` in jax/_src/cudnn/fused_attention_stablehlo.py that hold on every card.
"""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused

from te_praxis.kernels.backends import Arrays, Backend, old_card, register_backend

if TYPE_CHECKING:
    from te_praxis.kernels.primitive import Call

KERNELS = ("attention_forward", "attention_backward")
_MAX_HEAD_DIM = 128


@functools.cache
def _library_missing() -> str | None:
    try:
        fused.check_cudnn_version()
    except RuntimeError:
        return "cuDNN is not installed"
    return None


def _refusal(call: Call, operands: Arrays) -> str | None:
    if call.kernel.name not in KERNELS:
        return "it has only attention"
    options = dict(call.options)
    q, k, v = (operands[name] for name in "qkv")
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 and float16, not {q.dtype}"
    if options["logit_cap"]:
        return "it has no logit cap"
    if not options["plain"]:
        return "it takes no segments, padding, prefix, window or positions"
    if extras := [name for name in ("mask", "bias", "sinks", "seeds") if name in operands]:
        return f"it does not treat {' or '.join(extras)} as we do"
    if q.shape[-1] != v.shape[-1] or q.shape[-1] % 8 or q.shape[-1] > _MAX_HEAD_DIM:
        return f"head dimensions must be equal, a multiple of 8 and at most {_MAX_HEAD_DIM}"
    if options["causal"] and q.shape[-3] != k.shape[-3]:
        return "its causal mask needs as many queries as keys on each device"
    if q.size == 0 or min(q.shape[-3], k.shape[-3]) < 2:
        return "there are fewer than two queries or keys"
    return old_card() or _library_missing()


def _run(call: Call, operands: Arrays, results: Arrays) -> Arrays:
    options = dict(call.options)
    flat = {name: x.reshape(-1, *x.shape[call.depth + 1 :]) for name, x in operands.items()}
    # Bias, two lengths, two offsets and two page tables.
    inputs = [flat["q"], flat["k"], flat["v"], *[jnp.zeros(0, flat["q"].dtype)] * 7]
    settings: dict[str, Any] = {
        "scale": options["scale"],
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": fused.MaskType.CAUSAL if options["causal"] else fused.MaskType.NO_MASK,
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": None,
    }
    if "score_mod" in inspect.signature(fused._dot_product_attention_fwd_rule).parameters:
        settings.update(score_mod_name=None, score_mod_jaxpr=None)  # JAX 0.12
    if call.kernel.name == "attention_forward":
        values = fused._dot_product_attention_fwd_p.bind(*inputs, is_training=True, **settings)
    else:
        saved = flat["lse"], flat["out"], flat["dout"]
        values = fused._dot_product_attention_bwd_p.bind(*inputs, *saved, **settings)
    return {n: x.reshape(results[n].shape) for n, x in zip(results, values, strict=True)}


register_backend(Backend("cudnn", "cuda", _refusal, _run))
