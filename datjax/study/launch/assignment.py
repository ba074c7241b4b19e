"""A worker in a process of its own. All it needs besides its assignment is the study's folder."""

import json
import sys
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import pydantic

from datjax.errors import UserError
from datjax.study.execution.precision import settle
from datjax.study.execution.probing import probe
from datjax.study.execution.worker import Worker
from datjax.study.execution.workspace import Workspace
from datjax.study.options import Machine
from datjax.study.store.records import DONE, STOPPED
from datjax.study.store.spec import Run
from datjax.support.files import write_text
from datjax.support.logs import log_to_standard_error
from datjax.support.plugins import read_stored
from datjax.support.timing import timed
from datjax.training.compile_cache import keep_compilations
from datjax.training.placement import on_devices


class Assignment(pydantic.BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """What every worker is told to do. Each takes the next run whose lock is free."""

    study: Path
    machine: Machine
    runs: tuple[Run, ...]
    code: tuple[str, ...]  # that the command has named. A worker loads no other
    since: float  # a run that has failed after this time is not tried again
    title: str = "Runs"  # of the line that counts the runs
    probing: bool = False  # the runs are only timed, for an estimate

    def ended(self) -> int:
        """Return how many of the runs have ended."""
        folders = (self.study / run.name for run in self.runs)
        return sum((folder / DONE).exists() or (folder / STOPPED).exists() for folder in folders)

    def note_seconds(self, seconds: Mapping[str, float]) -> None:
        """Leave a note of one worker's seconds by phase, for `mean_seconds` to collect."""
        write_text(self.study / f".time-{self.since}-{uuid.uuid4().hex}", json.dumps(seconds))

    def mean_seconds(self, now: float) -> dict[str, float]:
        """Delete the workers' notes, and return their mean seconds by phase.

        A worker that ended before `now` counts as waiting for the others.
        """
        notes, total = list(self.study.glob(f".time-{self.since}-*")), Counter[str]()
        for note in notes:
            total.update(json.loads(note.read_text(encoding="utf-8")))
            note.unlink()
        mean = {name: seconds / len(notes) for name, seconds in total.items()}
        return mean | {"waiting": mean.get("waiting", 0) + now - self.since - sum(mean.values())}


def carry_out(text: str) -> None:
    """Do the work of an `Assignment`, given as JSON. On an error, exit as a command does."""
    log_to_standard_error()
    assignment = Assignment.model_validate_json(text)
    study, machine, runs = assignment.study, assignment.machine, assignment.runs
    try:
        with timed(assignment.since) as seconds:
            scratch = study / f"compiled-{uuid.uuid4().hex}" if assignment.probing else None
            keep_compilations(machine.cache_dir, scratch)
            spec = settle(study, runs, on_devices(machine.devices).devices[0])
            plugins = {name: read_stored(name, study) for name in assignment.code}
            workspace = Workspace(spec, plugins, machine)
            if assignment.probing:
                probe(study, workspace, runs, worker_start=time.time() - assignment.since)
            else:
                Worker(study, workspace, assignment.since).work(runs, wait=False)
        assignment.note_seconds(seconds)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
