"""`datjax export`: a trained model as a file that runs with JAX alone."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing
from datjax.cli.outputs import output_file, write_file
from datjax.errors import UserError

log = logging.getLogger(__name__)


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
    from datjax.inference.exporting import checked_difference, description, serialized

    if out.suffix.lower() in (".onnx", ".safetensors", ".json", ".jsonl"):
        raise UserError(f"The artefact is no {out.suffix} file. Name it like model.jaxexport.")
    out, sidecar = output_file(out), output_file(Path(f"{out}.json"))
    (model,) = choosing.open_models(context, location, trust)
    artefact = serialized(model)
    difference = checked_difference(model, artefact)
    log.info("Read back, its probabilities differ from the model's by at most %.1e.", difference)
    if size := model.algorithm.eval_batch:
        log.warning("Its inputs affect each other, so it takes exactly %d, of one domain.", size)
    if model.spec.preprocessing.offset:
        log.warning("Subtract input.offset of %s from rows before making them float32.", sidecar)

    about = json.dumps(description(model), indent=2) + "\n"
    for path, content in ((out, artefact), (sidecar, about.encode())):
        write_file(path, content)
        typer.echo(path)
