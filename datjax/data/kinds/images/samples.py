"""The values that a TIFF or PNG holds and declares, where Pillow's pixels are not those."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

Tag = ExifTags.Base
GDAL_METADATA, GDAL_NODATA = 42112, 42113
UNSIGNED, SIGNED, FLOAT = 1, 2, 3
WHITE_IS_ZERO, IN_PLANES = 0, 2
UNCOMPRESSED = 1
UNSPECIFIED, PREMULTIPLIED = 0, 1  # kinds of extra band
PNG_GREY_AND_ALPHA = 4  # a colour type
# For each orientation of EXIF: whether to swap rows and columns, and then which axes to reverse.
UPRIGHT: dict[Any, tuple[bool, tuple[int, ...]]] = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}

Open = Callable[[], ImageFile.ImageFile]


class Samples(NamedTuple):
    """The values of an image with more than 8 bits."""

    values: np.ndarray  # float [height, width, 1 or 3]; more is brighter, and NaN is no data
    opacity: np.ndarray | None = None  # [height, width], from 0 to 1


def is_deep(image: Image.Image) -> bool:
    """Return whether Pillow holds this image with more than 8 bits a sample."""
    return image.mode == "F" or image.mode.startswith("I")


def has_unused_bands(image: Image.Image) -> bool:
    """Return whether a TIFF has bands that are neither colour nor opacity, such as infrared."""
    return UNSPECIFIED in _tags(image).get(Tag.ExtraSamples, ())


def deep_samples(image: ImageFile.ImageFile, opened: Open, is_lossy: bool) -> Samples | None:
    """Return the values of a TIFF or PNG with more than 8 bits, or None for any other.

    The image must not have been loaded. `opened` opens its file again. `is_lossy` is the former
    rule, which leaves a few rare layouts of colour to Pillow.
    """
    tags = _tags(image)
    stored = _stored_values(image, opened, is_lossy)
    if stored is None:
        return None
    hidden = image.info.get("transparency")
    kind = tags.get(Tag.SampleFormat, (UNSIGNED,))[0]
    if tags and kind == UNSIGNED and stored.dtype == np.int32:
        stored = stored.view(np.uint32)
    opacity = None if hidden is None else (stored != hidden).any(axis=2)
    if stored.shape[2] in (2, 4):
        stored, opacity = stored[..., :-1], stored[..., -1] / 65535
        if PREMULTIPLIED in tags.get(Tag.ExtraSamples, ()):
            stored = stored / np.where(opacity > 0, opacity, 1)[..., None]
    values = np.where(_no_data(stored, tags), np.nan, stored.astype(np.float64))
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        values = (1 if kind == FLOAT else 2 ** tags[Tag.BitsPerSample][0] - 1) - values
    return Samples(values * _gdal(tags, "scale", 1) + _gdal(tags, "offset", 0), opacity)


def as_declared(image: ImageFile.ImageFile) -> Image.Image:
    """Apply what its file declares to an image of 8 bits or fewer, which has not been loaded."""
    tags = _tags(image)
    if image.format == "PNG" and image.mode == "L" and "transparency" in image.info:
        # Pillow scales greys of 2 or 4 bits up to 255, but not the one that is transparent.
        bits, _ = _png_depth_and_type(image)
        image.info["transparency"] *= 255 // (2**bits - 1)
    if image.mode == "P" and 0 < max(colours := tags.get(Tag.ColorMap, (0,))) < 256:
        image.putpalette(bytes(colours), "RGB;L")  # of 8 bits, as some programs write it
    if image.mode == "La":
        return image.convert("LA")
    is_signed = tags.get(Tag.SampleFormat) == (SIGNED,)
    if not (is_signed or GDAL_NODATA in tags) or image.mode not in ("L", "P", "RGB"):
        return image
    stored = np.atleast_3d(np.asarray(image))
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        stored = 255 - stored  # Pillow has inverted it
    absent = _no_data(stored.view(np.int8) if is_signed else stored, tags).all(axis=2)
    pixels = np.asarray(image.convert("RGB")) ^ np.uint8(128 * is_signed)
    return Image.fromarray(pixels * ~absent[..., None])


def _stored_values(image: ImageFile.ImageFile, opened: Open, is_lossy: bool) -> np.ndarray | None:
    """Return the numbers in the file, as [height, width, band], if they have more than 8 bits."""
    if image.format == "TIFF" and _pillow_misreads_tiff(image, is_lossy):
        return _read_tiff(image, _content(opened))
    if is_deep(image):
        return np.atleast_3d(np.asarray(image))
    if image.format == "PNG":
        bits, colour_type = _png_depth_and_type(image)
        if bits == 16:  # Pillow would keep only the high byte of colour or alpha
            import imagecodecs

            # The decoder adds a band of alpha for a transparent colour, which is handled later.
            bands = 2 if colour_type == PNG_GREY_AND_ALPHA else len(image.getbands())
            return imagecodecs.png_decode(_content(opened))[..., :bands]
    return None


def _pillow_misreads_tiff(image: ImageFile.ImageFile, is_lossy: bool) -> bool:
    tags = _tags(image)
    compressed = tags.get(Tag.Compression, UNCOMPRESSED) != UNCOMPRESSED
    if is_deep(image):  # it swaps the bytes of these twice
        big_endian = getattr(image, "tag_v2").prefix == b"MM"  # noqa: B009
        return compressed and big_endian and image.mode in ("F", "I")
    if not image.mode.startswith("RGB") or 16 not in tags.get(Tag.BitsPerSample, ()):
        return False
    if not is_lossy:  # of colour it keeps only the high byte
        return True
    extra_bands = tags.get(Tag.ExtraSamples, ())
    in_planes = tags.get(Tag.PlanarConfiguration) == IN_PLANES
    if in_planes and (compressed or UNSPECIFIED in extra_bands):
        return False
    return PREMULTIPLIED not in extra_bands


def _read_tiff(image: ImageFile.ImageFile, content: bytes) -> np.ndarray:
    """Decode the first page with tifffile, and turn it upright as Pillow would."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        values = page.asarray(maxworkers=1)
        values = np.moveaxis(values, 0, 2) if page.axes == "SYX" else np.atleast_3d(values)
    swap, reverse = UPRIGHT.get(image.getexif().get(Tag.Orientation), (False, ()))
    values = np.flip(values.swapaxes(0, 1) if swap else values, reverse)
    return values[..., : len(image.getbands())]


