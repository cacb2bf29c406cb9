"""When a fused layer runs its stock parent's code instead."""

import contextlib
from collections.abc import Iterator
from typing import Any

from absl import logging
from praxis import base_layer

from te_praxis import kernels

_COLLECTORS: list[list[tuple[str, str]]] = []


@contextlib.contextmanager
def collecting() -> Iterator[list[tuple[str, str]]]:
    """The path and the reason of each layer that stays stock within this."""
    _COLLECTORS.append([])
    try:
        yield _COLLECTORS[-1]
    finally:
        _COLLECTORS.pop()


def is_stock(layer: Any, reason: str | None) -> bool:
    """Whether there is a reason to stay stock. It is logged, or raised if a backend was named."""
    if reason is None:
        return False
    if layer.backend not in ("auto", "reference"):
        raise kernels.BackendError(
            f"backend={layer.backend!r} cannot serve the layer {layer.name}: {reason}. "
            "With backend='auto' it runs as in stock Praxis."
        )
    logging.info("te_praxis: %s runs as in stock Praxis: %s.", "/".join(layer.path), reason)
    for collector in _COLLECTORS:
        collector.append(("/".join(layer.path), reason))
    return True


def replaced_template(layer: Any, field: str, stock: type) -> str | None:
    """A reason, if a template that a kernel stands in for is not the stock one."""
    template = getattr(layer, field, None)
    if template is None or template.cls is stock:
        return None
    return f"{field} is {template.cls.__name__}, not {stock.__name__}"


def wants_detailed_summaries() -> bool:
    """Praxis's summaries of verbosity 4 read intermediate values."""
    context = base_layer.JaxContext.top()
    return context is not None and context.summary_verbosity >= 4
