"""The values that a TIFF or PNG holds and declares, where Pillow's pixels are not those."""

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
_WIDE = re.compile(r"(RGB[AX]?|[RGBA]);16([BLN])")  # Pillow keeps the high byte of these
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
_NATIVE = {"F;32BF": "F;32NF", "I;16BS": "I;16NS", "I;32BS": "I;32NS"}

Open = Callable[[], ImageFile.ImageFile]


class Samples(NamedTuple):
    """Of an image with more than 8 bits."""

    values: np.ndarray  # float [height, width, 1 or 3]; more is brighter, and NaN is no data
    opacity: np.ndarray | None = None  # [height, width], from 0 to 1


def is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def deep_samples(image: ImageFile.ImageFile, opened: Open) -> Samples | None:
    """Of an image that has not been loaded, and can be `opened` again. None if it has 8 bits."""
    tags = _tags(image)
    if _by_libtiff(image):
        _relay(image, [_NATIVE.get(one, one) for one in _layouts(image)])
    stored = np.atleast_3d(np.asarray(image)) if is_deep(image) else _wide(image, opened)
    if stored is None:
        return None
    hidden = image.info.get("transparency")
    kind = tags.get(Tag.SampleFormat, (UNSIGNED,))[0]
    if tags and kind == UNSIGNED and stored.dtype == np.int32:
        stored = stored.view(np.uint32)
    opacity = None if hidden is None else (stored != hidden).any(axis=2)
    if stored.shape[2] in (2, 4):
        stored, opacity = stored[..., :-1], stored[..., -1] / 65535
    values = np.where(_no_data(stored, tags), np.nan, stored.astype(np.float64))
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        values = (1 if kind == FLOAT else 2 ** tags[Tag.BitsPerSample][0] - 1) - values
    return Samples(values * _gdal(tags, "scale", 1) + _gdal(tags, "offset", 0), opacity)


def as_declared(image: ImageFile.ImageFile) -> Image.Image:
    """An image of 8 bits or fewer, which has not been loaded."""
    tags, layouts = _tags(image), _layouts(image)
    if "transparency" in image.info and (step := {"L;2": 85, "L;4": 17}.get("".join(layouts))):
        image.info["transparency"] *= step  # Pillow scales the pixels, and not this one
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


def _wide(image: ImageFile.ImageFile, opened: Open) -> np.ndarray | None:
    """Colour or alpha of 16 bits, which takes two passes."""
    tags, layouts = _tags(image), _layouts(image)
    if layouts == ["LA;16B"]:
        _relay(image, ["RGBA"])
        return np.asarray(image).view(">u2")
    if tags.get(Tag.PlanarConfiguration) == IN_PLANES and 16 in tags.get(Tag.BitsPerSample, ()):
        if _by_libtiff(image):  # which gives the high bytes alone
            return None
        order = "B" if getattr(image, "tag_v2").prefix == b"MM" else "L"  # noqa: B009
        layouts = [f"{band};16{order}" for band in layouts]
    if not (layouts and all(map(_WIDE.fullmatch, layouts))):
        return None
    with opened() as again:
        _relay(image, layouts)
        _relay(again, [one[:-1] + _OTHER_BYTE[one[-1]] for one in layouts])
        return np.asarray(image, np.uint16) << 8 | np.asarray(again)


def _tags(image: Image.Image) -> dict[int, Any]:
    stored = getattr(image, "tag_v2", {})
    wanted: list[int] = [Tag.BitsPerSample, Tag.PhotometricInterpretation, Tag.PlanarConfiguration]
    wanted += [Tag.SampleFormat, Tag.ColorMap, GDAL_METADATA, GDAL_NODATA]
    return {tag: stored[tag] for tag in wanted if tag in stored}


def _by_libtiff(image: Image.Image) -> bool:
    """It hands over numbers in the machine's byte order, whatever the file's."""
    return getattr(image, "use_load_libtiff", False)


def _layouts(image: ImageFile.ImageFile) -> list[str]:
    """Pillow's raw mode of each strip: how it will turn the bytes into pixels."""
    arguments = (tile[3] for tile in image.tile if image.format in ("PNG", "TIFF"))
    return [one[0] if isinstance(one, tuple) else str(one) for one in arguments]


def _relay(image: ImageFile.ImageFile, layouts: list[str]) -> None:
    for i, (tile, layout) in enumerate(zip(image.tile, layouts, strict=False)):
        arguments = (layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout
        image.tile[i] = tile._replace(args=arguments)


def _no_data(stored: np.ndarray, tags: dict[int, Any]) -> np.ndarray:
    mark = np.nan
    with suppress(ValueError, TypeError):
        mark = float(tags.get(GDAL_NODATA, "nan"))
    if stored.dtype.kind != "f":
        return stored == mark
    if np.isfinite(mark) and abs(mark) > 3.4e38:  # float32's limit, in too few digits
        return stored * np.sign(mark) > 3.4e38
    return stored == stored.dtype.type(mark)


def _gdal(tags: dict[int, Any], role: str, default: float) -> float:
    found = re.search(rf'role="{role}"[^>]*>([-+.\deE]+)<', str(tags.get(GDAL_METADATA, "")))
    return float(found[1]) if found else default
