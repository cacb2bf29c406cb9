"""A mixin that accelerates an experiment class."""

from typing import Any

from te_praxis.accelerate import accelerate


class Accelerated:
    """Put it first: `class Fast(te_praxis.Accelerated, MyExperiment): SEQUENCE_PARALLEL = True`.

    The attributes are `accelerate`'s options. With `ACCELERATE = False` the experiment is stock.
    """

    ACCELERATE = True
    SEQUENCE_PARALLEL = False
    OVERLAP = False
    CONTEXT_PARALLEL: str | None = None
    FP8: Any = None
    RULES: Any = None
    BACKEND = "auto"

    def acceleration(self) -> dict[str, Any]:
        names = ("sequence_parallel", "overlap", "context_parallel", "fp8", "rules", "backend")
        return {name: getattr(self, name.upper()) for name in names}

    def task(self) -> Any:
        task = super().task()  # type: ignore[misc]
        return accelerate(task, **self.acceleration()) if self.ACCELERATE else task
