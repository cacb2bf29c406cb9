"""Adds a vector to every token, or multiplies by one, and sums its gradient in float32.

On a CPU, XLA rounds a sum of 16-bit values after each addition. That is slow, and loses several
percent of a bias's gradient. GPUs and meshes get the plain expression, which XLA fuses and shards.
"""

import jax
import jax.numpy as jnp

from te_praxis.kernels import targets


def _needs_widening(x: jax.Array, vector: jax.Array) -> bool:
    return x.dtype == vector.dtype and x.itemsize == 2 and targets.tracing_for_one_cpu()


def _spread(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector.astype(jnp.float32), like.shape).astype(like.dtype)


def add(x: jax.Array, vector: jax.Array) -> jax.Array:
    return x + (_spread(vector, x) if _needs_widening(x, vector) else vector)


@jax.custom_jvp
def _product(x: jax.Array, vector: jax.Array) -> jax.Array:
    return x * vector


# Only the tangent is spread, so that the backward pass keeps the vector and no copy for each token.
_product.defjvps(lambda dx, _, x, vector: dx * vector, lambda dv, _, x, vector: x * _spread(dv, x))


def multiply(x: jax.Array, vector: jax.Array) -> jax.Array:
    return _product(x, vector) if _needs_widening(x, vector) else x * vector
