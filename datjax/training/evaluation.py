"""Logits and scores of a model on the splits of each domain."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from datjax.algorithms.base import HParams, Task
from datjax.algorithms.record import predict_logits
from datjax.data.domains import Pixels
from datjax.data.splits import Split
from datjax.support.metrics import METRICS, RECORDED, WORST_GROUP, record_key, score, weights_of
from datjax.training.compiled import call
from datjax.training.loader import Examples, Loader, receive
from datjax.training.placement import Placement
from datjax.training.precision import Arithmetic
from datjax.training.step import Program, Weights, network_inputs

Scores = dict[str, float | None]
# Input numbers in a call, on a CPU and on an accelerator. A run can stop only between calls.
NUMBERS_PER_CALL = {False: 2**22, True: 2**27}
NARROW, ROWS_PER_CALL = 2048, 256  # on a CPU, for rows of at most so many numbers


def batch_size(input_shape: tuple[int, ...], placement: Placement, rows: int) -> int:
    """Choose how many rows to predict at once.

    Each device gets a power of two: a large one on an accelerator, and one that fits a CPU's cache.
    """
    devices, size = len(placement.devices), math.prod(input_shape)
    most = min(4096, 2**26 // size) if placement.accelerated else max(8, min(1024, 2**18 // size))
    return devices * 2 ** int(math.log2(max(1, min(most, 2 * rows // devices))))


@dataclass(frozen=True)
class Predictor:
    """This is the part of a `Program` that shapes a prediction. Most algorithms share one."""

    predict: Callable[..., Array]
    task: Task
    pixels: Pixels | None
    placement: Placement
    arithmetic: Arithmetic

    @classmethod
    def of(cls, program: Program, batch_size: int) -> "Predictor":
        placement = program.placement.for_batch(batch_size)
        predict = program.algorithm.predict
        return cls(predict, program.task, program.pixels, placement, program.arithmetic)


def settings_for_prediction(program: Program, hp: HParams) -> HParams | None:
    """Return `hp` if predicting reads it. Without it, algorithms share one compiled program."""
    return None if program.algorithm.predict is predict_logits else hp


def predict(
    predictor: Predictor, hp: HParams | None, weights: Weights, table: Examples | None, sent: Any
) -> Array:
    """Return logits as `[batch, example, class]`, for rows sent as `[batch, example]`."""

    def one_batch(sent: Any) -> Array:
        x = network_inputs(receive(table, sent), predictor.pixels)
        return predictor.predict(predictor.task, hp, *weights, x)

    with predictor.arithmetic.applied():
        return predictor.placement.constrain(jax.lax.map(one_batch, sent))


class Evaluator:
    """Predict all the given parts of the data in one call, or in few if that would take long."""

    def __init__(self, program: Program, loader: Loader, parts: Sequence[np.ndarray]) -> None:
        self._program, self._loader, self._rows = program, loader, np.concatenate(parts)
        self._ends = np.cumsum([len(part) for part in parts])
        self._requests = requests(program, np.split(np.arange(len(self._rows)), self._ends[:-1]))
        # Row numbers are small, so they stay on the devices.
        self._sent = list(self._send()) if loader.resident else None

    def _send(self) -> Iterator[tuple[Predictor, Examples | None, Any]]:
        """Yield each call's predictor, the data on the devices, and the rows to predict."""
        for size, alike in itertools.groupby(self._requests, lambda places: places.shape[1]):
            predictor = Predictor.of(self._program, size)
            table = self._loader.table(predictor.placement)
            rows = (self._rows[places] for places in alike)
            for sent in self._loader.send(rows, predictor.placement, axis=1):
                yield predictor, table, sent

    def logits(self, hp: HParams, weights: Weights, pause: Callable[[], None]) -> list[np.ndarray]:
        """Return the logits of each part. `pause` is called after each call of the devices."""
        settings = settings_for_prediction(self._program, hp)
        logits = np.empty((len(self._rows), self._program.task.num_classes), np.float32)
        sent = self._sent or self._send()
        for places, (predictor, table, rows) in zip(self._requests, sent, strict=True):
            if len(predictor.placement.devices) > 1:  # whose arrangement follows the batch's size
                sharding = predictor.placement.sharding()
                settings, weights = jax.device_put((settings, weights), sharding)
            logits[places] = call(predict, predictor, settings, weights, table, rows)
            pause()
        return np.split(logits, self._ends[:-1])


