"""`datjax score`: how well a trained model does on labelled data."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing, flags
from datjax.cli.predict import RowsFormat
from datjax.cli.report import print_report
from datjax.data.options import LABELLING
from datjax.errors import UserError
from datjax.support.names import choose

log = logging.getLogger(__name__)


@flags.taking(
    choosing.CHOICE,
    flags.SAVING,
    flags.FILES,
    flags.of_data(*LABELLING, "positive"),
    flags.MANIFEST,
)
def score(
    context: typer.Context,
    location: choosing.Location,
    labelled: Annotated[
        Path, typer.Argument(metavar="DATA", help="A table, manifest, folder of images or .npz.")
    ],
    format: Annotated[
        RowsFormat, typer.Option(case_sensitive=False, help="CSV has only the scores by domain.")
    ] = RowsFormat.TABLE,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the mistakes and risks: .png, .pdf or .svg."),
    ] = None,
    trust: choosing.Trust = False,
) -> None:
    """Score a trained model on labelled data, by domain, class and confidence."""
    from datjax.api.model import read_examples, score_examples
    from datjax.reporting import scorecard
    from datjax.reporting.outputs import output_file, write_file
    from datjax.support.files import user_path

    if plot:
        suffix = choose(plot.suffix, (".png", ".pdf", ".svg"), "suffix of --plot")
        if (plot := user_path(plot)).is_dir():
            raise UserError(f"--plot needs a file's name, and {plot} is a folder.")
        output_file(plot, "figure")
    options = flags.data_options(context)
    model = choosing.open_model(context, location, trust)
    scored = score_examples(model, read_examples(model, labelled, options), options.positive)

    render = {"table": scorecard.as_table, "csv": scorecard.as_csv, "json": scorecard.as_json}
    print_report(render[format](scored))
    if plot:
        from datjax.reporting.scorecard_figure import picture

        write_file(plot, picture(scored, suffix[1:]), "figure")
        log.info("Wrote %s.", plot)
