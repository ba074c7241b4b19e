"""From a raw row to the network's input: fitted on training rows, and stored with the model.

`read` and `convert` give raw rows. `apply(raw)` is pure, for JAX to trace, and `apply(raw, np)`
computes the same on the host, with nothing to compile.
"""

import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from jax import Array
from jax.typing import ArrayLike

from datjax.data import inputs
from datjax.data.domains import Column, DomainData, Pixels
from datjax.data.inputs import Paths, Warn
from datjax.data.offsets import TAIL, rounded
from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.tabular import encoding
from datjax.data.tabular.sheets import Sheet

if TYPE_CHECKING:
    from datjax.data.images.inputs import ImageForm

Numbers = Sequence[float] | np.ndarray
Bounds = tuple[tuple[float, ...], tuple[float, ...]]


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
    offset: ClassVar[tuple[float, ...]] = ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.raw_shape

    @property
    def bounds(self) -> Bounds:
        return self.pixels.bounds

    def apply(self, raw: ArrayLike, xp: ModuleType = jnp) -> Array:
        return _standardise(xp.asarray(raw, np.float32) / 255, self.pixels.mean, self.pixels.std)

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


class ArrayPreprocessing(_Stored, frozen=True):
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
        return _standardise(x, self.mean, self.std)

    def read(
        self, paths: Paths, options: DataOptions = DEFAULTS, warn: Warn = warnings.warn
    ) -> inputs.Inputs:
        return inputs.read_arrays(paths, self.convert)

    def convert(self, x: Any) -> np.ndarray:
        return rounded(inputs.convert_arrays(x, self.raw_shape), self.offset)


class Numeric(_Stored, frozen=True):
    """Clipped, then standardised. A missing value becomes the mean."""

    name: str
    low: float
    high: float
    mean: float
    std: float
    ever_missing: bool  # in training

    categories: ClassVar[None] = None
    known: ClassVar[None] = None


class Categorical(_Stored, frozen=True):
    """One-hot. A missing value sets no input, and nor does one that training never saw."""

    name: str
    categories: tuple[str, ...]  # of all domains, so that every test domain has one input shape
    seen: tuple[bool, ...]

    @property
    def known(self) -> tuple[str, ...]:
        """`categories`, with a blank for each that training never saw."""
        return tuple(name * seen for name, seen in zip(self.categories, self.seen, strict=True))


