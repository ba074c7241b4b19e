"""Rows that lie between two stray quotation marks, which make one cell of them all."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from datjax.errors import UserError

_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?")
_DOUBLED = re.compile(rb'\w""|""\w')
MANY_QUOTED = 10  # cells, for each one that looks like rows


class QuoteError(UserError):
    """A file cannot be read if its quotation marks enclose cells."""


class LongCell(NamedTuple):
    """A quoted cell of several lines."""

    row: int
    has_rows: bool  # each of its lines has as many separators as a row has there
    fits_columns: bool  # and some value in them is like those of the column that it would be in


def long_cells(
    names: Sequence[str], columns: Mapping[str, np.ndarray], rows: np.ndarray, separator: str
) -> list[LongCell]:
    """Judge each cell of several lines. `names` are those of the header, with any blank ones."""

    @cache
    def patterns_in(name: str) -> set[str]:
        return set(map(_pattern, set(columns.get(name, ())))) - {""}

    def judged(place: int, row: int, cell: str) -> LongCell:
        whole = separator * place + cell + separator * (len(names) - 1 - place)
        lines = [line.split(separator) for line in whole.splitlines() if line]
        if any(len(line) != len(names) for line in lines):
            return LongCell(row, has_rows=False, fits_columns=False)
        values = (pair for line in lines for pair in zip(names, line, strict=True))
        fits = any(_pattern(v) in patterns_in(name) for name, v in values if name != names[place])
        return LongCell(row, has_rows=True, fits_columns=fits)

    spanning = np.flatnonzero(np.diff(rows, append=np.inf) > 1)
    return sorted(
        judged(place, int(row), cell)
        for place, name in enumerate(names)
        if name in columns
        for row, cell in zip(rows[spanning], columns[name][spanning], strict=True)
        if "\n" in cell or "\r" in cell
    )


def is_quoted_with_care(
    start: bytes, columns: Mapping[str, np.ndarray], separator: str, cells: Sequence[LongCell]
) -> bool:
    """Return whether a program quoted this file, and so would have doubled any stray mark.

    That shows in a doubled mark near the `start`, or in many other cells that needed their quotes.
    """
    needing = sum(separator in cell or "\n" in cell for own in columns.values() for cell in own)
    suspects = sum(cell.has_rows for cell in cells)
    return bool(_DOUBLED.search(start)) or needing >= MANY_QUOTED * suspects


def _pattern(cell: str) -> str:
    """Return a cell with 0 for each number, so that r12 is like r7."""
    return _NUMBER.sub("0", cell.strip())
