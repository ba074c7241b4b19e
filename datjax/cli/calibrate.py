"""`datjax calibrate`: a model whose confidence and decisions fit domains that it has not seen."""

from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing, flags
from datjax.cli.report import print_report
from datjax.errors import UserError

DECIDING = "Decisions"


@flags.taking(
    choosing.CHOICE,
    flags.SAVING,
    flags.FILES,
    flags.of_data("label", "domain", "negative", "positive"),
    flags.MANIFEST,
)
def calibrate(
    context: typer.Context,
    location: choosing.Location,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The new model: FILE.safetensors.")],
    held_out: Annotated[
        Path | None,
        typer.Argument(
            metavar="STUDY|DATA",
            help="A study that held domains out, or labelled data of new domains.",
        ),
    ] = None,
    sensitivity: Annotated[
        float | None, flags.flag(DECIDING, "Find this share of the positive rows.", "SHARE")
    ] = None,
    specificity: Annotated[
        float | None, flags.flag(DECIDING, "Leave this share of the negative rows alone.", "SHARE")
    ] = None,
    threshold: Annotated[
        float | None, flags.flag(DECIDING, "Predict the positive class from this probability.", "P")
    ] = None,
    coverage: Annotated[
        float | None,
        flags.flag(DECIDING, "Add intervals or sets that are right this often.", "SHARE"),
    ] = None,
    trust: choosing.Trust = False,
) -> None:
    """Fit probabilities, a threshold, or intervals or sets, to held-out domains."""
    from datjax.api.model import read_examples
    from datjax.reporting.decision_tables import calibration_text
    from datjax.reporting.outputs import model_file
    from datjax.study.results.calibration import is_study
    from datjax.support.files import user_path

    if not held_out and (threshold is None or coverage is not None):
        raise UserError("Name a study or labelled data. Only --threshold can do without either.")
    out, options = model_file(out, location), flags.data_options(context)
    model, evidence = choosing.open_model(context, location, trust), None
    if held_out:
        path = user_path(held_out)
        evidence = path if is_study(path) else read_examples(model, path, options)
    model = model.calibrate(
        evidence,
        sensitivity=sensitivity,
        specificity=specificity,
        threshold=threshold,
        coverage=coverage,
        positive=options.positive,
    )
    model.save(out)
    print_report(calibration_text(model._saved))
    typer.echo(out)
