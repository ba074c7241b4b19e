"""What the commands on a trained model share: which model they use."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from datjax.inference.saved import SavedModel
    from datjax.study.opening import Found

log = logging.getLogger(__name__)


def _choice(text: str, metavar: str) -> Any:
    return typer.Option(
        help=text, metavar=metavar, rich_help_panel="Which of a study's models", show_default=False
    )


Location = Annotated[
    Path, typer.Argument(metavar="DIR", help="A study, a run's folder or a model's file.")
]
Algorithm = Annotated[str | None, _choice("The algorithm or variant.", "NAME")]
Algorithms = Annotated[str | None, _choice("Side by side. Default: all.", "NAMES")]
TestDomain = Annotated[str | None, _choice("The domain that it left out.", "NAME|none")]
TrainDomain = Annotated[str | None, _choice("The one domain that it trained on.", "NAME")]
Trial = Annotated[int | None, _choice("The trial.", "N")]
Data = Annotated[str | None, _choice("The data set.", "NAME")]
Trust = Annotated[bool, typer.Option("--trust", help="Run any Python code that the model holds.")]
CHOICE = {
    "algorithm": Algorithm,
    "test_domain": TestDomain,
    "train_domain": TrainDomain,
    "trial": Trial,
    "data": Data,
}


def find(
    context: typer.Context, location: Path, trust: bool, several: bool = False
) -> list["Found"]:
    """The models that the command's flags choose. Says which they are."""
    from datjax.reporting.document import printable
    from datjax.study import opening
    from datjax.study.finding import Wanted

    wanted = Wanted(*(context.params[name] for name in Wanted._fields))
    found = opening.open_models(location, wanted, trust, several)
    for model, file in found:
        log.info("%s", printable(f"Using {model}: {file}"))
    return found


def open_models(
    context: typer.Context, location: Path, trust: bool, several: bool = False
) -> list["SavedModel"]:
    return [found.model for found in find(context, location, trust, several)]
