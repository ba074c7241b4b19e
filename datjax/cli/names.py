"""`datjax list`: the names that `datjax run` takes."""

import inspect
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from datjax.errors import UserError
from datjax.support.names import choose


def list_names(
    name: Annotated[
        str | None,
        typer.Argument(
            help="An algorithm, a model, FILE.py:NAME or run, to see its settings.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Show the algorithms, data sets, models, rules and metrics."""
    from datjax.algorithms import ALGORITHMS, summary
    from datjax.data.sources import BENCHMARKS
    from datjax.models import MODELS
    from datjax.models.families import FAMILIES
    from datjax.study.planning.config import preset_summaries
    from datjax.study.rules import RULES
    from datjax.support.metrics import METRICS
    from datjax.support.plugins import is_code
    from datjax.training.settings import RunSettings

    sections = {
        "Algorithms": {name: summary(name) for name in ALGORITHMS},
        "Data sets": {name: source.summary for name, source in BENCHMARKS.items()},
        "Models": {name: inspect.getdoc(kind) or "" for name, kind in MODELS.items()}
        | {"hf:OWNER/NAME": f"From the hub or a folder: {', '.join(FAMILIES)}."},
        "Rules": {name: rule.about for name, rule in RULES.items()},
        "Presets": preset_summaries(),
        "Metrics": {
            name: f"{metric.about}. Lower is better" if metric.lower_is_better else metric.about
            for name, metric in METRICS.items()
        },
    }
    holders = {name: algorithm.hparams for name, algorithm in ALGORITHMS.items()} | {
        "run": RunSettings
    }
    holders |= MODELS  # type: ignore[arg-type]
    if name and is_code(name):
        sections = _of_plugin(name)
    elif name:
        name = choose(name, [*holders, *sections], "name")
        sections = _settings(name, holders[name]) if name in holders else {name: sections[name]}

    console = Console(markup=False, highlight=False)
    for title, rows in sections.items():
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold", no_wrap=True, min_width=17)
        for row in rows.items():
            table.add_row(*row)
        console.print(title, style="underline")
        console.print(table, "")


def _settings(name: str, holder: type) -> dict[str, dict[str, str]]:
    """Return the section that lists the settings which `holder` declares."""
    from datjax.support.settings import declared

    title = f"Settings of {name}, before a data set or preset changes them"
    return {title: {key: setting.described() for key, setting in declared(holder).items()}}


def _of_plugin(spec: str) -> dict[str, dict[str, str]]:
    """Run a user's file, and return sections on its settings and on the files that it needs."""
    from datjax.algorithms import Algorithm
    from datjax.models.own import is_network, own_featurizer, own_settings
    from datjax.support.plugins import read_plugin
    from datjax.training.model_spec import find_algorithm

    plugin = read_plugin(spec)
    loaded = plugin.load()
    if isinstance(loaded, Algorithm):
        sections = _settings(plugin.name, find_algorithm(plugin).hparams)
    elif is_network(loaded):
        own_featurizer(plugin, None)
        rows = {name: setting.described() for name, setting in own_settings(loaded).items()}
        title = f"Settings of {plugin.name}. Where a run has such a name too, write model_NAME"
        sections = {title: rows or {"none": ""}}
    else:
        raise UserError(
            f"{plugin.name} in {plugin.file_name} is neither a datjax.algorithms.Algorithm nor a "
            "Linen or NNX module."
        )
    return sections | {"Files that a study keeps and watches": dict.fromkeys(plugin.files, "")}
