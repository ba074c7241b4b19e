"""A table's columns as rows: numbers, and the indices of categories. NaN is missing."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from datjax.data.domains import Column, DomainData
from datjax.data.offsets import centred, rounded
from datjax.data.options import DataOptions
from datjax.data.tabular.cells import MISSING, categorise, key, read_numbers
from datjax.data.tabular.labels import Labels, labelled
from datjax.data.tabular.numbers import numbers_of, shown_marks
from datjax.data.tabular.sheets import Sheet
from datjax.data.tabular.suspects import suspects
from datjax.errors import UserError
from datjax.phrases import counted, some

MAX_CATEGORIES = 1000  # of one column
MAX_INPUTS = 20_000  # numeric columns and categories, together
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
    values, columns = numbers_of(sheet, readings, options.decimal, remedy), []
    comma = "," in ({options.decimal} if options.decimal else shown_marks(readings))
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
    values = numbers_of(sheet, readings, options.decimal, "Mend or empty the cell.", comma)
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
