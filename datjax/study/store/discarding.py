"""Deleting a run that is to be trained again. Only the files that datjax wrote there go."""

import contextlib
import shutil
from pathlib import Path

from datjax.study.store import heartbeat
from datjax.study.store.records import (
    CHECKPOINTS,
    DONE,
    MODEL,
    PREDICTIONS,
    RECORDS,
    STOPPED,
    TRACEBACK,
)

# With its ending gone first, a run that is only half deleted is one that was interrupted.
OWN_FILES = (DONE, STOPPED, MODEL, PREDICTIONS, RECORDS, TRACEBACK, heartbeat.FILE_NAME)
OWN_PATTERNS = ("events.out.tfevents.*", ".*.partial", ".lock")


def discard_run(folder: Path) -> None:
    """Delete a run's files, and its folder too unless the user has put something in it."""
    for name in OWN_FILES:
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    for file in [file for pattern in OWN_PATTERNS for file in folder.glob(pattern)]:
        file.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()
