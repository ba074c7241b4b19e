"""Arrays in an .npz file, and data in memory written as a file."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from datjax.data.domains import IMAGENET, DomainData
from datjax.data.offsets import centred, rounded
from datjax.data.options import MAX_IMAGE_SIZE, DataOptions
from datjax.data.tabular.cells import Coded, as_texts, code, key
from datjax.data.tabular.encoding import LARGEST
from datjax.data.tabular.labels import labelled, make_labels
from datjax.data.tabular.sheets import from_frame
from datjax.errors import UserError
from datjax.files import replacing
from datjax.phrases import some

SUFFIXES = (".npz", ".npy")


def load_arrays(path: Path, options: DataOptions) -> DomainData:
    arrays = read_archive(path, ["x", "y", "domains"], optional=["groups"])
    x = _inputs(arrays.pop("x"), str(path))
    coded = {name: _coded(_per_row(values, name, len(x))) for name, values in arrays.items()}
    for name in ("y", "domains"):
        if (empty := np.flatnonzero(coded[name].codes < 0)).size:
            raise UserError(f"{name}[{empty[0]}] is missing. Remove such rows from the arrays.")
    labels = make_labels(coded["y"], coded["domains"], coded.get("groups"), options, str(path))
    if not _are_images(x):
        return centred(labelled(rounded(x), labels), x)
    data = labelled(x, labels)
    return replace(data, pixels=IMAGENET) if is_rgb(x) else data


def is_rgb(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 and x.shape[3:] == (3,)


def read_archive(
    path: Path, names: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """The named arrays of an .npz file. An .npy file holds `x` alone."""
    try:
        with path.open("rb") as file:
            stored = np.load(file, allow_pickle=False)
            stored = {"x": stored} if isinstance(stored, np.ndarray) else stored
            found = list(stored)
            arrays = {name: stored[name] for name in (*names, *optional) if name in found}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {path}: it is damaged, or holds Python objects, which are never "
            "unpickled. Save it with numpy.savez, and text as array.astype(str)."
        ) from error
    if absent := [name for name in names if name not in arrays]:
        raise UserError(
            f"{path} has no array {some(absent)}, only: {some(found) or 'none'}. Save it as "
            f"numpy.savez(file, {', '.join(f'{name}=...' for name in names)})."
        )
    return arrays


def as_array(x: Any, origin: str = "x") -> np.ndarray:
    try:
        array = np.asarray(x)
    except ValueError:
        raise UserError(f"The rows of {origin} differ in shape. Give them all one shape.") from None
    if array.ndim == 0:
        raise UserError(
            f"{origin} must be an array with one row an example, not {type(x).__name__}."
        )
    return array


def as_numbers(x: np.ndarray, origin: str = "x") -> np.ndarray:
    if x.dtype.kind not in "biuf":
        raise UserError(f"{origin} must hold numbers, not {x.dtype}. For text, use a table.")
    if x.dtype.kind == "f" and (huge := np.abs(x) > np.float64(LARGEST)).any():
        row = np.argwhere(huge)[0, 0]
        raise UserError(f"Row {row} of {origin} is infinite or huge. Use NaN for what is missing.")
    return x


def save_arrays(
    folder: Path, x: Any, y: Any, domains: Any, groups: Any = None
) -> tuple[Path, dict[str, Any]]:
    """A file for `find_source`, and the `DataOptions` that it needs."""
    import pandas as pd

    if not isinstance(x, pd.DataFrame):
        x = as_array(x)
        x = pd.DataFrame(x) if x.ndim == 2 and x.dtype.kind in "OUT" else _inputs(x, "x")
    given = {"y": y, "domains": domains} | ({} if groups is None else {"groups": groups})
    texts = {
        name: as_texts(_per_row(values, name, len(x))).astype(str) for name, values in given.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(x, pd.DataFrame):
        return _save_frame(folder / "data.parquet", x, texts)
    with replacing(folder / "data.npz") as temporary, temporary.open("wb") as file:
        np.savez(file, allow_pickle=False, x=x, **texts)
    return folder / "data.npz", {}


def original_labels(classes: Sequence[str], y: Any) -> np.ndarray:
    """For each of `classes`, the value in `y` that `save_arrays` gave that name."""
    values = np.ravel(y)
    names, first = np.unique(as_texts(values), return_index=True)
    row = dict(zip(names.tolist(), first, strict=True))
    return values[[row[name] for name in classes]]


def _save_frame(
    path: Path, frame: Any, texts: dict[str, np.ndarray]
) -> tuple[Path, dict[str, Any]]:
    import pandas as pd

    sheet = from_frame(frame, "The data frame")
    columns: dict[str, Any] = {}
    for name, cells in sheet.columns.items():
        cells = as_texts(cells) if cells.dtype == object else cells  # Parquet allows one type
        columns[name] = pd.Categorical(cells) if name in sheet.categorical else cells
    overrides = {}
    for option, (name, values) in zip(("label", "domain", "group"), texts.items(), strict=False):
        while key(name) in map(key, columns):
            name += "'"
        columns[name], overrides[option] = values, name
    with replacing(path) as temporary:
        pd.DataFrame(columns).to_parquet(temporary, index=False)
    return path, overrides


def _are_images(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 and x.ndim in (3, 4)


def _inputs(x: np.ndarray, origin: str) -> np.ndarray:
    """uint8 images with a channel axis, or numbers in rows of at least one axis."""
    if x.ndim == 0 or x.size == 0:
        raise UserError(f"The inputs in {origin} are empty: their shape is {x.shape}.")
    if not _are_images(x):
        return as_numbers(x[:, None] if x.ndim == 1 else x, origin)
    x = x[..., None] if x.ndim == 3 else x
    if x.shape[3] > 4 >= x.shape[1]:
        raise UserError(
            f"The images in {origin} seem to have their channels first: {x.shape}. Put them last, "
            "with x.transpose(0, 2, 3, 1)."
        )
    if max(x.shape[1:3]) > MAX_IMAGE_SIZE:
        raise UserError(
            f"The images in {origin} are {x.shape[1]}×{x.shape[2]}, and the limit is "
            f"{MAX_IMAGE_SIZE} pixels a side. Resize them."
        )
    return x


def _per_row(values: Any, name: str, rows: int) -> np.ndarray:
    values = as_array(values, name)
    if values.shape not in [(rows,), (rows, 1)]:
        raise UserError(
            f"{name} must hold one value for each of the {rows:,} rows of x, but its shape is "
            f"{values.shape}."
        )
    return values.ravel()


def _coded(values: np.ndarray) -> Coded:
    return code(as_texts(values).tolist())
