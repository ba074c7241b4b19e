"""Notes on the cells that reading merged or dropped.

Cells are compared with the values that they became, so nothing here knows a rule of reading.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from datjax.data.tabular.cells import Coded, factorise, spelling
from datjax.support.messages import abbreviate_list

MOST_COLUMNS = 20  # that a note names


class ReadingLoss(NamedTuple):
    """The spellings of one column that reading merged or dropped."""

    column: str
    of_numbers: bool
    merged: list[list[str]]  # each list became one value
    dropped: list[str]  # these became missing


def reading_loss(column: str, cells: np.ndarray, read: Coded | np.ndarray) -> ReadingLoss:
    """Return what was merged or dropped when `cells` became `read`: categories, or numbers."""
    of_numbers = not isinstance(read, Coded)
    if cells.dtype.kind == "f":
        return ReadingLoss(column, of_numbers, [], [])
    codes, distinct = factorise(cells)
    values = np.empty(len(distinct))
    values[codes] = read.numbers if isinstance(read, Coded) else read
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    missing, spellings = np.isnan(values), defaultdict(set)
    for i in np.flatnonzero((counts[which] > 1) & ~missing).tolist():
        written = spelling(distinct[i])
        # Rounding leaves -0.0 beside 0.0 in what a program has written.
        is_zero = of_numbers and values[i] == 0
        spellings[values[i]].add(written.removeprefix("-") if is_zero else written)
    merged = sorted(sorted(alike) for alike in spellings.values() if len(alike) > 1)
    dropped = sorted({spelling(distinct[i]) for i in np.flatnonzero(missing).tolist()} - {""})
    return ReadingLoss(column, of_numbers, merged, dropped)


def loss_notes(losses: Iterable[ReadingLoss], trained: bool = False) -> Iterator[str]:
    """Yield at most four notes on these losses, each with the flags that would prevent it.

    A model that is `trained` reads as it did then, so its user is told to train with those flags.
    """
    losses, verb = list(losses), "train with" if trained else "pass"
    for of_numbers, value, flags in [
        (False, "value", "--verbatim"),
        (True, "number", "--categorical COLUMN and --verbatim"),
    ]:
        alike = [lost for lost in losses if lost.of_numbers == of_numbers]
        merged = {lost.column: [_quoted(same, " = ") for same in lost.merged] for lost in alike}
        dropped = {lost.column: [_quoted(lost.dropped, ", ")] for lost in alike if lost.dropped}
        for finding, by_column, aim in [
            (f"Read as one {value}", merged, "To keep them apart"),
            (f"Read as a missing {value}", dropped, "To keep such cells"),
        ]:
            names = [
                f"{name!r} ({abbreviate_list(what)})" for name, what in by_column.items() if what
            ]
            if names:
                yield (
                    f"{finding}: column {abbreviate_list(names, MOST_COLUMNS)}. {aim}, {verb} "
                    f"{flags}."
                )


def _quoted(spellings: list[str], between: str) -> str:
    return abbreviate_list([repr(written[:60]) for written in spellings], 8, between)
