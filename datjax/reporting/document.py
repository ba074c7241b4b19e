"""A report's tables as plain text, which each format lays out and escapes in its own way."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

FLAG = "!"


class Entry(NamedTuple):
    """One cell of a table."""

    value: str = ""
    spread: str = ""  # what follows ±
    best: bool = False
    flagged: bool = False  # one of the table's warnings is about it

    @property
    def text(self) -> str:
        return f"{self.value} ± {self.spread}" if self.spread else self.value


MISSING = Entry("–")


class Line(NamedTuple):
    """One row of a table."""

    label: str
    entries: Sequence[Entry]
    aside: bool = False  # for reference: a trivial baseline or a published figure
    indented: bool = False  # it belongs to the line above


@dataclass(frozen=True)
class Table:
    """A titled table, with the warnings and notes that go below it."""

    title: str
    caption: str = ""
    header: Sequence[str] = ()  # of the labels, then of the entries
    lines: Sequence[Line] = ()
    groups: Sequence[str] = ()  # a heading above each entry's own, shared by neighbours
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    prose: bool = False  # whether the entries are words, to be set flush left


def printable(text: str) -> str:
    """Return `text` on one line, with control characters spelt out so no terminal obeys them."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") else char
        for char in text
    )


def csv_line(cells: Iterable[Any]) -> str:
    """Return one line of CSV, in which no cell is a formula."""
    # Some Pythons quote only the line breaks that are in the terminator, so it has both at first.
    csv.writer(text := io.StringIO()).writerow(map(inert, cells))
    return text.getvalue().removesuffix("\r\n") + "\n"


def inert(value: Any) -> Any:
    """Put a quote before text that a spreadsheet would run as a formula. `-90%` is none."""
    if not isinstance(value, str) or re.fullmatch(r"[+-][\d.]+%?", value):
        return value
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
