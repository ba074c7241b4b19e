"""What a learner is given, and what it returns. The rest of a study treats all runs alike."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datjax.algorithms import record_name
from datjax.inference.saved import SavedModel
from datjax.study.execution.resolved import ResolvedRun
from datjax.study.execution.workspace import Workspace
from datjax.study.options import Machine
from datjax.study.store.heartbeat import Pulse
from datjax.study.store.records import Record
from datjax.study.store.spec import Run
from datjax.training.loop import Job
from datjax.training.model_spec import ModelSpec


class Assigned(NamedTuple):
    """A run that a worker has taken."""

    study: Path
    workspace: Workspace
    run: Run
    until: int | None  # the steps after which halving pauses it
    pulse: Pulse

    @property
    def folder(self) -> Path:
        return self.study / self.run.name


class Learnt(NamedTuple):
    """What a finished run leaves."""

    records: list[Record]
    job: Job  # whose splits were scored
    predictions: Mapping[int, np.ndarray]  # the outputs on each test domain's scored rows, if new
    model: SavedModel | None
    outcome: dict[str, Any]  # further facts for the file `done`
    step: int | None = None  # of the record whose weights made the predictions, if not the last


class Learner(NamedTuple):
    """A way of making a run's result."""

    phase: str  # under which its time is counted
    # Raises `UserError` before any training if the run cannot work
    check: Callable[[ResolvedRun, ModelSpec, Machine], None]
    learn: Callable[[Assigned], Learnt | None]  # None is a run that has only paused


def as_derived(record: Record, run: Run) -> Record:
    """Return the one record of a run that the engine does not train, under that run's name."""
    args = {"algorithm": record_name(run.method), "hparams_seed": 0, "output_dir": run.name}
    return record | {"args": record["args"] | args}
