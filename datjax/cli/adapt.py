"""`datjax adapt`: a trained model, fitted to data of a new domain, with a few labels or none."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing, flags
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list

DECLINED = 3  # the exit status, since 1 is a failure and 2 a mistake

Shares = Annotated[
    flags.Texts,
    flags.flag("Adapting", "The classes' shares there, if they differ from training.", "CLASS=N"),
]
Force = Annotated[
    bool, flags.flag("Adapting", "Adapt even where the guard would decline.", None, "--force")
]


@flags.taking(choosing.CHOICE, flags.SAVING, flags.FILES, flags.of_data("negative"), flags.MANIFEST)
def adapt(
    context: typer.Context,
    location: choosing.Location,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Of one new domain.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The adapted model.")],
    label: Annotated[
        flags.Text,
        flags.flag("Adapting", "The column of labels. Empty cells are unlabelled rows.", "COLUMN"),
    ] = None,
    unlabelled: Annotated[
        flags.Texts, flags.flag("Adapting", "Further inputs, beside labelled ones.", "INPUT")
    ] = None,
    method: Annotated[
        flags.Text,
        flags.flag(
            "Adapting",
            "Default: labels with --label; else infomax, or centre if trained for it. labels also "
            "reads folders of classes, and an .npz file's y.",
            "labels|infomax|centre|prior",
        ),
    ] = None,
    shares: Shares = None,
    force: Force = False,
    trust: choosing.Trust = False,
) -> None:
    """Fit a trained model to a new domain, with a few labels or none.

    If it declines, it writes nothing and exits with status 3.
    """
    from datjax.api.model import Model, attempt_adapting, read_for_adapting, read_inputs
    from datjax.inference.adapting_recipe import METHODS, Recipe, method_name
    from datjax.reporting.outputs import model_file

    out, options = model_file(out, location), flags.data_options(context)
    has_labels = label is not None or bool(method and METHODS[method_name(method)].reads_labels)
    if (unlabelled or options.negative) and not has_labels:
        raise UserError("--unlabelled and --negative need --label COLUMN, or --method labels.")
    model = choosing.open_model(context, location, trust)
    if has_labels:
        raw, y, weights = read_for_adapting(model, inputs, unlabelled or [], options)
    else:
        raw, y, weights = read_inputs(model, inputs, options).raw, None, None
    source = abbreviate_list([Path(path).name for path in inputs])
    recipe = Recipe(method, read_shares(shares), force, source)
    attempt = attempt_adapting(model, raw, recipe, y, weights)
    if attempt.declined:
        typer.echo(f"{attempt} {out} was not written.", err=True)
        raise typer.Exit(DECLINED)
    Model(attempt.model).save(out)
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
