"""A saved model's class probabilities, a batch at a time."""

from collections.abc import Callable

import numpy as np

from datjax.errors import UserError
from datjax.inference.saved import SavedModel
from datjax.training.evaluation import batch_size
from datjax.training.placement import on_devices


def batches(model: SavedModel, count: int) -> list[np.ndarray]:
    """Row numbers. Where examples affect each other they are shuffled, as in evaluation.

    Inputs often come sorted by class, and a batch of one class says little about its domain.
    """
    if size := model.algorithm.eval_batch:
        rows = np.random.RandomState(0).permutation(count)
    else:
        size = batch_size(model.spec.preprocessing.input_shape, on_devices(1), count)
        rows = np.arange(count)
    return [rows[first : first + size] for first in range(0, count, size)]


def probabilities(
    model: SavedModel, raw: np.ndarray, on_rows: Callable[[int], object] = lambda done: None
) -> np.ndarray:
    """`[row, class]`. Only one batch of `raw`, which may be memory-mapped, is read at a time."""
    logits, done = np.empty((len(raw), len(model.spec.classes))), 0
    for rows in (parts := batches(model, len(raw))):
        # A power of two, so that few shapes are ever compiled.
        padded = np.resize(rows, 1 << (len(parts[0]) - 1).bit_length())
        given = raw[rows if model.algorithm.eval_batch else padded]
        logits[rows] = np.asarray(model.compiled(model.variables, given))[: len(rows)]
        on_rows(done := done + len(rows))
    if (wild := np.flatnonzero(~np.isfinite(logits.max(axis=-1)))).size:
        raise UserError(
            f"The model overflows on input {wild[0] + 1:,} of {len(raw):,}, whose values lie far "
            "outside those that it trained on. Check their units."
        )
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def batch_caveat(model: SavedModel) -> str | None:
    if size := model.algorithm.eval_batch:
        return (
            f"The predictions of {model.origin['method']} depend on the other inputs in their "
            f"batch. Give it one domain at a time, and at least {size} inputs."
        )
    return None
