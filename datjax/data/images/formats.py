"""One image file, in whatever form people have it, as upright 8-bit RGB."""

import hashlib
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

Range = tuple[float, float]

# Recognised by content, whatever the extension. Pillow's other readers include one that runs
# Ghostscript.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
LARGE_JPEG = 8_000_000  # pixels

_pillow_settings = threading.Lock()


class Survey(NamedTuple):
    digest: bytes
    animated: bool
    value_range: Range | None  # of a 16-bit or float image


class Picture(NamedTuple):
    pixels: np.ndarray  # uint8 [size, size, 3]
    aspect: float


def survey(path: Path) -> Survey:
    """What must be known of every file before any is converted."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    with Image.open(path, formats=FORMATS) as image:
        # A camera's MPO is a JPEG with a preview or a depth map attached.
        animated = image.format != "MPO" and getattr(image, "is_animated", False)
        return Survey(digest, animated, _own_range(image) if _is_deep(image) else None)


def read(file: Path | BinaryIO, size: int, center_crop: bool, value_range: Range | None) -> Picture:
    """The benchmark's evaluation transform. `value_range` is black and white of deep images."""
    resized = round(size * 256 / 224) if center_crop else size
    with Image.open(file, formats=FORMATS) as image:
        if image.width * image.height > LARGE_JPEG:
            image.draft("RGB", (4 * resized, 4 * resized))  # only JPEG can decode at a lower scale
        upright = _to_rgb(ImageOps.exif_transpose(image), value_range)
    pixels = np.asarray(upright.resize((resized, resized), Image.Resampling.BILINEAR))
    start = round((resized - size) / 2)
    return Picture(pixels[start:, start:][:size, :size], upright.width / upright.height)


def fault(error: Exception) -> str:
    """Why a file could not be read, in a few words."""
    if isinstance(error, UnidentifiedImageError):
        return "empty, or not an image in a known format"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


@contextmanager
def reading(accept_truncated: bool) -> Iterator[None]:
    """Pillow's settings are global, so they are set for the block and then put back."""
    with _pillow_settings, warnings.catch_warnings():
        # Large images and odd metadata: the pixels are read all the same, or an error follows.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, accept_truncated
        try:
            yield
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES = before


def _is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _own_range(image: Image.Image) -> Range:
    values = np.asarray(image)
    values = values[np.isfinite(values)]
    if not values.size:
        raise ValueError("no pixel has a finite value")
    return float(values.min()), float(values.max())


def _to_rgb(image: Image.Image, value_range: Range | None) -> Image.Image:
    if _is_deep(image):  # `convert` would clip, not scale
        low, high = value_range or _own_range(image)
        levels = (np.asarray(image, np.float64) - low) * 255 / ((high - low) or 1)
        image = Image.fromarray(np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8))
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
