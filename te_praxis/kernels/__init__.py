"""Native kernels as JAX primitives, and the choice of a backend for each call."""

from te_praxis.kernels.backends import Backend, BackendError, check_backend, register_backend
from te_praxis.kernels.inspection import Choice, choices, choices_in
from te_praxis.kernels.manual import (
    varying_axes,
    varying_over,
    with_automatic_axes,
    with_common_variance,
)
from te_praxis.kernels.primitive import Kernel

__all__ = [
    "Backend",
    "BackendError",
    "Choice",
    "Kernel",
    "check_backend",
    "choices",
    "choices_in",
    "register_backend",
    "varying_axes",
    "varying_over",
    "with_automatic_axes",
    "with_common_variance",
]
