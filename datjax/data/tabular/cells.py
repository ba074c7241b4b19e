"""What the cells of a table mean: numbers, categories or nothing.

A cell is text, or a value that Excel, Parquet or pandas has typed already. Each distinct cell of a
column is looked at once.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from datjax.support.names import normalise_name

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"})
TRUTHS = {"false": 0, "true": 1}


def _grammar(mark: str, grouping: str) -> re.Pattern[str]:
    """Return the pattern of a number with this decimal mark and this mark of thousands."""
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{grouping} '’]\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?")


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_DIGITS = {
    ".": str.maketrans("", "", ", '’"),
    ",": str.maketrans(",", ".", ". '’"),
}
_HALF_WIDTH = {ord(sign) + 0xFEE0: sign for sign in "0123456789+-.,"}
_WHOLE = re.compile(r"(-?\d+)[.,]00?")  # not 1,000
_FRACTION = re.compile(r"-?[0-9]+\.(?:[0-9]{1,2}|[0-9]{4,})(?:e[+-]?[0-9]+)?")  # not 1.000
_AMOUNT = re.compile(r"[-+(]?[$€£¥]? ?[-+]?\d[\d., ]*[%$€£¥]?\)?")


class Coded(NamedTuple):
    """Texts as indices into their distinct values. An empty cell is -1."""

    names: tuple[str, ...]
    codes: np.ndarray  # int32 [row]

    @property
    def numbers(self) -> np.ndarray:
        """The codes as floats, with NaN for an empty cell."""
        return np.where(self.codes < 0, np.nan, self.codes)

    def of_rows(self, rows: np.ndarray) -> "Coded":
        """Return some of the rows, which are still coded among all the names."""
        return Coded(self.names, self.codes[rows])


class Styled(NamedTuple):
    """A column as numbers, and the style in which each of its cells is written."""

    values: np.ndarray  # float64 [row]
    styles: Coded


class NumberReading(NamedTuple):
    """A column's distinct cells, as numbers under each decimal mark: NaN where they are none."""

    codes: np.ndarray  # [row], an index into the other fields
    distinct: Sequence[Any] | np.ndarray
    missing: np.ndarray
    numbers: dict[str, np.ndarray]
    numeric: bool  # whether the column is meant to hold numbers

    @property
    def marks(self) -> set[str]:
        """The decimal marks that some cell needs, as 2,5 needs the comma."""
        point, comma = np.isnan(self.numbers["."]), np.isnan(self.numbers[","])
        return {mark for mark, proof in [(".", comma > point), (",", point > comma)] if proof.any()}


def text(cell: object) -> str:
    """Return a cell as it would be typed. Spreadsheets turn 1 into 1.0, which is 1 again here."""
    tidy = _tidy(cell)
    whole = _WHOLE.fullmatch(tidy)
    return whole[1] if whole else tidy


