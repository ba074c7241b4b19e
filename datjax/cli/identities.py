"""`datjax identities`: the paper's identities, on small random networks or a trained model."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from datjax.cli import choosing, flags
from datjax.cli.flags import Format
from datjax.errors import UserError

if TYPE_CHECKING:
    from datjax.identities import Check, Linearization

log = logging.getLogger(__name__)

PRINTED = """\
Relative residuals in float64, on random 6-8-8-k networks (seed {seed}).
Below 1e-10 is rounding. J is ∂f/∂x, and e(z) is -∂ℓ/∂z.

[bold]As printed in the paper[/], with L = e(J·x)ᵀJ
  Proposition 1   IRM = (mean L·x)²  and  DAT = ‖mean L‖
  Remark 1        LDAT² = ε²·IRM, for each example"""

CORRECTED = """\
[bold]Corrected, for every network[/], with r = f(x) - J·x, e = e(f(x)) and L = eᵀJ
  Proposition 1   IRM = (mean (L·x + e·r))²  and  DAT = ‖mean L‖
  Remark 1        LDAT² = ε²·(±√IRM - e·r)², with the sign of e·f(x)"""

LINEARIZED = """\
[bold]The linearised losses[/] (Eq 7, 8, 10), on the last network
  Error of risk + ε·penalty against the inner maximum. Slope 2: it falls as ε²."""

HEADINGS = ("Network", "Logits", "Prop 1 IRM", "Prop 1 DAT", "Remark 1")


@flags.taking(choosing.CHOICE, flags.SAVING, flags.of_data("path_column"), flags.FILES)
def identities(
    context: typer.Context,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT...",
            help="For --model, one for each domain. Default: the data that it trained on.",
            show_default=False,
        ),
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Check a model of this study, run's folder or file."),
    ] = None,
    examples: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Of each domain. Default: 2 to 64, by their size."),
    ] = None,
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="How to print the results.")
    ] = Format.TABLE,
    seed: Annotated[
        int, typer.Option(min=0, help="Seed of the random networks, or of the choice of examples.")
    ] = 0,
    trust: choosing.Trust = False,
) -> None:
    """Check the paper's Proposition 1 and Remark 1, on random networks or a trained model."""
    if model is None:
        for_a_model = context.params.keys() - {"format", "seed", "trust"}
        if unused := [name for name in for_a_model if context.params[name] not in (None, (), [])]:
            what = "INPUT" if inputs else f"--{min(unused).replace('_', '-')}"
            raise UserError(f"{what} is for a trained model. Name one with --model DIR.")
        _demonstrate(seed, format)
        return
    from datjax.api import proposition
    from datjax.study.opening_models import training_data

    options = flags.data_options(context)
    opened = choosing.find(context, model, trust)
    if inputs:
        sample = proposition.from_files(opened.model, inputs, options, log.warning, examples, seed)
    else:
        sample = proposition.from_data(
            opened.model, *training_data(opened, options.cache_dir), examples, seed
        )
    log.info("Checking on %s.", sample)
    result = proposition.check_sample(opened.model, sample)
    about = {"model": opened.model.origin, "seed": seed, **sample.summary}
    as_json = json.dumps(about | dataclasses.asdict(result), indent=2)
    typer.echo(result if format == Format.TABLE else as_json)


def _demonstrate(seed: int, format: Format) -> None:
    """Check the identities on small random networks, and print the results."""
    from datjax.identities import demonstration

    checks, linearizations = demonstration(seed)
    if format == Format.TABLE:
        _print_tables(seed, checks, linearizations)
        return
    results = {
        "seed": seed,
        "checks": [
            {"network": network, "logits": logits, **dataclasses.asdict(check)}
            for (network, logits), check in checks.items()
        ],
        "linearizations": {name: dataclasses.asdict(fit) for name, fit in linearizations.items()},
    }
    typer.echo(json.dumps(results, indent=2))


def _print_tables(
    seed: int, checks: dict[tuple[str, int], "Check"], linearizations: dict[str, "Linearization"]
) -> None:
    from datjax.identities import EXPLANATIONS

    printed, corrected = _table(*HEADINGS, "Verdict"), _table(*HEADINGS, "‖r‖/‖f‖")
    for (network, logits), check in checks.items():
        verdict = f"[red]fails: {check.cause}" if check.cause else "[green]holds"
        printed.add_row(
            network, str(logits), *_figures(*dataclasses.astuple(check.printed)), verdict
        )
        figures = _figures(*dataclasses.astuple(check.corrected), check.remainder)
        corrected.add_row(network, str(logits), *figures)

    linearized = _table("Loss", *(f"ε = {eps:g}" for eps in linearizations["dat"].eps), "Slope")
    for name, fit in linearizations.items():
        slope = f"{fit.slope:.2f}" + ("" if fit.converged else " (not converged)")
        linearized.add_row(name.upper(), *_figures(*fit.errors), slope)

    console = Console(highlight=False)
    console.print(PRINTED.format(seed=seed), printed)
    for cause in dict.fromkeys(check.cause for check in checks.values() if check.cause):
        console.print(f"  {cause}: {EXPLANATIONS[cause]}")
    console.print("", CORRECTED, corrected, LINEARIZED, linearized, sep="\n")
    console.print("For a trained model: datjax identities --model DIR")


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, collapse_padding=True)


def _figures(*values: float) -> list[str]:
    return [f"{value:.1e}" for value in values]
