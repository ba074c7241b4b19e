"""`datjax adapt`: a trained model, fitted to unlabelled data of a new domain."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing, flags
from datjax.errors import UserError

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
    from datjax.api.model import read_inputs
    from datjax.reporting.outputs import model_file

    out, options = model_file(out, location), flags.data_options(context)
    model = choosing.open_model(context, location, trust)
    rows = read_inputs(model, inputs, options)
    model.adapt(rows, method, shares=read_shares(shares), force=force).save(out)
    typer.echo(out)


def read_shares(texts: Sequence[str] | None) -> dict[str, str] | None:
    """Return the pairs CLASS=N of `--shares` by class."""
    shares = {}
    # A comma ends a pair only after its number, since a class may be called 0,5.
    pairs = (pair for text in texts or () for pair in re.findall(r".*?=[^,=]*(?:,|$)|.+", text))
    for pair in (pair.removesuffix(",").strip() for pair in pairs if pair.strip(", ")):
        name, equals, share = pair.rpartition("=")
        if not equals:
            raise UserError(f"--shares takes CLASS=N, such as ill=1,well=9, not {pair!r}.")
        shares[name.strip()] = share
    return shares or None
