"""Each op under JAX's transformations, against plain JAX on one device."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from te_praxis import ops
from tests.helpers.numerics import TOLERANCE, assert_close, native_calls, normal

CAUSAL = ops.Visibility(causal=True)


def attention(x, keys, backend):
    keys = jnp.broadcast_to(keys, (len(x), *keys.shape))
    return ops.attention(x, keys, keys[:, ::-1], CAUSAL, logit_cap=4.0, backend=backend)


def cross_entropy(x, w, backend):
    labels = jnp.broadcast_to(jnp.arange(x.shape[2]), x.shape[:3])
    found = ops.linear_cross_entropy(x, w, labels, backend=backend)
    return found.xent[..., None].astype(x.dtype) * x


def experts(x, w, backend):
    """Token i goes to experts 0 and 1."""
    tokens = x.reshape(-1, x.shape[-1])
    slots = jnp.arange(2 * len(tokens)).reshape(2, -1).T
    rows = ops.grouped_matmul(
        ops.dispatch(tokens, slots, backend=backend), w, jnp.full(2, len(tokens)), backend=backend
    )
    return ops.combine(rows, slots, tokens[:, :2], backend=backend).reshape(x.shape)


# Each takes [batch, length, heads, 8], which it keeps, and a weight that examples share.
OPS = {
    "layer_norm": (lambda x, w, backend: ops.layer_norm(x, w[0], w[1], backend=backend), (2, 8)),
    "rms_norm": (ops.rms_norm, (8,)),
    "activation": (
        lambda x, w, backend: ops.gated_activation(x, -x, w, activation="silu", backend=backend),
        (8,),
    ),
    "rope": (lambda x, w, backend: ops.rope(x * w, backend=backend), (8,)),
    "softmax": (lambda x, w, backend: ops.softmax(x * w, causal=True, backend=backend), (8,)),
    "attention": (attention, (6, 2, 8)),
    "cross_entropy": (cross_entropy, (8, 11)),
    "experts": (experts, (2, 8, 8)),
}


def mesh_of(kind):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    return jax.make_mesh((2, 2), ("data", "mdl"), (kind,) * 2)


def over_examples(f, x, w):
    return jax.vmap(f, (1, None), 1)(jnp.stack([x, x * x], 1), w).sum(1)


def over_weights(f, x, w):
    return jax.vmap(jax.vmap(f, (None, 0)), (None, 0))(x, jnp.stack([w, -w, w / 2])[None]).sum(
        (0, 1)
    )


def scanned_and_recomputed(f, x, w):
    return jax.lax.scan(
        jax.checkpoint(lambda x, w: (jnp.tanh(f(x, w)), None)), x, jnp.stack([w, -w])
    )[0]


def in_shard_map(f, x, w):
    return jax.shard_map(
        f,
        mesh=mesh_of(AxisType.Auto),
        in_specs=(P(("data", "mdl")), P()),
        out_specs=P(("data", "mdl")),
    )(x, w)


def in_partly_manual_shard_map(f, x, w):
    """The automatic axis splits the batch further."""
    with jax.sharding.use_abstract_mesh((mesh := mesh_of(AxisType.Auto)).abstract_mesh):
        return jax.shard_map(
            lambda x, w: f(jax.lax.with_sharding_constraint(x, P("mdl")), w),
            mesh=mesh,
            in_specs=(P("data"), P()),
            out_specs=P("data"),
            axis_names={"data"},
        )(x, w)


def on_automatic_mesh(f, x, w):
    return f(
        jax.lax.with_sharding_constraint(
            x, jax.NamedSharding(mesh_of(AxisType.Auto), P("data", None, "mdl"))
        ),
        w,
    )


def on_part_of_an_axis(f, x, w):
    """After the reshape, XLA gives half of the axis to the batch and half to the tokens."""
    if jax.device_count() < 8:
        pytest.skip("needs eight devices")
    rows = jax.NamedSharding(jax.make_mesh((8,), ("data",), (AxisType.Auto,)), P("data"))
    return f(jax.lax.with_sharding_constraint(x.reshape(24, 4, 8), rows).reshape(x.shape), w)


def results(transform, name, backend, dtype, *arrays):
    def both(x, w):
        y, pull_back = jax.vjp(partial(transform, partial(OPS[name][0], backend=backend)), x, w)
        return y, pull_back(jnp.cos(jax.lax.stop_gradient(x) * 3).astype(y.dtype))

    arrays = arrays or inputs(name, dtype)
    compiled = jax.jit(both).lower(*arrays).compile()
    assert bool(native_calls(compiled)) == (backend != "reference")
    return compiled(*arrays)


def inputs(name, dtype):
    return normal(0, 4, 6, 4, 8, dtype=dtype), normal(1, *OPS[name][1], dtype=dtype, scale=0.5)


@cache
def on_reference(transform, name, dtype):
    return results(transform, name, "reference", dtype)


def plainly(f, x, w):
    return f(x, w)


@pytest.fixture(params=OPS)
def case(request, backend):
    """An op, and the most exact dtype that the backend takes for it."""
    on_tensor_cores = backend in ("cuda", "emulated") and request.param in ("attention", "experts")
    return request.param, jnp.dtype(jnp.float16 if on_tensor_cores else jnp.float32)


def test_vmap_scan_and_remat(backend, case):
    if backend == "reference":
        pytest.skip("the other backends' cases run it, as their oracle")
    for transform in (over_examples, over_weights, scanned_and_recomputed):
        expected = on_reference(transform, *case)
        found = results(transform, case[0], backend, case[1])
        assert_close(found, expected, 4 * TOLERANCE[case[1].name], transform.__name__)
        assert np.abs(found[1][1]).max() > 0


def test_meshes(backend, case):
    expected = on_reference(plainly, *case)
    transforms = in_shard_map, in_partly_manual_shard_map, on_automatic_mesh, on_part_of_an_axis
    for transform in transforms:
        assert_close(
            results(transform, case[0], backend, case[1]),
            expected,
            4 * TOLERANCE[case[1].name],
            transform.__name__,
        )


def test_explicit_mesh(backend, case):
    name, dtype = case
    x, w = inputs(name, dtype)
    expected = on_reference(plainly, name, dtype)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        found = results(
            plainly, name, backend, dtype, jax.device_put(x, P("data")), jax.device_put(w, P())
        )
    assert_close(found, expected, 4 * TOLERANCE[dtype.name])
