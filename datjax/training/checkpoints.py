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

from datjax.checksums import BLANK, is_altered, write_checked

log = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    arrays: dict[str, Any]  # nested dictionaries and lists of arrays
    facts: dict[str, Any]  # JSON


def save(folder: Path, snapshot: Snapshot) -> None:
    """Keeps the one before as well, in case this one is damaged later."""
    numbers = _numbers(folder)
    # Flax changes what it is given in place, or else makes a copy in which the keys are sorted.
    arrays = jax.tree.map(lambda leaf: leaf, snapshot.arrays)
    content = BLANK | {"arrays": arrays, "facts": json.dumps(snapshot.facts)}
    folder.mkdir(exist_ok=True)
    path = folder / str(max(numbers, default=0) + 1)
    write_checked(path, serialization.msgpack_serialize(content, in_place=True))
    for older in (folder / str(number) for number in numbers[1:]):
        shutil.rmtree(older) if older.is_dir() else older.unlink()


def restore(folder: Path) -> Snapshot | None:
    """The newest checkpoint that is whole."""
    for path in (folder / str(number) for number in _numbers(folder)):
        try:
            if snapshot := _read_format_1(path) if path.is_dir() else _read(path):
                return snapshot
        except Exception:  # MessagePack, JSON, Orbax and TensorStore each fail in their own way
            pass
        log.warning("%s is damaged, so the run repeats the steps before it.", path)
    return None


def _read(path: Path) -> Snapshot | None:
    if is_altered(content := path.read_bytes()):
        return None
    found = serialization.msgpack_restore(content)
    return Snapshot(found["arrays"], json.loads(found["facts"])) if "checksum" in found else None


def _read_format_1(path: Path) -> Snapshot | None:
    """A folder of Orbax's, which left to itself would wait for the other hosts."""
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handler = ocp.CompositeCheckpointHandler(composite_options=ocp.CompositeOptions(alone))
    items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), facts=ocp.args.JsonRestore())
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        found = checkpointer.restore(path.resolve(), items)
    snapshot = Snapshot(found["arrays"], found["facts"]["facts"])
    total = zlib.crc32(json.dumps(snapshot.facts, sort_keys=True).encode())
    for leaf in jax.tree.leaves(snapshot.arrays):
        total = zlib.crc32(np.ravel(leaf).view(np.uint8).data, total)
    return snapshot if total == found["facts"]["checksum"] else None


def _numbers(folder: Path) -> list[int]:
    """Newest first. A checkpoint gets its plain name only once it is complete."""
    names = (path.name for path in folder.glob("*"))
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)
