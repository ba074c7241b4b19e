"""`datjax predict`: classes and probabilities, or quantities, for new images, tables or arrays."""

import enum
import sys
from typing import Annotated

import typer

from datjax.cli import choosing, flags
from datjax.cli.adapt import Force, Shares, read_shares
from datjax.errors import UserError
from datjax.support.messages import warn


class RowsFormat(enum.StrEnum):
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
        RowsFormat, typer.Option(case_sensitive=False, help="CSV and JSON give every probability.")
    ] = RowsFormat.TABLE,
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
    from datjax.api.model import Model, outputs_of, read_inputs
    from datjax.cli.identifiers import read_identifiers
    from datjax.reporting.predictions import (
        ClassColumns,
        Predictions,
        TargetColumns,
        as_csv,
        as_json,
        as_table,
        quoting_note,
    )

    adapting = adapt is not None and adapt.lower() != "none"
    if (shares or force) and not adapting:
        raise UserError("--shares and --force need --adapt.")
    options = flags.data_options(context)
    saved = choosing.find(context, location, trust).model
    model, form = Model(saved), saved.spec.preprocessing
    ids = None if id_ is None else read_identifiers(inputs, id_, form, options)
    rows = read_inputs(model, inputs, options)
    if adapting:
        model = model.adapt(rows, adapt, shares=read_shares(shares), force=force)
    spec, outputs = model._saved.spec, outputs_of(model, rows)
    columns = TargetColumns(spec, outputs) if spec.quantities else ClassColumns(spec, outputs)
    render = {RowsFormat.TABLE: as_table, RowsFormat.CSV: as_csv, RowsFormat.JSON: as_json}[format]
    origin = saved.origin | ({"adapted": model.adaptation} if model.adaptation else {})
    own = (ids.column, ids.of(rows.names)) if ids else ()
    predictions = Predictions(origin, columns, rows.names, *own)
    if format == RowsFormat.CSV and (note := quoting_note(predictions)):
        warn(note)
    lines = render(predictions)
    # UTF-8 whatever the locale; a file's name keeps its bytes even where they are no text.
    sys.stdout.buffer.writelines(line.encode(errors="surrogateescape") for line in lines)
    sys.stdout.buffer.flush()
