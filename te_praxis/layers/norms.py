"""LayerNorm and RmsNorm. Both always reduce in float32."""

import jax
import jax.numpy as jnp
from praxis.layers import normalizations

from te_praxis import ops


class LayerNorm(normalizations.LayerNorm):
    """Praxis's LayerNorm. `backend` is that of `te_praxis.ops`."""

    backend: str = "auto"

    def __call__(self, inputs: jax.Array, paddings: jax.Array | None = None) -> jax.Array:
        scale = self.theta.scale if self.use_scale else None
        bias = self.theta.bias if self.use_bias else None
        dtype = jnp.result_type(*(x for x in (inputs, scale, bias) if x is not None), float)
        return ops.layer_norm(
            jnp.asarray(inputs, dtype),
            scale,
            bias,
            epsilon=self.epsilon,
            zero_centered_gamma=not self.direct_scale,
            backend=self.backend,
        )


class RmsNorm(normalizations.RmsNorm):
    """Praxis's RmsNorm. `backend` is that of `te_praxis.ops`."""

    backend: str = "auto"

    def __call__(self, inputs: jax.Array, paddings: jax.Array | None = None) -> jax.Array:
        return ops.rms_norm(
            jnp.asarray(inputs, jnp.result_type(inputs, self.fprop_dtype)),
            self.theta.scale,
            epsilon=self.epsilon,
            zero_centered_gamma=not self.direct_scale,
            backend=self.backend,
        ).astype(self.fprop_dtype)
