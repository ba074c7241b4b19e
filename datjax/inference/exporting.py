"""A saved model as a `jax.export` artefact, which runs with JAX alone."""

import json
import logging
import mimetypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from datjax import __version__
from datjax.errors import UserError, first_line
from datjax.inference.saved import SavedModel
from datjax.training.model_spec import ModelSpec

log = logging.getLogger(__name__)
PLATFORMS = ("cpu", "cuda", "tpu")
# Of a probability, or relative. An accelerator's products are not exact to float32.
TOLERANCE = 1e-3
CHECKED_ROWS = 7
# Suffixes of models and of data that Python's own list of file types lacks
OTHER_FORMATS = (
    *(".tflite", ".tfl", ".litert", ".tf", ".tfjs", ".pb", ".pbtxt", ".savedmodel", ".keras"),
    *(".pt", ".pt2", ".pte", ".pth", ".ptl", ".torchscript", ".ckpt", ".safetensors", ".gguf"),
    *(".mlmodel", ".mlmodelc", ".mlpackage", ".coreml", ".engine", ".plan", ".trt", ".ort"),
    *(".caffemodel", ".dlc", ".mnn", ".ncnn", ".nnef", ".pdmodel", ".rknn", ".mlir", ".stablehlo"),
    *(".pkl", ".pickle", ".joblib", ".skops", ".pmml", ".cbm", ".msgpack", ".eqx", ".hdf5"),
    *(".npy", ".npz", ".parquet", ".arrow", ".feather", ".xlsx", ".ods", ".jsonl", ".toml"),
    *(".yaml", ".yml", ".md", ".7z", ".zst"),
)


class Exported(NamedTuple):
    """The contents of an export's two files."""

    artefact: bytes
    description: bytes  # JSON


def check_name(path: Path) -> None:
    """Refuse a name whose suffix promises a format that is neither ONNX nor an artefact."""
    # A new `MimeTypes` has only Python's own table, and so is the same on every machine.
    known, suffix = mimetypes.MimeTypes(), path.suffix.lower()
    media_type, packing = known.guess_type(f"export{suffix}", strict=False)
    names_a_type = media_type not in (None, "application/octet-stream")
    if suffix != ".onnx" and (suffix in OTHER_FORMATS or names_a_type or packing):
        raise UserError(
            f"An export is no {path.suffix} file: datjax writes ONNX, or an artefact of "
            "jax.export. Name it like model.onnx or model.jaxexport."
        )


def exported(model: SavedModel) -> Exported:
    """Export the model, check the result against it, and warn of what a caller could get wrong."""
    artefact = serialized(model)
    difference = checked_difference(model, artefact)
    log.info("Read back, its outputs differ from the model's by at most %.1e.", difference)
    if size := model.algorithm.eval_batch:
        log.warning("Its inputs affect each other, so it takes exactly %d, of one domain.", size)
    if model.spec.preprocessing.offset:
        log.warning("Subtract input.offset of the .json file from rows before making them float32.")
    return Exported(artefact, (json.dumps(description(model), indent=2) + "\n").encode())


def serialized(model: SavedModel) -> bytes:
    """Export a function of raw rows. Where examples affect each other, the batch size is fixed."""

    def predictions(raw: Array) -> Array | dict[str, Array]:
        outputs = named_outputs(model.spec, model.logits(model.variables, raw))
        return outputs if len(outputs) > 1 else outputs[_main_output(model.spec)]

    form = model.spec.preprocessing
    batch = model.algorithm.eval_batch or jax.export.symbolic_shape("batch")[0]
    raw = jax.ShapeDtypeStruct((batch, *form.raw_shape), form.raw_dtype)
    try:
        return bytes(jax.export.export(jax.jit(predictions), platforms=PLATFORMS)(raw).serialize())
    except Exception as error:  # a user's own code can fail in any way
        raise UserError(
            f"The model cannot be exported for any batch size ({first_line(error)}). In your own "
            "code, write x.shape[0] for len(x), and do not branch on it."
        ) from error


def checked_difference(model: SavedModel, artefact: bytes) -> float:
    """Return the largest difference between the outputs of the two, on random inputs."""
    raw = model.spec.preprocessing.random_rows(model.algorithm.eval_batch or CHECKED_ROWS)
    outputs = jax.export.deserialize(bytearray(artefact)).call(raw)
    if not isinstance(outputs, dict):
        outputs = {_main_output(model.spec): outputs}
    return check_outputs(model, raw, outputs, "Use `datjax predict` or `datjax.load`.")


def check_outputs(
    model: SavedModel, raw: np.ndarray, outputs: Mapping[str, Any], remedy: str
) -> float:
    """Return the distance of an export's outputs from the model's, or refuse a large one.

    A class or a set must be the model's own, except for a row that lies at the rule's very limit.
    """
    spec, logits = model.spec, model.compiled(model.variables, raw)
    lenient, strict = (
        jax.device_get(named_outputs(_with_limits_moved(spec, by), logits))
        for by in (-TOLERANCE, TOLERANCE)
    )

    def distance(name: str) -> float:
        output, expected = np.asarray(outputs[name]), strict[name]
        if expected.dtype.kind != "f":
            return float(((output != expected) & (output != lenient[name])).any())
        scale = np.abs(expected) + spec.quantities.std if spec.quantities else 1
        return float(np.abs((output - expected) / scale).max())

    if not (largest := float(np.max([distance(name) for name in strict]))) <= TOLERANCE:
        raise UserError(
            f"The exported model's outputs differ from the model's by {largest:.2g}, so it "
            f"was not written. {remedy}"
        )
    return largest


def _with_limits_moved(spec: ModelSpec, by: float) -> ModelSpec:
    """Return the spec with this much added to the log odds that a threshold or a set asks for."""
    moved = {
        name: rule.model_copy(update={"log_odds": rule.log_odds + by})
        for name in ("threshold", "sets")
        if (rule := getattr(spec.decisions, name))
    }
    return spec.model_copy(update={"decisions": spec.decisions.model_copy(update=moved)})


def description(model: SavedModel) -> dict[str, Any]:
    """Return what a caller must know, and the artefact cannot say."""
    form = model.spec.preprocessing
    shape = [model.algorithm.eval_batch, *form.raw_shape]
    inputs: dict[str, Any] = {"kind": form.kind, "dtype": form.raw_dtype.name, "shape": shape}
    inputs |= form.described()
    if form.offset:
        inputs["offset"] = form.offset
    return {
        "input": inputs,
        "classes" if model.spec.classes else "targets": model.output_names,
        **described_decisions(model),
        "platforms": PLATFORMS,
        "model": model.origin,
        "versions": {"datjax": __version__, "jax": jax.__version__},
    }


def described_decisions(model: SavedModel) -> dict[str, Any]:
    """Return the entry `decisions` of an export's description, if the model has any rules."""
    spec = model.spec
    about = spec.decisions.described()
    if threshold := spec.decisions.threshold:
        about["positive"] = model.output_names[threshold.positive]
    return {"decisions": about} if about else {}


def named_outputs(spec: ModelSpec, logits: Array) -> dict[str, Array]:
    """Return the probabilities or the quantities, and whatever the model's rules make of them."""
    decided = spec.decisions.apply(logits, jnp)
    if spec.classes:
        return {_main_output(spec): jax.nn.softmax(logits)} | decided
    standardised = {_main_output(spec): logits} | decided
    return {name: spec.target.decode(values) for name, values in standardised.items()}


def _main_output(spec: ModelSpec) -> str:
    return "probabilities" if spec.classes else "predictions"
