"""The two products of sequence parallelism, with their communication overlapped.

Each is the other's backward pass. Both run in a `shard_map` that is manual over the tensor axis
only, so data and FSDP axes stay with XLA. Operands in FP8 travel in FP8.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import P, lax

from te_praxis.kernels import with_common_variance
from te_praxis.ops.casts import Operand, Scaled, rearranged, unscaled
from te_praxis.parallel import mesh as meshes
from te_praxis.parallel.mesh import AnyMesh, Axes

type _Arrays = tuple[jax.Array, ...]
type _Operands = Sequence[Operand]


class Product(Protocol):
    """One input by several weights. It is a pytree, so that it can be saved for backward."""

    def forward(self, x: Operand, ws: _Operands) -> _Arrays: ...

    def backward(self, x: Operand, ws: _Operands, dys: _Operands) -> tuple[jax.Array, _Arrays]: ...


def _dot(a: Operand, b: Operand, axes: Any, dtype: Any = None) -> jax.Array:
    return jnp.tensordot(unscaled(a), unscaled(b), axes, preferred_element_type=dtype).astype(dtype or a.dtype)


def _tokens(x: Operand, start: Any, count: int) -> Operand:
    return rearranged(lambda x: lax.dynamic_slice_in_dim(x, start, count, axis=1), x)


def _moved(w: Operand, source: int, destination: int) -> Operand:
    return rearranged(lambda w: jnp.moveaxis(w, source, destination), w)


def _product_step(w: Operand, tokens: int) -> tuple[Callable[..., Any], ...]:
    """[batch, tokens, in] by [in, ...]."""

    def place(whole: jax.Array | None, part: jax.Array, start: jax.Array) -> jax.Array:
        if part.shape[1] == tokens:
            return part
        if whole is None:
            whole = jnp.zeros_like(part, shape=(part.shape[0], tokens, *part.shape[2:]))
        return lax.dynamic_update_slice_in_dim(whole, part, start, axis=1)

    return lambda block, _: _dot(block, w, 1), place


def _outer_step(other: Operand) -> tuple[Callable[..., Any], ...]:
    """A weight's gradient: [batch, tokens, in] with [batch, tokens, ...], over both."""

    def compute(block: Operand, start: jax.Array) -> jax.Array:
        in_parts = block.shape[1] < other.shape[1]
        dtype = jnp.promote_types(block.dtype, jnp.float32) if in_parts else None
        return _dot(block, _tokens(other, start, block.shape[1]), ((0, 1), (0, 1)), dtype)

    return compute, lambda total, part, _: part if total is None else total + part


@dataclasses.dataclass(frozen=True)
class _Ring:
    """With no `axis`, the products are ordinary ones, which XLA partitions."""

    axis: tuple[str, ...] = ()
    context: tuple[str, ...] = ()
    overlap: bool = False
    mesh: AnyMesh | None = None

    def _gathered(self, x: Operand, *steps: Any) -> list[Any]:
        """Shows each step every device's block of tokens, and returns the steps' final states.

        A step is a pair: `compute(block, start)`, and `merge(state, computed, start)`, whose first
        state is None. `start` is the block's first token.
        """
        axis = self.axis
        if not (axis and self.overlap):
            whole = rearranged(lambda x: lax.all_gather(x, axis, axis=1, tiled=True), x) if axis else x
            return [merge(None, compute(whole, 0), 0) for compute, merge in steps]
        count, states = lax.axis_size(axis), [None] * len(steps)
        for hop in range(count):
            start = (lax.axis_index(axis) - hop) % count * x.shape[1]
            computed = [compute(x, start) for compute, _ in steps]
            if hop + 1 < count:
                arriving = rearranged(lambda x: meshes.next_in_ring(x, axis), x)
                # Without the barrier XLA merges the products, which share a weight, into one that
                # waits for every block.
                computed, x = lax.optimization_barrier((computed, arriving))
            states = [
                merge(state, part, start)
                for (_, merge), state, part in zip(steps, states, computed, strict=True)
            ]
        return states

    def _scattered(self, xs: _Operands, ws: _Operands) -> jax.Array:
        """This device's tokens of the sum, over pairs and devices, of x [batch, tokens, ...] by w."""

        def product(xs: _Operands) -> jax.Array:
            return functools.reduce(jnp.add, (_dot(x, w, x.ndim - 2) for x, w in zip(xs, ws, strict=True)))

        axis = self.axis
        if not axis:
            return product(xs)
        if not self.overlap:
            return lax.psum_scatter(product(xs), axis, scatter_dimension=1, tiled=True)
        count = lax.axis_size(axis)
        size, total = xs[0].shape[1] // count, None
        for hop in range(count):
            start = (lax.axis_index(axis) - 1 - hop) % count * size
            part = product([_tokens(x, start, size) for x in xs])
            arrived = None if total is None else meshes.next_in_ring(total, axis)
            # Passing xs through makes each product wait for the last, so XLA cannot merge them.
            part, arrived, xs = lax.optimization_barrier((part, arrived, xs))
            total = part if arrived is None else part + arrived
        assert total is not None
        return total

    def _whole_gradient(self, dw: jax.Array, like: Operand) -> jax.Array:
        return (lax.psum(dw, self.context) if self.context else dw).astype(like.dtype)

    def _size(self) -> int:
        return meshes.size(self.mesh, self.axis) if self.mesh else 1

    def _between(self) -> P:
        """Activations between one pair of products and the next."""
        return P(None, (*self.context, *self.axis) or None)

    def _inside(self) -> P:
        return P(None, self.context or None, self.axis or None)

    def _manual(self, function: Callable[..., Any], results: Any, *arguments: tuple[Any, P]) -> Any:
        def with_unit(x: Operand, spec: P) -> Any:
            return dataclasses.replace(x, data=spec, unit=P()) if isinstance(x, Scaled) else spec

        if self.axis:
            specs = tuple(
                jax.tree.map(functools.partial(with_unit, spec=spec), tree, is_leaf=lambda x: isinstance(x, Scaled))
                for tree, spec in arguments
            )
            function = jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=results, axis_names={*self.axis, *self.context})
        return function(*(tree for tree, _ in arguments))

    def _check(self, what: str, features: int, tokens: int) -> None:
        if self.mesh:
            meshes.check_divides(what, features, self.mesh, self.axis)
            meshes.check_divides("The sequence length", tokens, self.mesh, (*self.context, *self.axis))


