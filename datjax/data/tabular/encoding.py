"""A table's columns as rows: numbers, and the indices of categories. NaN is missing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from datjax.data.domains import Column, DomainData
from datjax.data.large_numbers import rounded, with_offset
from datjax.data.memory_limit import within_memory
from datjax.data.options import DataOptions
from datjax.data.tabular.cells import (
    MISSING,
    Coded,
    categorise,
    factorise,
    key,
    names_among,
    read_numbers,
    text,
)
from datjax.data.tabular.codes import (
    are_alleles,
    are_codes,
    are_genotypes,
    gap_markers,
    respellings,
)
from datjax.data.tabular.column_warnings import column_warnings
from datjax.data.tabular.labels import Labels, labelled
from datjax.data.tabular.merged_values import ReadingLoss, loss_notes, reading_loss
from datjax.data.tabular.numbers import numbers_of, shown_marks, with_truths
from datjax.data.tabular.sheets import Sheet
from datjax.data.tabular.times import days_of, time_form
from datjax.errors import UserError
from datjax.support.former_rules import Former
from datjax.support.messages import abbreviate_list, counted

MOST_ONE_HOT = 64  # categories of one column that each get an input
# A column with more texts than this, of which nine in ten differ, holds no categories.
MOST_LONE_TEXTS = 1000
MAX_INPUTS = 20_000  # numeric columns and categories, together
UNSEEN = -1
GAPS_TO_PANDAS = "NA", "None"

Read = Coded | np.ndarray  # a column as categories, or as numbers


def load_table(sheet: Sheet, labels: Labels, options: DataOptions) -> DomainData:
    """Return a table as data to train on, with warnings about its columns."""
    if not sheet.columns:
        raise UserError(
            f"{sheet.origin} has no column to learn from, besides the label, the domain and those "
            "that are ignored."
        )
    with within_memory(sheet.origin):
        columns, values, styles, coded_numbers = _read_columns(sheet, options)
        _check_width(columns, values, sheet.origin)
        exact = _stack(values)
        content = [tuple(map(key, (column.name, *(column.categories or ())))) for column in columns]
        data = labelled(rounded(exact) + 0, labels, *content)  # no -0
        data = replace(data, columns=tuple(columns))
        losses = (
            reading_loss(column.name, sheet.columns[column.name], read)
            for column, read in zip(columns, values, strict=True)
        )
        notes = (*sheet.notes, *data.notes, *loss_notes(losses), *column_warnings(data, exact))
        if coded_numbers:
            notes += (
                "Read as categories, since the numbers look like codes: column "
                f"{abbreviate_list(list(map(repr, coded_numbers)), 8)}. For a quantity, pass "
                "--numeric COLUMN.",
            )
        data = with_offset(replace(data, notes=notes), exact, options.former_rules)
    spellings = [getattr(read, "spellings", None) for read in values]
    return replace(data, relearn=partial(_learnt_from, data, spellings, styles))


def _learnt_from(
    data: DomainData,
    spellings: Sequence[np.ndarray | None],
    styles: Mapping[str, Coded],
    rows: np.ndarray,
) -> dict[str, Any]:
    """Return what changes in a table if only `rows` decide its offset, styles and categories."""
    changes = data.relearn(rows) if data.relearn else {}
    columns = list(data.columns or ())
    for place, column in enumerate(columns):
        if column.name in styles:
            columns[place] = replace(column, styles=_styles_in(styles[column.name], rows))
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
    if any(map(_differ, columns, data.columns or ())):
        changes["columns"] = tuple(columns)
    return changes


def _differ(one: Column, other: Column) -> bool:
    return (one.categories, one.styles) != (other.categories, other.styles)


def _styles_in(styles: Coded, rows: Any = ...) -> tuple[str, ...]:
    """Return the styles in which these rows are written."""
    counts = np.bincount(styles.codes[rows] + 1, minlength=len(styles.names) + 1)
    return tuple(compress(styles.names, counts[1:]))


class ReadColumns(NamedTuple):
    """A table's input columns, each read as what it was found to hold."""

    columns: list[Column]
    values: list[Read]
    styles: dict[str, Coded]  # of the columns that are written in several
    coded_numbers: list[str]  # the columns whose numbers were taken for codes


