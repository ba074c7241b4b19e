"""What the commands on a trained model share: which model they use."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from datjax.cli import flags
from datjax.declarations import declared_options
from datjax.study.options import Wanted

if TYPE_CHECKING:
    from datjax.inference.saved import SavedModel
    from datjax.study.opening import Found

log = logging.getLogger(__name__)


Location = Annotated[
    Path, typer.Argument(metavar="DIR", help="A study, a run's folder or a model's file.")
]
Trust = Annotated[bool, typer.Option("--trust", help="Run any Python code that the model holds.")]
CHOICE = declared_options(Wanted)


def find(
    context: typer.Context, location: Path, trust: bool, several: bool = False
) -> list["Found"]:
    """The models that the command's flags choose. Says which they are."""
    from datjax.reporting.document import printable
    from datjax.study import opening

    wanted = Wanted(**flags.said(context, CHOICE))
    found = opening.open_models(location, wanted, trust, several)
    for model, file in found:
        log.info("%s", printable(f"Using {model}: {file}"))
    return found


def open_models(
    context: typer.Context, location: Path, trust: bool, several: bool = False
) -> list["SavedModel"]:
    return [found.model for found in find(context, location, trust, several)]
