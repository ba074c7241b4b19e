"""Data in memory: a frame with named columns, or (x, y, domains) with groups if there are any."""

from collections.abc import Sequence
from dataclasses import replace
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

ROLES = ("label", "domain", "group")  # the options that y, domains and groups stand for


def open_memory(data: Any, options: DataOptions) -> Opened:
    """Open a data frame, or a tuple (x, y, domains) or (x, y, domains, groups)."""
    if not isinstance(data, tuple):
        return _open_sheet(_sheet(data, options), options)
    if len(data) not in (3, 4):
        raise UserError(
            f"A tuple of data is (x, y, domains) or (x, y, domains, groups), and this one has "
            f"{len(data)} parts."
        )
    x, labels = data[0], {"y": data[1], "domains": data[2]}
    if len(data) == 4 and data[3] is not None:
        labels["groups"] = data[3]
    frame = frames.as_frame(x)
    if frame is None:
        x = arrays.as_array(x)
        if x.ndim == 1 and options.text:
            x = x[:, None].astype(object)
        if x.ndim != 2 or x.dtype.kind not in "OUT":
            options.refuse(COLUMNS, "the data are arrays")
            return open_arrays({"x": x, **labels}, options, "x")
        frame = frames.from_rows(x, options.text if len(options.text) == x.shape[1] else None)
    options.refuse(ROLES, "y, domains and groups are given apart from x")
    sheet, options = _with_label_columns(from_frame(frame, frames.ORIGIN), labels, options)
    return _open_sheet(sheet, options)


def original_labels(classes: Sequence[str], data: Any, options: DataOptions) -> list[Any]:
    """Return the value in `data` that each class names, or the names if any class has none."""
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
    named = {key(name) for name in options.columns} - set(map(key, frame.columns))
    levels = [name for name in frame.index.names if key(name) in named]
    sheet = from_frame(frame.reset_index(levels) if levels else frame, frames.ORIGIN)
    return with_paths(sheet, options)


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
        while key(name) in map(key, columns):
            name += "'"
        columns[name] = cells
        return name

    for role, (name, values) in zip(ROLES, labels.items(), strict=False):
        if role == "label" and options.is_regression:
            targets = arrays.measured(values, len(sheet.rows))
            names[role] = tuple(map(add_column, targets.names, targets.values.T))
        else:
            names[role] = add_column(name, arrays.per_row(values, name, len(sheet.rows)))
    return replace(sheet, columns=columns), replace(options, **names)


def _open_sheet(sheet: Sheet, options: DataOptions) -> Opened:
    return open_sheet(sheet, Path.cwd() / "<data frame>", options)