def _read_columns(sheet: Sheet, options: DataOptions) -> ReadColumns:
    """Decide whether each column holds times, numbers or categories, and read it so."""
    sheet.require_values(sheet.columns)
    numeric = sheet.require(options.numeric, "for --numeric")
    categorical = sheet.require(options.categorical, "for --categorical")
    if both := [repr(name) for name in numeric if name in categorical]:
        raise UserError(f"Column {abbreviate_list(both)} is both --numeric and --categorical.")
    declared = {*sheet.categorical, *categorical}.difference(numeric)
    remedy = "Mend or empty the cell, or pass the column to --categorical or --ignore."
    has_times = Former.DATES_AS_CATEGORIES not in options.former_rules
    numbers, readings, times, coded_numbers = {}, {}, {}, []
    for name in (name for name in sheet.columns if name not in declared):
        reading = read_numbers(sheet.columns[name])
        if has_times and (form := time_form(reading, sheet.guesses)):
            numbers[name], times[name] = days_of(sheet, name, reading, form, remedy)
        elif name in numeric:
            readings[name] = with_truths(reading, ())
        elif reading.numeric and are_codes(sheet, name, reading):
            coded_numbers.append(name)
        elif reading.numeric:
            readings[name] = reading
    numbers.update(numbers_of(sheet, readings, options.decimal, remedy))
    comma = "," in ({options.decimal} if options.decimal else shown_marks(readings))

    read = ReadColumns([], [], {}, coded_numbers)
    for name in sheet.columns:
        if name in numbers:
            values, styles = numbers[name]
            used = () if sheet.guesses else _styles_in(styles)
            read.columns.append(Column(name, None, comma, time=times.get(name), styles=used))
            read.values.append(values)
            if len(used) > 1:
                read.styles[name] = styles
        else:
            coded, verbatim = _read_categories(sheet, name)
            read.columns.append(Column(name, coded.names, comma, verbatim))
            read.values.append(coded)
    return read


def _read_categories(sheet: Sheet, name: str) -> tuple[Coded, bool]:
    """Return a column as categories, and whether each spelling is one of its own."""
    markers = gap_markers(sheet, name)
    coded = sheet.coded(name, markers)
    if name in sheet.categorical and Former.PLAIN_NAMES not in sheet.former_rules:
        # The file's format lists the categories, so each of them is meant.
        listed = categorise(sheet.columns[name], verbatim=True)
        if len(listed.names) > len(coded.names):
            return listed, True
    without_na = coded if markers == MISSING else sheet.coded(name, MISSING)  # AA is no region
    if not sheet.guesses and are_genotypes(without_na):
        return categorise(sheet.columns[name], MISSING, verbatim=True), True
    return coded, sheet.verbatim


def encode(
    sheet: Sheet, columns: Sequence[Column], options: DataOptions, warn: Callable[[str], object]
) -> np.ndarray:
    """Return the rows of `sheet` in the `columns` of a model's training data, not yet rounded."""
    names = sheet.require([column.name for column in columns], "that the model needs")
    sheet.require_values(names)
    named, remedy = dict(zip(names, columns, strict=True)), "Mend or empty the cell."
    styles = {name: column.styles for name, column in named.items()}
    readings = {
        name: with_truths(read_numbers(sheet.columns[name]), column.styles)
        for name, column in named.items()
        if column.categories is None and not column.time
    }
    numbers = numbers_of(sheet, readings, options.decimal, remedy, trained=styles)
    values = {name: read.values for name, read in numbers.items()}
    losses = [reading_loss(name, sheet.columns[name], read) for name, read in values.items()]
    for name, column in named.items():
        cells = sheet.columns[name]
        if column.time:
            days, _ = days_of(sheet, name, read_numbers(cells), column.time, remedy, column.styles)
            values[name] = days.values
            losses.append(reading_loss(name, cells, values[name]))
        elif column.categories is not None:
            values[name], lost = _encode_categories(sheet, name, column, warn)
            losses.append(lost)
    for note in loss_notes(losses, trained=True):
        warn(note)
    return _stack([values[name] for name in names])


