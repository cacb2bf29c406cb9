"""The implementations that can serve a kernel, and the order in which they are tried."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from te_praxis.kernels import loader

if TYPE_CHECKING:
    from te_praxis.kernels.primitive import Call

type Arrays = Mapping[str, Any]


class BackendError(ValueError):
    """A backend that was asked for by name cannot serve a call."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """One way to run kernels.

    Attributes:
      name: what `backend=` calls it.
      platform: the JAX platform that it runs on, or None for all.
      refusal: given a call and its operands' shapes and dtypes, why it cannot serve, or None.
      run: given a call, its operands and its results' types, the results.
    """

    name: str
    platform: str | None
    refusal: Callable[[Call, Arrays], str | None]
    run: Callable[[Call, Arrays, Arrays], Arrays]


_BACKENDS: dict[str, Backend] = {}
_PREFERENCE = ("cudnn", "cuda", "cpu", "reference")


def register_backend(backend: Backend) -> None:
    """Makes a backend available by name. `auto` considers only the built-in ones."""
    _BACKENDS[backend.name] = backend


def check_backend(name: str) -> None:
    if name != "auto" and name not in _BACKENDS:
        known = ", ".join(map(repr, ["auto", *_BACKENDS]))
        raise ValueError(f"backend must be one of {known}, but is {name!r}.")


def require(call: Call, operands: Arrays, platform: str | None = None) -> Backend:
    """The backend that a call names, if it can serve."""
    backend = _BACKENDS[call.backend]
    if platform and backend.platform not in (None, platform):
        reason = f"it runs on {backend.platform}, and this is compiled for {platform}"
    elif (reason := backend.refusal(call, operands) or "") == "":
        return backend
    raise BackendError(
        f"backend={backend.name!r} cannot serve {call.kernel.name}: {reason}. "
        "With backend='auto' the next one that can is used."
    )


def choose(call: Call, operands: Arrays, platform: str) -> tuple[Backend, dict[str, str]]:
    """The backend for a call, and why each faster one was passed over."""
    if call.backend != "auto":
        return require(call, operands, platform), {}
    reasons: dict[str, str] = {}
    for backend in (_BACKENDS[name] for name in _PREFERENCE if name in call.kernel.backends):
        if backend.platform == platform:
            if (reason := backend.refusal(call, operands)) is None:
                return backend, reasons
            reasons[backend.name] = reason
    return _BACKENDS["reference"], reasons


def custom_call(
    call: Call, operands: Arrays, results: Arrays, *, on_cuda: bool, prefix: str = "te_praxis_"
) -> Arrays:
    """Calls the native kernel. On CUDA, one more result is the scratch memory that it asks for."""
    buffers = dict(results)
    if on_cuda and (size := call.kernel.cuda_scratch(call, operands)):
        buffers["scratch"] = jax.ShapeDtypeStruct((size,), np.uint8)
    options = {name: np.float64(value) for name, value in (*call.options, ("depth", call.depth))}
    values = jax.ffi.ffi_call(prefix + call.kernel.name, list(buffers.values()))(
        *operands.values(), op=call.kernel.name, buffers=" ".join([*operands, *buffers]), **options
    )
    return dict(zip(results, values, strict=False))


def native_refusal(call: Call, operands: Arrays, *, on_cuda: bool) -> str | None:
    """The limits of the native kernels themselves, wherever they run."""
    for name, operand in operands.items():
        if operand.dtype == np.float64:
            return f"{name} is float64"
        if operand.size == 0:
            return f"{name} is empty"
    return call.kernel.cuda_refusal(call, operands) if on_cuda else None


@functools.cache
def old_card() -> str | None:
    """Compiling ahead of time, with no card present, is assumed to be for a supported one."""
    for device in jax.local_devices():
        capability = getattr(device, "compute_capability", None)
        if device.platform == "gpu" and capability and float(capability) < 8:
            return f"{device.device_kind} has compute capability {capability}, below 8.0"
    return None


def _cpu_refusal(call: Call, operands: Arrays) -> str | None:
    loader.platforms()
    return native_refusal(call, operands, on_cuda=False)


def _cuda_refusal(call: Call, operands: Arrays) -> str | None:
    if "cuda" not in loader.platforms():
        return "te_praxis was built without CUDA"
    return old_card() or native_refusal(call, operands, on_cuda=True)


register_backend(Backend("cpu", "cpu", _cpu_refusal, functools.partial(custom_call, on_cuda=False)))
register_backend(
    Backend("cuda", "cuda", _cuda_refusal, functools.partial(custom_call, on_cuda=True))
)
register_backend(
    Backend("reference", None, lambda *_: None, lambda call, operands, _: call.reference(operands))
)
