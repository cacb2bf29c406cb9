"""The two products of sequence parallelism, with their communication overlapped.

Each is the other's backward pass. Both run in a `shard_map` that is manual over the tensor axis
only, so data and FSDP axes stay with XLA.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax

from te_praxis.kernels import with_common_variance
from te_praxis.parallel import mesh as meshes
from te_praxis.parallel.mesh import AnyMesh, Axes

type _Arrays = tuple[jax.Array, ...]
type _Axis = tuple[str, ...]


def _gathered(x: jax.Array, axis: _Axis, overlap: bool, *steps: Any) -> list[Any]:
    """Shows each step every device's block of tokens, and returns the steps' final states.

    A step is a pair: `compute(block, start)`, and `merge(state, computed, start)`, whose first
    state is None. `start` is the block's first token.
    """
    if not overlap:
        whole = lax.all_gather(x, axis, axis=1, tiled=True)
        return [merge(None, compute(whole, 0), 0) for compute, merge in steps]
    count, states = lax.axis_size(axis), [None] * len(steps)
    for hop in range(count):
        start = (lax.axis_index(axis) - hop) % count * x.shape[1]
        computed = [compute(x, start) for compute, _ in steps]
        if hop + 1 < count:
            # Without the barrier XLA merges the products, which share a weight, into one that
            # waits for every block.
            computed, x = lax.optimization_barrier((computed, meshes.next_in_ring(x, axis)))
        states = [
            merge(state, part, start)
            for (_, merge), state, part in zip(steps, states, computed, strict=True)
        ]
    return states


def _product_step(w: jax.Array, tokens: int) -> tuple[Callable[..., Any], ...]:
    """[batch, tokens, in] by [in, ...]."""

    def place(whole: jax.Array | None, part: jax.Array, start: jax.Array) -> jax.Array:
        if part.shape[1] == tokens:
            return part
        if whole is None:
            whole = jnp.zeros_like(part, shape=(part.shape[0], tokens, *part.shape[2:]))
        return lax.dynamic_update_slice_in_dim(whole, part, start, axis=1)

    return lambda block, _: jnp.tensordot(block, w, 1), place


def _outer_step(other: jax.Array) -> tuple[Callable[..., Any], ...]:
    """A weight's gradient: [batch, tokens, in] with [batch, tokens, ...], over both."""

    def compute(block: jax.Array, start: jax.Array) -> jax.Array:
        same_tokens = lax.dynamic_slice_in_dim(other, start, block.shape[1], axis=1)
        wide = jnp.promote_types(block.dtype, jnp.float32)
        return jnp.tensordot(block, same_tokens, ((0, 1), (0, 1)), preferred_element_type=wide)

    return compute, lambda total, part, _: part if total is None else total + part


def _scattered(xs: _Arrays, ws: _Arrays, axis: _Axis, overlap: bool) -> jax.Array:
    """This device's tokens of the sum, over pairs and devices, of x [batch, tokens, ...] by w."""

    def product(xs: Sequence[jax.Array]) -> jax.Array:
        parts = (jnp.tensordot(x, w, x.ndim - 2) for x, w in zip(xs, ws, strict=True))
        return functools.reduce(jnp.add, parts)

    if not overlap:
        return lax.psum_scatter(product(xs), axis, scatter_dimension=1, tiled=True)
    count = lax.axis_size(axis)
    size, total = xs[0].shape[1] // count, None
    for hop in range(count):
        start = (lax.axis_index(axis) - 1 - hop) % count * size
        part = product([lax.dynamic_slice_in_dim(x, start, size, axis=1) for x in xs])
        arrived = None if total is None else meshes.next_in_ring(total, axis)
        # Passing xs through makes each product wait for the last, so XLA cannot merge them.
        part, arrived, xs = lax.optimization_barrier((part, arrived, xs))
        total = part if arrived is None else part + arrived
    assert total is not None
    return total


def _last_first(w: jax.Array) -> jax.Array:
    return jnp.moveaxis(w, -1, 0)


