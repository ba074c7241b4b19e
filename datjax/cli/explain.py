"""`datjax explain`: where each algorithm's model looks, and what each domain's δ is."""

from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing, flags
from datjax.errors import UserError, choose


@flags.taking(flags.FILES)
def explain(
    context: typer.Context,
    location: choosing.Location,
    images: Annotated[
        list[str] | None,
        typer.Argument(metavar="IMAGE...", help="Files, folders or arrays.", show_default=False),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The figure: .png, .pdf or .svg.")
    ] = Path("explain.png"),
    label: Annotated[
        str | None,
        typer.Option("--class", metavar="NAME", help="Explain this class, not the predicted one."),
    ] = None,
    deltas: Annotated[
        bool, typer.Option("--deltas", help="Draw each training domain's perturbation.")
    ] = False,
    trust: choosing.Trust = False,
    algorithm: choosing.Algorithms = None,
    test_domain: choosing.TestDomain = None,
    train_domain: choosing.TrainDomain = None,
    trial: choosing.Trial = None,
    data: choosing.Data = None,
    path_column: flags.PathColumn = None,
) -> None:
    """Draw Grad-CAM maps of several algorithms side by side, or their perturbations."""
    from datjax.reporting.explanations import explanation
    from datjax.reporting.outputs import output_file, write_file

    if not (images or deltas):
        raise UserError("There is nothing to draw. Name an image, or pass --deltas.")
    out = output_file(out)
    suffix = choose(out.suffix, (".png", ".pdf", ".svg"), "suffix of --out")
    models = choosing.open_models(context, location, trust, several=True)
    options = flags.data_options(context.params)
    write_file(out, explanation(models, images or (), label, deltas, options, suffix[1:]))
    typer.echo(out)
