"""Fused transformer layers for Praxis and Paxml.

Import this package before either of them: it lets them run on current JAX. It imports neither
them nor TensorFlow, so `te_praxis.ops` works where only JAX is installed.
"""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from te_praxis import compat

if TYPE_CHECKING:
    from te_praxis.accelerate import accelerate
    from te_praxis.mixin import Accelerated

__all__ = ["Accelerated", "accelerate"]
__version__ = "0.1.0"

compat.install()


class _Package(types.ModuleType):
    """Loads what needs JAX or Pax on first use."""

    def __getattr__(self, name: str) -> Any:
        if name == "Accelerated":
            return importlib.import_module("te_praxis.mixin").Accelerated
        if name not in ("accelerate", "fp8", "kernels", "layers", "ops", "parallel", "te"):
            raise AttributeError(f"module 'te_praxis' has no attribute {name!r}")
        importlib.import_module(f"te_praxis.{name}")
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `accelerate` must not hide the function of that name.
        if name == "accelerate" and isinstance(value, types.ModuleType):
            value = value.accelerate
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
