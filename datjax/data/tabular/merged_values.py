"""What reading merged or dropped. It compares cells with their values, and so knows no rule."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from datjax.data.tabular.cells import Coded, factorise, spelling
from datjax.support.messages import abbreviate_list

MOST_COLUMNS = 20  # that a note names


class Loss(NamedTuple):
    column: str
    of_numbers: bool
    merged: list[list[str]]  # each list became one value
    dropped: list[str]  # these became missing


def loss(column: str, cells: np.ndarray, read: Coded | np.ndarray) -> Loss:
    """`read` is what each of `cells` became: a category, or a number with NaN for missing."""
    found = Loss(column, not isinstance(read, Coded), [], [])
    if cells.dtype.kind == "f":
        return found
    codes, distinct = factorise(cells)
    values = np.empty(len(distinct))
    values[codes] = read.numbers if isinstance(read, Coded) else read
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    missing, spellings = np.isnan(values), defaultdict(set)
    for i in np.flatnonzero((counts[which] > 1) & ~missing).tolist():
        written = spelling(distinct[i])
        # Rounding leaves -0.0 beside 0.0 in what a program has written.
        is_zero = found.of_numbers and values[i] == 0
        spellings[values[i]].add(written.removeprefix("-") if is_zero else written)
    return found._replace(
        merged=sorted(sorted(alike) for alike in spellings.values() if len(alike) > 1),
        dropped=sorted({spelling(distinct[i]) for i in np.flatnonzero(missing).tolist()} - {""}),
    )


def loss_notes(losses: Iterable[Loss], trained: bool = False) -> Iterator[str]:
    """At most four. A model that is `trained` reads as it did then, so no flag can change it."""
    losses, verb = list(losses), "train with" if trained else "pass"
    for of_numbers, value, flags in [
        (False, "value", "--verbatim"),
        (True, "number", "--categorical COLUMN and --verbatim"),
    ]:
        alike = [one for one in losses if one.of_numbers == of_numbers]
        merged = {one.column: [_quoted(same, " = ") for same in one.merged] for one in alike}
        dropped = {one.column: [_quoted(one.dropped, ", ")] for one in alike if one.dropped}
        for finding, by_column, aim in [
            (f"Read as one {value}", merged, "To keep them apart"),
            (f"Read as a missing {value}", dropped, "To keep such cells"),
        ]:
            if names := [
                f"{name!r} ({abbreviate_list(what)})" for name, what in by_column.items() if what
            ]:
                yield (
                    f"{finding}: column {abbreviate_list(names, MOST_COLUMNS)}. {aim}, {verb} "
                    f"{flags}."
                )


def _quoted(spellings: list[str], between: str) -> str:
    return abbreviate_list([repr(one[:60]) for one in spellings], 8, between)