@jax.tree_util.register_static
class Column(_Ring):
    """See `all_gather_matmul`."""

    def forward(self, x: Operand, ws: _Operands) -> _Arrays:
        for w in ws:
            self._check("The number of heads or hidden features", w.shape[1], x.shape[1])

        def local(x: Operand, ws: _Operands) -> _Arrays:
            return tuple(self._gathered(x, *(_product_step(w, x.shape[1] * self._size()) for w in ws)))

        return self._manual(local, self._inside(), (x, self._between()), (ws, P(None, self.axis or None)))

    def backward(self, x: Operand, ws: _Operands, dys: _Operands) -> tuple[jax.Array, _Arrays]:
        def local(x: Operand, ws: _Operands, dys: _Operands) -> tuple[jax.Array, _Arrays]:
            dx = self._scattered(dys, [_moved(w, 0, -1) for w in ws])
            dws = self._gathered(x, *map(_outer_step, dys))  # x is gathered again, and not kept whole
            return dx, tuple(self._whole_gradient(dw, x) for dw in dws)

        specs = self._between(), P(None, self.axis or None)
        return self._manual(local, specs, (x, specs[0]), (ws, specs[1]), (dys, self._inside()))


@jax.tree_util.register_static
class Row(_Ring):
    """See `matmul_reduce_scatter`. It takes one weight."""

    def forward(self, x: Operand, ws: _Operands) -> _Arrays:
        self._check("The number of heads or hidden features", x.shape[2], x.shape[1])
        return (self._manual(self._scattered, self._between(), ([x], self._inside()), (ws, P(self.axis or None))),)

    def backward(self, x: Operand, ws: _Operands, dys: _Operands) -> tuple[jax.Array, _Arrays]:
        def local(x: Operand, w: Operand, dy: Operand) -> tuple[jax.Array, _Arrays]:
            dx, dw = self._gathered(dy, _product_step(_moved(w, -1, 0), x.shape[1]), _outer_step(x))
            return dx, (self._whole_gradient(jnp.moveaxis(dw, 0, -1), w),)

        specs = self._inside(), P(self.axis or None)
        return self._manual(local, specs, (x, specs[0]), (ws[0], specs[1]), (dys[0], self._between()))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(product: Product, x: jax.Array, ws: _Arrays) -> _Arrays:
    return product.forward(x, ws)


_differentiable.defvjp(
    lambda product, x, ws: (product.forward(x, ws), (x, ws)),
    lambda product, saved, dys: product.backward(*saved, dys),
)


def multiply(product: Product, x: jax.Array, weights: Sequence[jax.Array]) -> _Arrays:
    dtype = jnp.result_type(x, *weights)
    operands = with_common_variance((x.astype(dtype), tuple(w.astype(dtype) for w in weights)))
    return _differentiable(product, *operands)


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
    ws, structure = jax.tree.flatten(weights)
    for w in ws:
        if x.ndim != 3 or w.ndim < 2 or w.shape[0] != x.shape[2]:
            raise ValueError(
                "x and a weight must be [batch, tokens, in] and [in, out, ...], "
                f"but are {list(x.shape)} and {list(w.shape)}."
            )
    product = Column(*map(meshes.names, (axis_name, context_axis_name)), overlap, meshes.resolve(mesh))
    return jax.tree.unflatten(structure, multiply(product, x, ws))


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
    if x.ndim < 3 or x.shape[2:] != weight.shape[:-1]:
        raise ValueError(
            "x and weight must be [batch, tokens, in, ...] and [in, ..., out], "
            f"but are {list(x.shape)} and {list(weight.shape)}."
        )
    product = Row(*map(meshes.names, (axis_name, context_axis_name)), overlap, meshes.resolve(mesh))
    return multiply(product, x, [weight])[0]
