"""The images that a trained model is asked about, from files or from memory."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from datjax.data import arrays
from datjax.data.images import formats
from datjax.data.images.decoding import decode
from datjax.data.inputs import Inputs, Paths, Warn, existing, read_arrays
from datjax.data.listings import manifests
from datjax.data.listings.media import IMAGES
from datjax.data.options import MIN_IMAGE_SIZE, DataOptions
from datjax.errors import UserError
from datjax.files import user_path
from datjax.former_rules import Former, FormerRules

_CHANNELS = [(1,), (3,), (4,)]


class ImageForm(NamedTuple):
    shape: tuple[int, int, int]
    center_crop: bool
    value_range: formats.Range | None
    former_rules: FormerRules = ()

    @property
    def takes_files(self) -> bool:
        height, width, channels = self.shape
        return height == width >= MIN_IMAGE_SIZE and channels == 3


def read_images(paths: Paths, form: ImageForm, options: DataOptions, warn: Warn) -> Inputs:
    given = existing(paths)
    if not form.takes_files or all(path.suffix.lower() in arrays.SUFFIXES for path in given):
        return read_arrays(given, lambda x: convert_images(x, form))
    files = [file for path in given for file in manifests.named_files(path, IMAGES, options, warn)]
    options = replace(
        options,
        image_size=form.shape[0],
        center_crop=form.center_crop,
        former_rules=form.former_rules,
    )
    # One origin for all predictions, so that each replaces the last in the cache.
    decoded = decode(files, options, options.cache_root, value_range=form.value_range or "each")
    for note in decoded.notes:
        warn(note)
    return Inputs([str(files[i]) for i in decoded.kept], decoded.x)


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
    # Encoded, so that an image in memory is treated exactly as one on disk.
    buffer, upright = io.BytesIO(), formats.upright(item)
    upright.save(buffer, "PNG" if upright.mode in ("L", "P", "RGB") else "TIFF")
    return _read_image(buffer, form)


def _read_image(file: Path | io.BytesIO, form: ImageForm) -> np.ndarray:
    try:
        with formats.reading(accept_truncated=False):
            return formats.read(
                file,
                form.shape[0],
                form.center_crop,
                form.value_range,
                Former.PLAIN_IMAGES in form.former_rules,
            ).pixels
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        place = file if isinstance(file, Path) else "in memory"
        raise UserError(f"Cannot read the image {place}: {formats.fault(error)}.") from error
