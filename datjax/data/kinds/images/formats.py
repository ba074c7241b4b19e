"""One image file, in whatever form people have it, as upright 8-bit RGB."""

import hashlib
import io
import math
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, JpegImagePlugin, UnidentifiedImageError

from datjax.data.copies import digest
from datjax.data.kinds.images import grounds, samples
from datjax.data.kinds.images.framing import Framing
from datjax.data.kinds.images.samples import Samples
from datjax.support.former_rules import Former, FormerRules

Range = tuple[float, float]

# Recognised by content, whatever the extension. Of the readers that are left out, one runs
# Ghostscript, and the others only name their files.
USUAL_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
NO_PICTURES = ("EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC")
LARGE_JPEG = 8_000_000  # pixels
LONGEST = 64  # times its shorter side, beyond which a picture is cropped before it is resized
ODD_PIXELS, ODD_FILES = 1e-4, 0.02  # the shares, at each end of a range, that may be outliers
FAR_OUT = 2  # times the range of the rest, beyond which such a value is one
FLIPS = Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT  # by the axis

_pillow_settings = threading.Lock()


class Survey(NamedTuple):
    """What must be known of every file before any is converted."""

    file_hash: bytes
    animated: bool
    has_unused_bands: bool
    # Of a 16-bit or float image, whose 8-bit pixels depend on the other images
    value_range: Range | None = None
    robust_range: Range | None = None  # without a few pixels that lie far out
    digest: int | None = None


class ResizedImage(NamedTuple):
    """One resized image, and its width / height before that."""

    pixels: np.ndarray  # uint8 [size, size, 3]
    aspect: float


def survey(file: Path | io.BytesIO, rules: FormerRules = ()) -> Survey:
    """Look at a file."""
    with file.open("rb") if isinstance(file, Path) else nullcontext(file) as opened:
        file_hash = hashlib.file_digest(opened, "sha256").digest()
    with _open(file) as image:
        # A camera's MPO is a JPEG with a preview or a depth map attached.
        animated = image.format != "MPO" and getattr(image, "is_animated", False)
        of_any = file_hash, animated, samples.has_unused_bands(image)
        deep = _samples(file, image, rules)
    if not deep or not (shown := _shown_values(deep)).size:
        return Survey(*of_any)
    ranges = _own_range(deep), robust_range(shown, shown, ODD_PIXELS)
    return Survey(*of_any, *ranges, digest(deep.values.tobytes()))


