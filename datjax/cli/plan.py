"""`datjax run --dry-run`: the runs, their settings, and the disk that they will take."""

from pathlib import Path

import typer
from rich.filesize import decimal

from datjax.study.execution.worker import unfinished
from datjax.study.planning.footprint import footprint
from datjax.study.planning.plan import Plan
from datjax.study.records import Keep


def print_plan(plan: Plan, folder: Path, keep: Keep) -> None:
    spec = plan.spec
    missing = set(unfinished(folder, spec.runs))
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
    lines += [f"With --keep {keep}, {folder} will take about {decimal(stored)}{cache}."]
    typer.echo("\n".join(lines))
