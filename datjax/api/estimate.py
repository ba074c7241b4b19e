"""What a study will cost on this machine, as text."""

from collections.abc import Iterator, Sequence
from typing import get_args

from datjax.api.dry_run import details_switch, untrained
from datjax.api.request import Request
from datjax.reporting.document import Entry, Line, Table
from datjax.reporting.status import rough_duration
from datjax.reporting.terminal import as_text
from datjax.study.estimation.estimate import MethodCost, StudyCost, estimate_study
from datjax.study.store.records import StoredStudy
from datjax.support.messages import counted, in_python
from datjax.support.timing import Phase

MOST_LINES = 18  # with more, each data set gets a column
LEAST_SHARE = 0.01  # of the wall time, for a phase to be named


def estimate(request: Request, details: bool) -> StoredStudy:
    """Print what the rest of the study will cost, and return its runs untrained."""
    cost = estimate_study(request.plan, request.folder, request.machine, request.began)
    table = cost_table(cost, str(request.folder or "The study"), details)
    print(as_text([table], styled=not in_python()), end="")
    return untrained(cost.prepared.backlog.plan, request.folder)


def cost_table(cost: StudyCost, title: str, details: bool) -> Table:
    """Return a table of each method's time, with the totals of the whole study below it."""
    backlog = cost.prepared.backlog
    caption = f"{len(backlog.plan.spec.runs):,} runs, {len(backlog.missing):,} to do"
    if not cost.methods:
        return Table(title, caption)
    notes = list(_totals(cost))
    datasets = list(dict.fromkeys(method.dataset for method in cost.methods))
    if details or len(datasets) == 1 or len(cost.methods) <= MOST_LINES:
        header = ["algorithm", "runs", "a step", "an evaluation", "a run", "in all"]
        lines = [_method_line(method, named=len(datasets) > 1) for method in cost.methods]
        return Table(title, caption, header, lines, notes=notes)
    notes.append(f"Pass {details_switch()} for the time of a step, an evaluation and a run.")
    lines = list(_grid(cost.methods, datasets))
    return Table(
        title, f"{caption}; one worker's time", ["algorithm", *datasets], lines, notes=notes
    )


def _method_line(cost: MethodCost, named: bool) -> Line:
    """Return one method's row, with its data set's name if `named`."""
    times = cost.step, cost.evaluation, cost.seconds / cost.runs, cost.seconds
    label = f"{cost.method} on {cost.dataset}" if named else cost.method
    return Line(label, [Entry(f"{cost.runs:,}"), *map(_entry, times)])


def _grid(methods: Sequence[MethodCost], datasets: Sequence[str]) -> Iterator[Line]:
    """Yield a row for each method, with the time of all its runs on each data set."""
    seconds = {(method.method, method.dataset): method.seconds for method in methods}
    for label in dict.fromkeys(method.method for method in methods):
        yield Line(label, [_entry(seconds.get((label, name))) for name in datasets])


def _entry(seconds: float | None) -> Entry:
    """Return a time as a cell of the table."""
    return Entry("–" if seconds is None else rough_duration(seconds))


def _totals(cost: StudyCost) -> Iterator[str]:
    """Yield sentences on the wall time, the devices and the memory."""
    wall, prepared = sum(cost.seconds.values()), cost.prepared
    phases = [
        f"{phase} {rough_duration(cost.seconds[phase])}"
        for phase in get_args(Phase)
        if cost.seconds.get(phase, 0) >= LEAST_SHARE * wall
    ]
    where = prepared.where
    if prepared.slurm is not None:
        where = (
            f"with {counted(cost.workers, 'job')} like this machine, once Slurm has started them"
        )
    yield f"Wall time: about {rough_duration(wall)} {where}: {', '.join(phases)}."

    hours = wall * cost.devices / 3600
    amount = f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"
    on_cpu = cost.device_kind == "cpu"
    devices = counted(cost.devices, "core") if on_cpu else f"{cost.devices} × {cost.device_kind}"
    yield f"Device-hours: {amount}, on {devices}. Programs to compile or load: {cost.programs:,}."

    memory = f"{cost.host_bytes / 1e9:,.1f} GB of the host's"
    if not on_cpu:
        memory += f", and {cost.device_bytes / 1e9:,.1f} GB of a device for each worker"
    yield f"Peak memory: {memory}."
    yield "Any other work on this machine has slowed the timed steps, and so the whole estimate."
