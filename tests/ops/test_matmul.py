import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from te_praxis import ops
from te_praxis.ops import matmul
from tests.helpers.numerics import assert_close, check, float64, native_calls, normal

KERNELS = ["matmul", "matmul_first_transposed", "matmul_second_transposed"]
on_cpu = functools.partial(matmul.by_kernel, backend="cpu")


def definition(a, b):
    return a @ b, lambda dy: {"a": dy @ b.T, "b": a.T @ dy}


def check_product(rows, depth, columns, dtype):
    arrays = {"a": normal(0, rows, depth, dtype=dtype), "b": normal(1, depth, columns, dtype=dtype)}
    check("cpu", on_cpu, definition, arrays, KERNELS)


def mesh_of(count):
    return jax.sharding.Mesh(np.array(jax.devices()[:count]), ("data",))


# Each dimension is also the summed one of a gradient. The long ones take several blocks and parts.
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (96, 256, 48), (1171, 37, 403), (19, 4099, 530)])
def test_the_product_and_its_gradients(sizes, dtype):
    check_product(*sizes, dtype)


@settings(max_examples=12, derandomize=True, database=None, deadline=None)
@given(*[st.integers(1, 600)] * 3, st.sampled_from([jnp.float32, jnp.bfloat16]))
def test_any_sizes(rows, depth, columns, dtype):
    check_product(rows, depth, columns, dtype)


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_under_vmap(axes):
    a, b = normal(0, 3, 21, 50), normal(1, 3, 50, 33)
    a, b = (x if axis == 0 else x[0] for x, axis in zip((a, b), axes, strict=True))
    assert_close(jax.vmap(on_cpu, axes)(a, b), float64(a) @ float64(b), 1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_sums_do_not_depend_on_which_thread_takes_which_rows(dtype):
    # Idle threads take rows from busy ones in the middle of this long sum, each time differently.
    a, b = normal(0, 2500, 3000, dtype=dtype), normal(1, 3000, 40, dtype=dtype)
    product = jax.jit(on_cpu)
    few_rows_at_a_time = np.concatenate([product(rows, b) for rows in np.split(a, 50)])
    for _ in range(10):
        np.testing.assert_array_equal(product(a, b), few_rows_at_a_time)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_in_a_loop_nothing_passes_over_the_product_again(dtype):
    @jax.checkpoint
    def layer(x, w):
        return on_cpu(on_cpu(x, w), w), None

    def loss(x, weights):
        return jax.lax.scan(layer, x, weights)[0].sum()

    arrays = normal(0, 80, 48, dtype=dtype), normal(1, 3, 48, 48, dtype=dtype)
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*arrays).compile()
    assert not re.search(r"\[80,48\]\S* (multiply|dot|bitcast-convert)\(", compiled.as_text())


def test_an_infinity_reaches_only_its_own_row():
    a, b = normal(0, 21, 35, dtype=jnp.bfloat16), normal(1, 35, 33, dtype=jnp.bfloat16)
    a[4, 34] = np.inf
    finite = np.isfinite(float64(on_cpu(a, b))).all(axis=1)
    assert list(np.flatnonzero(~finite)) == [4]


@pytest.mark.parametrize(
    "policy, forward_calls",
    [("nothing_saveable", 2), ("dots_saveable", 1), ("dots_with_no_batch_dims_saveable", 1)],
)
def test_a_remat_policy_that_saves_dots_saves_it(policy, forward_calls):
    @functools.partial(jax.checkpoint, policy=getattr(jax.checkpoint_policies, policy))
    def loss(a, b):
        return jnp.sin(on_cpu(a, b)).sum()

    arrays = normal(0, 64, 32), normal(1, 32, 48)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arrays).compile()
    assert native_calls(compiled).count("matmul") == forward_calls
    assert not re.search(r" dot\(", compiled.as_text())


@pytest.mark.parametrize(
    "devices, backend, kernels", [(1, "auto", KERNELS), (1, "reference", []), (2, "auto", [])]
)
def test_only_a_single_cpu_leaves_xlas_matmul(devices, backend, kernels):
    def loss(x, w):
        return jnp.square(matmul.tensordot(x, w, 2, backend=backend)).sum()

    with mesh_of(devices):
        arrays = normal(0, 2, 128, 4, 64), normal(1, 4, 64, 3, 16)
        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*arrays).compile()
    assert sorted(native_calls(compiled)) == kernels
    assert_close(compiled(*arrays), jax.grad(loss, (0, 1))(*arrays), 1e-5)


@pytest.mark.parametrize("dtype, tolerance", [(jnp.float32, 1e-5), (jnp.bfloat16, 2**-6)])
def test_the_loss_head_uses_it(dtype, tolerance):
    arrays = normal(0, 700, 320, dtype=dtype), normal(1, 320, 301, dtype=dtype, scale=0.1)

    def gradients(backend):
        def loss(x, w):
            labels = np.arange(700) % 301
            return ops.linear_cross_entropy(x, w, labels, backend=backend).xent.sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arrays).compile()

    with mesh_of(1):
        ours, reference = gradients("auto"), gradients("reference")
    assert set(KERNELS) <= set(native_calls(ours)) and not native_calls(reference)
    assert_close(ours(*arrays), reference(*arrays), tolerance)
