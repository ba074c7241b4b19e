"""`datjax calibrate`: a model whose confidence fits domains that it has not seen."""

from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing, flags


@flags.taking(
    choosing.CHOICE,
    flags.SAVING,
    flags.FILES,
    flags.of_data("label", "domain", "negative"),
    flags.MANIFEST,
)
def calibrate(
    context: typer.Context,
    location: choosing.Location,
    held_out: Annotated[
        Path,
        typer.Argument(
            metavar="STUDY|DATA",
            help="A study that held domains out, or labelled data of new domains.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The new model: FILE.safetensors.")],
    trust: choosing.Trust = False,
) -> None:
    """Fit a temperature on held-out domains, so that probabilities hold on a new one."""
    from datjax.api.model import read_examples
    from datjax.reporting.outputs import model_file
    from datjax.study.results.calibration import is_study
    from datjax.support.files import user_path

    out, options = model_file(out, location), flags.data_options(context)
    model, held_out = choosing.open_model(context, location, trust), user_path(held_out)
    evidence = held_out if is_study(held_out) else read_examples(model, held_out, options)
    model.calibrate(evidence).save(out)
    typer.echo(out)
