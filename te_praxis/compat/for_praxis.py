"""Patches for Praxis."""

import inspect
import types
from typing import Any

from te_praxis.compat.for_jax import PMAP_AXIS
from te_praxis.compat.hooks import after_import


@after_import("praxis.py_utils")
def drop_pmap_axis_when_unreplicating(module: Any) -> None:
    """A shard of a pmap result now keeps a leading dimension of 1, which Praxis does not expect."""
    import jax

    def unreplicate(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        sharding, shard = x.sharding, x.addressable_data(0)
        mapped = (
            isinstance(sharding, jax.NamedSharding)
            and sharding.mesh.axis_names == (PMAP_AXIS,)
            and tuple(sharding.spec)[:1] == (PMAP_AXIS,)
        )
        return shard[0] if mapped else shard

    module._unreplicate = unreplicate


@after_import("praxis.layers.injection.fp8_nvidia_gpu")
def pass_fp8_formats(module: Any) -> None:
    """Flax's `in_qdq` and `out_qdq` now take the FP8 format, which used to be fixed."""
    import jax.numpy as jnp

    ops = module.fp8_ops
    if "q_dtype" not in inspect.signature(ops.in_qdq).parameters:
        return
    module.fp8_ops = types.SimpleNamespace(
        in_qdq=lambda dtype, *args: ops.in_qdq(dtype, jnp.float8_e4m3fn, *args),
        out_qdq=lambda dtype, *args: ops.out_qdq(dtype, jnp.float8_e5m2, *args),
        dot_general_with_precision=ops.dot_general_with_precision,
    )
