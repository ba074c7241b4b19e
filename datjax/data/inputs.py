"""Reading the examples that a trained model is asked about, from files or from memory."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datjax.data import arrays
from datjax.data.memory_limit import within_memory
from datjax.data.options import DataOptions
from datjax.data.tabular import frames, sheets
from datjax.errors import UserError
from datjax.support.files import user_path

Paths = Sequence[str | Path]
Warn = Callable[[str], object]
Encode = Callable[[sheets.Sheet, DataOptions, Warn], np.ndarray]


class Inputs(NamedTuple):
    """Examples that have been read for a model, whose methods take them as an `x`."""

    names: Sequence[str]  # of image files, or FILE:ROW
    raw: np.ndarray
    source: str | None = None  # what the user called them all


def encode_tables(
    tables: Iterable[tuple[Path, sheets.Sheet]], encode: Encode, options: DataOptions, warn: Warn
) -> Inputs:
    """Return a raw row for each row of the tables, also for an empty one."""
    names, parts = list[str](), []
    for path, sheet in tables:
        sheet, filled = sheet.with_empty_rows(), sheet.rows
        if empty := np.setdiff1d(sheet.rows, filled).tolist():
            warn(f"{path} has {sheets.row_numbers(empty)} in which every value is missing.")
        with within_memory(path):
            parts.append(encode(sheet, options, warn))
        names += [f"{path}:{row}" for row in sheet.rows]
        for note in sheet.notes:
            warn(note)
    return Inputs(names, np.concatenate(parts))


def read_arrays(paths: Sequence[Path], convert: Callable[[np.ndarray], np.ndarray]) -> Inputs:
    """Return the raw rows of .npy files, or of the array x in .npz files."""
    names, parts = list[str](), []
    for path in paths:
        if path.suffix.lower() not in arrays.SUFFIXES:
            raise UserError(
                f"This model takes arrays like those it trained on, and {path} is none. Give an "
                ".npy file, or an .npz file with an array x."
            )
        with within_memory(path):
            parts.append(convert(arrays.read_archive(path, ["x"])["x"]))
        names += [f"{path}:{row}" for row in range(len(parts[-1]))]
    return Inputs(names, np.concatenate(parts))


def as_sheet(x: Any, header: Sequence[str]) -> sheets.Sheet:
    """Return a frame as a sheet, or an array whose columns are those of `header` in their order."""
    frame = frames.as_frame(x)
    if frame is None:
        x = arrays.as_array(x)
        _check_shape(x, (len(header),))
        frame = frames.from_rows(x, header)
    return sheets.from_frame(frame, frames.ORIGIN, header)


def convert_arrays(x: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return `x` as an array of numbers, unless its rows do not have this `shape`."""
    x = arrays.as_numbers(arrays.parsed(arrays.as_array(x), "x"))
    x = x[:, None] if x.ndim == 1 and shape == (1,) else x
    _check_shape(x, shape)
    return x


def _check_shape(x: np.ndarray, shape: tuple[int, ...]) -> None:
    if x.shape[1:] != shape:
        wanted = ", ".join(map(str, shape))
        raise UserError(f"The model takes inputs of shape (rows, {wanted}), not {x.shape}.")


def existing(paths: Paths) -> list[Path]:
    """Return the paths that the user named, unless there are none or one does not exist."""
    if not paths:
        raise UserError("There is nothing to predict. Name at least one file.")
    expanded = list(map(user_path, paths))
    for path in expanded:
        if not path.exists():
            raise UserError(f"There is no file or folder {path}.")
    return expanded
