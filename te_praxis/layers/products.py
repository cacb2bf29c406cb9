"""Runs stock projection layers' products as sequence-parallel ones, in FP8, or both.

The projections keep their own code, with its biases, remat names and constraints. Only the calls
to their `einsum` children are answered from here.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from praxis.layers import attentions, base_ops, einsum, linears, multi_query_attention

from te_praxis.compat.fp8_state import CHILD_NAME
from te_praxis.fp8.products import Activation, Fp8, States
from te_praxis.layers import fallback, fp8_state, placement
from te_praxis.parallel import mesh as meshes
from te_praxis.parallel.products import Column, Row, multiply

# Whether each casts its input to fprop_dtype.
_PROJECTIONS = {
    attentions.AttentionProjection: True,
    attentions.CombinedQKVProjectionLayer: False,
    einsum.Einsum: False,
    linears.Linear: False,
    multi_query_attention.OneHeadedAttentionProjection: True,
}


def _foreign(projection: Any) -> str | None:
    if type(projection) not in _PROJECTIONS:
        return f"its projection is a {type(projection).__name__}"
    if type(projection.einsum) is not base_ops.EinsumOp:
        return f"its projection's einsum is a {type(projection.einsum).__name__}"
    return None


def _column_weight(projection: Any) -> jax.Array:
    """As [in, out, ...]. The three of a combined projection come after the heads."""
    w = projection.theta.w
    if isinstance(projection, attentions.CombinedQKVProjectionLayer):
        return jnp.moveaxis(w.reshape(3, projection.input_dim, projection.num_heads, -1), 0, 2)
    if isinstance(projection, attentions.AttentionProjection):
        return w.reshape(projection.input_dim, projection.num_heads, -1)
    return w


def _row_weight(equation: str, w: jax.Array) -> jax.Array:
    """As [in, ..., out]."""
    operands, result = equation.split("->")
    return jnp.moveaxis(w, operands.split(",")[1].index(result[-1]), -1)


@dataclasses.dataclass(frozen=True)
class Products:
    """How one call of a layer multiplies.

    Attributes:
      projections: by the names that the layer's FP8 state has for them. The last is the row one.
      ring: the arguments of `Column` and `Row`; empty without sequence parallelism.
    """

    layer: Any
    projections: Mapping[str, Any]
    ring: tuple[Any, ...]
    in_fp8: bool

    @classmethod
    def of(
        cls, layer: Any, inside: Sequence[Any] | None, x: jax.Array, projections: Mapping[str, Any]
    ) -> "Products":
        """`inside` annotates what lies between the products: [batch, tokens, features, ...]."""
        if layer.fp8 is not None:
            getattr(layer, CHILD_NAME).create()
        training = x.ndim == 3 and placement.splits_tokens(layer)
        splits = training and (layer.sequence_parallel or layer.overlap)
        axis = placement.annotated_axes(layer, inside, 2) if splits else ()
        in_fp8 = training and layer.fp8 is not None
        if (axis or in_fp8) and fallback.is_stock(
            layer, next(filter(None, map(_foreign, projections.values())), None)
        ):
            axis, in_fp8 = (), False
        batch, context = (
            placement.annotated_axes(layer, inside, dim) if axis else () for dim in (0, 1)
        )
        ring = (
            (axis, context, placement.dividing(batch, len(x)), layer.overlap, meshes.current())
            if axis
            else ()
        )
        return cls(layer, projections, ring, in_fp8)

    def _multiply(
        self,
        product: Any,
        names: Sequence[str],
        x: jax.Array,
        weights: Sequence[jax.Array],
        activation: Activation | None = None,
    ) -> Any:
        if not self.in_fp8:
            return multiply(product, x, weights)
        read = getattr(self.layer, CHILD_NAME).read
        with_gradient = names[:1] if activation else names
        states = States(
            read(names[0], "input"),
            [read(name, "kernel") for name in names],
            [read(name, "gradient") for name in with_gradient],
        )
        source = fp8_state.source_of(x)
        return Fp8(self.layer.fp8, self.layer.backend).multiply(
            product, x, weights, states, source=source, activation=activation
        )

    def activated(self, x: jax.Array, activation: Activation) -> jax.Array:
        """In FP8: every column product of `x`, and then the activation."""
        *names, _ = self.projections
        weights = [_column_weight(self.projections[name]) for name in names]
        return fp8_state.offer(*self._multiply(Column(*self.ring), names, x, weights, activation))

    def _splits(self, name: str, w: jax.Array) -> bool:
        """Keys and values with fewer heads than there are shards are left to XLA."""
        if not self.ring or name not in ("key", "value"):
            return bool(self.ring)
        return w.ndim == 3 and w.shape[1] % meshes.size(self.ring[-1], self.ring[0]) == 0

    def _columns(self, x: jax.Array, names: Sequence[str]) -> Iterator[tuple[str, jax.Array]]:
        first = self.projections[names[0]]
        x = fp8_state.passing_on(x, x.astype(first.fprop_dtype)) if _PROJECTIONS[type(first)] else x
        weights = {name: _column_weight(self.projections[name]) for name in names}
        for splits in (True, False) if self.in_fp8 else (True,):
            if group := [name for name in names if self._splits(name, weights[name]) == splits]:
                product = Column(*self.ring) if splits else Column()
                ys = self._multiply(product, group, x, [weights[name] for name in group])
                for name, y in zip(group, ys, strict=True):
                    yield name, jnp.moveaxis(y, 3, 0) if y.ndim == 5 else y

    @contextlib.contextmanager
    def answering(self, *inputs: jax.Array) -> Iterator[None]:
        """Within this, the row projection multiplies our way, and so do column ones with `inputs`.

        Those that are given one array share its gather and its cast.
        """
        if not (self.ring or self.in_fp8):
            yield
            return
        *columns, row = self.projections

        def row_product(equation: str, x: jax.Array, w: jax.Array) -> jax.Array:
            return self._multiply(Row(*self.ring), [row], x, [_row_weight(equation, w)])[0]

        answers: dict[int, Callable[..., jax.Array]] = {
            id(self.projections[row].einsum): row_product
        }
        for x in {id(x): x for x in inputs}.values():
            for name, y in self._columns(
                x, [n for n, own in zip(columns, inputs, strict=False) if own is x]
            ):
                answers[id(self.projections[name].einsum)] = lambda *_, y=y: y

        def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            answer = answers.get(id(context.module)) if context.method_name == "__call__" else None
            return (answer or method)(*args, **kwargs)

        with nn.intercept_methods(intercept):
            yield
