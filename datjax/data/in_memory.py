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
    if not isinstance(data, tuple):
        return _open_sheet(_sheet(data, options), options)
    if len(data) not in (3, 4):
        raise UserError(
            f"A tuple of data is (x, y, domains) or (x, y, domains, groups), and this one has "
            f"{len(data)} parts."
        )
    x, y, domains, groups = (*data, None)[:4]
    given = {"y": y, "domains": domains} | ({} if groups is None else {"groups": groups})
    frame = frames.as_frame(x)
    if frame is None:
        x = arrays.as_array(x)
        if x.ndim == 1 and options.text:
            x = x[:, None].astype(object)
        if x.ndim != 2 or x.dtype.kind not in "OUT":
            options.refuse(COLUMNS, "the data are arrays")
            return open_arrays({"x": x, **given}, options, "x")
        frame = frames.from_rows(x, options.text if len(options.text) == x.shape[1] else None)
    options.refuse(ROLES, "y, domains and groups are given apart from x")
    return _open_sheet(*_joined(from_frame(frame, frames.ORIGIN), given, options))


def original_labels(classes: Sequence[str], data: Any, options: DataOptions) -> list[Any]:
    """For each of `classes`, the value in `data` that it names; or the names, if one has none."""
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
    """A level of the index is a column only where an option names it."""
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


def _joined(sheet: Sheet, given: dict[str, Any], options: DataOptions) -> tuple[Sheet, DataOptions]:
    """The table with a column for each of `given`, and the options that name those."""
    mixed_are_text = Former.PLAIN_NAMES in options.former_rules  # fingerprints depend on it
    columns = {
        name: as_texts(cells) if cells.dtype == object and mixed_are_text else cells
        for name, cells in sheet.columns.items()
    }
    names: dict[str, Any] = {}

    def added(name: str, cells: np.ndarray) -> str:
        while key(name) in map(key, columns):
            name += "'"
        columns[name] = cells
        return name

    for role, (name, values) in zip(ROLES, given.items(), strict=False):
        if role == "label" and options.is_regression:
            targets = arrays.measured(values, len(sheet.rows))
            names[role] = tuple(map(added, targets.names, targets.values.T))
        else:
            names[role] = added(name, arrays.per_row(values, name, len(sheet.rows)))
    return replace(sheet, columns=columns), replace(options, **names)


def _open_sheet(sheet: Sheet, options: DataOptions) -> Opened:
    return open_sheet(sheet, Path.cwd() / "<data frame>", options)
