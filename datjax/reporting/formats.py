"""A report in each of its formats, and the files that go with it."""

import functools
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from datjax.errors import UserError
from datjax.reporting import serialise, terminal
from datjax.reporting.details import detail_tables
from datjax.reporting.outputs import output_file, write_file
from datjax.reporting.report import Report
from datjax.reporting.tables import summary_tables
from datjax.study.planning.rerun import rerun_config
from datjax.study.store import archives
from datjax.study.store.spec import FILE_NAME
from datjax.support.messages import in_shell, option
from datjax.support.names import choose
from datjax.support.signatures import STUDY_FILE_COMMENT

if TYPE_CHECKING:
    from datjax.reporting.figures import FigureFile

log = logging.getLogger(__name__)
SUFFIXES = {
    ".txt": "table",
    ".json": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".tex": "latex",
    ".html": "html",
}
FIGURE_FORMATS = ("png", "pdf", "svg")


class Destinations(NamedTuple):
    """Where a report and the files that go with it are written. None writes nothing."""

    out: Path | None
    figures: Path | None
    settings: Path | None
    predictions: Path | None


def write_report(
    report: Report,
    format: str | None,
    destinations: Destinations,
    figure_format: str | None = None,
    label: str | None = None,
) -> str:
    """Return the report's text, and write it and its files wherever `destinations` say."""
    out, figures, settings, predictions = destinations
    _check_destinations(report, destinations)
    suffix = out.suffix if out and out.suffix else ".txt"
    format = format or SUFFIXES[choose(suffix, SUFFIXES, "suffix of --out")]
    format = choose(format, SUFFIXES.values(), "format")
    if figure_format and not figures:
        raise UserError("--figure-format needs a folder for the figures. Add --figures DIR.")
    figure_format = choose(figure_format or "png", FIGURE_FORMATS, "format of figures")
    if label is not None:
        _check_label(label, format)
    pictures = functools.cache(functools.partial(_draw, report))
    if predictions:
        _write_predictions(report, predictions)
    if settings:
        _write_settings(report, settings)
    if figures:
        for picture in pictures(figure_format):
            write_file(figures / picture.name, picture.content, "figure")
        log.info("Wrote the figures to %s: %d in all.", figures, len(pictures(figure_format)))
    text = render(report, format, lambda: pictures("png"), in_shell() and not out, label)
    if out:
        write_file(out, text.encode(), "report")
        log.info("Wrote %s.", out)
    return text


def render(
    report: Report,
    format: str,
    pictures: Callable[[], list["FigureFile"]] = list,
    styled: bool = False,
    label: str | None = None,
) -> str:
    """Return the report's text. `styled` is for standard output, and gives a terminal colours."""
    if format in ("json", "csv"):
        return serialise.as_json(report) if format == "json" else serialise.as_csv(report)
    tables = summary_tables(report)
    if format == "table":
        return terminal.as_text(tables, styled)

    from datjax.reporting import markup

    if format == "html":
        pngs = {picture.about: picture.content for picture in pictures()}
        title = " and ".join(folder.resolve().name for folder in report.study.folders)
        return markup.as_html(title, tables, pngs, detail_tables(report))
    if format == "latex":
        return markup.as_latex(tables, label)
    return markup.as_markdown(tables) if format == "markdown" else markup.as_cell(tables)


def _draw(report: Report, format: str) -> list["FigureFile"]:
    from datjax.reporting.figures import pictures

    return pictures(report, format)


def _check_label(label: str, format: str) -> None:
    if format != "latex":
        raise UserError(f"--label names a LaTeX table, so it needs {option('format', 'latex')}.")
    if not re.fullmatch(r"[A-Za-z0-9:._/+-]+", str(label)):
        raise UserError(
            f"--label takes letters, digits and any of : . _ / + -, as in tab:pacs, not {label!r}."
        )


def _check_destinations(report: Report, destinations: Destinations) -> None:
    """Refuse a place that cannot take its output, before anything is written."""
    out, figures, settings, predictions = destinations
    sources = report.study.folders
    if out:
        output_file(out, "report")
    if predictions:
        if predictions.suffix.lower() != ".csv":
            raise UserError(f"--predictions writes CSV. Name it like {predictions.stem}.csv.")
        if out and out.resolve() == predictions.resolve():
            raise UserError("--predictions and --out name the same file. Give each its own.")
        output_file(predictions, "table of predictions")
    for flag, target in {"--figures": figures, "--settings": settings}.items():
        if target and target.is_file():
            raise UserError(f"{flag} needs a folder, and {target} is a file.")
    if settings and report.has_several_rules:
        raise UserError("--settings writes the choices of one rule. Give only one to --select.")
    if settings and not all(archives.exists(source / FILE_NAME) for source in sources):
        raise UserError(
            f"Only a study of datjax can be rerun from --settings. {option('format', 'json')} "
            "lists the settings that were chosen in these records."
        )


def _write_predictions(report: Report, file: Path) -> None:
    from datjax.reporting.held_out_rows import as_csv

    write_file(file, as_csv(report).encode(errors="surrogateescape"), "table of predictions")
    log.info("Wrote %s.", file)


def _write_settings(report: Report, folder: Path) -> None:
    """Write a study file that reruns each chosen model."""
    import tomli_w

    method = report.study.spec.method
    trained = [
        (board, chosen)
        for board, _, chosen in report.chosen()
        if not method(chosen.result.run).derived
    ]
    for board, chosen in trained:
        config = rerun_config(report.study, chosen.result, board.rule)
        lines = [STUDY_FILE_COMMENT]
        if method(chosen.result.run).code:
            lines.append("# It runs Python code of the study's, and so needs --trust.")
        text = "\n".join([*lines, tomli_w.dumps(config)])
        write_file(folder / f"{chosen.result.run.name}.toml", text.encode(), "study file")
    log.info("Wrote the chosen settings to %s: %d in all.", folder, len(trained))
