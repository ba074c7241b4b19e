"""`datjax report`: a study's scores, with what a reviewer needs in order to trust them."""

import enum
import sys
from pathlib import Path
from typing import Annotated

import typer


class ReportFormat(enum.StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"
    LATEX = "latex"
    HTML = "html"


class FigureFormat(enum.StrEnum):
    PNG = "png"
    PDF = "pdf"
    SVG = "svg"


class Against(enum.StrEnum):
    PAPER = "paper"


RESULTS = "A study or its .tar.xz, a sweep of DomainBed's, or a results.jsonl."


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help=f"{RESULTS} Several must be of the same data."),
    ],
    select: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RULES",
            help="How to choose models, if not as the study does. `datjax list` has the rules, and "
            "several stand side by side.",
        ),
    ] = None,
    ddof: Annotated[
        int | None,
        typer.Option(
            metavar="0|1",
            help="The standard error's σ divides by trials − ddof. Default: 1; for a preset, 0.",
        ),
    ] = None,
    format: Annotated[
        ReportFormat | None,
        typer.Option(case_sensitive=False, help="By default a table, or as --out's suffix says."),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="ALGORITHM", help="Add paired differences from this algorithm."),
    ] = None,
    against: Annotated[
        Against | None,
        typer.Option(case_sensitive=False, help="Add the published figures, and all departures."),
    ] = None,
    rows: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Show only these rows, in this order."),
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="ROW=NAME", help="Show a row under another name. Repeat for more."),
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="KEY", help="LaTeX's label for the first table.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report here.")] = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the figures here.")
    ] = None,
    figure_format: Annotated[
        FigureFormat | None, typer.Option(case_sensitive=False, help="By default PNG.")
    ] = None,
    settings: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write here a file that reruns each chosen model."),
    ] = None,
    predictions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each held-out row's prediction here, as CSV."),
    ] = None,
) -> None:
    """Show each algorithm's score on each held-out domain."""
    from datjax import Study

    text = Study(*folders).report(
        format,
        select=select,
        baseline=baseline,
        against=against,
        rows=rows or None,
        rename=rename,
        label=label,
        ddof=ddof,
        out=out,
        figures=figures,
        figure_format=figure_format,
        settings=settings,
        predictions=predictions,
    )
    if not out:
        print_report(text)


def print_report(text: str) -> None:
    # As UTF-8, and with the line ends that it has, unless the stream takes only text.
    typer.echo(text.encode() if hasattr(sys.stdout, "buffer") else text, nl=False)
