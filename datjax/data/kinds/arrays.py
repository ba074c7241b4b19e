"""Arrays of numbers, among them a frozen model's features."""

from types import ModuleType
from typing import Any, ClassVar, Literal

import numpy as np

from datjax.data import inputs
from datjax.data.domains import DomainData
from datjax.data.kinds import images
from datjax.data.kinds.base import (
    InputKind,
    Preprocessing,
    present,
    standard_scores,
    standardise,
    with_gaps,
)
from datjax.data.large_numbers import rounded
from datjax.data.options import DataOptions
from datjax.data.scaling import Array, fit_scale, moments
from datjax.support.former_rules import Former


class Standardised(Preprocessing, frozen=True):
    """A preprocessing that standardises each entry of the last axis. A gap becomes the mean."""

    raw_shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    offset: tuple[float, ...] = ()
    numeric: int | None = None  # of a text's features, which a table's categories follow

    pixels: ClassVar[None] = None

    def transform(self, rows: Array, xp: ModuleType) -> Array:
        return xp.nan_to_num(self.standardise(rows))

    def standardise(self, x: Array) -> Array:
        """Standardise in the precision of `x`."""
        return standardise(x, self.mean, self.std)

    def random_rows(self, count: int) -> np.ndarray:
        random = np.random.default_rng(count)
        return with_gaps(random.normal(self.mean, self.std, (count, *self.raw_shape)), random)


class ArrayPreprocessing(Standardised, frozen=True):
    """The preprocessing of plain arrays, whose raw rows are their numbers less any offset."""

    kind: Literal["arrays"] = "arrays"
    low: tuple[float, ...] = ()  # numbers outside this range, if there is one, are damped
    high: tuple[float, ...] = ()

    takes_arrays: ClassVar[bool] = True
    onnx_usage: ClassVar[str] = (
        "The input is a batch of arrays in the units of training. A missing number is NaN."
    )

    def transform(self, rows: Array, xp: ModuleType) -> Array:
        if not self.low:
            return super().transform(rows, xp)
        return standard_scores(rows, (self.low, self.high, self.mean, self.std), True, xp)

    def convert(self, x: Any) -> np.ndarray:
        return rounded(inputs.convert_arrays(x, self.raw_shape), self.offset)


def fit_arrays(x: np.ndarray, scaled: int | None = None) -> ArrayPreprocessing:
    """Fit to `x`. If `scaled` is given, only so many entries of the last axis are standardised."""
    fitted = [moments(present(part)) for part in np.moveaxis(x, -1, 0)[:scaled]]
    unscaled = [(0.0, 1.0)] * (x.shape[-1] - len(fitted))
    mean, std = zip(*fitted, *unscaled, strict=True)
    return ArrayPreprocessing(raw_shape=x.shape[1:], mean=mean, std=std)


def _fit(data: DomainData, rows: np.ndarray, options: DataOptions) -> Preprocessing:
    if data.x.dtype == np.uint8:  # pictures that did not come as RGB
        return images.KIND.fit(data, rows, options)
    x = data.x[rows]
    if options.scale == "none" or Former.PLAIN_TABLES in options.former_rules:
        fitted = fit_arrays(x, 0 if options.scale == "none" else None)
        return fitted.model_copy(update={"offset": data.offset})
    scales = (fit_scale(present(part)) for part in np.moveaxis(x, -1, 0))
    low, high, mean, std = zip(*scales, strict=True)
    return ArrayPreprocessing(
        raw_shape=x.shape[1:], low=low, high=high, mean=mean, std=std, offset=data.offset
    )


KIND = InputKind("arrays", _fit, settings=("scale",))
