"""The images that a trained model is asked about, from files or from memory."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from datjax.data import arrays
from datjax.data.inputs import Inputs, Warn
from datjax.data.kinds.images import formats, losses
from datjax.data.kinds.images.decoding import decode
from datjax.data.options import DataOptions
from datjax.errors import UserError
from datjax.support import messages
from datjax.support.files import user_path

if TYPE_CHECKING:
    from datjax.data.kinds.images import ImagePreprocessing

_Converted = tuple[formats.ResizedImage, formats.Survey]

_CHANNELS = [(1,), (3,), (4,)]
_ENOUGH_KEPT = 0.5  # of an image's area. Training has told of the usual crop already.


def decode_images(
    files: Sequence[Path], fitted: "ImagePreprocessing", options: DataOptions, warn: Warn
) -> Inputs:
    """Decode files as the model's training images were, into a memory-mapped array."""
    options = replace(options, image_size=fitted.raw_shape[0], **fitted.framing._asdict())
    # One origin for all predictions, so that each replaces the last in the cache.
    decoded = decode(files, options, options.cache_root, value_range=fitted.value_range or "each")
    for note in decoded.notes + fitted.framing.notes(decoded.aspect, _ENOUGH_KEPT):
        warn(note)
    return Inputs([str(files[i]) for i in decoded.kept], decoded.x)


def convert_images(x: Any, fitted: "ImagePreprocessing") -> np.ndarray:
    """Return raw rows from one image or several, as paths, arrays or Pillow images."""
    if isinstance(x, str | Path | Image.Image):
        x = [x]
    if not isinstance(x, list | tuple):
        x = arrays.as_array(x)
        if x.dtype == np.uint8 and x.shape[1:] == fitted.raw_shape and not fitted.crops_arrays:
            return x
        if x.shape == fitted.raw_shape or (x.ndim == 3 and x.shape[2] == 3):
            raise UserError(f"x has the shape of one image, {x.shape}. Pass a batch, such as [x].")
    items = list(x)
    converted = [_convert_image(item, fitted) for item in items]
    images, surveys = [one[0] for one in converted], [one[1] for one in converted]
    names = [item if isinstance(item, str | Path) else f"x[{i}]" for i, item in enumerate(items)]
    aspects = np.array([image.aspect for image in images])
    for note in (
        *losses.loss_notes(names, losses.tabulated(surveys), fitted.value_range),
        *fitted.framing.notes(aspects, _ENOUGH_KEPT),
    ):
        messages.warn(note)
    return np.array([image.pixels for image in images], np.uint8).reshape(-1, *fitted.raw_shape)


def _convert_image(item: Any, fitted: "ImagePreprocessing") -> _Converted:
    """Return the raw row of one path, array or Pillow image."""
    if isinstance(item, str | Path) and fitted.takes_files:
        return _read_image(user_path(item), fitted)
    if not (isinstance(item, Image.Image) and fitted.takes_files):
        pixels = np.atleast_3d(arrays.as_array(item, "an image"))
        if (
            pixels.dtype == np.uint8
            and pixels.shape == fitted.raw_shape
            and not fitted.crops_arrays
        ):
            return formats.ResizedImage(pixels, 1), formats.Survey(b"", False, False)
        if pixels.dtype != np.uint8 or not fitted.takes_files or pixels.shape[2:] not in _CHANNELS:
            raise UserError(
                f"The model takes uint8 images of shape {fitted.raw_shape}, not {pixels.dtype} of "
                f"shape {np.shape(item)}."
            )
        item = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    # Encoded, so that an image in memory is treated exactly as one on disk.
    buffer, upright = io.BytesIO(), formats.upright(item)
    upright.save(buffer, "PNG" if upright.mode in ("L", "P", "RGB") else "TIFF")
    return _read_image(buffer, fitted)


def _read_image(file: Path | io.BytesIO, fitted: "ImagePreprocessing") -> _Converted:
    try:
        with formats.reading(accept_truncated=False):
            size, rules = fitted.raw_shape[0], fitted.former_rules
            image = formats.read(file, size, fitted.framing, fitted.value_range, rules)
            return image, formats.survey(file, rules)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        place = file if isinstance(file, Path) else "in memory"
        raise UserError(f"Cannot read the image {place}: {formats.fault(error)}.") from error
