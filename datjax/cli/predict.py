"""`datjax predict`: classes and probabilities, or quantities, for new images, tables or arrays."""

import enum
import logging
import sys
from typing import Annotated

import typer

from datjax.cli import choosing, flags
from datjax.cli.adapt import Force, Shares, adapted
from datjax.errors import UserError

log = logging.getLogger(__name__)


class Format(enum.StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


@flags.taking(choosing.CHOICE, flags.SAVING, flags.FILES, flags.MANIFEST)
def predict(
    context: typer.Context,
    location: choosing.Location,
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Images, sounds, folders, tables or arrays."),
    ],
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="CSV and JSON give every probability.")
    ] = Format.TABLE,
    id_: Annotated[
        flags.Text,
        typer.Option(
            "--id", metavar="COLUMN", help="Of a table or manifest, to print with each row."
        ),
    ] = None,
    adapt: Annotated[
        flags.Text,
        flags.flag(
            "Adapting", "First adapt to these inputs, of one domain.", "infomax|centre|prior"
        ),
    ] = None,
    shares: Shares = None,
    force: Force = False,
    trust: choosing.Trust = False,
) -> None:
    """Label new data with a trained model."""
    from datjax.cli.identifiers import read_identifiers
    from datjax.inference.prediction import watched_predictions
    from datjax.reporting.predictions import (
        ClassColumns,
        Predictions,
        TargetColumns,
        as_csv,
        as_json,
        as_table,
    )

    adapting = adapt is not None and adapt.lower() != "none"
    if (shares or force) and not adapting:
        raise UserError("--shares and --force need --adapt.")
    options = flags.data_options(context)
    (model,) = choosing.open_models(context, location, trust)
    form = model.spec.preprocessing
    ids = None if id_ is None else read_identifiers(inputs, id_, form, options)
    names, raw = form.read(inputs, options, log.warning)
    if adapting:
        model = adapted(model, raw, inputs, adapt, shares, force)
    found = watched_predictions(model, raw, log.warning)

    render = {Format.TABLE: as_table, Format.CSV: as_csv, Format.JSON: as_json}[format]
    targets = model.spec.quantities
    columns = (
        TargetColumns(targets.names, targets.std) if targets else ClassColumns(model.spec.classes)
    )
    own = (ids.column, ids.of(names)) if ids else ()
    lines = render(Predictions(model.origin, columns, names, found, *own))
    # UTF-8 whatever the locale; a file's name keeps its bytes even where they are no text.
    sys.stdout.buffer.writelines(line.encode(errors="surrogateescape") for line in lines)
    sys.stdout.buffer.flush()
