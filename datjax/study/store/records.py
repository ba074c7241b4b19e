"""A run's folder: its records in DomainBed's format, and how far it has come."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import filelock

from datjax.study.store import archives
from datjax.study.store.spec import Dataset, Run, StudySpec, read_spec
from datjax.support.files import (
    BLANK,
    Lock,
    NoLocks,
    checksum,
    is_altered,
    write_checked,
    write_text,
)
from datjax.support.messages import abbreviate_list

log = logging.getLogger(__name__)

RECORDS = "results.jsonl"
MODEL = "model.safetensors"
PREDICTIONS = "predictions.safetensors"  # for its test domains
CHECKPOINTS = "checkpoints"
DONE = "done"  # JSON: seconds, devices, and the majority baseline under the records' keys
STOPPED = "stopped.json"  # status, cause and step of a run that was pruned, diverged or failed
RECORDS_CHECKSUM = "records_checksum"  # in either of those two
TRACEBACK = "err.txt"  # of a run that failed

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
    """A study as it is on disk: its spec, and the result of each run."""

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
    """Read a study from its folder or from an archive of that, and warn of damaged runs."""
    spec = read_spec(folder)
    results = [read_result(folder, run) for run in spec.runs]
    if files := [r.folder / r.outcome["damaged"] for r in results if "damaged" in r.outcome]:
        log.warning(
            "Damaged: %s. Such a run counts once it has been trained again.", abbreviate_list(files)
        )
    return StoredStudy(folder, spec, results)


def read_result(study: Path, run: Run, own: bool = False) -> Result:
    """Read a run's status and records. `own` says that the caller holds the run's lock."""
    folder = study / run.name
    status, outcome = read_status(folder, own)
    content = _content(folder / RECORDS)
    records = in_order(_objects(content))
    is_changed = RECORDS_CHECKSUM in outcome and outcome[RECORDS_CHECKSUM] != checksum(content)
    if is_changed or len(records) < outcome.get("records", 0):
        status, outcome = "failed", damaged(RECORDS)
    return Result(run, folder, status, records, outcome)


def read_status(folder: Path, own: bool = False) -> tuple[Status, dict[str, Any]]:
    """Return a run's status and outcome, without reading its records."""
    if archives.exists(folder / DONE):
        return _ending(folder / DONE)
    if not archives.exists(folder):
        return "waiting", {}
    if not own and _is_locked(folder):
        return "running", {}
    return _ending(folder / STOPPED) if archives.exists(folder / STOPPED) else ("interrupted", {})


def _ending(path: Path) -> tuple[Status, dict[str, Any]]:
    """Return the status and the outcome that a DONE or STOPPED file holds."""
    content = _content(path)
    outcome = next(iter(_objects(content)), {})
    if is_altered(content) or not outcome.keys() & {"records", "status"}:
        return "failed", damaged(path.name)
    return outcome.get("status", "done"), outcome


def write_ending(path: Path, outcome: dict[str, Any]) -> None:
    """Write DONE or STOPPED, with a checksum that vouches for the records beside it."""
    vouched = {RECORDS_CHECKSUM: checksum(_content(path.with_name(RECORDS)))}
    rest = {key: outcome[key] for key in sorted(outcome.keys() - BLANK)}
    write_checked(path, f"{json.dumps(BLANK | rest | vouched)}\n".encode())


def damaged(name: str) -> dict[str, Any]:
    """Return the outcome of a run that has failed by the loss of this file."""
    return {"cause": f"its {name} is damaged", "damaged": name}


def read_records(path: Path) -> list[Record]:
    """Read a file's records in the order of their steps, without any half-written line."""
    return in_order(json_lines(path))


def in_order(records: Iterable[Record]) -> list[Record]:
    """Return one record for each step, in order. Where a step is repeated, the last wins."""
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
    """Read a file's JSON objects. A file that is missing has none."""
    return _objects(_content(path))


def _content(path: Path) -> bytes:
    return archives.read_bytes(path) if archives.exists(path) else b""


def _objects(lines: bytes) -> Iterable[Record]:
    """Yield each line that is a JSON object, and skip the rest."""
    for line in lines.splitlines():
        try:
            content = json.loads(line)
        except ValueError:
            continue
        if isinstance(content, dict):
            yield content


def run_lock(folder: Path) -> Lock:
    """Return the lock that is held while a run trains. It is released if its process dies."""
    return Lock(folder / ".lock")


def _is_locked(folder: Path) -> bool:
    """Return whether a process is training the run.

    This holds the lock for an instant, so whoever wants to train must be willing to wait a little.
    """
    try:
        with run_lock(folder).acquire(blocking=False):
            return False
    except filelock.Timeout:
        return True
    except (OSError, NoLocks):  # nothing trains in a read-only, lock-less or packed copy
        return False


# What is the same in every record, and what would make two equal runs' models differ
LEFT_OUT = frozenset({"args", "hparams", "step_time", "mem_gb"})
SCORE = re.compile(r"env(\d+)(_(?:in|out)_.+)")


def by_column(records: Sequence[Record], domains: Sequence[str]) -> dict[str, list[float | None]]:
    """Turn records into columns. Scores come last, under their domains' names if known."""
    keys = {key for record in records for key in record} - LEFT_OUT
    scores = sorted((int(match[1]), match[2]) for match in map(SCORE.fullmatch, keys) if match)
    figures = ["step", "epoch", *sorted(key for key in keys if not SCORE.fullmatch(key))]
    names = {key: key for key in figures}
    for env, rest in scores:
        names[f"env{env}{rest}"] = (domains[env] if domains else f"env{env}") + rest
    return {name: [record.get(key) for record in records] for key, name in names.items()}
