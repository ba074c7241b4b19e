"""Orbax checkpoints of a run. They hold host arrays, so they open on any devices."""

import json
import logging
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

log = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    arrays: dict[str, Any]  # nested dictionaries and lists of arrays
    facts: dict[str, Any]  # JSON

    def checksum(self) -> int:
        total = zlib.crc32(json.dumps(self.facts, sort_keys=True).encode())
        for leaf in jax.tree.leaves(self.arrays):
            total = zlib.crc32(np.ravel(leaf).view(np.uint8).data, total)
        return total


def save(folder: Path, snapshot: Snapshot) -> None:
    """Keeps the one before as well, in case this one is damaged later."""
    import orbax.checkpoint as ocp

    numbers = _numbers(folder)
    items = ocp.args.Composite(
        arrays=ocp.args.PyTreeSave(snapshot.arrays),
        facts=ocp.args.JsonSave({"checksum": snapshot.checksum(), "facts": snapshot.facts}),
    )
    folder.mkdir(exist_ok=True)
    target = folder.resolve() / str(max(numbers, default=0) + 1)
    with _checkpointer() as checkpointer:
        try:
            checkpointer.save(target, items)
        except ValueError as error:  # TensorStore's form of a failed write
            raise OSError(f"Cannot write {target}: {str(error).partition('[')[0]}") from error
    for number in numbers[1:]:
        shutil.rmtree(folder / str(number))


def restore(folder: Path) -> Snapshot | None:
    """The newest checkpoint that is whole."""
    for number in _numbers(folder):
        import orbax.checkpoint as ocp

        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), facts=ocp.args.JsonRestore())
        try:
            with _checkpointer() as checkpointer:
                found = checkpointer.restore(folder.resolve() / str(number), items)
            snapshot = Snapshot(found["arrays"], found["facts"]["facts"])
            if snapshot.checksum() == found["facts"]["checksum"]:
                return snapshot
        except Exception:  # Orbax, TensorStore and JSON each fail in their own way
            pass
        log.warning("%s is damaged, so the run repeats the steps before it.", folder / str(number))
    return None


def _checkpointer() -> Any:
    """For process 0 alone. Left to itself, Orbax would wait for the other hosts."""
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handler = ocp.CompositeCheckpointHandler(composite_options=ocp.CompositeOptions(alone))
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _numbers(folder: Path) -> list[int]:
    """Newest first. Orbax gives a checkpoint its plain name only once it is complete."""
    names = (path.name for path in folder.glob("*"))
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)
