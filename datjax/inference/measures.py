"""What is measured of each row to find drift: numbers' values and spreads, gaps and categories."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from datjax.data.kinds.base import Preprocessing

MOST_ROWS, MOST_IMAGES = 10_000, 256  # of one set of rows, a sample of this size is measured
NUMBERS_AT_ONCE = 2**20
FLOOR = 0.5  # standard deviations: less is no drift, however alike the training domains are
SHARE_SCALE = 0.5  # the standard deviation of a coin toss


class Totals(NamedTuple):
    """The count, sums and extremes of each measure, over the rows that have it."""

    rows: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    least: np.ndarray
    most: np.ndarray


class Summary(NamedTuple):
    """The training domains' measures. All but `centre` and `cell_rows` have an entry for each."""

    centre: np.ndarray  # of each number, from which its spread is measured
    low: np.ndarray  # the least mean of one class in one domain
    high: np.ndarray  # and the greatest
    between: np.ndarray  # how far apart the domains' means lie, or the floor
    deviation: np.ndarray  # the greatest within one class of one domain
    least: np.ndarray  # of single rows
    most: np.ndarray
    cell_rows: np.ndarray  # the mean size of one class in one domain


class Measures:
    """An input's measures: each number's share of gaps, mean and spread, then the categories'."""

    def __init__(self, form: Preprocessing) -> None:
        self._form = form
        self._numeric, self._categorical = form.measured_names, form.categorical_columns

    @property
    def names(self) -> list[tuple[str, str]]:
        """The column and the name of each measure."""
        kinds = "share missing", "mean", "spread"
        names = [(name, kind) for kind in kinds for name in self._numeric.values()]
        for column in self._categorical.values():
            own = (column.categories[code] for code in column.shown if column.seen[code])
            shares = ["missing", "unknown", *(f"of {name!r}" for name in own)]
            names += [(column.name, f"share {share}") for share in shares]
        return names

    def centre(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return each number's rough mean. Measuring from it keeps large numbers' digits."""
        totals = self.totals(x, rows[:: 1 + len(rows) // 500], np.zeros(len(self._numeric)))
        return (totals.total / np.maximum(totals.rows, 1))[self._means]

    def origins(self, centre: np.ndarray) -> np.ndarray:
        """Return, as a column, what to add to each measure to have it in the user's terms."""
        origins, offset = np.zeros((len(self.names), 1)), dict(enumerate(self._form.offset))
        origins[self._means, 0] = centre + [offset.get(i, 0) for i in self._numeric]
        return origins

    def between(self, apart: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Return `apart`, but at least the floor. A constant's deviation counts as 1."""
        least, count = np.full(len(apart), FLOOR * SHARE_SCALE), len(self._numeric)
        deviation = np.sqrt(np.where(variance > 0, variance, 1))
        # A shift moves the spread too, though by no more than it moves the mean.
        least[count : 3 * count] = np.tile(np.fmax(apart, FLOOR * deviation)[self._means], 2)
        return np.fmax(apart, least)

    def totals(
        self,
        x: np.ndarray,
        rows: np.ndarray,
        centre: np.ndarray,
        bounds: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Totals:
        """Add up the measures of `rows`. `x` may be memory-mapped, so it is read in parts."""
        parts = []
        for part in self._parts(rows):
            values = self._of_rows(x[part], centre)
            values = values.clip(*bounds) if bounds else values
            present = ~np.isnan(values)
            known = np.where(present, values, 0)
            sums = (each.sum(axis=0) for each in (present, known, known**2))
            parts.append((*sums, np.fmin.reduce(values), np.fmax.reduce(values)))
        joins = np.add, np.add, np.add, np.fmin, np.fmax
        by_field = zip(joins, zip(*parts, strict=True), strict=True)
        return Totals(*(join.reduce(field) for join, field in by_field))

    @property
    def _means(self) -> slice:
        return slice(len(self._numeric), 2 * len(self._numeric))

    def _parts(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the rows, or a sample of them, in parts that fit in memory."""
        if len(rows) > (most := MOST_IMAGES if self._form.pixels else MOST_ROWS):
            rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
        size = max(1, NUMBERS_AT_ONCE // math.prod(self._form.input_shape))
        return (rows[first : first + size] for first in range(0, len(rows), size))

    def _of_rows(self, raw: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """Return `[row, measure]`. The mean and the spread of what is missing are NaN."""
        moved = self._form.measured(raw) - centre
        blocks = [np.isnan(moved), moved, np.abs(moved)]
        if inner := tuple(range(1, moved.ndim - 1)):  # such as a series' times
            blocks = [np.nansum(block, inner) / (~np.isnan(block)).sum(inner) for block in blocks]
        for index, column in self._categorical.items():
            codes = raw[:, index, None]
            missing, known = np.isnan(codes), np.isin(codes, np.flatnonzero(column.seen))
            own = np.array([code for code in column.shown if column.seen[code]], int)
            blocks += [missing, ~(missing | known), codes == own]
        return np.concatenate(blocks, axis=1, dtype=np.float64)
