"""Logits and scores of a model on the splits of each domain."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from datjax.algorithms.base import HParams, Task
from datjax.algorithms.record import predict_logits
from datjax.data.domains import Pixels
from datjax.data.splits import Split
from datjax.metrics import record_key, score
from datjax.training.loader import Examples, Loader, receive
from datjax.training.placement import Placement
from datjax.training.step import Program, Weights, network_inputs

Scores = dict[str, float | None]
LogitsOf = Callable[[np.ndarray], np.ndarray]  # of row numbers


def batch_size(input_shape: tuple[int, ...], placement: Placement, rows: int) -> int:
    """A power of two on each device: large on an accelerator, and cache-sized on a CPU."""
    devices, size = len(placement.devices), math.prod(input_shape)
    most = min(4096, 2**26 // size) if placement.accelerated else max(8, min(1024, 2**18 // size))
    return devices * 2 ** int(math.log2(max(1, min(most, 2 * rows // devices))))


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _predict(
    predict: Callable[..., Array],
    task: Task,
    pixels: Pixels | None,
    placement: Placement,
    hp: HParams | None,
    weights: Weights,
    table: Examples | None,
    sent: Any,
) -> Array:
    return placement.constrain(
        predict(task, hp, *weights, network_inputs(receive(table, sent), pixels))
    )


def predict_rows(
    program: Program, hp: HParams, weights: Weights, loader: Loader, size: int, rows: np.ndarray
) -> Iterator[np.ndarray]:
    """Logits, a batch at a time. The last is padded, unless examples affect each other."""
    algorithm = program.algorithm
    size = algorithm.eval_batch or size
    padded = rows if algorithm.eval_batch else np.resize(rows, -(-len(rows) // size) * size)
    placement = program.placement.for_batch(math.gcd(size, len(padded)))
    # Without the settings, every algorithm and batch size shares one compilation.
    own_hp = None if algorithm.predict is predict_logits else hp
    compiled = partial(_predict, algorithm.predict, program.task, program.pixels, placement)
    given = jax.device_put((own_hp, weights), placement.sharding())
    table, running = loader.table(placement), None
    for sent in loader.send(np.split(padded, range(size, len(padded), size)), placement, axis=0):
        running, finished = compiled(*given, table, sent), running
        if finished is not None:
            yield np.asarray(finished)
    yield np.asarray(running)[: len(rows) % size or size]


def score_splits(
    logits_of: LogitsOf, y: np.ndarray, splits: Mapping[int, Split], metric: str
) -> Scores:
    """Accuracy and `metric`, under the records' keys."""

    def measure(rows: np.ndarray) -> Scores:
        if len(rows) == 0:
            return dict.fromkeys(("accuracy", metric))
        logits = logits_of(rows)
        return {name: score(name, y[rows], logits) for name in {"accuracy", metric}}

    scores: Scores = {}
    for env, split in splits.items():
        inside = measure(split.in_rows)
        whole = np.array_equal(*split)
        for side, found in (("in", inside), ("out", inside if whole else measure(split.out_rows))):
            scores |= {record_key(env, side, name): value for name, value in found.items()}
    return scores


def mean_loss(logits: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean(np.logaddexp.reduce(logits, axis=-1) - logits[np.arange(len(y)), y]))


def majority_logits(y: np.ndarray, classes: int) -> LogitsOf:
    """Of the model that always answers with the commonest class of `y`."""
    counts = np.bincount(y, minlength=classes)
    return lambda rows: np.broadcast_to(counts, (len(rows), classes))
