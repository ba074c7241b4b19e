"""`datjax identities`: the paper's identities, checked on small random networks."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from datjax.cli.flags import Format

if TYPE_CHECKING:
    from datjax.identities import Check, Linearization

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


def identities(
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="How to print the results.")
    ] = Format.TABLE,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the networks and their data.")] = 0,
) -> None:
    """Check the paper's Proposition 1, Remark 1 and linearised losses numerically."""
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
    console.print("For your own model: print(datjax.identities.check(f, x, y))")


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, collapse_padding=True)


def _figures(*values: float) -> list[str]:
    return [f"{value:.1e}" for value in values]
