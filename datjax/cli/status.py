"""`datjax status`: which of a study's runs are done, running or in trouble, and the time left."""

import json
from pathlib import Path
from typing import Annotated

import typer

from datjax.cli.flags import Format
from datjax.cli.report import RESULTS


def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help=RESULTS)],
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="How to print the results.")
    ] = Format.TABLE,
) -> None:
    """Show how far a study has come, the time left, and any run that has stalled."""
    from datjax import Study
    from datjax.reporting.status import status_data, status_table
    from datjax.reporting.terminal import as_text
    from datjax.study.results.damage import with_models_checked

    study = with_models_checked(Study(folder)._stored)
    if format == Format.JSON:
        typer.echo(json.dumps(status_data(study), indent=2))
    else:
        print(as_text([status_table(study)], styled=True), end="")
