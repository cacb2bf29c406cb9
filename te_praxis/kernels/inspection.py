"""Says which backend will serve each kernel of a function, and why not a faster one."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

from te_praxis.kernels import backends
from te_praxis.kernels.primitive import Call


@dataclasses.dataclass(frozen=True)
class Choice:
    """One kernel call.

    Attributes:
      kernel: its name, such as `attention_forward`.
      scope: the named scopes around it; in a Praxis model, the layer's path.
      operands: the names of the operands that it has.
      backend: the backend that will run it.
      passed_over: for each faster backend, why it cannot.
    """

    kernel: str
    scope: str
    operands: tuple[str, ...]
    backend: str
    passed_over: dict[str, str]


def _walk(jaxpr: Jaxpr, scope: str, platform: str) -> Iterator[Choice]:
    for equation in jaxpr.eqns:
        here = "/".join(filter(None, [scope, str(equation.source_info.name_stack)]))
        if isinstance(call := equation.params.get("call"), Call):
            operands = dict(zip(call.operands, (x.aval for x in equation.invars), strict=True))
            backend, reasons = backends.choose(call, operands, platform)
            yield Choice(call.kernel.name, here, call.operands, backend.name, reasons)
        for inner in jaxprs_in_params(equation.params):
            yield from _walk(inner, here, platform)


def choices(function: Callable[..., Any], *args: Any, platform: str | None = None) -> list[Choice]:
    """Only traces `function(*args)`, for `platform`: "cpu", "cuda" or the default."""
    platform = platform or {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
    return choices_in(jax.make_jaxpr(function)(*args), platform)


def choices_in(traced: ClosedJaxpr, platform: str) -> list[Choice]:
    return list(_walk(traced.jaxpr, "", platform))
