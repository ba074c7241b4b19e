"""What the kinds of preprocessing share: the stored form, and standardising."""

from collections.abc import Sequence

import numpy as np
import pydantic
from jax import Array

from datjax.former_rules import FormerRules

Numbers = Sequence[float] | np.ndarray


class Stored(pydantic.BaseModel, frozen=True, extra="forbid"):
    """Hashable, equal by value, and exact through JSON."""


class Form(Stored, frozen=True):
    """A kind of preprocessing. Only texts differ in length, and so in how they are batched."""

    former_rules: FormerRules = ()  # by which its training files were read, and new ones are

    @property
    def work_shape(self) -> tuple[int, ...]:
        """What one row costs the network, for the size of a batch."""
        return self.input_shape  # type: ignore[attr-defined]

    def order(self, rows: np.ndarray) -> np.ndarray:
        """In which to batch them."""
        return np.arange(len(rows))

    def trimmed(self, rows: np.ndarray) -> np.ndarray:
        """A batch, raw or prepared, without the padding that all its rows have."""
        return rows


def present(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)].astype(np.float64)


def moments(values: np.ndarray) -> tuple[float, float]:
    """The mean, and a standard deviation that float32 can divide by."""
    mean, std = (values.mean(), values.std()) if len(values) else (0, 0)
    return float(mean), float(std) if std > np.finfo(np.float32).tiny else 1.0


def standardise(x: Array, centre: Numbers, scale: Numbers) -> Array:
    """A product, which NumPy and XLA round alike: XLA rewrites some divisions, and not others."""
    return (x - along_last_axis(centre, x)) * (1 / along_last_axis(scale, x))


def along_last_axis(values: Numbers, x: Array) -> np.ndarray:
    return np.array(values, np.float32, ndmin=x.ndim)