def _content(opened: Open) -> bytes:
    """Return all the bytes of an image's file."""
    with opened() as image:
        assert image.fp
        image.fp.seek(0)
        return image.fp.read()


def _png_depth_and_type(image: ImageFile.ImageFile) -> tuple[int, int]:
    """Return the bits of a sample and the colour type, which a PNG has at a fixed place."""
    assert image.fp
    position = image.fp.tell()
    image.fp.seek(24)
    bits, colour_type = image.fp.read(2)
    image.fp.seek(position)
    return bits, colour_type


def _tags(image: Image.Image) -> dict[int, Any]:
    """Return the TIFF tags that affect the values. Other formats have none."""
    stored = getattr(image, "tag_v2", {})
    wanted: list[int] = [Tag.BitsPerSample, Tag.PhotometricInterpretation, Tag.PlanarConfiguration]
    wanted += [Tag.Compression, Tag.ExtraSamples, Tag.SampleFormat, Tag.ColorMap]
    wanted += [GDAL_METADATA, GDAL_NODATA]
    return {tag: stored[tag] for tag in wanted if tag in stored}


def _no_data(stored: np.ndarray, tags: dict[int, Any]) -> np.ndarray:
    """Return a mask of the values that GDAL's tag marks as no data."""
    mark = np.nan
    with suppress(ValueError, TypeError):
        mark = float(tags.get(GDAL_NODATA, "nan"))
    if stored.dtype.kind != "f":
        return stored == mark
    if np.isfinite(mark) and abs(mark) > 3.4e38:  # float32's limit, in too few digits
        return stored * np.sign(mark) > 3.4e38
    return stored == stored.dtype.type(mark)


def _gdal(tags: dict[int, Any], role: str, default: float) -> float:
    """Return the scale or the offset in GDAL's metadata."""
    item = re.search(rf'role="{role}"[^>]*>([-+.\deE]+)<', str(tags.get(GDAL_METADATA, "")))
    return float(item[1]) if item else default
