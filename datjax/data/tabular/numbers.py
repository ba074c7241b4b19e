"""A table's columns as numbers, under the decimal mark that the table shows."""

from collections.abc import Mapping, Sequence, Set

import numpy as np

from datjax.data.tabular.cells import NumberReading, read_numbers, text
from datjax.data.tabular.sheets import Sheet
from datjax.errors import UserError
from datjax.support.messages import option

LARGEST = 1e30  # leaves room in float32 to subtract and scale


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
    return np.stack([values[name] for name in names], axis=1)


def shown_marks(readings: Mapping[str, NumberReading]) -> set[str]:
    """Return the decimal marks that some cell of these columns needs."""
    return set().union(*(reading.marks for reading in readings.values()))


def numbers_of(
    sheet: Sheet,
    readings: Mapping[str, NumberReading],
    decimal: str | None,
    remedy: str,
    comma_expected: bool = False,
    elsewhere: Set[str] = frozenset(),
) -> dict[str, np.ndarray]:
    """Return each column's numbers, and refuse a cell that is no number or is ambiguous.

    1,234 is read by the decimal mark that its column, or else the table, shows elsewhere. So is
    1.234, which without any sign is a fraction, unless a decimal comma is expected.
    """
    shown, values = shown_marks(readings) | elsewhere, {}
    for name, reading in readings.items():
        marks = {decimal} if decimal else reading.marks or shown
        point, comma = reading.numbers["."], reading.numbers[","]
        doubts = {"comma": np.abs(point) > np.abs(comma)}
        doubts["point"] = (np.abs(comma) > np.abs(point)) & comma_expected
        for sign, doubtful in doubts.items():
            if len(marks) != 1 and doubtful.any():
                raise UserError(
                    f"{cell_in(sheet, name, doubtful[reading.codes])}, whose {sign} may mark "
                    f"decimals or thousands. Give the decimal mark: {option('decimal', ',')} or "
                    f"{option('decimal', '.')}"
                )
        numbers = comma if marks == {","} else point
        if (wrong := ~reading.missing & ~(np.abs(numbers) <= LARGEST)).any():
            mark = f" with the decimal mark {min(marks, key='.,'.index)!r}" if reading.marks else ""
            raise UserError(
                f"{cell_in(sheet, name, wrong[reading.codes])}, which is not a plain number"
                f"{mark}. {remedy}"
            )
        values[name] = numbers[reading.codes]
    return values


def cell_in(sheet: Sheet, name: str, rows: np.ndarray) -> str:
    """Describe the first cell of a column that the mask `rows` selects, to begin an error."""
    first = rows.argmax()
    value = text(sheet.columns[name][first])[:60]
    return f"Column {name!r} of {sheet.origin} holds {value!r} in row {sheet.rows[first]:,}"
