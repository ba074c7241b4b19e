"""From a raw row to the network's input: fitted on training rows, and stored with the model.

`read` and `convert` give raw rows. `apply(raw)` is pure, for JAX to trace, and `apply(raw, np)`
computes the same on the host, with nothing to compile.
"""

import warnings
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from jax import Array
from jax.typing import ArrayLike

from datjax.data import inputs
from datjax.data.domains import DomainData, Pixels
from datjax.data.inputs import Paths, Warn
from datjax.data.offsets import rounded
from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.preprocessing.scaling import Stored, moments, present, standardise
from datjax.data.preprocessing.tables import TablePreprocessing, fit_table

if TYPE_CHECKING:
    from datjax.data.images.inputs import ImageForm

Bounds = tuple[tuple[float, ...], tuple[float, ...]]


class ImagePreprocessing(Stored, frozen=True):
    kind: Literal["images"] = "images"
    raw_shape: tuple[int, int, int]
    pixels: Pixels
    center_crop: bool = False
    value_range: tuple[float, float] | None = None

    raw_dtype: ClassVar[np.dtype] = np.dtype(np.uint8)
    numeric: ClassVar[None] = None
    offset: ClassVar[tuple[float, ...]] = ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.raw_shape

    @property
    def bounds(self) -> Bounds:
        return self.pixels.bounds

    def apply(self, raw: ArrayLike, xp: ModuleType = jnp) -> Array:
        return standardise(xp.asarray(raw, np.float32) / 255, self.pixels.mean, self.pixels.std)

    def read(
        self, paths: Paths, options: DataOptions = DEFAULTS, warn: Warn = warnings.warn
    ) -> inputs.Inputs:
        """Image files, folders, manifests or arrays. Decoded files are memory-mapped."""
        from datjax.data.images.inputs import read_images  # and with it Pillow

        return read_images(paths, self._form, options, warn)

    def convert(self, x: Any) -> np.ndarray:
        """A uint8 array, or a sequence of arrays or Pillow images of any sizes."""
        from datjax.data.images.inputs import convert_images

        return convert_images(x, self._form)

    @property
    def _form(self) -> "ImageForm":
        from datjax.data.images.inputs import ImageForm

        return ImageForm(self.raw_shape, self.center_crop, self.value_range)


class ArrayPreprocessing(Stored, frozen=True):
    """Standardises each entry of the last axis. A missing value becomes the mean."""

    kind: Literal["arrays"] = "arrays"
    raw_shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    offset: tuple[float, ...] = ()  # a raw row, and so the mean, is the numbers less this

    raw_dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    bounds: ClassVar[None] = None
    numeric: ClassVar[None] = None
    pixels: ClassVar[None] = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.raw_shape

    def apply(self, raw: ArrayLike, xp: ModuleType = jnp) -> Array:
        return xp.nan_to_num(self.standardise(xp.asarray(raw, np.float32)))

    def standardise(self, x: Array) -> Array:
        """In the precision of `x`."""
        return standardise(x, self.mean, self.std)

    def read(
        self, paths: Paths, options: DataOptions = DEFAULTS, warn: Warn = warnings.warn
    ) -> inputs.Inputs:
        return inputs.read_arrays(paths, self.convert)

    def convert(self, x: Any) -> np.ndarray:
        return rounded(inputs.convert_arrays(x, self.raw_shape), self.offset)


Preprocessing = Annotated[
    ImagePreprocessing | TablePreprocessing | ArrayPreprocessing,
    pydantic.Field(discriminator="kind"),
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
    x = data.x[np.sort(training_rows)]  # sums depend on their order
    if data.columns is not None:
        return fit_table(data, x, options)
    mean, std = zip(*(moments(present(part)) for part in np.moveaxis(x, -1, 0)), strict=True)
    return ArrayPreprocessing(raw_shape=data.x.shape[1:], mean=mean, std=std, offset=data.offset)
