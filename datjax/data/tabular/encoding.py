"""A table's columns as rows: numbers, and the indices of categories. NaN is missing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from datjax.data.domains import Column, DomainData
from datjax.data.large_numbers import rounded, with_offset
from datjax.data.memory_limit import within_memory
from datjax.data.options import DataOptions
from datjax.data.tabular.cells import MISSING, Coded, categorise, key, names_among, read_numbers
from datjax.data.tabular.column_warnings import column_warnings
from datjax.data.tabular.labels import Labels, labelled
from datjax.data.tabular.merged_values import ReadingLoss, loss_notes, reading_loss
from datjax.data.tabular.numbers import numbers_of, shown_marks
from datjax.data.tabular.sheets import Sheet
from datjax.data.tabular.times import days_of, time_form
from datjax.errors import UserError
from datjax.support.former_rules import Former
from datjax.support.messages import abbreviate_list, counted

MAX_CATEGORIES = 1000  # of one column
MAX_INPUTS = 20_000  # numeric columns and categories, together
UNSEEN = -1

Read = Coded | np.ndarray  # a column as categories, or as numbers


def load_table(sheet: Sheet, labels: Labels, options: DataOptions) -> DomainData:
    """Return a table as data to train on, with warnings about its columns."""
    if not sheet.columns:
        raise UserError(
            f"{sheet.origin} has no column to learn from, besides the label, the domain and those "
            "that are ignored."
        )
    with within_memory(sheet.origin):
        columns, values = _read_columns(sheet, options)
        _check_width(columns, sheet.origin)
        exact = _stack(values)
        content = [tuple(map(key, (column.name, *(column.categories or ())))) for column in columns]
        data = labelled(rounded(exact) + 0, labels, *content)  # no -0
        data = replace(data, columns=tuple(columns))
        losses = (
            reading_loss(column.name, sheet.columns[column.name], read)
            for column, read in zip(columns, values, strict=True)
        )
        notes = (*sheet.notes, *data.notes, *loss_notes(losses), *column_warnings(data, exact))
        data = with_offset(replace(data, notes=notes), exact, options.former_rules)
    spellings = [getattr(read, "spellings", None) for read in values]
    return replace(data, relearn=partial(_learnt_from, data, spellings))


def _learnt_from(
    data: DomainData, spellings: Sequence[np.ndarray | None], rows: np.ndarray
) -> dict[str, Any]:
    """Return what changes in a table if only `rows` decide its offset and its categories."""
    changes = data.relearn(rows) if data.relearn else {}
    columns = list(data.columns or ())
    for place, column in enumerate(columns):
        if column.categories is None:
            continue
        codes, written = np.nan_to_num(data.x[:, place], nan=-1).astype(int), spellings[place]
        own = names_among(
            column.categories, codes[rows], None if written is None else written[rows]
        )
        if tuple(own) == column.categories:
            continue
        if "x" not in changes:
            changes["x"] = data.x.copy()
        new_codes = np.full(len(column.categories) + 1, UNSEEN, np.float32)
        new_codes[list(own.values())], new_codes[-1] = np.arange(len(own)), np.nan  # a gap is last
        changes["x"][:, place] = new_codes[codes]
        # A column that is empty in these rows keeps one input, which is always 0.
        columns[place] = replace(column, categories=tuple(own) or ("",))
        changes["columns"] = tuple(columns)
    return changes


def _read_columns(sheet: Sheet, options: DataOptions) -> tuple[list[Column], list[Read]]:
    """Decide whether each column holds times, numbers or categories, and read it so."""
    declared = {*sheet.categorical, *sheet.require(options.categorical, "for --categorical")}
    remedy = "Mend or empty the cell, or pass the column to --categorical or --ignore."
    values: dict[str, Read] = {}
    readings, times = {}, {}
    for name in (name for name in sheet.columns if name not in declared):
        reading = read_numbers(sheet.columns[name])
        if Former.DATES_AS_CATEGORIES not in options.former_rules and (form := time_form(reading)):
            values[name], times[name] = days_of(sheet, name, reading, form, remedy)
        elif reading.numeric:
            readings[name] = reading
    values.update(numbers_of(sheet, readings, options.decimal, remedy))
    comma = "," in ({options.decimal} if options.decimal else shown_marks(readings))

    columns = []
    for name, cells in sheet.columns.items():
        if name in values:
            columns.append(Column(name, None, comma, time=times.get(name)))
            continue
        coded, verbatim = categorise(cells, MISSING, options.verbatim), options.verbatim
        if name in sheet.categorical and Former.PLAIN_NAMES not in options.former_rules:
            # The file's format lists the categories, so each of them is meant.
            listed = categorise(cells, verbatim=True)
            if len(listed.names) > len(coded.names):
                coded, verbatim = listed, True
        values[name] = coded
        columns.append(Column(name, coded.names, comma, verbatim))
    return columns, [values[name] for name in sheet.columns]


def encode(
    sheet: Sheet, columns: Sequence[Column], options: DataOptions, warn: Callable[[str], object]
) -> np.ndarray:
    """Return the rows of `sheet` in the `columns` of a model's training data, not yet rounded."""
    names = sheet.require([column.name for column in columns], "that the model needs")
    named, remedy = list(zip(names, columns, strict=True)), "Mend or empty the cell."
    readings = {
        name: read_numbers(sheet.columns[name])
        for name, column in named
        if column.categories is None and not column.time
    }
    comma = any(column.decimal_comma for column in columns)
    values = numbers_of(sheet, readings, options.decimal, remedy, comma)
    losses = [reading_loss(name, sheet.columns[name], read) for name, read in values.items()]
    for name, column in named:
        cells = sheet.columns[name]
        if column.time:
            values[name], _ = days_of(sheet, name, read_numbers(cells), column.time, remedy)
            losses.append(reading_loss(name, cells, values[name]))
        elif column.categories is not None:
            values[name], lost = _encode_categories(name, cells, column, warn)
            losses.append(lost)
    for note in loss_notes(losses, trained=True):
        warn(note)
    return _stack([values[name] for name in names])


