"""A report in each of its formats, and the files that go with it."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from datjax.errors import UserError, choose
from datjax.reporting import serialise, terminal
from datjax.reporting.outputs import output_file, write_file
from datjax.reporting.report import Report
from datjax.reporting.tables import detail_tables, summary_tables
from datjax.study import archives
from datjax.study.planning.rerun import rerun_config
from datjax.study.spec import FILE_NAME
from datjax.terms import in_shell, option

if TYPE_CHECKING:
    from datjax.reporting.figures import Picture

log = logging.getLogger(__name__)
SUFFIXES = {
    ".txt": "table",
    ".json": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".tex": "latex",
    ".html": "html",
}


def write_report(
    report: Report,
    format: str | None,
    out: Path | None,
    figures: Path | None,
    settings: Path | None,
) -> str:
    """Returns the text, and writes to those of the targets that are given."""
    _check_targets(report, out, figures, settings)
    suffix = out.suffix if out and out.suffix else ".txt"
    format = format or SUFFIXES[choose(suffix, SUFFIXES, "suffix of --out")]
    format = choose(format, SUFFIXES.values(), "format")
    pictures = functools.cache(lambda: _draw(report))
    if settings:
        _write_settings(report, settings)
    if figures:
        for picture in pictures():
            write_file(figures / picture.name, picture.png)
        log.info("Wrote the figures to %s: %d in all.", figures, len(pictures()))
    text = render(report, format, pictures, styled=in_shell() and not out)
    if out:
        write_file(out, text.encode())
        log.info("Wrote %s.", out)
    return text


def render(
    report: Report,
    format: str,
    pictures: Callable[[], list["Picture"]] = list,
    styled: bool = False,
) -> str:
    """`styled` is for standard output, and has colours if that is a terminal."""
    if format in ("json", "csv"):
        return serialise.as_json(report) if format == "json" else serialise.as_csv(report)
    tables = summary_tables(report)
    if format == "table":
        return terminal.as_text(tables, styled)

    from datjax.reporting import markup

    if format == "html":
        pngs = {picture.about: picture.png for picture in pictures()}
        title = " and ".join(folder.resolve().name for folder in report.study.folders)
        return markup.as_html(title, tables, pngs, detail_tables(report))
    plain = {"markdown": markup.as_markdown, "latex": markup.as_latex, "notebook": markup.as_cell}
    return plain[format](tables)


def _draw(report: Report) -> list["Picture"]:
    from datjax.reporting.figures import pictures

    return pictures(report)


def _check_targets(
    report: Report, out: Path | None, figures: Path | None, settings: Path | None
) -> None:
    sources = report.study.folders
    if out:
        output_file(out)
    for flag, target in {"--figures": figures, "--settings": settings}.items():
        if target and target.is_file():
            raise UserError(f"{flag} needs a folder, and {target} is a file.")
    if settings and not all(archives.exists(source / FILE_NAME) for source in sources):
        raise UserError(
            f"Only a study of datjax can be rerun from --settings. {option('format', 'json')} "
            "lists the settings that were chosen in these records."
        )


def _write_settings(report: Report, folder: Path) -> None:
    import tomli_w

    method = report.study.spec.method
    chosen = [(board, one) for board, one in report.chosen() if not method(one.result.run).derived]
    for board, one in chosen:
        config = rerun_config(report.study, one.result, board.rule)
        write_file(folder / f"{one.result.run.name}.toml", tomli_w.dumps(config).encode())
    log.info("Wrote the chosen settings to %s: %d in all.", folder, len(chosen))
