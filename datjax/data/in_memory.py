"""Data in memory: a frame with named columns, or (x, y, domains) with groups if there are any."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from datjax.data import arrays
from datjax.data.options import COLUMNS, DataOptions
from datjax.data.own_data import Opened, open_arrays, open_sheet
from datjax.data.tabular import frames
from datjax.data.tabular.cells import as_texts, key
from datjax.data.tabular.labels import label_columns
from datjax.data.tabular.sheets import Sheet, from_frame, with_paths
from datjax.errors import UserError
from datjax.support.former_rules import Former
from datjax.support.messages import counted

ROLES = {"y": "label", "domains": "domain", "groups": "group"}  # the options that they stand for


@dataclass(frozen=True, eq=False)
class Weighted:
    """Data in memory, with a weight for each row that is given apart from them."""

    data: Any
    weights: Any


def open_memory(data: Any, options: DataOptions) -> Opened:
    """Open a data frame, or a tuple (x, y, domains, groups), which may end after y or domains."""
    data, weights = (data.data, data.weights) if isinstance(data, Weighted) else (data, None)
    if not isinstance(data, tuple):
        return _open_sheet(_sheet(data, options), options, weights)
    if len(data) not in (2, 3, 4):
        raise UserError(
            "A tuple of data is (x, y), (x, y, domains) or (x, y, domains, groups), and this one "
            f"has {counted(len(data), 'part')}."
        )
    if Former.GUESSED_CELLS in options.former_rules:  # a NaN in a list of texts was the word "nan"
        data = tuple(np.asarray(part) if isinstance(part, list) else part for part in data)
    optional = zip(("domains", "groups"), data[2:], strict=False)
    x, labels = data[0], {"y": data[1]} | {name: v for name, v in optional if v is not None}
    frame = frames.as_frame(x)
    if frame is None:
        x = arrays.as_array(x)
        if x.ndim == 1 and options.text:
            x = x[:, None].astype(object)
        if x.ndim != 2 or x.dtype.kind not in "OUT":
            options.refuse(COLUMNS, "the data are arrays")
            weighted = {} if weights is None else {"sample_weight": weights}
            return open_arrays({"x": x, **labels, **weighted}, options, "x")
        frame = frames.from_rows(x, options.text if len(options.text) == x.shape[1] else None)
    options.refuse(ROLES.values(), "y, domains and groups are given apart from x")
    sheet, options = _with_label_columns(from_frame(frame, frames.ORIGIN), labels, options)
    return _open_sheet(sheet, options, weights)


def original_labels(classes: Sequence[str], data: Any, options: DataOptions) -> list[Any]:
    """Return the value in `data` that each class names, or the names if any class has none."""
    data = data.data if isinstance(data, Weighted) else data
    if isinstance(data, tuple):
        values = arrays.as_array(data[1], "y").ravel()
    else:
        sheet = _sheet(data, options)
        values = sheet.columns[label_columns(sheet, options.label or "", False, "for --label")[0]]
    names, first = np.unique(as_texts(values), return_index=True)
    row = dict(zip(names, first, strict=True))
    if values.dtype.kind in "mM" or not row.keys() >= set(classes):  # times would come as integers
        return list(classes)
    return values[[row[name] for name in classes]].tolist()


def _sheet(data: Any, options: DataOptions) -> Sheet:
    """Return a frame as a sheet. A level of its index is a column only if an option names it."""
    frame = frames.as_frame(data)
    if frame is None:
        raise UserError(
            "Data in memory must be a data frame, or a tuple (x, y, domains), not "
            f"{type(data).__name__}."
        )
    return with_paths(from_frame(frame, frames.ORIGIN, options.columns), options)


def _with_label_columns(
    sheet: Sheet, labels: dict[str, Any], options: DataOptions
) -> tuple[Sheet, DataOptions]:
    """Return the table with a column for each of `labels`, and the options that name those."""
    mixed_are_text = Former.PLAIN_NAMES in options.former_rules  # fingerprints depend on it
    columns = {
        name: as_texts(cells) if cells.dtype == object and mixed_are_text else cells
        for name, cells in sheet.columns.items()
    }
    names: dict[str, Any] = {}

    def add_column(name: str, cells: np.ndarray) -> str:
        name = _free_name(name, columns)
        columns[name] = cells
        return name

    for name, values in labels.items():
        role = ROLES[name]
        if role == "label" and options.is_regression:
            targets = arrays.measured(values, len(sheet.rows))
            names[role] = tuple(map(add_column, targets.names, targets.values.T))
        else:
            names[role] = add_column(name, arrays.per_row(values, name, len(sheet.rows)))
    return replace(sheet, columns=columns), replace(options, **names)


def _free_name(name: str, taken: Iterable[str]) -> str:
    """Return `name`, with as many primes as set it apart from those that are taken."""
    while key(name) in map(key, taken):
        name += "'"
    return name


def _open_sheet(sheet: Sheet, options: DataOptions, weights: Any) -> Opened:
    """Open a table, with any weights as a further column."""
    if weights is not None:
        name = _free_name("sample_weight", sheet.columns)
        column = {name: arrays.row_weights(weights, len(sheet.rows))}
        sheet = replace(sheet, columns={**sheet.columns, **column})
        options = replace(options, sample_weight=name)
    return open_sheet(sheet, Path.cwd() / "<data frame>", options)
