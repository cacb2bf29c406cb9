import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_praxis.layers import vectors
from tests.helpers.numerics import assert_close, float64, normal


@pytest.mark.parametrize("name", ["add", "multiply"])
def test_values_are_the_plain_ones_and_the_vectors_gradient_is_rounded_once(name):
    x, vector = (normal(i, *s, dtype=jnp.bfloat16) for i, s in enumerate([(3, 700, 5, 8), (8,)]))
    x, dy = np.abs(x), np.abs(normal(2, *x.shape, dtype=jnp.bfloat16))  # so the sums grow

    def with_gradients(function):
        y, pull_back = jax.vjp(function, jnp.asarray(x), jnp.asarray(vector))
        return y, *pull_back(dy)

    with jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",)):
        y, dx, dvector = jax.jit(lambda: with_gradients(getattr(vectors, name)))()
    plain = with_gradients(getattr(jnp, name))
    np.testing.assert_array_equal(float64([y, dx]), float64(list(plain[:2])))
    exact = (float64(dy) * (float64(x) if name == "multiply" else 1)).sum((0, 1, 2))
    assert_close(dvector, exact, 2**-8)
    with pytest.raises(AssertionError):  # once XLA's own sum passes, `vectors` can go
        assert_close(plain[2], exact, 2**-8)
