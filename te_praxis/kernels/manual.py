"""Keeps gradients right inside `jax.shard_map`."""

import jax


def varying_axes(tree: object) -> frozenset[str]:
    return frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(tree)))


def with_common_variance[T](tree: T) -> T:
    """Marks every array as varying over each manual mesh axis that any of them varies over.

    Call it on the arguments of a `custom_vjp`, outside it. The mark's transpose is what sums a
    replicated weight's gradient over devices; without it each device silently keeps its own part.
    """
    return varying_over(tree, varying_axes(tree))


def varying_over[T](tree: T, axes: frozenset[str]) -> T:
    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)
