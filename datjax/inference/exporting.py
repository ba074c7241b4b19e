"""A saved model as a `jax.export` artefact, which runs with JAX alone."""

import json
import logging
import mimetypes
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from datjax import __version__
from datjax.errors import UserError, first_line
from datjax.inference.saved import SavedModel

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
    """Export `_outputs` of raw rows. Where examples affect each other, the batch size is fixed."""

    def predictions(raw: Array) -> Array:
        return _outputs(model, model.logits(model.variables, raw))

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
    return check_outputs(model, raw, outputs, "Use `datjax predict` or `datjax.load`.")


def check_outputs(model: SavedModel, raw: np.ndarray, outputs: np.ndarray, remedy: str) -> float:
    """Return the distance of an export's outputs from the model's, or refuse a large one."""
    expected = np.asarray(_outputs(model, model.compiled(model.variables, raw)))
    scale = np.abs(expected) + model.spec.quantities.std if model.spec.quantities else 1
    if not (largest := float(np.abs(np.subtract(outputs, expected) / scale).max())) <= TOLERANCE:
        raise UserError(
            f"The exported model's outputs differ from the model's by {largest:.2g}, so it "
            f"was not written. {remedy}"
        )
    return largest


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
        "classes" if model.spec.classes else "targets": model.labels or model.spec.target.names,
        "platforms": PLATFORMS,
        "model": model.origin,
        "versions": {"datjax": __version__, "jax": jax.__version__},
    }


def _outputs(model: SavedModel, logits: Array) -> Array:
    """Return probabilities, or a regression's quantities."""
    return jax.nn.softmax(logits) if model.spec.classes else model.spec.target.decode(logits)
