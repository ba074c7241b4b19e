"""`datjax adapt`: a trained model, fitted to unlabelled data of a new domain."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from datjax.cli import choosing, flags
from datjax.errors import UserError

if TYPE_CHECKING:
    import numpy as np

    from datjax.inference.saved import SavedModel

log = logging.getLogger(__name__)

Shares = Annotated[
    flags.Texts,
    flags.flag("Adapting", "The classes' shares there, if they differ from training.", "CLASS=N"),
]
Force = Annotated[
    bool, flags.flag("Adapting", "Adapt even where the guard would decline.", None, "--force")
]


@flags.taking(choosing.CHOICE, flags.SAVING, flags.FILES, flags.MANIFEST)
def adapt(
    context: typer.Context,
    location: choosing.Location,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Of one new domain. No label is read.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The adapted model.")],
    method: Annotated[
        flags.Text,
        flags.flag(
            "Adapting", "Default: infomax, or centre if trained for it.", "infomax|centre|prior"
        ),
    ] = None,
    shares: Shares = None,
    force: Force = False,
    trust: choosing.Trust = False,
) -> None:
    """Fit a trained model to unlabelled data of a new domain."""
    from datjax.api.model import Model
    from datjax.reporting.outputs import model_file

    out, options = model_file(out, location), flags.data_options(context)
    (model,) = choosing.open_models(context, location, trust)
    raw = model.spec.preprocessing.read(inputs, options, log.warning).raw
    Model(adapted(model, raw, inputs, method, shares, force)).save(out)
    typer.echo(out)


def adapted(
    model: "SavedModel",
    raw: "np.ndarray",
    inputs: Sequence[str],
    method: str | None,
    shares: Sequence[str] | None,
    force: bool,
) -> "SavedModel":
    """Says what it did."""
    from datjax.inference.adapting import Request, adapt
    from datjax.phrases import some

    named = {}
    # A comma ends a pair only after its number, since a class may be called 0,5.
    pairs = (p for given in shares or () for p in re.findall(r".*?=[^,=]*(?:,|$)|.+", given))
    for pair in (pair.removesuffix(",").strip() for pair in pairs if pair.strip(", ")):
        name, equals, share = pair.rpartition("=")
        if not equals:
            raise UserError(f"--shares takes CLASS=N, such as ill=1,well=9, not {pair!r}.")
        named[name.strip()] = share
    source = some([Path(path).name for path in inputs])
    outcome = adapt(model, raw, Request(method, named or None, force, source))
    log.log(logging.WARNING if outcome.declined else logging.INFO, "%s", outcome)
    return outcome.model
