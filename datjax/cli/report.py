"""`datjax report`: a study's scores, with what a reviewer needs in order to trust them."""

import enum
import io
import typing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from datjax.cli.outputs import output_file, write_file
from datjax.errors import UserError, choose
from datjax.files import user_path

if TYPE_CHECKING:
    from datjax.reporting.figures import Picture
    from datjax.reporting.report import Report


class Format(enum.StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"
    LATEX = "latex"
    HTML = "html"


class Against(enum.StrEnum):
    PAPER = "paper"


SUFFIXES = {
    ".txt": Format.TABLE,
    ".json": Format.JSON,
    ".csv": Format.CSV,
    ".md": Format.MARKDOWN,
    ".tex": Format.LATEX,
    ".html": Format.HTML,
}

Results = Annotated[
    Path,
    typer.Argument(
        metavar="DIR", help="A study or its .tar.xz, a sweep of DomainBed's, or a results.jsonl."
    ),
]


def report(
    folder: Results,
    select: Annotated[
        str | None,
        typer.Option(
            metavar="RULE",
            help="How to choose models: training-domain, leave-one-out, oracle, ood-validation or "
            "last. By default, as the study does.",
        ),
    ] = None,
    ddof: Annotated[
        int, typer.Option(min=0, max=1, help="The standard error's σ divides by trials − ddof.")
    ] = 0,
    format: Annotated[
        Format | None,
        typer.Option(case_sensitive=False, help="By default a table, or as --out's suffix says."),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="ALGORITHM", help="Add paired differences from this algorithm."),
    ] = None,
    against: Annotated[
        Against | None, typer.Option(case_sensitive=False, help="Add the published figures.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report here.")] = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the figures here, as PNG files.")
    ] = None,
    settings: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write here a file that reruns each chosen model."),
    ] = None,
) -> None:
    """Show each algorithm's score on each held-out domain."""
    from datjax.reporting.report import make_report
    from datjax.study.domainbed import read_results
    from datjax.study.spec import Rule

    rule = select and choose(select, typing.get_args(Rule), "rule")
    out, figures, settings = (path and user_path(path) for path in (out, figures, settings))
    study = read_results(user_path(folder))
    made = make_report(study, typing.cast(Rule | None, rule), ddof, baseline, bool(against))
    _check_targets(made, out, figures, settings)
    suffix = out.suffix if out and out.suffix else ".txt"
    format = format or SUFFIXES[choose(suffix, SUFFIXES, "suffix of --out")]

    pictures = []
    if figures or format == Format.HTML:
        from datjax.reporting import figures as drawing

        pictures = drawing.pictures(made)
    if settings:
        _write_settings(made, settings)
    if figures:
        _write_figures(pictures, figures)
    if out:
        write_file(out, _render(made, format, pictures).encode())
        typer.echo(f"Wrote {out}.", err=True)
    elif format == Format.TABLE:
        _print(made)
    else:
        typer.echo(_render(made, format, pictures).encode(), nl=False)


def _print(made: "Report", file: typing.TextIO | None = None) -> None:
    from datjax.reporting.tables import summary_tables
    from datjax.reporting.terminal import print_tables

    print_tables(summary_tables(made), file)


def _render(made: "Report", format: Format, pictures: list["Picture"]) -> str:
    if format == Format.TABLE:
        _print(made, text := io.StringIO())
        return text.getvalue()
    if format in (Format.JSON, Format.CSV):
        from datjax.reporting.serialise import as_csv, as_json

        return as_json(made) if format == Format.JSON else as_csv(made)

    from datjax.reporting.markup import as_html, as_latex, as_markdown
    from datjax.reporting.tables import detail_tables, summary_tables

    tables = summary_tables(made)
    if format == Format.HTML:
        pngs = {picture.about: picture.png for picture in pictures}
        return as_html(made.study.folder.resolve().name, tables, pngs, detail_tables(made))
    return as_latex(tables) if format == Format.LATEX else as_markdown(tables)


def _check_targets(
    made: "Report", out: Path | None, figures: Path | None, settings: Path | None
) -> None:
    from datjax.study import archives
    from datjax.study.spec import FILE_NAME

    source = made.study.folder
    if out and output_file(out).resolve() == source.resolve():
        raise UserError(f"A report in {out} would take the place of results. Use another --out.")
    for flag, target in {"--figures": figures, "--settings": settings}.items():
        if target and target.is_file():
            raise UserError(f"{flag} needs a folder, and {target} is a file.")
    if settings and not archives.exists(source / FILE_NAME):
        raise UserError(
            "Only a study of datjax can be rerun from --settings. `--format json` lists the "
            "settings that were chosen in these records."
        )


def _write_figures(pictures: list["Picture"], folder: Path) -> None:
    for picture in pictures:
        write_file(folder / picture.name, picture.png)
    typer.echo(f"Wrote the figures to {folder}: {len(pictures)} in all.", err=True)


def _write_settings(made: "Report", folder: Path) -> None:
    import tomli_w

    from datjax.study.planning.rerun import rerun_config

    folder.mkdir(parents=True, exist_ok=True)
    chosen = list(made.chosen())
    for board, _, one in chosen:
        config = rerun_config(made.study, one.result, board.rule)
        write_file(folder / f"{one.result.run.name}.toml", tomli_w.dumps(config).encode())
    typer.echo(f"Wrote the chosen settings to {folder}: {len(chosen)} in all.", err=True)
