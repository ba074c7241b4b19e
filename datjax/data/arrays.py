"""Reading and checking arrays, from an .npz file or from memory."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from datjax.data.copies import digests
from datjax.data.domains import IMAGENET, DomainData
from datjax.data.large_numbers import rounded, with_offset
from datjax.data.memory_limit import require_room, within_memory
from datjax.data.options import MAX_IMAGE_SIZE, DataOptions
from datjax.data.tabular.cells import TRUTHS, Coded, as_texts, categorise, code
from datjax.data.tabular.codes import without_gap_labels
from datjax.data.tabular.frames import as_frame, from_series
from datjax.data.tabular.labels import labelled, make_labels
from datjax.data.tabular.merged_values import loss_notes, reading_loss
from datjax.data.tabular.numbers import LARGEST
from datjax.data.tabular.quantities import Measured, check_targets
from datjax.data.tabular.sample_weights import weights_in_array
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list

SUFFIXES = (".npz", ".npy")
MAX_DENSE = 250_000_000  # entries of a sparse array, zeros included


def load_arrays(arrays: Mapping[str, Any], options: DataOptions, origin: str) -> DomainData:
    """Return x, y, and any domains, groups and sample_weight as data.

    An x that holds uint8 images or float32 numbers is not copied.
    """
    with within_memory(origin):
        return _load(arrays, options, origin)


def _load(arrays: Mapping[str, Any], options: DataOptions, origin: str) -> DomainData:
    x, losses = _checked_inputs(arrays["x"], origin), []

    def coded(name: str) -> Coded:
        cells = per_row(arrays[name], name, len(x))
        values = as_coded(cells, options.verbatim)
        values = without_gap_labels(values, options) if name == "y" else values
        losses.append(reading_loss(name, cells, values))
        if name != "groups" and (empty := np.flatnonzero(values.codes < 0)).size:
            is_marker = isinstance(cell := cells[empty[0]], str) and cell.strip()
            keep = f" If {str(cell)!r} is a class, pass --verbatim." if is_marker else ""
            raise UserError(
                f"{name}[{empty[0]}] is missing. Remove such rows from the arrays.{keep}"
            )
        return values

    y = complete(measured(arrays["y"], len(x))) if options.is_regression else coded("y")
    groups = coded("groups") if "groups" in arrays else None
    domains = coded("domains") if "domains" in arrays else None
    labels = make_labels(y, domains, groups, options, origin)
    if "sample_weight" in arrays:
        labels = labels._replace(weights=row_weights(arrays["sample_weight"], len(x)))
    if _are_images(x):
        data = labelled(x, labels)
    else:
        data = with_offset(labelled(rounded(x), labels), x, options.former_rules)
    if x.ndim > 2:  # images and signals, which unlike flat rows are not equal by chance
        data = replace(data, digests=digests(example.tobytes() for example in x))
    data = replace(data, notes=(*data.notes, *loss_notes(losses)))
    return replace(data, pixels=IMAGENET) if is_rgb(x) else data


def as_coded(cells: np.ndarray, verbatim: bool) -> Coded:
    """Return an array's values as categories. A program wrote them, so their case is meant."""
    return categorise(cells, verbatim=True) if verbatim else code(as_texts(cells).tolist())


