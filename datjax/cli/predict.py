"""`datjax predict`: classes and probabilities for new images, tables or arrays."""

import enum
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from datjax.cli import choosing

__all__: list[str] = []

log = logging.getLogger(__name__)


class Format(enum.StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


def _reading(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel="The inputs", show_default=False
    )


def predict(
    context: typer.Context,
    location: choosing.Location,
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Images, folders, manifests, tables or arrays."),
    ],
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="CSV and JSON give every probability.")
    ] = Format.TABLE,
    trust: choosing.Trust = False,
    algorithm: choosing.Algorithm = None,
    test_domain: choosing.TestDomain = None,
    train_domain: choosing.TrainDomain = None,
    trial: choosing.Trial = None,
    data: choosing.Data = None,
    path_column: Annotated[str | None, _reading("A manifest's image files.", "COLUMN")] = None,
    encoding: Annotated[str | None, _reading("Default: UTF-8.", "NAME")] = None,
    separator: Annotated[str | None, _reading("One character, or tab.", "CHAR")] = None,
    decimal: Annotated[str | None, _reading("The decimal mark.", ".|,")] = None,
    skip_rows: Annotated[int, _reading("Lines above the header.", "N")] = 0,
    sheet: Annotated[str | None, _reading("Of a workbook.", "NAME|N")] = None,
    skip_corrupt: Annotated[
        bool, _reading("Leave out images that cannot be read.", None, "--skip-corrupt")
    ] = False,
    cache_dir: Annotated[Path | None, _reading("For decoded images.", "DIR")] = None,
) -> None:
    """Label new data with a trained model."""
    from datjax.analysis.predictions import Predictions, as_csv, as_json, as_table
    from datjax.data.options import DataOptions
    from datjax.study.progress import counting
    from datjax.training.prediction import batch_caveat, probabilities

    options = DataOptions(
        cache_dir=cache_dir,
        skip_corrupt=skip_corrupt,
        path_column=path_column,
        encoding=encoding,
        separator=separator,
        decimal=decimal,
        skip_rows=skip_rows,
        sheet=sheet,
    )
    (model,) = choosing.open_models(context, location, trust)
    names, raw = model.card.preprocessing.read(inputs, options, log.warning)
    if caveat := batch_caveat(model):
        log.warning(caveat)
    with counting("Predicting", len(raw)) as on_rows:
        shares = probabilities(model, raw, on_rows)

    render = {Format.TABLE: as_table, Format.CSV: as_csv, Format.JSON: as_json}[format]
    lines = render(Predictions(model.origin, model.card.classes, names, shares))
    # UTF-8 whatever the locale; a file's name keeps its bytes even where they are no text.
    sys.stdout.buffer.writelines(line.encode(errors="surrogateescape") for line in lines)
    sys.stdout.buffer.flush()
