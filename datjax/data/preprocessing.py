"""From a raw row to the network's input: fitted on training rows, and stored with the model."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from jax import Array
from jax.typing import ArrayLike

from datjax.data import inputs
from datjax.data.domains import Column, DomainData, Pixels
from datjax.data.options import DEFAULTS, DataOptions

__all__: list[str] = []

Bounds = tuple[tuple[float, ...], tuple[float, ...]]
Paths = Sequence[str | Path]
Warn = Callable[[str], object]


class _Stored(pydantic.BaseModel, frozen=True, extra="forbid"):
    """Hashable, equal by value, and exact through JSON."""


class ImagePreprocessing(_Stored, frozen=True):
    kind: Literal["images"] = "images"
    raw_shape: tuple[int, int, int]
    pixels: Pixels
    center_crop: bool = False
    value_range: tuple[float, float] | None = None

    raw_dtype: ClassVar[np.dtype] = np.dtype(np.uint8)
    numeric: ClassVar[None] = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.raw_shape

    @property
    def bounds(self) -> Bounds:
        return self.pixels.bounds

    def apply(self, raw: ArrayLike) -> Array:
        return _standardise(jnp.asarray(raw, jnp.float32) / 255, self.pixels.mean, self.pixels.std)

    def read(
        self, paths: Paths, options: DataOptions = DEFAULTS, warn: Warn = warnings.warn
    ) -> inputs.Inputs:
        """Image files, folders, manifests or arrays. Decoded files are memory-mapped."""
        return inputs.read_images(paths, self._form, options, warn)

    def convert(self, x: Any) -> np.ndarray:
        """A uint8 array, or a sequence of arrays or Pillow images of any sizes."""
        return inputs.convert_images(x, self._form)

    @property
    def _form(self) -> inputs.ImageForm:
        return inputs.ImageForm(self.raw_shape, self.center_crop, self.value_range)


class ArrayPreprocessing(_Stored, frozen=True):
    """Standardises each entry of the last axis. A missing value becomes the mean."""

    kind: Literal["arrays"] = "arrays"
    raw_shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    raw_dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    bounds: ClassVar[None] = None
    numeric: ClassVar[None] = None
    pixels: ClassVar[None] = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.raw_shape

    def apply(self, raw: ArrayLike) -> Array:
        return jnp.nan_to_num(_standardise(jnp.asarray(raw, jnp.float32), self.mean, self.std))

    def read(
        self, paths: Paths, options: DataOptions = DEFAULTS, warn: Warn = warnings.warn
    ) -> inputs.Inputs:
        return inputs.read_arrays(paths, self.convert)

    def convert(self, x: Any) -> np.ndarray:
        return inputs.convert_arrays(x, self.raw_shape)


Preprocessing = Annotated[
    ImagePreprocessing | ArrayPreprocessing, pydantic.Field(discriminator="kind")
]


def fit_preprocessing(
    data: DomainData, options: DataOptions, training_rows: np.ndarray
) -> Preprocessing:
    if data.x.dtype == np.uint8:
        return ImagePreprocessing(
            raw_shape=data.x.shape[1:],
            pixels=data.pixels,
            center_crop=options.center_crop and data.files is not None,
            value_range=data.value_range,
        )
    x = np.ma.masked_invalid(data.x[training_rows].reshape(-1, data.x.shape[-1]))
    mean, std = x.mean(0, np.float64).filled(0), x.std(0, np.float64).filled(0)
    return ArrayPreprocessing(
        raw_shape=data.x.shape[1:], mean=mean.tolist(), std=np.where(std > 0, std, 1).tolist()
    )


def _standardise(x: Array, centre: Sequence[float], scale: Sequence[float]) -> Array:
    return (x - _along_last_axis(centre, x)) / _along_last_axis(scale, x)


def _along_last_axis(values: Sequence[float], x: Array) -> np.ndarray:
    return np.array(values, np.float32, ndmin=x.ndim)