class TablePreprocessing(_Stored, frozen=True):
    """The inputs are the numeric columns, then the categories, then any missing flags."""

    kind: Literal["table"] = "table"
    columns: tuple[Numeric | Categorical, ...]  # in the order of a raw row
    missing_flags: bool = False
    decimal_comma: bool = False  # in the training file, so a lone 1.234 may be a thousand
    offset: tuple[float, ...] = ()  # a raw row, and so all that is fitted, is the numbers less this

    raw_dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    bounds: ClassVar[None] = None
    pixels: ClassVar[None] = None

    @property
    def raw_shape(self) -> tuple[int, ...]:
        return (len(self.columns),)

    @property
    def numeric(self) -> int:
        return sum(isinstance(column, Numeric) for column in self.columns)

    @property
    def numeric_names(self) -> list[str]:
        """Of the first inputs, in their order."""
        return [column.name for _, column in self._by_name if isinstance(column, Numeric)]

    @property
    def input_names(self) -> list[str]:
        categories = [f"{c.name}={one}" for _, c in self._by_name for one in c.categories or ()]
        flags = [f"{name} is missing" for name in self.numeric_names if self.missing_flags]
        return [*self.numeric_names, *categories, *flags]

    @property
    def input_shape(self) -> tuple[int, ...]:
        categories = sum(len(column.categories or ()) for column in self.columns)
        return (self.numeric * (2 if self.missing_flags else 1) + categories,)

    def apply(self, raw: ArrayLike, xp: ModuleType = jnp) -> Array:
        rows = xp.asarray(raw, np.float32)
        numeric = {i: c for i, c in self._by_name if isinstance(c, Numeric)}
        low, high, mean, std, ever_missing = (
            _along_last_axis([getattr(column, field) for column in numeric.values()], rows)
            for field in ("low", "high", "mean", "std", "ever_missing")
        )
        numbers = xp.take(rows, np.array(list(numeric), int), axis=-1)
        missing = xp.isnan(numbers)
        standard = _standardise(numbers.clip(low, high), mean, std)
        parts = [xp.where(missing, 0, standard), self._one_hot(rows)]
        if self.missing_flags:
            parts.append(xp.where(missing, ever_missing, 0))
        return xp.concatenate(parts, axis=-1)

    def read(
        self, paths: Paths, options: DataOptions = DEFAULTS, warn: Warn = warnings.warn
    ) -> inputs.Inputs:
        """Tables with the model's columns, in any order and among others."""
        names, exact = inputs.read_tables(paths, self._schema, options, warn)
        return inputs.Inputs(names, rounded(exact, self.offset))

    def encode(self, sheet: Sheet, options: DataOptions, warn: Warn) -> np.ndarray:
        """A table that has been read."""
        return rounded(encoding.encode(sheet, self._schema, options, warn), self.offset)

    def convert(self, x: Any) -> np.ndarray:
        """A data frame, by its columns' names, or an array with the columns in their order."""
        return rounded(inputs.convert_table(x, self._schema, warnings.warn), self.offset)

    @property
    def _by_name(self) -> list[tuple[int, Numeric | Categorical]]:
        """Columns and their places, so that a table gives one model whatever their order."""
        return sorted(enumerate(self.columns), key=lambda item: item[1].name.casefold())

    @property
    def _schema(self) -> list[Column]:
        return [Column(column.name, column.known, self.decimal_comma) for column in self.columns]

    def _one_hot(self, raw: Array) -> Array:
        slots = [
            (i, code if seen else np.nan)  # NaN equals nothing
            for i, column in self._by_name
            if isinstance(column, Categorical)
            for code, seen in enumerate(column.seen)
        ]
        codes = raw[..., np.array([i for i, _ in slots], int)]
        return (codes == _along_last_axis([code for _, code in slots], raw)).astype(np.float32)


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
        return TablePreprocessing(
            columns=tuple(map(_fit_column, data.columns, x.T)),
            missing_flags=options.missing_flags,
            decimal_comma=any(column.decimal_comma for column in data.columns),
            offset=data.offset,
        )
    mean, std = zip(*(_moments(_present(part)) for part in np.moveaxis(x, -1, 0)), strict=True)
    return ArrayPreprocessing(raw_shape=data.x.shape[1:], mean=mean, std=std, offset=data.offset)


def _fit_column(column: Column, values: np.ndarray) -> Numeric | Categorical:
    present = _present(values)
    if column.categories is not None:
        seen = np.isin(np.arange(len(column.categories)), present)
        return Categorical(name=column.name, categories=column.categories, seen=seen.tolist())
    shares = [0, TAIL, 1 - TAIL, 1]
    least, low, high, most = np.quantile(present, shares) if len(present) else np.zeros(4)
    if low == high:  # the tails are all that varies, as in a flag for something rare
        low, high = least, most
    mean, std = _moments(present.clip(low, high))
    ever_missing = len(present) < len(values)
    return Numeric(
        name=column.name, low=low, high=high, mean=mean, std=std, ever_missing=ever_missing
    )


def _present(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)].astype(np.float64)


def _moments(values: np.ndarray) -> tuple[float, float]:
    """The mean, and a standard deviation that float32 can divide by."""
    mean, std = (values.mean(), values.std()) if len(values) else (0, 0)
    return float(mean), float(std) if std > np.finfo(np.float32).tiny else 1.0


def _standardise(x: Array, centre: Numbers, scale: Numbers) -> Array:
    """A product, which NumPy and XLA round alike: XLA rewrites some divisions, and not others."""
    return (x - _along_last_axis(centre, x)) * (1 / _along_last_axis(scale, x))


def _along_last_axis(values: Numbers, x: Array) -> np.ndarray:
    return np.array(values, np.float32, ndmin=x.ndim)
