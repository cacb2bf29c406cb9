"""The factory that turns a reference function and a signature into a JAX primitive."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import core, dispatch
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from te_praxis.kernels import backends, cudnn, sharding
from te_praxis.kernels.backends import Arrays
from te_praxis.kernels.manual import with_common_variance
from te_praxis.kernels.signature import Signature

type _Types = tuple[jax.ShapeDtypeStruct, ...]


class Kernel:
    """One native kernel. Shapes, lowering, batching and sharding all follow from these arguments.

    Args:
      name: the kernel's name in native/; its FFI target is `te_praxis_<name>`.
      reference: the same computation in JAX. It takes operands and options by keyword, and
        returns a dict of results.
      signature: see `Signature`. Operands that a call leaves out are left out of it.
      whole: dimensions that a device must hold in full.
      reduced: a dimension that the kernel needs whole, but the reference does not. Where a mesh
        splits it, the reference runs instead, and is told the mesh axes as `axis_name`.
      maxima: results that devices combine by their maximum, and not by their sum.
      cuda_scratch: the bytes of working memory that a call needs on CUDA.
      cuda_refusal: why the CUDA kernel cannot serve a call, or None.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Arrays],
        signature: str,
        *,
        whole: str = "",
        reduced: str | None = None,
        maxima: str = "",
        cuda_scratch: Callable[[Call, Arrays], int] = lambda *_: 0,
        cuda_refusal: Callable[[Call, Arrays], str | None] = lambda *_: None,
    ) -> None:
        self.name = name
        self.reference = reference
        self.signature = Signature.parse(signature)
        self.whole = whole.split()
        self.reduced = reduced
        self.maxima = maxima.split()
        self.cuda_scratch = cuda_scratch
        self.cuda_refusal = cuda_refusal
        self.backends = ("cpu", "cuda", *(["cudnn"] if name in cudnn.KERNELS else []))

        self.primitive = Primitive(f"te_praxis_{name}")
        self.primitive.multiple_results = True
        self.primitive.def_abstract_eval(_abstract)
        self.primitive.def_impl(functools.partial(dispatch.apply_primitive, self.primitive))
        batching.fancy_primitive_batchers[self.primitive] = _batch
        mlir.register_lowering(self.primitive, _lower)
        # custom_partitioning appears only while lowering, too late to ask for the devices itself.
        dispatch.prim_requires_devices_during_lowering.add(self.primitive)

    def __call__(self, operands: Arrays, *, backend: str, **options: float) -> dict[str, jax.Array]:
        """Runs the kernel on those of its operands that are present and not None."""
        names = tuple(n for n in self.signature.operands if operands.get(n) is not None)
        arrays = with_common_variance([operands[name] for name in names])
        call = Call(self, names, (), tuple(sorted(options.items())), backend)
        call = dataclasses.replace(call, results=tuple(call.result_types(arrays)))
        if backend != "auto":
            backends.require(call, dict(zip(names, arrays, strict=True)))
        run = functools.partial(self.primitive.bind, call=call)
        results = sharding.over_explicit_axes(call, call.shapes(arrays), run, arrays)
        return dict(zip(call.results, results, strict=True))


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """What is static about one use of a kernel. Every array has `depth` leading vmap dimensions."""

    kernel: Kernel
    operands: tuple[str, ...]
    results: tuple[str, ...]
    options: tuple[tuple[str, float], ...]
    backend: str
    depth: int = 0

    def __repr__(self) -> str:
        return f"{self.backend}({', '.join(self.operands)})"

    def reference(self, operands: Arrays, **extra: Any) -> dict[str, jax.Array]:
        def function(operands: Arrays) -> Arrays:
            return self.kernel.reference(**operands, **dict(self.options), **extra)

        for _ in range(self.depth):
            function = jax.vmap(function)
        results = function(operands)
        return {n: results[n] for n in self.kernel.signature.results if results.get(n) is not None}

    def result_types(self, operands: Sequence[Any]) -> Mapping[str, jax.ShapeDtypeStruct]:
        return _result_types(self, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))

    def shapes(self, operands: Sequence[Any]) -> dict[str, tuple[int, ...]]:
        arrays = {**dict(zip(self.operands, operands, strict=True)), **self.result_types(operands)}
        return {name: array.shape for name, array in arrays.items()}


@functools.lru_cache(maxsize=1024)
def _result_types(call: Call, operands: _Types) -> Mapping[str, jax.ShapeDtypeStruct]:
    types = jax.eval_shape(call.reference, dict(zip(call.operands, operands, strict=True)))
    return {
        name: jax.ShapeDtypeStruct(types[name].shape, types[name].dtype)
        for name in call.kernel.signature.results
        if name in types
    }


def _abstract(*operands: core.ShapedArray, call: Call) -> list[core.ShapedArray]:
    first = operands[0]
    unsharded = first.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        core.ShapedArray(t.shape, t.dtype, sharding=unsharded, manual_axis_type=first.mat)
        for t in call.result_types(operands).values()
    ]


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call
) -> tuple[Sequence[jax.Array], list[int | None]]:
    bind = call.kernel.primitive.bind
    if all(dim is None for dim in dims):
        return bind(*operands, call=call), [None] * len(call.results)
    stacked = [
        jnp.broadcast_to(x, (axis.size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    ]
    call = dataclasses.replace(call, depth=call.depth + 1)
    run = functools.partial(bind, call=call)
    stacked = with_common_variance(stacked)
    results = sharding.over_explicit_axes(call, call.shapes(stacked), run, stacked)
    return results, [0] * len(call.results)


def _lower(context: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
    platforms = context.platforms or context.module_context.platforms

    def on(platform: str, *arrays: jax.Array) -> list[jax.Array]:
        operands = dict(zip(call.operands, arrays, strict=True))
        backend, _ = backends.choose(call, operands, platform)
        results = backend.run(call, operands, call.result_types(arrays))
        return [results[name] for name in call.results]

    def run(*arrays: jax.Array) -> list[jax.Array]:
        if len(platforms) == 1:
            return on(platforms[0], *arrays)
        branches = {platform: functools.partial(on, platform) for platform in platforms}
        return jax.lax.platform_dependent(*arrays, **branches)

    function = sharding.partitioned(call, call.shapes(context.avals_in), run)
    return mlir.lower_fun(function)(context, *values)
