"""A table's columns as numbers, under the decimal mark that the table shows."""

from collections.abc import Mapping, Sequence, Set

import numpy as np

from datjax.data.tabular.cells import TRUTHS, Coded, NumberReading, Styled, key, read_numbers, text
from datjax.data.tabular.sheets import Sheet, row_numbers
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list, option

LARGEST = 1e30  # leaves room in float32 to subtract and scale
# The styles of a number, each named by an example
BIT, WHOLE = "1", "12"
FRACTION, THOUSANDS = {".": "1.5", ",": "1,5"}, {".": "1,000", ",": "1.000"}  # by the decimal mark
PADDED = "1.500"  # a fraction, though it ends in a zero as thousands often do
GUESSED = "1.234"  # taken for a fraction, though nothing in the table showed its decimal mark


def column_values(
    sheet: Sheet, names: Sequence[str], decimal: str | None, remedy: str
) -> np.ndarray:
    """Return these columns as `[row, name]`, with NaN for a gap.

    The other columns are read only if they are needed to settle what 1,234 means.
    """
    readings = {name: read_numbers(sheet.columns[name]) for name in names}
    doubtful = any(
        not r.marks and (r.numbers["."] != r.numbers[","])[~r.missing].any()
        for r in readings.values()
    )
    others = map(read_numbers, sheet.columns.values()) if doubtful and not decimal else ()
    shown = set().union(*(reading.marks for reading in others if reading.numeric))
    values = numbers_of(sheet, readings, decimal, remedy, elsewhere=shown)
    return np.stack([values[name].values for name in names], axis=1)


def shown_marks(readings: Mapping[str, NumberReading]) -> set[str]:
    """Return the decimal marks that some cell of these columns needs."""
    return set().union(*(reading.marks for reading in readings.values()))


def numbers_of(
    sheet: Sheet,
    readings: Mapping[str, NumberReading],
    decimal: str | None,
    remedy: str,
    elsewhere: Set[str] = frozenset(),
    trained: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, Styled]:
    """Return each column's numbers, and refuse a cell that is no number or is ambiguous.

    1,234 and 1.234 are read by the decimal mark that their column shows. Failing that, they mean
    what they meant in the styles in which the column was `trained`, or else follow the table.
    """
    sheet.require_values(readings)
    shown, values = shown_marks(readings) | elsewhere, {}
    styles = {name: set((trained or {}).get(name, ())) for name in readings}
    is_resaved = any(r.marks - _marks_of(styles[name]) for name, r in readings.items())
    for name, reading in readings.items():
        habit = set() if is_resaved and len(shown) == 1 else _habit(reading, styles[name])
        marks = {decimal} if decimal else reading.marks or habit or shown
        if not decimal:
            _refuse_doubts(sheet, name, reading, marks, styles[name])
        numbers = reading.numbers["," if marks == {","} else "."]
        if (wrong := ~reading.missing & ~(np.abs(numbers) <= LARGEST)).any():
            mark = f" with the decimal mark {min(marks, key='.,'.index)!r}" if reading.marks else ""
            raise UserError(
                f"{cell_in(sheet, name, wrong[reading.codes])}, which is not a plain number"
                f"{mark}. {remedy}{_further_texts(sheet, readings, name, wrong[reading.codes])}"
            )
        values[name] = Styled(numbers[reading.codes], _styles(reading, marks))
    return values


def _further_texts(
    sheet: Sheet, readings: Mapping[str, NumberReading], named: str, wrong: np.ndarray
) -> str:
    """Return a sentence on the other cells that are no numbers, so that one edit can mend all."""
    places = []
    for name, reading in readings.items():
        is_text = ~reading.missing & np.isnan(np.fmin(*reading.numbers.values()))
        rows = (
            np.flatnonzero(wrong)[1:] if name == named else np.flatnonzero(is_text[reading.codes])
        )
        if len(rows):
            places.append(f"{name!r} in {row_numbers(sheet.rows[rows].tolist())}")
    return f" The same goes for column {abbreviate_list(places, 8, '; ')}." if places else ""