def spelling(cell: object) -> str:
    """Return a cell as text, losing only what nobody can see: padding, and accents' encoding."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    return _tidy(cell) if isinstance(cell, str) else text(cell)


def as_texts(cells: np.ndarray) -> np.ndarray:
    """Return the `text` of each cell."""
    codes, distinct = factorise(cells)
    return np.array([text(cell) for cell in distinct], object)[codes]


def key(cell: object) -> str:
    """Return a text that is equal for two spellings of one value."""
    return unicodedata.normalize("NFKC", text(cell)).casefold()


def lookalikes(names: Iterable[str]) -> list[str]:
    """Return the pairs that differ only in punctuation, which is more likely a slip than meant."""
    first: dict[str, str] = {}
    pairs = [
        (first.setdefault(normalise_name(key(name)).rstrip(".,;:!"), name), name) for name in names
    ]
    return [f"{earlier!r} and {later!r}" for earlier, later in pairs if earlier != later]


def ordered(names: Iterable[str]) -> tuple[str, ...]:
    """Sort the distinct names: by value if all are numbers, and otherwise alphabetically."""
    names = sorted(set(names), key=lambda name: (name.casefold(), name))
    values = {name: _number(name, ".") for name in names}
    if any(map(math.isnan, values.values())):
        return tuple(names)
    return tuple(sorted(names, key=values.__getitem__))


def code(names: Sequence[str]) -> Coded:
    """Return `names` as categories, exactly as they are spelled."""
    choices = ordered(name for name in set(names) if name)
    number = {name: i for i, name in enumerate(choices)}
    return Coded(choices, np.array([number.get(name, -1) for name in names], np.int32))


def categorise(
    cells: np.ndarray, missing: frozenset[str] = frozenset(), verbatim: bool = False
) -> Coded:
    """Return cells as categories. Those whose `key` is in `missing` count as empty.

    Cells of one `key` are one value, under its commonest spelling. With `verbatim`, each spelling
    is a value of its own.
    """
    codes, distinct = factorise(cells)
    texts = list(map(spelling if verbatim else text, distinct))
    if verbatim:
        names = ["" if missing and key(name) in missing else name for name in texts]
    else:
        commonest = dict.fromkeys(missing, "")
        for _, name in sorted(zip(-np.bincount(codes), texts, strict=True)):
            commonest.setdefault(key(name), name)
        names = [commonest[key(name)] for name in texts]
    coded = code(names)
    if all(name in ("", written) for name, written in zip(names, texts, strict=True)):
        return Coded(coded.names, coded.codes[codes])
    merged = Merged(coded.names, coded.codes[codes])
    merged.spellings = np.array(texts, object)[codes]
    return merged


class Merged(Coded):
    """Categories of which some have several spellings."""

    spellings: np.ndarray  # each row's own


def names_among(
    names: Sequence[str], codes: np.ndarray, spellings: np.ndarray | None = None
) -> dict[str, int]:
    """Return the number of each category that these rows have, as if there were no other rows.

    So the order of the names, and the commonest of any `spellings`, follow these rows alone.
    """
    is_present = codes >= 0
    if spellings is None:
        numbers = {names[number]: number for number in np.unique(codes[is_present]).tolist()}
    else:
        tally = Counter(zip(spellings[is_present], codes[is_present].tolist(), strict=True))
        commonest: dict[int, str] = {}
        for name, number in sorted(tally, key=lambda pair: (-tally[pair], pair)):
            commonest.setdefault(number, name)
        numbers = {name: number for number, name in commonest.items()}
    return {name: numbers[name] for name in ordered(numbers)}


def read_numbers(cells: np.ndarray) -> NumberReading:
    """Read a column under both decimal marks, and judge whether it is meant to hold numbers."""
    if cells.dtype.kind in "iuf":
        typed = cells.astype(np.float64)
        either = dict.fromkeys(".,", typed)
        return NumberReading(np.arange(len(cells)), cells, np.isnan(typed), either, True)
    codes, distinct = factorise(cells)
    # Most distinct cells of a large table are plain fractions, which need no second look.
    fractions = [isinstance(cell, str) and bool(_FRACTION.fullmatch(cell)) for cell in distinct]
    values = [
        float(cell) if fraction or _is_number(cell) else _tidy(cell).casefold().replace("−", "-")
        for cell, fraction in zip(distinct, fractions, strict=True)
    ]
    numbers = {mark: np.array([_number(value, mark) for value in values]) for mark in ".,"}
    numbers[","][np.array(fractions, bool)] = np.nan
    missing = np.array([value in MISSING or value != value for value in values], bool)
    like_number = ~np.isnan(numbers["."]) | ~np.isnan(numbers[","])
    for i in np.flatnonzero(~like_number & ~missing):
        like_number[i] = bool(_AMOUNT.fullmatch(str(values[i])))
    # By rows, and by distinct cells: a few numbers among many dashes are numbers still.
    by_rows = 2 * like_number[codes].sum() >= (~missing[codes]).sum()
    numeric = bool(by_rows or 2 * like_number.sum() >= (~missing).sum())
    for i in np.flatnonzero(~like_number & ~missing & numeric):  # as an Asian keyboard types them
        for mark in numbers:
            numbers[mark][i] = _number(str(values[i]).translate(_HALF_WIDTH), mark)
    return NumberReading(codes, distinct, missing, numbers, numeric)


def _tidy(cell: object) -> str:
    """Return a cell as text, with single spaces and composed accents. An absent one is empty."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if not isinstance(cell, str):
        cell = "" if _is_absent(cell) else str(cell)
    return " ".join(unicodedata.normalize("NFC", str(cell)).replace("\0", " ").split())


def _is_absent(cell: object) -> bool:
    """Return whether a cell is None, or unequal to itself as NaN, NaT and pandas' NA are."""
    same = cell == cell  # NA answers with NA, and not with False
    return cell is None or not (isinstance(same, bool | np.bool_) and same)


def factorise(cells: np.ndarray) -> tuple[np.ndarray, Sequence[Any] | np.ndarray]:
    """Return each cell's index among the distinct cells, and the distinct cells."""
    if cells.dtype.kind not in "OT":
        _, first, codes = np.unique(cells, return_index=True, return_inverse=True)
        return codes, cells[first]
    number = defaultdict[object, int](count().__next__)
    return np.fromiter(map(number.__getitem__, cells.tolist()), np.intp, len(cells)), list(number)


def _is_number(cell: object) -> bool:
    return isinstance(cell, int | float | Decimal | np.number) and not isinstance(cell, bool)


def _number(value: str | float, mark: str) -> float:
    """Return the number that a text spells under this decimal mark, or else NaN."""
    if not isinstance(value, str):
        return value
    return float(value.translate(_DIGITS[mark])) if _GRAMMARS[mark].fullmatch(value) else math.nan
