"""`datjax explain`: where each algorithm's model looks, and what each domain's δ is."""

from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing, flags

SAMPLING = "Images from the study's own data"
CHOICE = choosing.CHOICE | {
    "algorithm": choosing.CHOICE["algorithm"]._replace(
        help="Side by side. Default: all.", metavar="NAMES"
    ),
    "test_domain": choosing.CHOICE["test_domain"]._replace(metavar="NAME|each|none"),
}


@flags.taking(CHOICE, flags.FILES, flags.of_data("path_column"))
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
    class_name: Annotated[
        str | None,
        typer.Option("--class", metavar="NAME", help="Explain this class, not the predicted one."),
    ] = None,
    deltas: Annotated[
        bool, typer.Option("--deltas", help="Draw each training domain's perturbation.")
    ] = False,
    sample: Annotated[
        int | None, flags.flag(SAMPLING, "Draw this many at random from each test domain.", "N")
    ] = None,
    from_domain: Annotated[
        list[str] | None, flags.flag(SAMPLING, "Draw them from these domains instead.", "NAMES")
    ] = None,
    seed: Annotated[int | None, flags.flag(SAMPLING, "Another seed gives others.", "N")] = None,
    data_dir: Annotated[
        Path | None, flags.flag(SAMPLING, "Where the benchmarks are, if they have moved.", "DIR")
    ] = None,
    trust: choosing.Trust = False,
) -> None:
    """Draw Grad-CAM maps of several algorithms side by side, or their perturbations."""
    from datjax.reporting.explaining import explain_models, make_sample
    from datjax.study.options import Wanted

    explain_models(
        location,
        Wanted(**flags.passed(context, CHOICE)),
        images=images or (),
        sample=make_sample(sample, from_domain or (), seed),
        class_name=class_name,
        deltas=deltas,
        options=flags.data_options(context, data_dir=data_dir),
        out=out,
        trust=trust,
    )
    typer.echo(out)
