"""From uint8 images to the network's input."""

import warnings
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from datjax.data import inputs
from datjax.data.domains import Pixels
from datjax.data.inputs import Paths, Warn
from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.preprocessing.scaling import Form, standardise

if TYPE_CHECKING:
    from datjax.data.preprocessing.image_inputs import ImageForm

Bounds = tuple[tuple[float, ...], tuple[float, ...]]


class ImagePreprocessing(Form, frozen=True):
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
        from datjax.data.preprocessing.image_inputs import read_images  # and with it Pillow

        return read_images(paths, self._form, options, warn)

    def convert(self, x: Any) -> np.ndarray:
        """A uint8 array, or a sequence of arrays or Pillow images of any sizes."""
        from datjax.data.preprocessing.image_inputs import convert_images

        return convert_images(x, self._form)

    @property
    def _form(self) -> "ImageForm":
        from datjax.data.preprocessing.image_inputs import ImageForm

        return ImageForm(self.raw_shape, self.center_crop, self.value_range, self.former_rules)
