"""A saved model's logits, probabilities or quantities, a batch at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from datjax.errors import UserError
from datjax.inference.saved import SavedModel
from datjax.training.evaluation import batch_size
from datjax.training.placement import on_devices


def batches(model: SavedModel, raw: np.ndarray) -> list[np.ndarray]:
    """Split the rows into batches, shuffled as in evaluation if examples affect each other.

    Inputs often come sorted by class, and a batch of one class says little about its domain.
    """
    form, count = model.spec.preprocessing, len(raw)
    if size := model.algorithm.eval_batch:
        rows = np.random.RandomState(0).permutation(count)
    else:
        size = batch_size(form.work_shape, on_devices(1), count)
        rows = form.order(raw)
    return [rows[first : first + size] for first in range(0, count, size)]


def in_batches(
    model: SavedModel,
    function: Callable[[dict[str, Any], Any], Array],
    raw: np.ndarray,
    on_rows: Callable[[int], object] = lambda done: None,
) -> np.ndarray:
    """Return `function(variables, raw)`. `raw` may be memory-mapped, so it is read by batch."""
    if not len(raw):
        return np.asarray(function(model.variables, np.zeros((1, *raw.shape[1:]), raw.dtype)))[:0]
    parts, outputs, done = batches(model, raw), [], 0
    for rows in parts:
        # A power of two, so that few shapes are ever compiled.
        padded = np.resize(rows, 1 << (len(parts[0]) - 1).bit_length())
        batch = model.spec.preprocessing.trimmed(
            raw[rows if model.algorithm.eval_batch else padded]
        )
        outputs.append(np.asarray(function(model.variables, batch))[: len(rows)])
        on_rows(done := done + len(rows))
    return np.concatenate(outputs)[np.argsort(np.concatenate(parts))]


def logits(
    model: SavedModel, raw: np.ndarray, on_rows: Callable[[int], object] = lambda done: None
) -> np.ndarray:
    """Return logits as `[row, class]`, or a regression's `[row, target]` in the user's units."""
    outputs = in_batches(model, model.compiled, raw, on_rows)
    # A logit of minus infinity is only a class that has been ruled out.
    largest = (abs(outputs) if model.spec.quantities else outputs).max(axis=-1)
    if (wild := np.flatnonzero(~np.isfinite(largest))).size:
        raise UserError(
            f"The model overflows on input {wild[0] + 1:,} of {len(raw):,}, whose values lie far "
            "outside those that it trained on. Check their units."
        )
    return model.spec.target.decode(outputs)


def batch_caveat(model: SavedModel) -> str | None:
    """Return a warning if the model's predictions depend on the rest of their batch."""
    if size := model.algorithm.eval_batch:
        return (
            f"The predictions of {model.origin['method']} depend on the other inputs in their "
            f"batch. Give it one domain at a time, and at least {size} inputs."
        )
    return None