def is_rgb(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 and x.shape[3:] == (3,)


def read_archive(
    path: Path, names: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Return the named arrays of an .npz file. An .npy file holds `x` alone."""
    try:
        with within_memory(path), path.open("rb") as file:
            require_room(sum(map(_declared_bytes, _members(file, [*names, *optional]))), path)
            file.seek(0)
            stored = np.load(file, allow_pickle=False)
            stored = {"x": stored} if isinstance(stored, np.ndarray) else stored
            available = list(stored)
            arrays = {name: stored[name] for name in (*names, *optional) if name in available}
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {path}: it is damaged, or holds Python objects, which are never "
            "unpickled. Save it with numpy.savez, and text as array.astype(str)."
        ) from error
    if absent := [name for name in names if name not in arrays]:
        raise UserError(
            f"{path} has no array {abbreviate_list(absent)}, only: "
            f"{abbreviate_list(available) or 'none'}. Save it as numpy.savez(file, "
            f"{', '.join(f'{name}=...' for name in names)})."
        )
    return arrays


def read_labelled_archive(
    path: Path, options: DataOptions, optional: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return an .npz file's x and y, and as `sample_weight` any array that the options name."""
    if not options.sample_weight:
        return read_archive(path, ["x", "y"], optional)
    stored = read_archive(path, ["x", "y", options.sample_weight], optional)
    return stored | {"sample_weight": stored[options.sample_weight]}


def _members(file: IO[bytes], names: Sequence[str]) -> Iterator[IO[bytes]]:
    """Yield an open stream for each of the named arrays in the file."""
    is_npy = file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
    file.seek(0)
    if is_npy:
        yield file
        return
    with zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            if member.removesuffix(".npy") in names:
                with archive.open(member) as stream:
                    yield stream


def _declared_bytes(stream: IO[bytes]) -> int:
    """Return an array's size in memory, from its header alone."""
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return math.prod(shape) * dtype.itemsize


def as_array(x: Any, origin: str = "x") -> np.ndarray:
    """Return any library's array or frame as a dense NumPy array, with NaN for what is masked."""
    if (frame := as_frame(x)) is not None:
        x = frame
    elif hasattr(x, "nnz") and hasattr(x, "toarray"):  # SciPy's sparse kinds, without its import
        x = _dense(x, origin)
    elif np.ma.is_masked(x):
        x = np.where(x.mask, np.array(np.nan, "f4" if x.dtype.kind in "biuf" else object), x.data)
    try:
        array = _as_cells(x) if _lists_texts(x) else np.asarray(from_series(x))
    except ValueError:
        raise UserError(f"The rows of {origin} differ in shape. Give them all one shape.") from None
    except TypeError as error:
        raise UserError(f"NumPy cannot read {origin}: {error}. Convert it first.") from None
    if array.ndim == 0:
        raise UserError(
            f"{origin} must be an array with one row an example, not {type(x).__name__}."
        )
    # NumPy knows bfloat16 and its kin only as bytes that can be cast.
    is_foreign_float = array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32)
    return array.astype(np.float32) if is_foreign_float else array


def _lists_texts(x: Any) -> bool:
    """Return whether `x` is a list with a text among its cells, or among those of its rows."""
    if not isinstance(x, list | tuple):
        return False
    rows = (row if isinstance(row, list | tuple) else [row] for row in x)
    return any(issubclass(kind, str) for kind in set(map(type, chain.from_iterable(rows))))


def _as_cells(x: Sequence[Any]) -> np.ndarray:
    """Keep each cell as it is. NumPy would pad all to the longest text, and spell out a NaN."""
    cells = np.array(x, object)
    if any(isinstance(cell, list | tuple | np.ndarray) for cell in cells.flat):
        raise ValueError("the rows differ in shape")
    return cells


def _dense(x: Any, origin: str) -> np.ndarray:
    if (entries := math.prod(x.shape)) > MAX_DENSE:
        raise UserError(
            f"{origin} is sparse, and would have {entries:,} entries when dense; the limit is "
            f"{MAX_DENSE:,}. Give it fewer columns, as TruncatedSVD does, or fewer rows."
        )
    return x.toarray()


def as_numbers(x: np.ndarray, origin: str = "x") -> np.ndarray:
    """Return `x`, unless it holds anything but numbers of a size that float32 can work with."""
    if x.dtype.kind not in "biuf":
        raise UserError(f"{origin} must hold numbers, not {x.dtype}. For text, use a table.")
    if x.dtype.kind == "f" and (huge := np.abs(x) > np.float64(LARGEST)).any():
        row = np.argwhere(huge)[0, 0]
        raise UserError(f"Row {row} of {origin} is infinite or huge. Use NaN for what is missing.")
    return x


def parsed(x: np.ndarray, origin: str) -> np.ndarray:
    """Return an array of objects or texts as the numbers that they are, with NaN for a gap."""
    if x.dtype.kind not in "OUT":
        return x
    try:
        numbers = [float(TRUTHS.get(cell.lower(), cell or "nan")) for cell in as_texts(x.ravel())]
    except (TypeError, ValueError) as error:
        raise UserError(f"{origin} must hold numbers, but {error}.") from None
    return np.reshape(numbers, x.shape)


def _are_images(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 and x.ndim in (3, 4)


def _checked_inputs(x: np.ndarray, origin: str) -> np.ndarray:
    """Return `x` as uint8 images with a channel axis, or as rows with at least one axis."""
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


def measured(y: Any, rows: int) -> Measured:
    """Return `y` as a regression's targets, named after a frame's columns or a series."""
    values = as_array(y, "y")
    if values.ndim > 2 or len(values) != rows or not values.size:
        raise UserError(
            f"y must hold a number, or a row of them, for each of the {rows:,} rows of x, but its "
            f"shape is {values.shape}."
        )
    check_targets(values.size // rows, "y")
    values = (
        as_numbers(parsed(values, "For a regression y"), "y").astype(np.float64).reshape(rows, -1)
    )
    frame, count = as_frame(y), values.shape[1]
    names = [getattr(y, "name", None)] if frame is None else list(frame.columns)
    if not all(name and isinstance(name, str) for name in names) or len(set(names)) != count:
        names = [f"y{number}" for number in range(count)] if count > 1 else ["y"]
    return Measured(tuple(map(str, names)), values)


def complete(y: Measured) -> Measured:
    """Return `y`, unless a value is missing."""
    if (empty := np.argwhere(np.isnan(y.values))).size:
        raise UserError(f"y[{empty[0, 0]}] is missing. Remove such rows from the arrays.")
    return y


def row_weights(values: Any, rows: int) -> np.ndarray:
    """Return `values` as a weight for each row."""
    return weights_in_array(per_row(values, "sample_weight", rows))


def per_row(values: Any, name: str, rows: int) -> np.ndarray:
    """Return `values` as a flat array, unless they are not one for each row."""
    values = as_array(values, name)
    if values.shape not in [(rows,), (rows, 1)]:
        raise UserError(
            f"{name} must hold one value for each of the {rows:,} rows of x, but its shape is "
            f"{values.shape}."
        )
    return values.ravel()
