"""The experts' matmul on quantized operands."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from te_praxis.fp8.blocks import Blocked
from te_praxis.fp8.interface import Quantized
from te_praxis.fp8.per_tensor import Scaled
from te_praxis.kernels import Kernel, Target
from te_praxis.ops import grouped
from te_praxis.parallel.matmuls import Dot, Gradients


def _suit_fp8_kernels(*operands: Quantized) -> bool:
    """Whether the grouped FP8 kernels will take these operands on the step's devices.

    Where a kernel is refused, its reference would multiply each row by every expert.
    """
    return not Target.of_trace().below(8.9) and all(
        isinstance(x, Scaled) and x.dtype == jnp.bfloat16 and x.shape[-1] % 2 == 0 for x in operands
    )


def _values(x: Quantized, summed_axis: int) -> jax.Array:
    return x.dequantize(summed_axis) if isinstance(x, Blocked) else x.dequantize()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grouped:
    """The experts' grouped matmul as a `Matmul`. Its kernels take the place of the recipe's `dot`.

    Rows are [1, rows, features]. A bfloat16 model with one scale for a tensor multiplies in FP8.
    Other operands are widened just before their matmul.
    """

    sizes: jax.Array
    fill: float = dataclasses.field(metadata={"static": True})
    backend: str = dataclasses.field(metadata={"static": True})

    def _run(self, kernel: Kernel, x: jax.Array, w: jax.Array, **options: Any) -> jax.Array:
        operands = {"x": x, "w": w, "sizes": self.sizes}
        return kernel(operands, backend=self.backend, fill=self.fill, **options)["y"]

    def _product(self, x: Any, w: Any, *, transposed: bool) -> jax.Array:
        if _suit_fp8_kernels(x):
            e5m2 = x.data.dtype == jnp.float8_e5m2
            y = self._run(
                grouped.FP8_PRODUCT, x.data[0], w.data if transposed else w.data.mT, e5m2=e5m2
            )
            y *= (x.inverse_scale * w.inverse_scale).astype(y.dtype)
        elif transposed:
            y = self._run(grouped.TRANSPOSED, _values(x, 2)[0], _values(w, 2))
        else:
            y = self._run(grouped.PRODUCT, _values(x, 2)[0], _values(w, 1))
        return y[None].astype(x.dtype)

    def _weight_gradient(self, x: Any, dy: Any) -> jax.Array:
        if not _suit_fp8_kernels(x, dy):
            return self._run(grouped.OUTER, _values(x, 1)[0], _values(dy, 1)[0]).astype(x.dtype)
        e5m2 = dy.data.dtype == jnp.float8_e5m2
        dw = self._run(grouped.FP8_OUTER, x.data[0], dy.data[0], e5m2=e5m2)
        return dw * (x.inverse_scale * dy.inverse_scale).astype(dw.dtype)

    def forward(self, dot: Dot, x: Quantized, ws: Sequence[Quantized]) -> tuple[jax.Array, ...]:
        return tuple(self._product(x, w, transposed=False) for w in ws)

    def backward(
        self, dot: Dot, x: Quantized, ws: Sequence[Quantized], dys: Sequence[Quantized]
    ) -> Gradients:
        # XLA would otherwise keep what the forward pass has widened, and not the FP8.
        x, ws, dys = lax.optimization_barrier((x, ws, dys))
        terms = (self._product(dy, w, transposed=True) for w, dy in zip(ws, dys, strict=True))
        return functools.reduce(jnp.add, terms), tuple(self._weight_gradient(x, dy) for dy in dys)
