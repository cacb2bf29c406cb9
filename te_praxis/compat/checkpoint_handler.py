"""Reads and writes Paxml's checkpoint layout, one array for each variable, through public Orbax."""

import sys
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.experimental.array_serialization import serialization


def _pax() -> Any:
    """This file is imported while that module is, so it cannot import it in turn."""
    return sys.modules["paxml.checkpoints"]


def _by_name(state: Any, specs: Any = None) -> tuple[dict[str, Any], list[Any] | None]:
    leaves, names, flat_specs = _pax()._tensorstore_prepare(state, specs)
    return dict(zip(names, leaves, strict=True)), flat_specs


class TrainStateHandler(ocp.AsyncCheckpointHandler):
    """Takes the arguments of Paxml's own handlers."""

    def __init__(self, enforce_restore_shape_check: bool = False, use_ocdbt: bool = False) -> None:
        self._check_shapes = enforce_restore_shape_check
        self._arrays = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt)

    async def async_save(self, directory: epath.Path, item: Any, version: Any = None) -> Any:
        return await self._arrays.async_save(directory, args=ocp.args.PyTreeSave(_by_name(item)[0]))

    def save(self, directory: epath.Path, item: Any, version: Any = None) -> None:
        self._arrays.save(directory, args=ocp.args.PyTreeSave(_by_name(item)[0]))

    def restore(
        self,
        directory: epath.Path,
        item: Any,
        specs: Any = None,
        mesh: jax.sharding.Mesh | None = None,
        version: Any = None,
        transforms: Any = None,
    ) -> Any:
        if transforms is not None:
            raise NotImplementedError(
                "restore_transformations is not supported. Use init_from_checkpoint_rules."
            )
        wanted, flat_specs = _by_name(item, specs)
        if flat_specs is None or mesh is None:
            mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("host",))
        shardings = [jax.NamedSharding(mesh, s) for s in flat_specs or [jax.P()] * len(wanted)]
        arrays = self._read(directory, wanted, shardings)
        if flat_specs is None:
            arrays = jax.device_get(arrays)
        if self._check_shapes:
            _pax()._check_restored_shapes(arrays, list(wanted.values()))
        return _pax()._tensorstore_reconstruct(item, arrays)

    def _read(
        self, directory: epath.Path, wanted: dict[str, Any], shardings: list[Any]
    ) -> list[jax.Array]:
        # Paxml pads variables that a mesh does not divide, so stored shapes may differ.
        shapes = [None if self._check_shapes else x.shape for x in wanted.values()]
        dtypes = [x.dtype for x in wanted.values()]
        if ocp.type_handlers.is_ocdbt_checkpoint(directory):
            how = {
                name: ocp.ArrayRestoreArgs(sharding=s, global_shape=shape, dtype=d, strict=False)
                for name, s, shape, d in zip(wanted, shardings, shapes, dtypes, strict=True)
            }
            args = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
            restored = self._arrays.restore(directory, args=args)
            return [restored[name] for name in wanted]

        # By folder name alone: checkpoints of the published stack have no Orbax metadata.
        if missing := [name for name in wanted if not (directory / name).exists()]:
            raise ValueError(
                f"The checkpoint {directory} lacks {len(missing)} of the model's variables, such "
                f"as {missing[0]}. It is damaged, or was written for another model."
            )
        sources = [serialization.get_tensorstore_spec(str(directory / name)) for name in wanted]
        return list(serialization.run_deserialization(shardings, sources, shapes, dtypes))

    def finalize(self, directory: epath.Path) -> None:
        self._arrays.finalize(directory)

    def close(self) -> None:
        self._arrays.close()
