"""A study before it is trained: whether it can start, its size, and the disk that it will take."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import jax
from rich.filesize import decimal

from datjax.api.request import Request
from datjax.errors import UserError
from datjax.reporting.document import Entry, Line, Table
from datjax.reporting.terminal import as_text
from datjax.study.launch.preparation import Backlog, Prepared, find_backlog, prepare
from datjax.study.planning.footprint import footprint
from datjax.study.planning.plan import Plan
from datjax.study.store.records import Result, StoredStudy
from datjax.study.store.spec import Method, Run, StudySpec
from datjax.support.messages import abbreviate_list, counted, in_python, option
from datjax.support.settings import Range

MOST_NAMES = 20  # of algorithms, before the rest are only counted


@jax.enable_x64(False)  # as in training
def dry_run(request: Request, details: bool) -> StoredStudy:
    """Make the checks of a real run, print the plan, and return its runs untrained.

    If a check fails, the plan is printed all the same, and then the error is raised.
    """
    backlog = Backlog(request.plan, {}, {}, ())
    try:
        backlog = find_backlog(request.plan, request.folder, request.machine)
        prepared = prepare(backlog, request.folder, request.machine)
    except UserError:
        print(_described(request, backlog, None, details), end="", flush=True)
        raise
    print(_described(request, prepared.backlog, prepared, details), end="")
    return untrained(prepared.backlog.plan, request.folder)


def untrained(plan: Plan, folder: Path | None) -> StoredStudy:
    """Return the plan as a study in which every run waits."""
    folder = folder or Path("study")
    results = [Result(run, folder / run.name, "waiting", []) for run in plan.spec.runs]
    return StoredStudy(folder, plan.spec, results)


def details_switch() -> str:
    """Return the option that asks for the long form, as the caller would write it."""
    return "details=True" if in_python() else "--details"


def _described(request: Request, backlog: Backlog, prepared: Prepared | None, details: bool) -> str:
    """Return the plan as text. `prepared` is None if a check has failed."""
    spec, missing = backlog.plan.spec, set(backlog.missing)
    labels = dict.fromkeys(label for methods in spec.methods.values() for label in methods)
    notes = [f"{counted(len(labels), 'algorithm')}: {abbreviate_list(list(labels), MOST_NAMES)}."]
    notes += _disk_space(request, backlog.plan)
    if prepared:
        notes.append(f"Every check has passed. The runs would train {prepared.where}.")
    if prepared and prepared.slurm is not None:
        given = ", ".join(request.machine.slurm) or "no options of yours"
        notes.append(f"Slurm has not been asked yet. Its jobs would have {given}.")
    if prepared and not details:
        notes.append(f"Pass {details_switch()} for each run, setting and search range.")
    warnings = []
    if backlog.discarded:
        lost = counted(len(backlog.discarded), "run")
        redone = option("redo", ",".join(sorted(backlog.plan.redo | backlog.plan.redo_in_part)))
        warnings.append(f"{redone} deletes {lost} that the study holds.")
    table = Table(
        title=str(request.folder or "The study"),
        caption=f"{len(spec.runs):,} runs, {len(missing):,} to do",
        header=["data", "model", "splits", "draws", "trials", "steps", "runs", "to do"],
        lines=[_dataset_line(spec, name, missing) for name in spec.datasets],
        warnings=warnings,
        notes=notes,
    )
    listing = "".join(f"{line}\n" for line in _details(spec, missing)) if details else ""
    return listing + as_text([table], styled=not in_python())


def _dataset_line(spec: StudySpec, name: str, missing: Collection[Run]) -> Line:
    """Return the row of the table that counts one data set's runs."""
    runs = [run for run in spec.runs if run.dataset == name]
    methods = spec.methods[name].values()
    models = dict.fromkeys(_model_name(method) for method in methods)
    splits = {(run.test_envs, run.idle) for run in runs if not run.is_pair}
    defaults = {(run.method, run.roles): run for run in runs if run.draw == 0}
    cells = [
        abbreviate_list(list(models), 1, " "),
        f"{len(splits):,}",
        f"{len({run.draw for run in runs}):,}",
        f"{len({run.trial for run in runs}):,}",
        _span(spec.values(run)["steps"] for run in defaults.values()),
        f"{len(runs):,}",
        f"{sum(run in missing for run in runs):,}",
    ]
    return Line(name, list(map(Entry, cells)))


def _model_name(method: Method) -> str:
    """Return the last part of the name of the method's network."""
    values = method.values(0, 0)
    name = str(values["model"]).rpartition("/")[2]
    return f"frozen {name}" if values["frozen"] else name


def _span(numbers: Iterable[int]) -> str:
    """Return the least and the greatest of `numbers`, or the one value that they have."""
    ordered = sorted(numbers)
    return "–".join(f"{end:,}" for end in dict.fromkeys((ordered[0], ordered[-1])))


def _disk_space(request: Request, plan: Plan) -> list[str]:
    """Return a sentence on the disk space, or none for a network that cannot be built."""
    try:
        stored, cached = footprint(plan, request.machine.keep)
    except UserError:
        return []
    cache = f", and the decoded images {decimal(cached)} in the cache" if cached else ""
    keep = option("keep", request.machine.keep)
    return [f"With {keep}, the study will take about {decimal(stored)}{cache}."]


def _details(spec: StudySpec, missing: Collection[Run]) -> Iterator[str]:
    """Yield a line for each run, and for each setting with its search range."""
    for run in spec.runs:
        yield f"{'to do' if run in missing else 'ended'}  {spec.title(run)}"
    for name, methods in spec.methods.items():
        yield from ("", f"{name}, selected by {spec.datasets[name].rule}")
        yield from _settings(methods)
    yield ""


def _settings(methods: Mapping[str, Method]) -> Iterator[str]:
    """Yield the settings that all the methods share, and then each one's own."""
    settings = {
        label: {key: _described_range(method, key, values) for key, values in method.ranges.items()}
        for label, method in methods.items()
    }
    first, *rest = settings.values()
    shared = {key: text for key, text in first.items() if all(own.get(key) == text for own in rest)}
    yield from (f"  {key} = {text}" for key, text in shared.items())
    for label, own in settings.items():
        yield from (f"  {label}.{key} = {text}" for key, text in own.items() if key not in shared)


def _described_range(method: Method, name: str, values: Range) -> str:
    """Return the values that one setting takes."""
    if name in method.grid:
        return f"grid {list(method.grid[name])}"
    if name in method.sized(draw=0):
        return str(
            dataclasses.replace(values, default="by the size of each run's training domains")
        )
    return str(values)
