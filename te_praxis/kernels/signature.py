"""Dimension signatures, such as `x: ... h, gamma: h -> y: ... h`."""

import dataclasses
from collections.abc import Mapping

type Shapes = Mapping[str, tuple[int, ...]]
type Factors = dict[str, tuple[str, ...]]


@dataclasses.dataclass(frozen=True)
class Signature:
    """Names each dimension of a kernel's operands and results.

    `...` stands for any number of leading dimensions. `b?` is `b`, or 1 to broadcast. A result
    that lacks a dimension of the operands is a sum over it.
    """

    text: str
    operands: Factors
    results: Factors

    @classmethod
    def parse(cls, text: str) -> "Signature":
        def side(arrays: str) -> Factors:
            pairs = (array.split(":") for array in arrays.split(","))
            return {name.strip(): tuple(dims.split()) for name, dims in pairs}

        return cls(text, *map(side, text.split("->")))

    def factors(self, shapes: Shapes, depth: int) -> Factors:
        """Spells out the dimensions of the arrays in one call, which has `depth` vmap dimensions.

        A dimension that broadcasts gets a name of its own.
        """
        declared = {**self.operands, **self.results}
        spelt = {}
        for name, shape in shapes.items():
            dims = declared[name]
            if dims[:1] == ("...",):
                leading = len(shape) - depth - len(dims) + 1
                dims = (*(f"row{i}" for i in range(leading)), *dims[1:])
            spelt[name] = tuple(
                f"{name}_{dim[:-1]}" if dim.endswith("?") and size == 1 else dim.rstrip("?")
                for dim, size in zip(
                    (*(f"vmap{i}" for i in range(depth)), *dims), shape, strict=True
                )
            )
        return spelt