def with_truths(reading: NumberReading, styles: Sequence[str]) -> NumberReading:
    """Read True and False as numbers, if training had nothing but 1 and 0 in the column."""
    if set(styles) <= {BIT}:
        for i in np.flatnonzero(np.isnan(reading.numbers["."]) & ~reading.missing).tolist():
            if (truth := TRUTHS.get(key(reading.distinct[i]))) is not None:
                reading.numbers["."][i] = reading.numbers[","][i] = truth
    return reading


def _doubtful(reading: NumberReading) -> dict[str, np.ndarray]:
    """Return masks of the distinct cells in which a sign may mark decimals or thousands."""
    point, comma = np.abs(reading.numbers["."]), np.abs(reading.numbers[","])
    return {",": point > comma, ".": comma > point}


def _marks_of(styles: Set[str]) -> set[str]:
    """Return the decimal marks under which cells have these styles."""
    marks = {mark for mark in ".," if styles & {FRACTION[mark], THOUSANDS[mark]}}
    return marks | {"."} if PADDED in styles else marks


def _habit(reading: NumberReading, styles: Set[str]) -> set[str]:
    """Return the decimal mark of training, if the column had each doubtful sign then too."""
    signs = {sign for sign, doubtful in _doubtful(reading).items() if doubtful.any()}
    return _marks_of(styles) if signs and signs <= set("".join(styles)) else set()


def _refuse_doubts(
    sheet: Sheet, name: str, reading: NumberReading, marks: Set[str], styles: Set[str]
) -> None:
    """Refuse a cell whose sign is not settled by the decimal `marks` that apply to its column."""
    doubtful, is_unsettled = _doubtful(reading), len(marks) != 1
    whole = (reading.numbers["."] == reading.numbers[","]) & (reading.numbers["."] % 1 == 0)
    stops = {",": is_unsettled, ".": is_unsettled and sheet.decimal_comma}
    if not (sheet.guesses or reading.marks or marks == {","}):
        # Whoever writes 45 without decimals writes 12.5 without zeros, so 12.500 is suspect.
        has_zeros = (reading.numbers[","][doubtful["."]] % 10 == 0).any() and PADDED not in styles
        was_whole = bool(styles) and styles <= {BIT, WHOLE}
        stops["."] |= (whole.any() and (is_unsettled or has_zeros)) or (was_whole and is_unsettled)
    give = f"Give the decimal mark: {option('decimal', ',')} or {option('decimal', '.')}"
    for sign, word in ((",", "comma"), (".", "point")):
        if stops[sign] and doubtful[sign].any():
            raise UserError(
                f"{cell_in(sheet, name, doubtful[sign][reading.codes])}, whose {word} may mark "
                f"decimals or thousands. {give}"
            )
    if styles == {GUESSED} and marks != {"."}:
        is_text = np.array([isinstance(cell, str) for cell in reading.distinct], bool)
        if (unlike := whole & is_text).any():
            raise UserError(
                f"{cell_in(sheet, name, unlike[reading.codes])}, and in training all its cells "
                f"were like 1.234, which was read as a fraction. If that is right, pass "
                f"{option('decimal', '.')}, and otherwise train with {option('decimal', ',')}"
            )


def _styles(reading: NumberReading, marks: Set[str]) -> Coded:
    """Return the style of each row's number."""
    mark, other_mark = ",." if marks == {","} else ".,"
    read, other = np.abs(reading.numbers[mark]), np.abs(reading.numbers[other_mark])
    tests = {
        THOUSANDS[mark]: read > other,
        GUESSED: (read < other) & (len(marks) != 1),
        PADDED: (read < other) & (other % 10 == 0) & (mark == "."),
        FRACTION[mark]: (read < other) | (read % 1 > 0),
        BIT: np.isin(reading.numbers[mark], (0, 1)),
        WHOLE: ~reading.missing,
    }
    codes = np.select(list(tests.values()), range(len(tests)), -1).astype(np.int8)
    return Coded(tuple(tests), codes[reading.codes])


def cell_in(sheet: Sheet, name: str, rows: np.ndarray) -> str:
    """Describe the first cell of a column that the mask `rows` selects, to begin an error."""
    first = rows.argmax()
    value = text(sheet.columns[name][first])[:60]
    return f"Column {name!r} of {sheet.origin} holds {value!r} in row {sheet.rows[first]:,}"
