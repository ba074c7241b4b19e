"""A table's columns as rows: numbers, and the indices of categories. NaN is missing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from datjax.data.domains import Column, DomainData
from datjax.data.offsets import centred, rounded
from datjax.data.options import DataOptions
from datjax.data.tabular.cells import MISSING, Reading, categorise, key, read_numbers, text
from datjax.data.tabular.labels import Labels, labelled
from datjax.data.tabular.sheets import Sheet
from datjax.data.tabular.suspects import suspects
from datjax.errors import UserError
from datjax.phrases import counted, some
from datjax.terms import option

MAX_CATEGORIES = 1000  # of one column
MAX_INPUTS = 20_000  # numeric columns and categories, together
LARGEST = 1e30  # leaves room in float32 to subtract and scale
UNSEEN = -1


def load_table(sheet: Sheet, labels: Labels, options: DataOptions) -> DomainData:
    if not sheet.columns:
        raise UserError(
            f"{sheet.origin} has no column to learn from, besides the label, the domain and those "
            "that are ignored."
        )
    declared = {*sheet.categorical, *sheet.require(options.categorical, "for --categorical")}
    readings = {
        name: reading
        for name, cells in sheet.columns.items()
        if name not in declared and (reading := read_numbers(cells)).numeric
    }
    remedy = "Mend or empty the cell, or pass the column to --categorical or --ignore."
    values, columns = _numbers(sheet, readings, options.decimal, remedy), []
    comma = "," in ({options.decimal} if options.decimal else _shown(readings))
    for name, cells in sheet.columns.items():
        categories = None
        if name not in readings:
            categories, codes = categorise(cells, MISSING)
            values[name] = np.where(codes < 0, np.nan, codes)
        columns.append(Column(name, categories, comma))
    _check_width(columns, sheet.origin)

    exact = _stack([values[name] for name in sheet.columns])
    content = [tuple(map(key, (column.name, *(column.categories or ())))) for column in columns]
    data = replace(labelled(rounded(exact) + 0, labels, *content), columns=tuple(columns))  # no -0
    notes = (*sheet.notes, *data.notes, *suspects(data, exact))
    return centred(replace(data, notes=notes), exact)


def encode(
    sheet: Sheet, columns: Sequence[Column], options: DataOptions, warn: Callable[[str], object]
) -> np.ndarray:
    """The rows of `sheet` in the `columns` of a model's training data, not yet rounded."""
    names = sheet.require([column.name for column in columns], "that the model needs")
    readings = {
        name: read_numbers(sheet.columns[name])
        for name, column in zip(names, columns, strict=True)
        if column.categories is None
    }
    comma = any(column.decimal_comma for column in columns)
    values = _numbers(sheet, readings, options.decimal, "Mend or empty the cell.", comma)
    for name, column in zip(names, columns, strict=True):
        if column.categories is not None:
            known = {key(category): i for i, category in enumerate(column.categories)}
            found, codes = categorise(sheet.columns[name], MISSING)
            values[name] = np.array([*(known.get(key(c), UNSEEN) for c in found), np.nan])[codes]
            if unseen := [repr(category) for category in found if key(category) not in known]:
                rows = counted(int((values[name] == UNSEEN).sum()), "row")
                warn(f"The model does not know {some(unseen)} in column {name!r} ({rows}).")
    return _stack([values[name] for name in names])


def _stack(values: Sequence[np.ndarray]) -> np.ndarray:
    x = np.stack(values, axis=1, dtype=np.float64)
    x[np.isnan(x)] = np.nan  # one NaN, bit for bit
    return x


def _shown(readings: Mapping[str, Reading]) -> set[str]:
    return set().union(*(reading.marks for reading in readings.values()))


def _numbers(
    sheet: Sheet,
    readings: Mapping[str, Reading],
    decimal: str | None,
    remedy: str,
    comma_expected: bool = False,
) -> dict[str, np.ndarray]:
    """1,234 is read by the decimal mark that its column, or else the table, shows elsewhere.

    So is 1.234, which without any sign is a fraction, unless a decimal comma is expected.
    """
    shown, values = _shown(readings), {}
    for name, reading in readings.items():
        marks = {decimal} if decimal else reading.marks or shown
        point, comma = reading.numbers["."], reading.numbers[","]
        doubts = {"comma": np.abs(point) > np.abs(comma)}
        doubts["point"] = (np.abs(comma) > np.abs(point)) & comma_expected
        for sign, doubtful in doubts.items():
            if len(marks) != 1 and doubtful.any():
                raise UserError(
                    f"{_cell(sheet, name, doubtful[reading.codes])}, whose {sign} may mark "
                    f"decimals or thousands. Give the decimal mark: {option('decimal', ',')} or "
                    f"{option('decimal', '.')}"
                )
        numbers = comma if marks == {","} else point
        if (wrong := ~reading.missing & ~(np.abs(numbers) <= LARGEST)).any():
            mark = f" with the decimal mark {min(marks, key='.,'.index)!r}" if reading.marks else ""
            raise UserError(
                f"{_cell(sheet, name, wrong[reading.codes])}, which is not a plain number"
                f"{mark}. {remedy}"
            )
        values[name] = numbers[reading.codes]
    return values


def _cell(sheet: Sheet, name: str, rows: np.ndarray) -> str:
    first = rows.argmax()
    value = text(sheet.columns[name][first])[:60]
    return f"Column {name!r} of {sheet.origin} holds {value!r} in row {sheet.rows[first]:,}"


def _check_width(columns: Sequence[Column], origin: str) -> None:
    widest = max(columns, key=lambda column: len(column.categories or ()))
    if (count := len(widest.categories or ())) > MAX_CATEGORIES:
        raise UserError(
            f"Column {widest.name!r} of {origin} has {count:,} different texts, and the limit is "
            f"{MAX_CATEGORIES:,} categories. If it is an identifier, a date or free text, pass it "
            "to --ignore."
        )
    if (width := sum(len(column.categories or [0]) for column in columns)) > MAX_INPUTS:
        raise UserError(
            f"{origin} has {width:,} numeric columns and categories, and the limit is "
            f"{MAX_INPUTS:,}. Pass some columns to --ignore, such as {widest.name!r}."
        )
