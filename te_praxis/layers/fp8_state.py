"""Where a layer keeps its FP8 scaling state, and how it finds a kernel that can cast for it."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from praxis import base_layer, pax_fiddle

from te_praxis.compat.fp8_state import CHILD_NAME
from te_praxis.fp8 import Recipe, scaling
from te_praxis.ops.casts import Source

TENSORS = ("input", "kernel", "gradient")
COLLECTIONS = (
    base_layer.WeightHParamsCollection.OVERWRITE_WITH_GRADIENT,
    base_layer.WeightHParamsCollection.SKIP_LP_REGULARIZATION,
    base_layer.WeightHParamsCollection.DISALLOW_BFLOAT16_CONVERSION,
)


class Fp8State(base_layer.BaseLayer):
    """Three vectors for each projection. `te_praxis.fp8.scaling` gives their layout."""

    recipe: Recipe | None = None
    projections: Sequence[str] = ()

    def setup(self) -> None:
        assert self.recipe is not None
        for name in (
            f"{projection}_{tensor}" for projection in self.projections for tensor in TENSORS
        ):
            self.create_variable(
                name,
                base_layer.WeightHParams(
                    shape=[scaling.size(self.recipe)],
                    init=base_layer.WeightInit.Constant(0.0),
                    dtype=jnp.float32,
                    mesh_shape=self.mesh_shape,
                    collections=list(COLLECTIONS),
                ),
            )

    def create(self) -> None:
        """Flax sets a child up only once one of its methods is called."""

    def read(self, projection: str, tensor: str) -> jax.Array:
        """Also summarises the scale that the state gives, and how much the last step saturated."""
        assert self.recipe is not None
        name = f"{projection}_{tensor}"
        state = self.get_variable(base_layer.PARAMS, name)  # `theta` would cast it
        current = scaling.Scaling.of(state, self.recipe, gradient=tensor == "gradient")
        self.add_summary(f"{name}_scale", 1 / current.unit(current.level))
        self.add_summary(f"{name}_saturation", current.saturation)
        return state


def add_to(layer: Any, *projections: str) -> None:
    """Call it in `setup`."""
    if layer.fp8 is not None:
        layer.create_child(
            CHILD_NAME, pax_fiddle.Config(Fp8State, recipe=layer.fp8, projections=projections)
        )


_OFFERS: contextvars.ContextVar[list[tuple[jax.Array, Source]] | None] = contextvars.ContextVar(
    "offers", default=None
)


@contextlib.contextmanager
def taking_offers() -> Iterator[None]:
    """Stock code passes a norm's result to the next product, so the two meet here."""
    token = _OFFERS.set([])
    try:
        yield
    finally:
        _OFFERS.reset(token)


def offer(x: jax.Array, source: Source) -> jax.Array:
    """Notes that `source` makes `x` directly in FP8."""
    if (offers := _OFFERS.get()) is not None:
        offers.append((x, source))
    return x


def source_of(x: jax.Array) -> Source | None:
    return next((source for offered, source in _OFFERS.get() or () if offered is x), None)


def passing_on(before: jax.Array, after: jax.Array) -> jax.Array:
    """For a step that changes no value, such as a sharding constraint."""
    source = source_of(before)
    return offer(after, source) if source else after


def same_as_last_offer(x: jax.Array) -> None:
    if offers := _OFFERS.get():
        offer(x, offers[-1][1])