def _encode_categories(
    name: str, cells: np.ndarray, column: Column, warn: Callable[[str], object]
) -> tuple[np.ndarray, ReadingLoss]:
    """Return the model's number for each cell, and what reading merged or dropped.

    The model's own spellings count among those that may be merged.
    """
    categories = np.array(column.categories, object)
    both = np.concatenate([categories, np.fromiter(cells, object, len(cells))])
    coded = categorise(both, MISSING, column.verbatim)
    of_model, codes = np.split(coded.codes, [len(categories)])
    numbers = np.full(len(coded.names) + 1, float(UNSEEN))
    numbers[of_model] = np.arange(len(categories))
    numbers[-1] = np.nan  # of an empty cell, and of a category that training never saw
    values = numbers[codes]
    if unseen := [repr(coded.names[i]) for i in np.flatnonzero(numbers == UNSEEN)]:
        rows = counted(int((values == UNSEEN).sum()), "row")
        warn(f"The model does not know {abbreviate_list(unseen)} in column {name!r} ({rows}).")
    return values, reading_loss(name, both, coded)


def _stack(values: Sequence[Read]) -> np.ndarray:
    """Return the columns as one float64 array `[row, column]`."""
    numbers = [read.numbers if isinstance(read, Coded) else read for read in values]
    x = np.stack(numbers, axis=1, dtype=np.float64)
    x[np.isnan(x)] = np.nan  # one NaN, bit for bit
    return x


def _check_width(columns: Sequence[Column], origin: str) -> None:
    """Refuse a column with too many categories, or a table with too many inputs."""
    widest = max(columns, key=lambda column: len(column.categories or ()))
    if (count := len(widest.categories or ())) > MAX_CATEGORIES:
        raise UserError(
            f"Column {widest.name!r} of {origin} has {count:,} different texts, and the limit is "
            f"{MAX_CATEGORIES:,} categories. If it is free text, pass it to --text, and if it is "
            "an identifier, to --ignore."
        )
    if (width := sum(len(column.categories or [0]) for column in columns)) > MAX_INPUTS:
        raise UserError(
            f"{origin} has {width:,} numeric columns and categories, and the limit is "
            f"{MAX_INPUTS:,}. Pass some columns to --ignore, such as {widest.name!r}."
        )
