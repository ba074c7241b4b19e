"""`datjax list`: the names that `datjax run` takes."""

import inspect
from typing import Annotated, get_args

import typer
from rich.console import Console
from rich.table import Table

from datjax.errors import choose


def list_names(
    name: Annotated[
        str | None,
        typer.Argument(
            help="An algorithm, a model or run, to see its settings.", show_default=False
        ),
    ] = None,
) -> None:
    """Show the algorithms, data sets, models, rules and metrics."""
    from datjax.algorithms import ALGORITHMS, summary
    from datjax.data.sources import BENCHMARKS
    from datjax.metrics import Metric
    from datjax.models import MODELS
    from datjax.settings import declared
    from datjax.study.planning.config import preset_summaries
    from datjax.study.selection import RULES
    from datjax.training.settings import RunSettings

    sections = {
        "Algorithms": {name: summary(name) for name in ALGORITHMS},
        "Data sets": {name: source.summary for name, source in BENCHMARKS.items()},
        "Models": {name: inspect.getdoc(kind) or "" for name, kind in MODELS.items()},
        "Rules": RULES,
        "Presets": preset_summaries(),
        "Metrics": dict.fromkeys(get_args(Metric), ""),
    }
    holders = {name: found.hparams for name, found in ALGORITHMS.items()} | {"run": RunSettings}
    holders |= MODELS  # type: ignore[arg-type]
    name = name and choose(name, [*holders, *sections], "name")
    if name in holders:
        settings = declared(holders[name]).items()
        title = f"Settings of {name}, before a data set or preset changes them"
        sections = {title: {key: setting.described() for key, setting in settings}}
    elif name:
        sections = {name: sections[name]}

    console = Console(markup=False, highlight=False)
    for title, rows in sections.items():
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold", no_wrap=True, min_width=17)
        for row in rows.items():
            table.add_row(*row)
        console.print(title, style="underline")
        console.print(table, "")
