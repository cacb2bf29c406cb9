import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import base_layer, layers
from praxis.pax_fiddle import Config

import te_praxis
from te_praxis.layers import vectors
from tests.helpers.models import context, initial_variables
from tests.helpers.numerics import assert_close, float64, normal

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only CPUs round each sum")


def one_cpu():
    return jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))


@pytest.mark.parametrize("name", ["add", "multiply"])
def test_values_are_the_plain_ones_and_the_vectors_gradient_is_rounded_once(name):
    x, vector = (normal(i, *s, dtype=jnp.bfloat16) for i, s in enumerate([(3, 700, 5, 8), (8,)]))
    x, dy = np.abs(x), np.abs(normal(2, *x.shape, dtype=jnp.bfloat16))  # so the sums grow

    def with_gradients(function):
        y, pull_back = jax.vjp(function, jnp.asarray(x), jnp.asarray(vector))
        return y, *pull_back(dy)

    with one_cpu():
        y, dx, dvector = jax.jit(lambda: with_gradients(getattr(vectors, name)))()
    plain = with_gradients(getattr(jnp, name))
    np.testing.assert_array_equal(float64([y, dx]), float64(list(plain[:2])))
    exact = (float64(dy) * (float64(x) if name == "multiply" else 1)).sum((0, 1, 2))
    assert_close(dvector, exact, 2**-8)
    with pytest.raises(AssertionError):  # once XLA's own sum passes, `vectors` can go
        assert_close(plain[2], exact, 2**-8)


def test_a_layer_sums_nothing_over_its_tokens_in_bfloat16():
    stock = Config(
        layers.StackedTransformer,
        name="stack",
        num_layers=1,
        model_dims=128,
        hidden_dims=48,
        num_heads=2,
        fprop_dtype=jnp.bfloat16,
    )
    x, paddings = normal(0, 2, 300, 128, dtype=jnp.bfloat16), np.zeros((2, 300), jnp.bfloat16)
    variables = initial_variables(stock, x, paddings)

    def narrow_sums(config):
        def loss(variables):
            with context():
                y = base_layer.instantiate(config).apply(variables, x, paddings)
            return jnp.square(y.astype(jnp.float32)).sum()

        with one_cpu():
            text = jax.jit(jax.grad(loss)).lower(variables).as_text()
        return re.findall(r"add across dimensions = \[0, 1.*\(tensor<2x300x\S*bf16>", text)

    assert len(narrow_sums(stock)) >= 7  # six biases and the query scale
    assert narrow_sums(te_praxis.accelerate(stock)) == []
