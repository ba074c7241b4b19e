"""A run's checkpoints. They hold host arrays, so they open on any devices.

Each has a number, counted from 1. It is a folder that Orbax wrote, or else a single file: halving
pauses hundreds of runs a minute, for which Orbax is too slow. Orbax takes over a second to import,
so it is imported only when a folder is written or read.
"""

import contextlib
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import serialization

from datjax.support.files import BLANK, is_altered, write_checked
from datjax.training.flatten import Arrays, by_name, nested

log = logging.getLogger(__name__)

UNFINISHED = "*.orbax-checkpoint-tmp*"  # Orbax's name for a folder until it is whole


class Snapshot(NamedTuple):
    """A snapshot is all that a run needs to go on. It shares nothing that the run will change."""

    arrays: Arrays
    facts: dict[str, Any]  # JSON


def save(folder: Path, snapshot: Snapshot) -> None:
    """Write the next checkpoint with Orbax."""
    with _next_checkpoint(folder) as path:
        _write_folder(path, snapshot)


def save_pause(folder: Path, snapshot: Snapshot) -> None:
    """Write the next checkpoint as a single file."""
    content = BLANK | {"arrays": dict(snapshot.arrays), "facts": json.dumps(snapshot.facts)}
    with _next_checkpoint(folder) as path:
        # Unless it works in place, Flax sorts the keys, and the checksum must come first.
        write_checked(path, serialization.msgpack_serialize(content, in_place=True))


class BackgroundSaver:
    """Save one checkpoint at a time in another thread, while the run goes on.

    Orbax's own asynchronous saver would leave its import and the checksum to the run's thread.
    """

    def __init__(self) -> None:
        self._pending: Future[None] | None = None

    def start(self, folder: Path, snapshot: Snapshot) -> None:
        """Begin to save, once any earlier save has ended."""
        self.wait()
        thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending = thread.submit(save, folder, snapshot)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Return when no save is under way. Raise the error of one that has failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()


def restore(folder: Path) -> Snapshot | None:
    """Read the newest checkpoint that is whole, if there is one."""
    for path in _newest_first(folder):
        # MessagePack, JSON, Orbax and TensorStore each fail in their own way.
        with contextlib.suppress(Exception):
            return _read_folder(path) if path.is_dir() else _read_file(path)
        log.warning("%s is damaged, so the run repeats the steps before it.", path)
    return None


def _newest_first(folder: Path) -> list[Path]:
    """List the checkpoints. One gets a plain number for its name only once it is complete."""
    complete = (path for path in folder.glob("*") if path.name.isdecimal())
    return sorted(complete, key=lambda path: int(path.name), reverse=True)


@contextlib.contextmanager
def _next_checkpoint(folder: Path) -> Iterator[Path]:
    """Yield the path to write, and then delete all earlier checkpoints but the newest.

    That one stays in case the new one is damaged later.
    """
    folder.mkdir(exist_ok=True)
    for leftover in folder.glob(UNFINISHED):
        shutil.rmtree(leftover)
    earlier = _newest_first(folder)
    number = int(earlier[0].name) + 1 if earlier else 1
    yield folder / str(number)
    for path in earlier[1:]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _read_file(path: Path) -> Snapshot:
    packed = path.read_bytes()
    if is_altered(packed) or "checksum" not in (content := serialization.msgpack_restore(packed)):
        raise ValueError("its checksum does not match")
    return Snapshot(by_name(content["arrays"]), json.loads(content["facts"]))


def _write_folder(path: Path, snapshot: Snapshot) -> None:
    import orbax.checkpoint as ocp

    # Orbax refuses an array without elements, so only its shape and type are noted.
    tree = nested({name: array for name, array in snapshot.arrays.items() if array.size})
    facts = snapshot.facts | {
        "empty_arrays": {
            name: [array.shape, array.dtype.name]
            for name, array in snapshot.arrays.items()
            if not array.size
        }
    }
    items = ocp.args.Composite(
        arrays=ocp.args.PyTreeSave(tree),
        facts=ocp.args.JsonSave({"checksum": _checksum(tree, facts), "facts": facts}),
    )
    with _naming_failed_writes(path), _checkpointer() as checkpointer:
        checkpointer.save(path.resolve(), items)
        _flush_to_disk(path)


def _read_folder(path: Path) -> Snapshot:
    import orbax.checkpoint as ocp

    items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), facts=ocp.args.JsonRestore())
    with _checkpointer() as checkpointer:
        stored = checkpointer.restore(path.resolve(), items)
    tree, facts = stored["arrays"], stored["facts"]["facts"]
    if _checksum(tree, facts) != stored["facts"]["checksum"]:
        raise ValueError("its checksum does not match")
    arrays = {name: np.asarray(leaf) for name, leaf in by_name(tree).items()}
    for name, (shape, dtype) in facts.pop("empty_arrays", {}).items():
        arrays[name] = np.empty(shape, dtype)
    return Snapshot(arrays, facts)


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    """Yield a checkpointer for process 0 alone. By default Orbax waits for the other hosts."""
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    # Orbax logs through absl, which configures the caller's logging if it has no handler yet.
    stand_in = logging.NullHandler() if logging.root.handlers else logging.lastResort
    assert stand_in
    logging.root.addHandler(stand_in)
    try:
        handler = ocp.CompositeCheckpointHandler(composite_options=ocp.CompositeOptions(alone))
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    finally:
        logging.root.removeHandler(stand_in)


def _checksum(tree: Any, facts: dict[str, Any]) -> int:
    """Return the CRC-32 of a folder's content. Orbax does not notice every altered byte."""
    total = zlib.crc32(json.dumps(facts, sort_keys=True).encode())
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(np.ravel(leaf).view(np.uint8).data, total)
    return total


def _flush_to_disk(folder: Path) -> None:
    """Make a checkpoint outlast a power cut, before an older one is deleted."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


@contextlib.contextmanager
def _naming_failed_writes(path: Path) -> Iterator[None]:
    """Raise a failed write, as on a full disk, as an OSError that names the checkpoint."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    except ValueError as error:  # TensorStore has only this type, with the cause in its text
        if not (code := re.search(r"os_error_code='(\d+)'", str(error))):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
