"""`datjax calibrate`: a model whose confidence fits domains that it has not seen."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing, flags

log = logging.getLogger(__name__)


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
    from datjax.api.model import Model
    from datjax.files import user_path
    from datjax.inference import scoring, temperature
    from datjax.reporting.outputs import model_file
    from datjax.study import calibration
    from datjax.study.records import read_study

    out = model_file(out, location)
    options = flags.data_options(context)
    (model,) = choosing.open_models(context, location, trust)
    if calibration.is_study(held_out := user_path(held_out)):
        losses = calibration.held_out_losses(read_study(held_out), model)
    else:
        examples = scoring.reader(model, log.warning).from_file(held_out, options)
        losses = temperature.losses_by_domain(scoring.scored(model, examples, log.warning))
    Model(temperature.calibrated(model, losses)).save(out)
    typer.echo(out)
