"""`datjax export`: a trained model as a file that runs with onnxruntime or JAX alone."""

from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing, flags


@flags.taking(choosing.CHOICE)
def export(
    context: typer.Context,
    location: choosing.Location,
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="NAME.onnx, for any model but one of text. NAME.jaxexport gets a jax.export "
            "artefact, with its classes and input in FILE.json.",
        ),
    ],
    trust: choosing.Trust = False,
) -> None:
    """Write a model, with its preprocessing, as ONNX or as a jax.export artefact."""
    for file in choosing.open_model(context, location, trust).export(out):
        typer.echo(file)
