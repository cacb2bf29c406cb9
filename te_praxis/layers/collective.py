"""Runs stock projection layers' products as sequence-parallel ones.

The projections keep their own code, with its biases, remat names and constraints. Only the calls
to their `einsum` children are answered from here.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from praxis import base_layer
from praxis.layers import attentions, base_ops, einsum, linears, multi_query_attention

from te_praxis import parallel
from te_praxis.layers import fallback
from te_praxis.parallel import mesh as meshes

# Whether each casts its input to fprop_dtype.
_PROJECTIONS = {
    attentions.AttentionProjection: True,
    attentions.CombinedQKVProjectionLayer: False,
    einsum.Einsum: False,
    linears.Linear: False,
    multi_query_attention.OneHeadedAttentionProjection: True,
}


def annotated_axes(layer: Any, mapping: Sequence[Any] | None, dim: int) -> tuple[str, ...]:
    """The axes of the current mesh, of size above 1, that an annotation gives to a dimension."""
    mesh = meshes.current()
    if mesh is None or mapping is None:
        return ()
    if layer.mesh_axis_names is None:
        spec = jax.P(*mapping)
    else:
        spec = base_layer.to_partition_spec(mapping, layer.mesh_axis_names)
    axes = meshes.names(base_layer.maybe_transpose_mesh_axes(spec)[dim])
    return tuple(axis for axis in axes if meshes.size(mesh, axis) > 1)


def splits_tokens(layer: Any) -> bool:
    """Initialisation and a decoder's prefix may have any length, so they are left to XLA."""
    return not (layer.is_initializing() or layer.is_mutable_collection(base_layer.DECODE_CACHE))


def _foreign(projections: Sequence[Any]) -> str | None:
    for projection in projections:
        if type(projection) not in _PROJECTIONS:
            return f"its projection is a {type(projection).__name__}"
        if type(projection.einsum) is not base_ops.EinsumOp:
            return f"its projection's einsum is a {type(projection.einsum).__name__}"
    return None


def _column_weights(projection: Any, pieces: int) -> list[jax.Array]:
    """A projection's [in, out, ...] weights, or none if it has fewer heads than shards."""
    w = projection.theta.w
    if hasattr(projection, "num_heads"):
        heads = w.reshape(-1, projection.input_dim, projection.num_heads, projection.dim_per_head)
        return [] if projection.num_heads % pieces else list(heads)
    if isinstance(projection, linears.Linear):
        return [w]
    return [w] if w.ndim == 3 and w.shape[1] % pieces == 0 else []


def _row_weight(equation: str, w: jax.Array) -> jax.Array:
    """As [in, ..., out]."""
    operands, result = equation.split("->")
    return jnp.moveaxis(w, operands.split(",")[1].index(result[-1]), -1)


@contextlib.contextmanager
def products(
    layer: Any, inside: Sequence[Any] | None, columns: Sequence[tuple[Any, jax.Array]], row: Any
) -> Iterator[None]:
    """Within this, `layer`'s column projections and its row projection are sequence-parallel.

    Args:
      inside: the annotation of activations between the two, [batch, tokens, features, ...].
      columns: each column projection with its input. Those with one input share one gather.
    """
    wanted = (layer.sequence_parallel or layer.overlap) and columns[0][1].ndim == 3
    axis = annotated_axes(layer, inside, 2) if wanted and splits_tokens(layer) else ()
    if not axis or fallback.is_stock(layer, _foreign([*(p for p, _ in columns), row])):
        yield
        return
    settings: dict[str, Any] = {
        "axis_name": axis,
        "context_axis_name": annotated_axes(layer, inside, 1),
        "overlap": layer.overlap,
    }
    answers: dict[int, Callable[..., jax.Array]] = {
        id(row.einsum): lambda equation, x, w: parallel.matmul_reduce_scatter(
            x, _row_weight(equation, w), **settings
        )
    }
    pieces = meshes.size(meshes.resolve(None), axis)
    for x in {id(x): x for _, x in columns}.values():
        group = [projection for projection, own in columns if own is x]
        weights = [_column_weights(projection, pieces) for projection in group]
        if not any(weights):
            continue
        x = x.astype(group[0].fprop_dtype) if _PROJECTIONS[type(group[0])] else x
        for projection, ys in zip(group, parallel.all_gather_matmul(x, weights, **settings), strict=True):
            if ys:
                y = ys[0] if len(ys) == 1 else jnp.stack(ys)
                answers[id(projection.einsum)] = lambda *_, y=y: y

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        answer = answers.get(id(context.module)) if context.method_name == "__call__" else None
        return (answer or method)(*args, **kwargs)

    with nn.intercept_methods(intercept):
        yield
