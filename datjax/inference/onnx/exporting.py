"""A saved model as an ONNX file, which runs with onnxruntime alone."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
import onnxruntime

from datjax import __version__
from datjax.data.kinds.base import Preprocessing
from datjax.data.kinds.table import TablePreprocessing, unit_of
from datjax.errors import UserError, first_line
from datjax.inference.exporting import check_outputs, described_decisions, named_outputs
from datjax.inference.onnx import inputs, sound
from datjax.inference.onnx.graph import Graph, Tensor
from datjax.inference.onnx.tracing import traced
from datjax.inference.saved import SavedModel

log = logging.getLogger(__name__)
OPSET = 20  # the first with RegexFullMatch
CHECKED_ROWS, LEAST_CHECKED_ROWS = 64, 3
CHECKED_NUMBERS = 2**16  # of all those rows, so that large images are few
LARGEST_FILE = onnx.checker.MAXIMUM_PROTOBUF
OUTPUTS = "label", "probabilities", "set", "predictions", "low", "high"  # in a file's order
OTHER_FORMAT = "Export it for JAX instead, with a name such as --out model.jaxexport."

Example = tuple[dict[str, np.ndarray], np.ndarray]  # a batch of inputs by name, and its raw rows


class Entrance(NamedTuple):
    """The part of a file that turns its inputs into raw rows. Each function takes their form."""

    declared: Callable[[Any], list[Tensor]]
    raw_rows: Callable[[Graph, Any], Tensor]
    examples: Callable[[Any], Iterator[Example]]  # on which the file is compared with its model


def exported(model: SavedModel) -> bytes:
    """Return the model as the bytes of an ONNX file, after checking it against the model."""
    content = serialized(model)
    difference = checked_difference(model, content)
    log.info("Under onnxruntime, its outputs differ from the model's by at most %.1e.", difference)
    return content


def serialized(model: SavedModel) -> bytes:
    """Translate the model to the bytes of an ONNX file, or say why that cannot be done."""
    form = model.spec.preprocessing
    if not form.onnx_usage:
        raise _refusal(f"it takes {form.kind}")
    if model.algorithm.eval_batch:
        raise _refusal(f"the inputs of {model.origin['method']} affect each other")
    if (size := sum(array.nbytes for array in model.arrays.values())) > LARGEST_FILE:
        raise _refusal(f"its weights take {size / 2**30:.1f} GiB, and a file holds at most 2")
    entrance = _entrance(form)
    graph = Graph(entrance.declared(form))
    try:
        file = onnx.helper.make_model_gen_version(
            graph.finished(_outputs(graph, model, entrance.raw_rows(graph, form))),
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
            producer_name="datjax",
            producer_version=__version__,
            doc_string=f"{model}. {form.onnx_usage}",
        )
        onnx.helper.set_model_props(file, {k: json.dumps(v) for k, v in _metadata(model).items()})
        return file.SerializeToString()
    except NotImplementedError as error:
        raise _refusal(f"it uses JAX's {error}, which datjax does not translate") from error
    except Exception as error:  # a user's own code can fail in any way
        raise _refusal(error) from error


def checked_difference(model: SavedModel, content: bytes) -> float:
    """Return the largest difference between the model and its ONNX file, on random inputs."""
    form = model.spec.preprocessing
    feeds, raws = zip(*_entrance(form).examples(form), strict=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # what goes wrong is raised too
    try:
        onnx.checker.check_model(content)
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        batches = [session.run(None, feed) for feed in feeds]
    except Exception as error:  # these libraries' errors share no base class
        raise _refusal(error) from error
    names = [output.name.rstrip("_") for output in session.get_outputs()]
    outputs = dict(zip(names, map(np.concatenate, zip(*batches, strict=True)), strict=True))
    if "label" in outputs:  # as the number of its class
        classes = np.array(model.output_names)
        outputs["label"] = np.argmax(outputs["label"][:, None] == classes, axis=1)
    return check_outputs(model, np.concatenate(raws), outputs, OTHER_FORMAT)


def _entrance(form: Preprocessing) -> Entrance:
    if form.kind == "audio":
        return Entrance(sound.declared, sound.raw_rows, sound.examples)
    return Entrance(inputs.declared, inputs.raw_rows, _random_examples)


def _random_examples(form: Preprocessing) -> Iterator[Example]:
    """Yield one row and then several, to show that a batch's size and company do not matter."""
    count = min(CHECKED_ROWS, CHECKED_NUMBERS // math.prod(form.raw_shape))
    for rows in np.split(form.random_rows(max(count, LEAST_CHECKED_ROWS)), [1]):
        yield inputs.feed(form, rows), rows


def _outputs(graph: Graph, model: SavedModel, raw: Tensor) -> dict[str, Tensor]:
    """Add the model to the graph, and return its outputs by name."""
    logits = traced(graph, lambda rows: model.logits(model.variables, rows), raw)
    from_logits = partial(named_outputs, model.spec)
    if model.spec.quantities:
        with jax.enable_x64():  # float32 would blur a large target, such as a time in seconds
            wide = Tensor(graph.cast(logits, float), logits.shape, np.dtype(float))
            outputs = traced(graph, from_logits, wide)
    else:
        outputs, classes = traced(graph, from_logits, logits), np.array(model.output_names)
        number = outputs.get("label") or graph.op("ArgMax", logits, axis=1, keepdims=0)
        label = graph.op("Gather", classes, number)
        outputs["label"] = Tensor(label, logits.shape[:1], classes.dtype)
    return {name: outputs[name] for name in OUTPUTS if name in outputs}


def _metadata(model: SavedModel) -> dict[str, Any]:
    """Describe what the names and types of the inputs and outputs do not say."""
    spec, form = model.spec, model.spec.preprocessing
    about: dict[str, Any] = {"classes" if spec.classes else "targets": model.output_names}
    if isinstance(form, TablePreprocessing):
        known = {c.name: list(filter(None, c.known)) for c in form.columns if c.known is not None}
        about |= {
            "categories": known,
            "verbatim": [c.name for c in form.columns if c.verbatim],
            "units": {c.name: unit_of(c) for c in form.columns if c.time},
        }
    elif form.medium:
        about["input"] = form.described()
    return about | described_decisions(model) | {"model": model.origin}


def _refusal(cause: object) -> UserError:
    line = first_line(cause).rstrip(".")
    return UserError(f"This model cannot be written as ONNX: {line[:300]}. {OTHER_FORMAT}")
