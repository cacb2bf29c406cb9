"""The paths for AVX-512, its BF16 extension and AMX, emulated so that any CPU runs them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_praxis import ops
from te_praxis.ops import matmul
from tests.emulator import bfloat16
from tests.helpers.numerics import TOLERANCE, assert_close, normal, with_gradients

pytestmark = pytest.mark.cuda  # built with the CUDA emulator


@pytest.fixture(params=bfloat16.INSTRUCTION_SETS, autouse=True)
def instructions(request):
    bfloat16.use(request.param)


def assert_matches_float32(function, **shapes):
    arrays = {n: normal(i, *s, dtype=jnp.bfloat16) for i, (n, s) in enumerate(shapes.items())}
    reference = functools.partial(function, backend="reference")
    dy = normal(9, *jax.eval_shape(reference, **arrays).shape, dtype=jnp.bfloat16)
    ours = jax.jit(with_gradients(functools.partial(function, backend="pairs")))
    assert bfloat16.PREFIX in ours.lower(arrays, dy).as_text()
    wide = jax.tree.map(lambda x: x.astype(np.float32), (arrays, dy))
    expected = jax.jit(with_gradients(reference))(*wide)
    assert_close(ours(arrays, dy), expected, TOLERANCE["bfloat16"])


@pytest.mark.parametrize("rows, depth, columns", [(1, 1, 1), (53, 1031, 99), (1100, 35, 401)])
def test_matmul(rows, depth, columns):
    assert_matches_float32(matmul.by_kernel, a=(rows, depth), b=(depth, columns))


def test_grouped_matmul():
    def grouped(x, w, backend):
        return ops.grouped_matmul(x, w, np.array([131, 0, 7, 50]), backend=backend)

    assert_matches_float32(grouped, x=(193, 75), w=(4, 75, 113))


@pytest.mark.parametrize("length, dim, cap", [(203, 64, 0.0), (131, 40, 5.0), (70, 7, 0.0)])
def test_attention(length, dim, cap):
    position = np.arange(length)[None]
    rules = ops.Visibility(
        causal=True, segment_ids=position // 90, key_padding=position >= length - 5
    )

    def attention(q, k, v, backend):
        return ops.attention(q, k, v, rules, logit_cap=cap, backend=backend)

    narrow = (1, length, 2, dim)
    assert_matches_float32(attention, q=(1, length, 4, dim), k=narrow, v=narrow)


@pytest.mark.parametrize("key_dim, value_dim", [(24, 72), (72, 24)])
def test_attention_with_bias_mask_dropout_and_another_value_size(key_dim, value_dim):
    queries, keys = 67, 139
    mask = np.random.default_rng(0).random((queries, keys)) < 0.8
    options = {"mask": mask, "dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}

    def attention(q, k, v, bias, backend):
        return ops.attention(q, k, v, bias=bias, backend=backend, **options)

    assert_matches_float32(
        attention,
        q=(1, queries, 2, key_dim),
        k=(1, keys, 1, key_dim),
        v=(1, keys, 1, value_dim),
        bias=(1, 2, queries, keys),
    )
