"""Getting rows of data to the devices: by index where all of it fits there, or else streamed."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from datjax.training.placement import Placement

PREFETCH = 2  # requests gathered ahead of the one in use
ROOM_FOR_NUMBERS, ROOM_FOR_ROWS = 2**22, 2**16


class Examples(NamedTuple):
    """These are inputs and labels, with each image's original width over its height."""

    x: Any  # uint8 images, or the network's float32 inputs
    y: Any
    aspect: Any

    def take(self, rows: Any) -> "Examples":
        return Examples(self.x[rows], self.y[rows], self.aspect[rows])


def receive(table: Examples | None, sent: Any) -> Examples:
    """Return the examples that `Loader.send` stands for, inside a compiled function."""
    return sent if table is None else table.take(sent)


def _with_room(examples: Examples) -> Examples:
    """Fill small data up to a fixed number of rows, so that other rows need no other program."""
    room = min(ROOM_FOR_ROWS, ROOM_FOR_NUMBERS // max(1, math.prod(examples.x.shape[1:])))
    if (spare := room - len(examples.x)) <= 0:
        return examples
    return Examples(*(np.pad(part, [(0, spare)] + [(0, 0)] * (part.ndim - 1)) for part in examples))


class Loader:
    """Hold a run's examples, on the devices if they fit there and otherwise on the host."""

    def __init__(self, examples: Examples, placement: Placement, stream: bool = False) -> None:
        self.examples = examples
        self.resident = not stream and placement.holds(examples.x)
        self._table = placement.put(_with_room(examples)) if self.resident else None

    def table(self, placement: Placement) -> Examples | None:
        """Return all the data if they are resident. Every mesh has them, so nothing is copied."""
        return jax.device_put(self._table, placement.sharding())

    def send(
        self, requests: Iterable[np.ndarray], placement: Placement, axis: int
    ) -> Iterator[Any]:
        """Yield what `receive` needs for each array of row numbers, split along `axis`."""
        if self._table is not None:
            yield from (placement.put(rows.astype(np.int32), axis) for rows in requests)
            return

        def gather(rows: np.ndarray) -> Examples:
            return placement.put(self.examples.take(rows), axis)

        with ThreadPoolExecutor(PREFETCH) as pool:
            ahead: deque[Future[Examples]] = deque()
            for rows in requests:
                ahead.append(pool.submit(gather, rows))
                if len(ahead) > PREFETCH:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)
