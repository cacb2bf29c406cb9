"""Patches for Orbax."""

from typing import Any

from te_praxis.compat.hooks import after_import, supply


@after_import("orbax.checkpoint.checkpoint_utils")
def restore_unlocking(module: Any) -> None:
    """Paxml's evaluator clears stale locks. Orbax no longer locks checkpoints."""
    supply(module, "unlock_existing_checkpoints", lambda *_, **__: None)
