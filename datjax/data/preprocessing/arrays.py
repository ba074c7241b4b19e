"""From arrays of numbers, a frozen model's features among them, to the network's input."""

import warnings
from types import ModuleType
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from datjax.data import inputs
from datjax.data.inputs import Paths, Warn
from datjax.data.offsets import rounded
from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.preprocessing.scaling import Form, moments, present, standardise


class Standardised(Form, frozen=True):
    """Standardises each entry of the last axis. A missing value becomes the mean."""

    raw_shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    offset: tuple[float, ...] = ()  # a raw row, and so the mean, is the numbers less this
    numeric: int | None = None  # of a text's features, which a table's categories follow

    raw_dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    bounds: ClassVar[None] = None
    pixels: ClassVar[None] = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.raw_shape

    def apply(self, raw: ArrayLike, xp: ModuleType = jnp) -> Array:
        return xp.nan_to_num(self.standardise(xp.asarray(raw, np.float32)))

    def standardise(self, x: Array) -> Array:
        """In the precision of `x`."""
        return standardise(x, self.mean, self.std)


class ArrayPreprocessing(Standardised, frozen=True):
    kind: Literal["arrays"] = "arrays"

    def read(
        self, paths: Paths, options: DataOptions = DEFAULTS, warn: Warn = warnings.warn
    ) -> inputs.Inputs:
        return inputs.read_arrays(paths, self.convert)

    def convert(self, x: Any) -> np.ndarray:
        return rounded(inputs.convert_arrays(x, self.raw_shape), self.offset)


def fit_arrays(x: np.ndarray, scaled: int | None = None) -> ArrayPreprocessing:
    """Only the first `scaled` entries of the last axis are standardised, if that is given."""
    fitted = [moments(present(part)) for part in np.moveaxis(x, -1, 0)[:scaled]]
    mean, std = zip(*fitted, *[(0.0, 1.0)] * (x.shape[-1] - len(fitted)), strict=True)
    return ArrayPreprocessing(raw_shape=x.shape[1:], mean=mean, std=std)
