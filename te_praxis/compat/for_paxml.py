"""Patches for Paxml."""

import abc
from typing import Any

from te_praxis.compat.hooks import after_import


@after_import("paxml.checkpoint_paths")
def add_find_step(module: Any) -> None:
    """Orbax's step-name formats must now have `find_step`."""
    name_format = module.PaxStepNameFormat
    if "find_step" not in name_format.__abstractmethods__:
        return

    def find_step(self: Any, base_path: Any, step: int) -> Any:
        if (metadata := self.find_metadata(base_path, step)) is None:
            raise ValueError(f"There is no checkpoint for step {step} in {base_path}.")
        return metadata

    name_format.find_step = find_step
    abc.update_abstractmethods(name_format)


@after_import("paxml.checkpoints")
def replace_checkpoint_handlers(module: Any) -> None:
    """Paxml's handlers override private methods that Orbax no longer calls."""
    if hasattr(module.ocp.PyTreeCheckpointHandler, "_write_aggregate_file"):
        return
    from te_praxis.compat.checkpoint_handler import TrainStateHandler

    module.PaxCheckpointHandler = module.FlaxCheckpointHandler = TrainStateHandler
