"""A run's folder: its records in DomainBed's format, and how far it has come."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import filelock

from datjax.files import Lock, NoLocks, write_text
from datjax.study import archives
from datjax.study.spec import Dataset, Run, StudySpec, read_spec

RECORDS = "results.jsonl"
MODEL = "model.safetensors"
CHECKPOINTS = "checkpoints"
DONE = "done"  # JSON: seconds, devices, and the majority baseline under the records' keys
STOPPED = "stopped.json"  # status, cause and step of a run that was pruned, diverged or failed

Keep = Literal["best", "all", "none"]  # which models stay
Record = dict[str, Any]
Status = Literal["done", "pruned", "running", "interrupted", "waiting", "diverged", "failed"]
FINAL = ("done", "pruned", "diverged")  # a run that failed is tried again


@dataclass(frozen=True, eq=False)
class Result:
    """A run as found on disk."""

    run: Run
    folder: Path
    status: Status
    records: list[Record]  # by step
    outcome: dict[str, Any] = field(default_factory=dict)  # the content of DONE or STOPPED

    @property
    def hparams(self) -> dict[str, Any]:
        """Every resolved setting, once the run has a record."""
        return self.records[-1].get("hparams", {}) if self.records else {}


@dataclass(frozen=True, eq=False)
class StoredStudy:
    folder: Path
    spec: StudySpec
    results: list[Result]
    unread: tuple[Path, ...] = ()  # folders of a DomainBed sweep without a record to tell their run
    others: tuple[Path, ...] = ()  # further studies that were read as one with this

    @property
    def folders(self) -> tuple[Path, ...]:
        return self.folder, *self.others

    def dataset(self, result: Result) -> Dataset:
        return self.spec.datasets[result.run.dataset]


def read_study(folder: Path) -> StoredStudy:
    """From its folder, or from an archive of that."""
    spec = read_spec(folder)
    return StoredStudy(folder, spec, [read_result(folder, run) for run in spec.runs])


def read_result(study: Path, run: Run, own: bool = False) -> Result:
    """With `own`, the caller holds the run's lock."""
    folder = study / run.name
    status, outcome = read_status(folder, own)
    records = read_records(folder / RECORDS)
    if status == "done" and len(records) < outcome.get("records", 1):
        status, outcome = "failed", {"cause": f"its {RECORDS} is damaged"}
    return Result(run, folder, status, records, outcome)


def read_status(folder: Path, own: bool = False) -> tuple[Status, dict[str, Any]]:
    if archives.exists(folder / DONE):
        return "done", _first_object(folder / DONE)
    if not archives.exists(folder):
        return "waiting", {}
    if not own and _is_locked(folder):
        return "running", {}
    outcome = _first_object(folder / STOPPED)
    return outcome.get("status", "interrupted"), outcome


def read_records(path: Path) -> list[Record]:
    """A half-written line is left out."""
    return in_order(json_lines(path))


def in_order(records: Iterable[Record]) -> list[Record]:
    """One record for each step. Of a repeated step's, the last wins."""
    by_step = {record["step"]: record for record in records if type(record.get("step")) is int}
    ordered = [by_step[step] for step in sorted(by_step)]
    # Every line repeats these. Sharing one copy saves most of a large study's memory.
    for earlier, later in itertools.pairwise(ordered):
        for key in later.keys() & {"args", "hparams"}:
            if later[key] == earlier.get(key):
                later[key] = earlier.get(key)
    return ordered


def write_records(path: Path, records: Iterable[Record]) -> None:
    write_text(path, "".join(json.dumps(record, sort_keys=True) + "\n" for record in records))


def json_lines(path: Path) -> Iterable[Record]:
    for line in archives.read_bytes(path).splitlines() if archives.exists(path) else ():
        try:
            content = json.loads(line)
        except ValueError:
            continue
        if isinstance(content, dict):
            yield content


def _first_object(path: Path) -> dict[str, Any]:
    return next(iter(json_lines(path)), {})


def run_lock(folder: Path) -> Lock:
    """Held while a run trains. The system releases it when its process dies."""
    return Lock(folder / ".lock")


def _is_locked(folder: Path) -> bool:
    """Holds the lock for an instant, so whoever wants to train must be willing to wait a little."""
    try:
        with run_lock(folder).acquire(blocking=False):
            return False
    except filelock.Timeout:
        return True
    except (OSError, NoLocks):  # nothing trains in a read-only, lock-less or packed copy
        return False
