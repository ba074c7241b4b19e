"""A run's checkpoints. Each is one file of host arrays, so it opens on any devices."""

import json
import logging
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import serialization

from datjax.files import replacing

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
    numbers = _numbers(folder)
    facts = json.dumps({"checksum": snapshot.checksum(), "facts": snapshot.facts})
    content = serialization.msgpack_serialize({"arrays": snapshot.arrays, "facts": facts})
    folder.mkdir(exist_ok=True)
    with replacing(folder / str(max(numbers, default=0) + 1)) as temporary:
        temporary.write_bytes(content)
    for older in (folder / str(number) for number in numbers[1:]):
        shutil.rmtree(older) if older.is_dir() else older.unlink()


def restore(folder: Path) -> Snapshot | None:
    """The newest checkpoint that is whole."""
    for path in (folder / str(number) for number in _numbers(folder)):
        try:
            arrays, stored = _read_format_1(path) if path.is_dir() else _read(path)
            if (snapshot := Snapshot(arrays, stored["facts"])).checksum() == stored["checksum"]:
                return snapshot
        except Exception:  # MessagePack, JSON, Orbax and TensorStore each fail in their own way
            pass
        log.warning("%s is damaged, so the run repeats the steps before it.", path)
    return None


def _read(path: Path) -> tuple[Any, Any]:
    found = serialization.msgpack_restore(path.read_bytes())
    return found["arrays"], json.loads(found["facts"])


def _read_format_1(path: Path) -> tuple[Any, Any]:
    """A folder of Orbax's, which left to itself would wait for the other hosts."""
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handler = ocp.CompositeCheckpointHandler(composite_options=ocp.CompositeOptions(alone))
    items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), facts=ocp.args.JsonRestore())
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        found = checkpointer.restore(path.resolve(), items)
    return found["arrays"], found["facts"]


def _numbers(folder: Path) -> list[int]:
    """Newest first. A checkpoint gets its plain name only once it is complete."""
    names = (path.name for path in folder.glob("*"))
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)