def requests(program: Program, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Divide `parts` among calls, and return each call's entries as `[batch, example]`.

    Padding repeats the first entries.
    """
    shape = program.work_shape or program.task.input_shape
    placement, count = program.placement, sum(map(len, parts))
    most = NUMBERS_PER_CALL[placement.accelerated] // math.prod(shape)

    def calls(batches: np.ndarray) -> list[np.ndarray]:
        number = _divide_up(len(batches), max(1, most // batches.shape[1]))
        per_call = _divide_up(len(batches), number)
        return list(np.resize(batches, (number, per_call, batches.shape[1])))

    if size := program.algorithm.eval_batch:
        # Examples affect each other, so a batch is of one part, and its last is not filled up.
        cut = (np.split(part, [len(part) // size * size]) for part in parts)
        whole, rest = zip(*cut, strict=True)
        batches = np.concatenate(whole).reshape(-1, size)
        full_calls = calls(batches) if len(batches) else []
        return full_calls + [last[None] for last in rest if len(last)]
    if not (placement.accelerated or program.pixels) and math.prod(shape) <= NARROW:
        # Calls are cheap here, and one shape serves any number of rows.
        size = ROWS_PER_CALL * len(placement.devices)
        return list(np.resize(np.concatenate(parts), (_divide_up(count, size), 1, size)))
    number = _divide_up(count, batch_size(shape, placement, count))
    unit = 8 * len(placement.devices)  # of which a batch's size is a multiple
    size = unit * _divide_up(count, number * unit)
    return calls(np.resize(np.concatenate(parts), (number, size)))


def _divide_up(total: int, most: int) -> int:
    return -(-total // most)


def scored_parts(splits: Mapping[int, Split]) -> list[np.ndarray]:
    """List the rows that `score_splits` needs logits of. An unsplit domain is scored once."""
    return [rows for split in splits.values() for rows in _distinct_sides(split)]


def _distinct_sides(split: Split) -> Sequence[np.ndarray]:
    """Return a split's `in` and `out` rows, or only one of them if they are the same."""
    return split[:1] if np.array_equal(*split) else split


def of_in_splits(
    logits: Iterable[np.ndarray], splits: Mapping[int, Split]
) -> dict[int, np.ndarray]:
    """Pick each domain's logits on its `in` split, from the logits of `scored_parts`."""
    each = iter(logits)
    by_domain = {env: [next(each) for _ in _distinct_sides(split)] for env, split in splits.items()}
    return {env: sides[0] for env, sides in by_domain.items()}


def score_splits(
    logits: Iterable[np.ndarray],
    y: np.ndarray,
    splits: Mapping[int, Split],
    metric: str,
    subgroups: np.ndarray | None = None,
    further: Sequence[str] = (),
    weights: np.ndarray | None = None,
    positive: int = 1,
) -> Scores:
    """Compute a record's scores from the logits of `scored_parts`.

    Those are `metric`, its task's usual metrics and the `further` ones, on each domain's splits.
    """
    truths = dict.fromkeys((*RECORDED[METRICS[metric].task], metric, *further), y)
    if subgroups is not None:
        truths[WORST_GROUP] = subgroups
    scores: Scores = {}
    each = iter(logits)
    for env, split in splits.items():
        sides = [(rows, next(each)) for rows in _distinct_sides(split)]
        for name, truth in truths.items():
            values = [
                score(name, truth[rows], outputs, weights_of(weights, rows), positive)
                if len(rows)
                else None
                for rows, outputs in sides
            ]
            scores[record_key(env, "in", name)] = values[0]
            scores[record_key(env, "out", name)] = values[-1]
    return scores
