"""What a trained model is asked about, from files or from memory, as raw rows."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from datjax.data import arrays
from datjax.data.domains import Column
from datjax.data.images import formats, manifests
from datjax.data.images.decoding import decode
from datjax.data.images.folders import is_image, walk
from datjax.data.options import MIN_IMAGE_SIZE, DataOptions
from datjax.data.tabular import encoding, sheets
from datjax.errors import UserError
from datjax.files import user_path

Paths = Sequence[str | Path]
Warn = Callable[[str], object]

_CHANNELS = [(1,), (3,), (4,)]


class Inputs(NamedTuple):
    names: Sequence[str]  # of image files, or FILE:ROW
    raw: np.ndarray


class ImageForm(NamedTuple):
    shape: tuple[int, int, int]
    center_crop: bool
    value_range: formats.Range | None

    @property
    def takes_files(self) -> bool:
        height, width, channels = self.shape
        return height == width >= MIN_IMAGE_SIZE and channels == 3


def read_images(paths: Paths, form: ImageForm, options: DataOptions, warn: Warn) -> Inputs:
    given = _existing(paths)
    if not form.takes_files or all(path.suffix.lower() in arrays.SUFFIXES for path in given):
        return read_arrays(given, lambda x: convert_images(x, form))
    files = [file for path in given for file in _image_files(path, options)]
    options = replace(options, image_size=form.shape[0], center_crop=form.center_crop)
    # One origin for all predictions, so that each replaces the last in the cache.
    decoded = decode(files, options, options.cache_root, value_range=form.value_range or "each")
    for note in decoded.notes:
        warn(note)
    return Inputs([str(files[i]) for i in decoded.kept], decoded.x)


def read_tables(
    paths: Paths, columns: Sequence[Column], options: DataOptions, warn: Warn
) -> Inputs:
    names, parts = list[str](), []
    for path in _existing(paths):
        sheet = sheets.read_sheet(path, options, [column.name for column in columns])
        parts.append(encoding.encode(sheet, columns, options, warn))
        names += [f"{path}:{row}" for row in sheet.rows]
        for note in sheet.notes:
            warn(note)
    return Inputs(names, np.concatenate(parts))


def read_arrays(paths: Paths, convert: Callable[[np.ndarray], np.ndarray]) -> Inputs:
    names, parts = list[str](), []
    for path in _existing(paths):
        if path.suffix.lower() not in arrays.SUFFIXES:
            raise UserError(
                f"This model takes arrays like those it trained on, and {path} is none. Give an "
                ".npy file, or an .npz file with an array x."
            )
        parts.append(convert(arrays.read_archive(path, ["x"])["x"]))
        names += [f"{path}:{row}" for row in range(len(parts[-1]))]
    return Inputs(names, np.concatenate(parts))


def convert_images(x: Any, form: ImageForm) -> np.ndarray:
    if isinstance(x, str | Path | Image.Image):
        x = [x]
    if not isinstance(x, list | tuple):
        x = arrays.as_array(x)
        if x.dtype == np.uint8 and x.shape[1:] == form.shape:
            return x
        if x.shape == form.shape or (x.ndim == 3 and x.shape[2] == 3):
            raise UserError(f"x has the shape of one image, {x.shape}. Pass a batch, such as [x].")
    return np.array([_convert_image(item, form) for item in x], np.uint8).reshape(-1, *form.shape)


def convert_table(x: Any, columns: Sequence[Column], warn: Warn) -> np.ndarray:
    if not isinstance(x, pd.DataFrame):
        x = arrays.as_array(x)
        _check_shape(x, (len(columns),))
        x = pd.DataFrame(x, columns=[column.name for column in columns])
    return encoding.encode(sheets.from_frame(x, "The data frame"), columns, DataOptions(), warn)


def convert_arrays(x: Any, shape: tuple[int, ...]) -> np.ndarray:
    x = arrays.as_floats(arrays.as_array(x))
    x = x[:, None] if x.ndim == 1 and shape == (1,) else x
    _check_shape(x, shape)
    return x


def _check_shape(x: np.ndarray, shape: tuple[int, ...]) -> None:
    if x.shape[1:] != shape:
        wanted = ", ".join(map(str, shape))
        raise UserError(f"The model takes inputs of shape (rows, {wanted}), not {x.shape}.")


def _existing(paths: Paths) -> list[Path]:
    if not paths:
        raise UserError("There is nothing to predict. Name at least one file.")
    given = list(map(user_path, paths))
    for path in given:
        if not path.exists():
            raise UserError(f"There is no file or folder {path}.")
    return given


def _image_files(path: Path, options: DataOptions) -> list[Path]:
    if path.is_dir():
        if files := list(filter(is_image, walk(path))):
            return files
        raise UserError(f"The folder {path} holds no images.")
    if path.suffix.lower() not in sheets.SUFFIXES:
        return [path]
    sheet = sheets.read_sheet(path, options, [options.path_column] if options.path_column else [])
    column = manifests.path_column(sheet, options)
    if column is None or is_image(Path(column)):
        raise UserError(
            f"The model takes images, so {path} needs a column of image files under a name. "
            f"Choose it with --path-column. {sheet.contents}"
        )
    return manifests.image_paths(sheet, column, path.parent)


def _convert_image(item: Any, form: ImageForm) -> np.ndarray:
    if isinstance(item, str | Path) and form.takes_files:
        return _read_image(user_path(item), form)
    if not (isinstance(item, Image.Image) and form.takes_files):
        pixels = np.atleast_3d(arrays.as_array(item, "an image"))
        if pixels.dtype == np.uint8 and pixels.shape == form.shape:
            return pixels
        if pixels.dtype != np.uint8 or not form.takes_files or pixels.shape[2:] not in _CHANNELS:
            raise UserError(
                f"The model takes uint8 images of shape {form.shape}, not {pixels.dtype} of shape "
                f"{np.shape(item)}."
            )
        item = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    # Through a file, so that an image in memory is treated exactly as one on disk.
    with tempfile.TemporaryDirectory() as folder:
        path, upright = Path(folder) / "image", ImageOps.exif_transpose(item)
        upright.save(path, "PNG" if upright.mode in ("L", "P", "RGB") else "TIFF")
        return _read_image(path, form)


def _read_image(path: Path, form: ImageForm) -> np.ndarray:
    try:
        with formats.reading(accept_truncated=False):
            return formats.read(path, form.shape[0], form.center_crop, form.value_range).pixels
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path}: {formats.fault(error)}.") from error