def _first_last(w: jax.Array) -> jax.Array:
    return jnp.moveaxis(w, 0, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _column(axis: _Axis, overlap: bool, x: jax.Array, ws: _Arrays) -> _Arrays:
    tokens = x.shape[1] * lax.axis_size(axis)
    return tuple(_gathered(x, axis, overlap, *(_product_step(w, tokens) for w in ws)))


def _column_backward(axis: _Axis, overlap: bool, saved: Any, dys: _Arrays) -> tuple[Any, ...]:
    x, ws = saved  # x is gathered again, and not kept whole
    dx = _scattered(dys, tuple(map(_first_last, ws)), axis, overlap)
    dws = _gathered(x, axis, overlap, *map(_outer_step, dys))
    return dx, tuple(dw.astype(x.dtype) for dw in dws)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _row(axis: _Axis, overlap: bool, x: jax.Array, w: jax.Array) -> jax.Array:
    return _scattered((x,), (w,), axis, overlap)


def _row_backward(axis: _Axis, overlap: bool, saved: Any, dy: jax.Array) -> _Arrays:
    x, w = saved
    dx, dw = _gathered(dy, axis, overlap, _product_step(_last_first(w), x.shape[1]), _outer_step(x))
    return dx, _first_last(dw).astype(w.dtype)


_column.defvjp(lambda *args: (_column.fun(*args), args[2:]), _column_backward)
_row.defvjp(lambda *args: (_row.fun(*args), args[2:]), _row_backward)


def _manual(
    product: Callable[..., Any],
    operands: tuple[jax.Array, Any],
    specs: tuple[P, P, P],
    mesh: AnyMesh,
    axis: _Axis,
    overlap: bool,
) -> Any:
    dtype = jnp.result_type(*jax.tree.leaves(operands))
    return jax.shard_map(
        lambda *local: product(axis, overlap, *with_common_variance(local)),
        mesh=mesh,
        in_specs=specs[:2],
        out_specs=specs[2],
        axis_names={name for spec in specs for entry in spec for name in meshes.names(entry)},
    )(*jax.tree.map(lambda array: array.astype(dtype), operands))


def _specs(axis: _Axis, context: _Axis) -> tuple[P, P]:
    """Activations between the pair of products, and inside it."""
    return P(None, (*context, *axis)), P(None, context or None, axis)


def all_gather_matmul[Weights](
    x: jax.Array,
    weights: Weights,
    *,
    axis_name: Axes,
    context_axis_name: Axes = None,
    mesh: AnyMesh | None = None,
    overlap: bool = True,
) -> Weights:
    """The column product: gathers the tokens of `x`, and multiplies by each weight's columns.

    Args:
      x: [batch, tokens, in], with tokens split over `axis_name`.
      weights: an [in, out, ...] array with `out` split over `axis_name`, or a pytree of them,
        which share one gather.
      context_axis_name: mesh axes that split the tokens further, and go on doing so.
      mesh: by default the current one.
      overlap: pass blocks round a ring while multiplying, and not all-gather first.

    Returns:
      [batch, tokens, out, ...] for each weight, with `out` split over `axis_name`.
    """
    mesh, axis, context = meshes.resolve(mesh), *map(meshes.names, (axis_name, context_axis_name))
    ws, structure = jax.tree.flatten(weights)
    for w in ws:
        if x.ndim != 3 or w.ndim < 2 or w.shape[0] != x.shape[2]:
            raise ValueError(
                "x and a weight must be [batch, tokens, in] and [in, out, ...], "
                f"but are {list(x.shape)} and {list(w.shape)}."
            )
        meshes.check_divides("The weight's output dimension", w.shape[1], mesh, axis)
    meshes.check_divides("The sequence length", x.shape[1], mesh, (*context, *axis))
    between, inside = _specs(axis, context)
    ys = _manual(_column, (x, tuple(ws)), (between, P(None, axis), inside), mesh, axis, overlap)
    return jax.tree.unflatten(structure, ys)


def matmul_reduce_scatter(
    x: jax.Array,
    weight: jax.Array,
    *,
    axis_name: Axes,
    context_axis_name: Axes = None,
    mesh: AnyMesh | None = None,
    overlap: bool = True,
) -> jax.Array:
    """The row product: multiplies by the weight's rows, sums over devices and splits the tokens.

    Args:
      x: [batch, tokens, in, ...], with `in` split over `axis_name`.
      weight: [in, ..., out], split likewise. The other arguments are `all_gather_matmul`'s.

    Returns:
      [batch, tokens, out], with tokens split over `axis_name`.
    """
    mesh, axis, context = meshes.resolve(mesh), *map(meshes.names, (axis_name, context_axis_name))
    if x.ndim < 3 or x.shape[2:] != weight.shape[:-1]:
        raise ValueError(
            "x and weight must be [batch, tokens, in, ...] and [in, ..., out], "
            f"but are {list(x.shape)} and {list(weight.shape)}."
        )
    meshes.check_divides("The weight's input dimension", weight.shape[0], mesh, axis)
    meshes.check_divides("The sequence length", x.shape[1], mesh, (*context, *axis))
    between, inside = _specs(axis, context)
    return _manual(_row, (x, weight), (inside, P(axis), between), mesh, axis, overlap)
