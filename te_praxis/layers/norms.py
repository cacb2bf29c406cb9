"""LayerNorm and RmsNorm. Both always reduce in float32."""

from typing import Any

import jax
import jax.numpy as jnp
from praxis.layers import normalizations

from te_praxis.layers import fp8_state
from te_praxis.ops import casts, norm


def _normalise(layer: Any, x: jax.Array, scale: Any, bias: Any, *, centre: bool) -> jax.Array:
    operands, options = norm.prepare(
        x,
        scale,
        bias,
        centre=centre,
        epsilon=layer.epsilon,
        zero_centered_gamma=not layer.direct_scale,
        backend=layer.backend,
    )
    return fp8_state.offer(
        norm.apply(operands, options), casts.source(casts.NORM, operands, **options)
    )


class LayerNorm(normalizations.LayerNorm):
    """Praxis's LayerNorm. `backend` is that of `te_praxis.ops`."""

    backend: str = "auto"

    def __call__(self, inputs: jax.Array, paddings: jax.Array | None = None) -> jax.Array:
        scale = self.theta.scale if self.use_scale else None
        bias = self.theta.bias if self.use_bias else None
        dtype = jnp.result_type(*(x for x in (inputs, scale, bias) if x is not None), float)
        return _normalise(self, jnp.asarray(inputs, dtype), scale, bias, centre=True)


class RmsNorm(normalizations.RmsNorm):
    """Praxis's RmsNorm. `backend` is that of `te_praxis.ops`."""

    backend: str = "auto"

    def __call__(self, inputs: jax.Array, paddings: jax.Array | None = None) -> jax.Array:
        x = jnp.asarray(inputs, jnp.result_type(inputs, self.fprop_dtype))
        y = _normalise(self, x, self.theta.scale, None, centre=False)
        return fp8_state.passing_on(y, y.astype(self.fprop_dtype))
