"""Images, as uint8 pixels. The modules here import Pillow, so they are imported on use."""

import functools
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from datjax.data import arrays, inputs
from datjax.data.domains import DecodedFiles, DomainData, Pixels
from datjax.data.inputs import Inputs, Warn
from datjax.data.kinds.base import InputKind, Preprocessing, standardise
from datjax.data.kinds.images.framing import Framing, Resample
from datjax.data.listings.media import Medium, extensions
from datjax.data.options import MIN_IMAGE_SIZE, DataOptions
from datjax.data.scaling import Array

GRID = 32  # pixels along each side of an image that are looked at for drift


def _decode(
    paths: Sequence[Path], options: DataOptions, origin: Path, accept_truncated: bool = False
) -> DecodedFiles:
    from datjax.data.kinds.images.decoding import decode_for_training

    return decode_for_training(paths, options, origin, accept_truncated)


def frame_arrays(data: DomainData, options: DataOptions) -> DomainData:
    """Return data whose grey or RGB arrays are resized as image files would be."""
    from datjax.data.kinds.images import decoding

    return decoding.frame_arrays(data, options)


@functools.cache
def _extensions_of_pillow() -> frozenset[str]:
    """Return the extensions of all the formats that can be read with this Pillow."""
    from PIL import Image

    from datjax.data.kinds.images.formats import readers

    known = readers()
    return frozenset(end for end, name in Image.registered_extensions().items() if name in known)


_USUAL = extensions("bmp gif jfif jpeg jpg pgm png ppm tif tiff webp")
IMAGES = Medium("images", "image", _extensions_of_pillow, _decode, usual=_USUAL())
USUAL_IMAGES = IMAGES._replace(extensions=_USUAL)
# Some of the published data sets hold files that are cut short, which their users have accepted.
PUBLISHED_IMAGES = USUAL_IMAGES._replace(decode=functools.partial(_decode, accept_truncated=True))


class ImagePreprocessing(Preprocessing, frozen=True):
    """The preprocessing of images, whose raw rows are uint8 `[height, width, channel]`."""

    kind: Literal["images"] = "images"
    raw_shape: tuple[int, int, int]
    pixels: Pixels
    keep_aspect: bool = False
    center_crop: bool = False
    crop_pct: float = Framing().crop_pct
    resample: Resample = "bilinear"
    resize_arrays: bool = False
    value_range: tuple[float, float] | None = None  # black and white of 16-bit and float images

    raw_dtype: ClassVar[np.dtype] = np.dtype(np.uint8)
    medium: ClassVar[Medium] = IMAGES
    takes_arrays: ClassVar[bool] = True
    adapts_features: ClassVar[bool] = True
    numeric: ClassVar[None] = None
    offset: ClassVar[tuple[float, ...]] = ()
    onnx_usage: ClassVar[str] = (
        "The input is a batch of uint8 pixels, as [image, height, width, channel]. Turn each image "
        "upright and make it RGB, on the first grey level of input.grounds that hides little of "
        "it. Resize it with Pillow's filter number input.resample: "
        "both sides to input.resize, or with input.keep_aspect the shorter one if "
        "input.center_crop and else the longer. Centre it on a grey square of the input's size."
    )

    @property
    def framing(self) -> Framing:
        return Framing.of(self)

    @property
    def crops_arrays(self) -> bool:
        """Whether an array of the raw shape is still to be cropped, as a file of that size is."""
        return self.resize_arrays and self.center_crop

    @property
    def takes_files(self) -> bool:
        """Whether its shape is one that image files are decoded to."""
        height, width, channels = self.raw_shape
        return height == width >= MIN_IMAGE_SIZE and channels == 3

    def read_paths(self, paths: Sequence[Path], options: DataOptions, warn: Warn) -> Inputs:
        if not self.takes_files or all(path.suffix.lower() in arrays.SUFFIXES for path in paths):
            return inputs.read_arrays(paths, self.convert)
        return super().read_paths(paths, options, warn)

    def decode(self, files: Sequence[Path], options: DataOptions, warn: Warn) -> Inputs:
        from datjax.data.kinds.images.conversion import decode_images

        return decode_images(files, self, options, warn)

    def convert(self, x: Any) -> np.ndarray:
        """Take a uint8 array, or a sequence of paths, arrays or Pillow images of any sizes."""
        from datjax.data.kinds.images.conversion import convert_images

        return convert_images(x, self)

    def transform(self, rows: Array, xp: ModuleType) -> Array:
        return standardise(rows / 255, self.pixels.mean, self.pixels.std)

    @property
    def measured_names(self) -> dict[int, str]:
        channels = self.raw_shape[-1]
        numbered = [f"channel {number}" for number in range(channels)]
        colours = {1: ["brightness"], 3: ["red", "green", "blue"]}.get(channels, numbered)
        saturation = ["saturation"] if channels > 1 else []
        return dict(enumerate([*colours, "contrast", "sharpness", *saturation]))

    def measured(self, raw: np.ndarray) -> np.ndarray:
        """Return `[image, name]`, in levels from 0 to 255."""
        down, across = (max(1, side // GRID) for side in raw.shape[1:3])
        lines = raw[:, ::down]
        pixels = lines[:, :, ::across].astype(np.float32)
        beside = np.roll(lines, -1, axis=2)[:, :, ::across]
        numbers = [
            *pixels.mean(axis=(1, 2), dtype=np.float64).T,
            pixels.mean(axis=3).std(axis=(1, 2)),
            np.abs(pixels - beside).mean(axis=(1, 2, 3)),
        ]
        if raw.shape[3] > 1:
            numbers.append(np.ptp(pixels, axis=3).mean(axis=(1, 2)))
        return np.stack(numbers, axis=1)

    @property
    def column_places(self) -> dict[str, slice]:
        return {}

    def described(self) -> dict[str, Any]:
        from datjax.data.kinds.images import grounds

        return {
            "grounds": grounds.levels(self.former_rules),
            "resize": self.framing.side_before_crop(self.raw_shape[0])
            if self.takes_files
            else None,
            "keep_aspect": self.keep_aspect,
            "center_crop": self.center_crop,
            "resample": get_args(Resample).index(self.resample),
            "value_range": self.value_range,
        }

    def random_rows(self, count: int) -> np.ndarray:
        shape = count, *self.raw_shape
        return np.random.default_rng(count).integers(256, size=shape, dtype=np.uint8)


def _fit(data: DomainData, rows: np.ndarray, options: DataOptions) -> ImagePreprocessing:
    is_framed = data.files is not None or options.resize_arrays
    return ImagePreprocessing(
        raw_shape=data.x.shape[1:],
        pixels=data.pixels,
        **(Framing.of(options) if is_framed else Framing())._asdict(),
        resize_arrays=options.resize_arrays,
        value_range=data.value_range,
    )


SETTINGS = "image_size", *Framing._fields, "resize_arrays"
KIND = InputKind("images", _fit, settings=SETTINGS, medium=IMAGES, tuning_epochs=30)
DIGITS = InputKind("digits", _fit)  # the benchmarks that are generated at a size of their own
