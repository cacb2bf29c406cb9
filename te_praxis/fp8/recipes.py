"""How scales are chosen. Use the classes as they are, or in a `fiddle.Config`."""

import dataclasses
from collections.abc import Sequence

from jax.typing import DTypeLike

from te_praxis.ops import _checks
from te_praxis.ops.casts import FORMATS

_FORMATS = {"hybrid": FORMATS, "e4m3": (FORMATS[0], FORMATS[0])}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """scale = the format's largest value / amax / 2 ** margin.

    Attributes:
      format: "hybrid" is E4M3 forward and E5M2 for gradients; "e4m3" is E4M3 throughout.
      skip_layers: indices in each stack of the layers that stay out of FP8, such as (0, -1).
    """

    margin: int = 0
    format: str = "hybrid"
    skip_layers: Sequence[int] = ()

    def __post_init__(self) -> None:
        _checks.number("margin", self.margin, at_least=0, below=32)
        if self.format not in _FORMATS:
            raise ValueError(f"format must be one of {list(_FORMATS)}, but is {self.format!r}.")
        object.__setattr__(self, "skip_layers", tuple(self.skip_layers))

    def dtype(self, *, gradient: bool) -> DTypeLike:
        return _FORMATS[self.format][gradient]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurrentScaling(Recipe):
    """amax is that of the tensor being cast, which takes one more pass over it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DelayedScaling(Recipe):
    """amax is the "max" or the "most_recent" of the last `amax_history_len` steps' own."""

    amax_history_len: int = 1024
    amax_compute_algo: str = "max"

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.number("amax_history_len", self.amax_history_len, at_least=1)
        if self.amax_compute_algo not in ("max", "most_recent"):
            raise ValueError(
                "amax_compute_algo must be 'max' or 'most_recent', "
                f"but is {self.amax_compute_algo!r}."
            )


_BY_NAME = {"delayed": DelayedScaling, "current": CurrentScaling}


def resolve(value: object) -> Recipe:
    """From a recipe, its name or a Fiddle config."""
    if isinstance(value, str) and value in _BY_NAME:
        return _BY_NAME[value]()
    import fiddle

    recipe = fiddle.build(value) if isinstance(value, fiddle.Buildable) else value
    if not isinstance(recipe, CurrentScaling | DelayedScaling):
        raise ValueError(
            f"fp8 must be one of {list(_BY_NAME)}, a recipe or a Fiddle config of one, "
            f"but is {value!r}."
        )
    return recipe
