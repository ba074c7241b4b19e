"""A study before it is trained: its runs, their settings, and the disk that they will take."""

from pathlib import Path

from rich.filesize import decimal

from datjax.api.request import Request
from datjax.errors import UserError
from datjax.study.damage import to_train_again
from datjax.study.execution.worker import unfinished
from datjax.study.planning.footprint import footprint
from datjax.study.planning.merging import continued
from datjax.study.planning.plan import Plan
from datjax.study.records import Result, StoredStudy, read_study
from datjax.study.spec import FILE_NAME
from datjax.terms import option, spoken


def _placed(request: Request) -> tuple[Plan, Path | None]:
    """Another study in the default folder is no reason to withhold the plan."""
    try:
        return continued(request.folder, request.plan), request.folder
    except UserError:
        if not request.is_default:
            raise
        return continued(None, request.plan), None


def foreseen(request: Request) -> StoredStudy:
    plan, folder = _placed(request)
    spec, folder = plan.spec, folder or Path("study")
    return StoredStudy(
        folder, spec, [Result(run, folder / run.name, "waiting", []) for run in spec.runs]
    )


def describe(request: Request) -> str:
    (plan, folder), keep = _placed(request), request.machine.keep
    spec = plan.spec
    missing = set(unfinished(folder, spec.runs) if folder else spec.runs)
    missing |= {run for run in spec.runs if run.method in plan.redo}
    if folder and (folder / FILE_NAME).exists():
        missing |= {result.run for result in to_train_again(read_study(folder), keep)} & {
            *spec.runs
        }
    lines = [f"{'to do' if run in missing else 'ended'}  {spec.title(run)}" for run in spec.runs]
    for name, methods in spec.methods.items():
        settings = {
            label: {
                key: f"grid {list(m.grid[key])}" if key in m.grid else str(values)
                for key, values in m.ranges.items()
            }
            for label, m in methods.items()
        }
        first, *rest = settings.values()
        shared = {key: v for key, v in first.items() if all(own.get(key) == v for own in rest)}
        lines += ["", f"{name}, selected by {spec.datasets[name].rule}"]
        lines += [f"  {key} = {value}" for key, value in shared.items()]
        for label, own in settings.items():
            lines += [f"  {label}.{key} = {v}" for key, v in own.items() if key not in shared]
    stored, cached = footprint(plan, keep)
    cache = f", and the decoded images {decimal(cached)} in the cache" if cached else ""
    lines += ["", f"{len(spec.runs):,} runs, {len(missing):,} to do."]
    if folder != request.folder:
        lines += [
            f"{request.folder} holds something else. " + spoken("Choose a folder with --out.")
        ]
    size = f"will take about {decimal(stored)}{cache}"
    return "\n".join([*lines, f"With {option('keep', keep)}, {folder or 'the study'} {size}."])