def robust_range(lows: np.ndarray, highs: np.ndarray, odd_share: float) -> Range:
    """Return the least of `lows` and the greatest of `highs`, apart from a few that lie far out.

    One stuck pixel, or one odd file, would otherwise leave all the rest a few levels of grey.
    """
    odd = min(math.ceil(odd_share * len(lows)), (len(lows) - 1) // 2)
    low, high = np.partition(lows, odd)[odd], np.partition(highs, -1 - odd)[-1 - odd]
    reach = FAR_OUT * (high - low) or math.inf
    return float(lows[lows >= low - reach].min()), float(highs[highs <= high + reach].max())


def read(
    file: Path | BinaryIO,
    size: int,
    framing: Framing,
    value_range: Range | None,
    rules: FormerRules = (),
) -> ResizedImage:
    """Read an image, and fit it to a square of this `size`.

    `value_range` is black and white of deep images: those with more than 8 bits.
    """
    resized = framing.side_before_crop(size)
    with _open(file) as image:
        if image.width * image.height > LARGE_JPEG:
            image.draft("RGB", (4 * resized, 4 * resized))  # only JPEG can decode at a lower scale
        if deep := _samples(file, image, rules):
            shallow = _scaled(deep, value_range)
        else:
            shallow = image if Former.PLAIN_IMAGES in rules else samples.as_declared(image)
        picture = _turned(grounds.flattened(shallow, grounds.levels(rules)), image)
    return ResizedImage(framed(picture, size, framing), picture.width / picture.height)


def framed(picture: Image.Image, size: int, framing: Framing) -> np.ndarray:
    """Return the pixels of an RGB picture in a square of this `size`."""
    if framing.keep_aspect and framing.center_crop:
        # A long strip would take gigabytes once it was enlarged, so its ends go first.
        left, top = (max(0, side - LONGEST * min(picture.size)) // 2 for side in picture.size)
        picture = picture.crop((left, top, picture.width - left, picture.height - top))
    resized, (left, top) = framing.layout(picture.size, size)
    square = Image.new("RGB", (size, size), "grey")
    square.paste(picture.resize(resized, Image.Resampling[framing.resample.upper()]), (-left, -top))
    return np.asarray(square)


def upright(image: Image.Image) -> Image.Image:
    """Return a copy that is turned as its EXIF says, with no metadata but its transparency."""
    turned = _turned(image.copy(), image)
    turned.info = {key: image.info[key] for key in ("transparency",) if key in image.info}
    return turned


def require_plain(path: Path) -> None:
    """Raise for what the former rule could not read, so that its studies skip the same files."""
    with Image.open(path, formats=USUAL_FORMATS) as image:
        ImageOps.exif_transpose(image)
        if samples.is_deep(image) and not np.isfinite(np.asarray(image)).any():
            raise ValueError("no pixel has a finite value")


def readers() -> list[str]:
    """Return the formats that this Pillow can read as pictures, the usual ones first."""
    Image.init()
    return [name for name in dict.fromkeys([*USUAL_FORMATS, *Image.ID]) if name not in NO_PICTURES]


def fault(error: Exception) -> str:
    """Return why a file could not be read, in a few words."""
    if isinstance(error, UnidentifiedImageError):
        return "empty, or not an image in a known format"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


@contextmanager
def reading(accept_truncated: bool) -> Iterator[None]:
    """Set Pillow's global settings for the block, and then put them back."""
    with _pillow_settings, warnings.catch_warnings():
        # Large images and odd metadata: the pixels are read all the same, or an error follows.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, accept_truncated
        try:
            yield
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES = before


def _open(file: Path | BinaryIO) -> ImageFile.ImageFile:
    """Open an image by its content, even a JPEG whose EXIF Pillow trips over."""
    try:
        return Image.open(file, formats=readers())
    except UnidentifiedImageError as unknown:
        if not isinstance(file, Path):
            file.seek(0)
        try:
            image = _Jpeg(file)
        except SyntaxError:
            raise unknown from None
    if image.width * image.height > 2 * (Image.MAX_IMAGE_PIXELS or math.inf):  # as `open` checks
        image.close()
        raise Image.DecompressionBombError(f"{image.width}×{image.height} exceeds the limit")
    return image


class _Jpeg(JpegImagePlugin.JpegImageFile):
    """A JPEG reader that skips the resolution in EXIF, which can make Pillow reject the file."""

    def _read_dpi_from_exif(self) -> None:
        pass


def _turned(pixels: Image.Image, source: Image.Image) -> Image.Image:
    """Turn `pixels` by the orientation of `source`.

    Pillow's own function fails on any odd entry beside the orientation.
    """
    if source.format == "TIFF":  # which Pillow turns as it loads
        return pixels
    try:
        orientation = int(source.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return pixels
    swap, reverse = samples.UPRIGHT.get(orientation, (False, ()))
    turned = pixels.transpose(Image.Transpose.TRANSPOSE) if swap else pixels
    for axis in reverse:
        turned = turned.transpose(FLIPS[axis])
    return turned


def _samples(
    file: Path | BinaryIO, image: ImageFile.ImageFile, rules: FormerRules
) -> Samples | None:
    """Return the values of an image with more than 8 bits, or None for any other."""
    if Former.PLAIN_IMAGES not in rules and image.format in ("PNG", "TIFF"):
        return samples.deep_samples(image, lambda: _open(file), Former.LOSSY_IMAGES in rules)
    return Samples(np.atleast_3d(np.asarray(image, np.float64))) if samples.is_deep(image) else None


def _own_range(deep: Samples) -> Range | None:
    """Return the least and greatest value shown, or None if none is, as beyond a map's edge."""
    values = _shown_values(deep)
    return (float(values.min()), float(values.max())) if values.size else None


def _shown_values(deep: Samples) -> np.ndarray:
    """Return the values that are finite and not wholly transparent."""
    values = deep.values if deep.opacity is None else deep.values[deep.opacity > 0]
    return values[np.isfinite(values)]


def _scaled(deep: Samples, value_range: Range | None) -> Image.Image:
    """Scale an image to 8 bits, where Pillow's `convert` would clip it. No data is black."""
    low, high = value_range or _own_range(deep) or (0, 1)
    levels = np.nan_to_num((deep.values - low) * 255 / ((high - low) or 1))
    bands = [*np.moveaxis(levels, 2, 0), *([] if deep.opacity is None else [255 * deep.opacity])]
    pixels = np.stack(bands, axis=2).clip(0, 255).round().astype(np.uint8)
    return Image.fromarray(pixels if len(bands) > 1 else pixels[..., 0])