def _encode_categories(
    sheet: Sheet, name: str, column: Column, warn: Callable[[str], object]
) -> tuple[np.ndarray, ReadingLoss]:
    """Return the model's number for each cell, and what reading merged or dropped.

    The model's own spellings count among those that may be merged.
    """
    cells, known = sheet.columns[name], column.categories or ()
    both = np.concatenate([np.array(known, object), np.fromiter(cells, object, len(cells))])
    has_markers = not column.verbatim or (are_alleles(known) and not sheet.guesses)
    markers = MISSING - set(map(key, known)) if has_markers else frozenset()
    coded = categorise(both, markers, column.verbatim)
    of_model, codes = np.split(coded.codes, [len(known)])
    numbers = np.full(len(coded.names) + 1, float(UNSEEN))
    numbers[of_model] = np.arange(len(known))
    numbers[-1] = np.nan  # of an empty cell, and of a category that training never saw
    lost = reading_loss(name, both, coded)

    unseen = {coded.names[i]: i for i in np.flatnonzero(numbers == UNSEEN)}
    if unseen and not sheet.guesses:
        # A number has no spelling, so it is matched by its value even in a verbatim column.
        typed = {text(cell) for cell in factorise(cells)[1] if not isinstance(cell, str)}
        places = {category: place for place, category in enumerate(known)}
        for new, old in respellings(
            typed & set(unseen) if column.verbatim else unseen, known
        ).items():
            numbers[unseen.pop(new)] = places[old]
            if new not in typed:
                lost.merged.append(sorted([old, new]))
    values = numbers[codes]
    if unseen:
        listed, rows = abbreviate_list(list(map(repr, unseen))), int((values == UNSEEN).sum())
        warn(f"The model does not know {listed} in column {name!r} ({counted(rows, 'row')}).")
    absent = [c for c in GAPS_TO_PANDAS if c in known and known.index(c) not in values]
    if absent and any(not isinstance(cell, str) for cell in cells[codes < 0]):
        warn(
            f"Column {name!r} has gaps, and the model has the category {absent[0]!r}, which "
            "pandas reads as a gap. If pandas read these rows, pass it keep_default_na=False."
        )
    return values, lost


def _stack(values: Sequence[Read]) -> np.ndarray:
    """Return the columns as one float64 array `[row, column]`."""
    numbers = [read.numbers if isinstance(read, Coded) else read for read in values]
    x = np.stack(numbers, axis=1, dtype=np.float64)
    x[np.isnan(x)] = np.nan  # one NaN, bit for bit
    return x


def _check_width(columns: Sequence[Column], values: Sequence[Read], origin: str) -> None:
    """Refuse a column in which hardly any text repeats, or a table with too many inputs."""
    for column, read in zip(columns, values, strict=True):
        count = len(column.categories or ())
        if isinstance(read, Coded) and count > max(MOST_LONE_TEXTS, 0.9 * (read.codes >= 0).sum()):
            raise UserError(
                f"Column {column.name!r} of {origin} has {count:,} different texts, and hardly any "
                "repeats. If it is free text, pass it to --text, and if it is an identifier, to "
                "--ignore."
            )
    widest = max(columns, key=lambda column: len(column.categories or ()))
    inputs = (min(len(column.categories or [0]), MOST_ONE_HOT) for column in columns)
    if (width := sum(inputs)) > MAX_INPUTS:
        raise UserError(
            f"{origin} has {width:,} numeric columns and categories, and the limit is "
            f"{MAX_INPUTS:,}. Pass some columns to --ignore, such as {widest.name!r}."
        )
