"""`datjax data`: fetching a benchmark, and seeing what any data holds before training on it."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from datjax.cli import flags
from datjax.cli.flags import Format
from datjax.cli.help import Command, Group
from datjax.data.options import DEFAULTS, DataOptions
from datjax.support.messages import abbreviate_list, counted
from datjax.support.names import choose

if TYPE_CHECKING:
    from datjax.data.inventory import Inventory

SHOWN_DUPLICATES, SHOWN_COLUMNS = 10, 100

app = typer.Typer(cls=Group, help="Download a benchmark, or check any data.", no_args_is_help=True)

DataDir = Annotated[Path | None, typer.Option(help="The folder that holds the benchmarks.")]


@app.command(cls=Command)
def download(
    name: Annotated[str, typer.Argument(help="A benchmark, as in `datjax list`.")],
    data_dir: DataDir = None,
) -> None:
    """Fetch, verify and unpack a benchmark, unless it is there already. Prints its folder."""
    from datjax.data.sources import BENCHMARKS

    source = BENCHMARKS[choose(name, BENCHMARKS, "benchmark")]
    if source.download is None:
        typer.echo(f"{source.name} needs no download.", err=True)
    else:
        typer.echo(source.download(DataOptions(data_dir=data_dir).data_root))


@app.command(cls=Command)
@flags.taking(flags.OF_DATA)
def check(
    context: typer.Context,
    data: Annotated[str, typer.Argument(help="A benchmark, or a folder, manifest or table.")],
    data_dir: DataDir = None,
    image_size: Annotated[int, typer.Option(help="Side of decoded images.")] = DEFAULTS.image_size,
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="How to print the results.")
    ] = Format.TABLE,
) -> None:
    """Read all of the data, and show its counts, what each column holds, and any duplicates."""
    from datjax.data.inventory import take_inventory
    from datjax.data.sources import find_source

    options = flags.data_options(context, data_dir=data_dir, image_size=image_size)
    inventory = take_inventory(find_source(data, options), options)
    if format == Format.JSON:
        typer.echo(json.dumps(dataclasses.asdict(inventory), indent=2))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(_counts(inventory))
    if inventory.columns:
        console.print(_columns(inventory))
    typer.echo("\n".join(_findings(inventory)))


def _counts(inventory: "Inventory") -> Table:
    """Return a table of domains by classes, turned so that the longer list runs down the page."""
    published = ["Published"] if inventory.expected else []
    grid = [["", *next(iter(inventory.counts.values())), "Total", *published]]
    for domain, total in inventory.totals.items():
        expected = [inventory.expected[domain]] if inventory.expected else []
        numbers = [*inventory.counts[domain].values(), total, *expected]
        grid.append([domain, *(f"{number:,}" for number in numbers)])
    is_turned = len(grid[0]) > len(grid)
    if inventory.shares:
        grid.append(
            ["Share", *map(_percent, inventory.shares.values()), "", *("" for _ in published)]
        )
    if is_turned:
        grid = [list(column) for column in zip(*grid, strict=True)]
    (_, *headings), *rows = grid
    columns = (Column(heading, justify="right", overflow="fold") for heading in headings)
    table = Table(Column(overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    return table


def _columns(inventory: "Inventory") -> Table:
    """Return a table of the input columns, and what each was read as."""
    headings = (Column(heading, overflow="fold") for heading in ("Column", "Read as", "Values"))
    table = Table(*headings, Column("Missing", justify="right"), box=box.SIMPLE_HEAD)
    for column in inventory.columns[:SHOWN_COLUMNS]:
        table.add_row(column.name, column.type, column.values, _percent(column.missing))
    if (hidden := len(inventory.columns) - SHOWN_COLUMNS) > 0:
        table.caption = f"--format json lists the other {hidden:,}."
    return table


def _percent(share: float) -> str:
    """Return a share as a percentage, in which a few rows never round to none or to all."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def _findings(inventory: "Inventory") -> list[str]:
    """Return the sentences below that table: the size, any duplicates, and the readers' notes."""
    totals = inventory.totals
    size = f"{counted(sum(totals.values()), 'example')} in {counted(len(totals), 'domain')}"
    lines = [f"{inventory.name} has {size}."]
    if inventory.expected:
        verb = "equal" if totals == inventory.expected else "differ from"
        lines.append(f"The counts {verb} the published ones.")
    if inventory.duplicates:
        groups = [
            abbreviate_list(
                [f"{copy.place} ({copy.domain}, {copy.label})" for copy in copies], 3, " = "
            )
            for copies in inventory.duplicates
        ]
        lines.append(
            f"Found {counted(len(groups), 'input')} in more than one domain, which can flatter "
            "the score on a held-out domain:\n  "
            + abbreviate_list(groups, SHOWN_DUPLICATES, "\n  ")
        )
    else:
        lines.append("No input occurs in more than one domain.")
    return [*lines, *(f"Note: {note}" for note in inventory.notes)]
