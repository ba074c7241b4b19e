"""`datjax export`: a trained model as a file that runs with JAX alone."""

from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing
from datjax.errors import UserError


def export(
    context: typer.Context,
    location: choosing.Location,
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="The artefact. FILE.json gets its classes and input."),
    ],
    trust: choosing.Trust = False,
    algorithm: choosing.Algorithm = None,
    test_domain: choosing.TestDomain = None,
    train_domain: choosing.TrainDomain = None,
    trial: choosing.Trial = None,
    data: choosing.Data = None,
) -> None:
    """Write a model, with its preprocessing, as a jax.export artefact."""
    from datjax.inference.exporting import exported
    from datjax.reporting.outputs import output_file, write_file

    if out.suffix.lower() in (".onnx", ".safetensors", ".json", ".jsonl"):
        raise UserError(f"The artefact is no {out.suffix} file. Name it like model.jaxexport.")
    paths = output_file(out), output_file(Path(f"{out}.json"))
    (model,) = choosing.open_models(context, location, trust)
    for path, content in zip(paths, exported(model), strict=True):
        write_file(path, content)
        typer.echo(path)
