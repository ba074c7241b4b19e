"""What the commands on a trained model share: which model they use."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from datjax.cli import flags
from datjax.study.options import Wanted
from datjax.support.declarations import declared_options

if TYPE_CHECKING:
    from datjax.api.model import Model
    from datjax.study.opening_models import OpenedModel

log = logging.getLogger(__name__)


Location = Annotated[
    Path, typer.Argument(metavar="DIR", help="A study, a run's folder or a model's file.")
]
Trust = Annotated[bool, typer.Option("--trust", help="Run any Python code that the model holds.")]
CHOICE = declared_options(Wanted)


def find(context: typer.Context, location: Path, trust: bool) -> "OpenedModel":
    """Return the model that the command's flags choose, and say which it is."""
    from datjax.reporting.document import printable
    from datjax.study.opening_models import open_models

    (opened,) = open_models(location, Wanted(**flags.passed(context, CHOICE)), trust)
    log.info("%s", printable(f"Using {opened.model}: {opened.file}"))
    return opened


def open_model(context: typer.Context, location: Path, trust: bool) -> "Model":
    """Return that model as Python's callers have it."""
    from datjax.api.model import Model

    return Model(find(context, location, trust).model)
