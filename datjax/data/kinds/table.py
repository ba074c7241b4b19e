"""Tables, whose columns hold numbers or categories."""

from dataclasses import replace
from types import ModuleType
from typing import Any, ClassVar, Literal

import numpy as np

from datjax.data import inputs
from datjax.data.domains import Column, DomainData, TimeForm
from datjax.data.inputs import Warn
from datjax.data.kinds.base import (
    Array,
    InputKind,
    Preprocessing,
    Stored,
    along_last_axis,
    moments,
    present,
    standardise,
    with_gaps,
)
from datjax.data.large_numbers import TAIL, rounded
from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.tabular import encoding
from datjax.data.tabular.sheets import Sheet
from datjax.support import messages

LARGEST = float(np.finfo(np.float32).max)


class Numeric(Stored, frozen=True):
    """A column of numbers, which are clipped and then standardised. A gap becomes the mean."""

    name: str
    low: float
    high: float
    mean: float
    std: float
    ever_missing: bool  # in training
    time: TimeForm | None = None  # its numbers are days, and a date's are those since 1970
    styles: tuple[str, ...] = ()  # in which the training rows were written

    verbatim: ClassVar[bool] = False
    categories: ClassVar[None] = None
    known: ClassVar[None] = None


class Categorical(Stored, frozen=True):
    """A column of categories, one-hot. A gap sets no input, nor does an unseen category."""

    name: str
    categories: tuple[str, ...]
    seen: tuple[bool, ...]  # in the rows that were trained on, and not only in those held back
    verbatim: bool = False  # each spelling is a category of its own

    time: ClassVar[None] = None
    styles: ClassVar[tuple[str, ...]] = ()

    @property
    def known(self) -> tuple[str, ...]:
        """The categories, with a blank for each that training never saw."""
        return tuple(
            name if seen else "" for name, seen in zip(self.categories, self.seen, strict=True)
        )


class TablePreprocessing(Preprocessing, frozen=True):
    """The preprocessing of a table. Its inputs are numbers, categories, then any missing flags."""

    kind: Literal["table"] = "table"
    columns: tuple[Numeric | Categorical, ...]  # in the order of a raw row
    missing_flags: bool = False
    decimal_comma: bool = False  # in the training file, so a lone 1.234 may be a thousand
    offset: tuple[float, ...] = ()  # a raw row, and so all that is fitted, is the numbers less this

    pixels: ClassVar[None] = None
    onnx_usage: ClassVar[str] = (
        "Each input is a column. A missing number is NaN, and a missing category is the empty "
        "string. An unknown category counts as missing. Spacing does not matter in a category, nor "
        "does case unless its column is verbatim. Dates and times are numbers: see units."
    )

    @property
    def header(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def raw_shape(self) -> tuple[int, ...]:
        return (len(self.columns),)

    @property
    def numeric(self) -> int:
        return sum(isinstance(column, Numeric) for column in self.columns)

    @property
    def numeric_names(self) -> list[str]:
        """The names of the first inputs, in their order."""
        return [column.name for _, column in self._by_name if isinstance(column, Numeric)]

    @property
    def input_names(self) -> list[str]:
        categories = [
            f"{column.name}={category}"
            for _, column in self._by_name
            for category in column.categories or ()
        ]
        flags = [f"{name} is missing" for name in self.numeric_names if self.missing_flags]
        return [*self.numeric_names, *categories, *flags]

    @property
    def input_shape(self) -> tuple[int, ...]:
        categories = sum(len(column.categories or ()) for column in self.columns)
        return (self.numeric * (2 if self.missing_flags else 1) + categories,)

    def transform(self, rows: Array, xp: ModuleType) -> Array:
        numeric = {i: c for i, c in self._by_name if isinstance(c, Numeric)}
        low, high, mean, std, ever_missing = (
            along_last_axis([getattr(column, field) for column in numeric.values()], rows)
            for field in ("low", "high", "mean", "std", "ever_missing")
        )
        numbers = xp.take(rows, np.array(list(numeric), int), axis=-1)
        missing = xp.isnan(numbers)
        standard = standardise(numbers.clip(low, high), mean, std)
        parts = [xp.where(missing, 0, standard), self._one_hot(rows)]
        if self.missing_flags:
            parts.append(xp.where(missing, ever_missing, 0))
        return xp.concatenate(parts, axis=-1)

    def encode(self, sheet: Sheet, options: DataOptions, warn: Warn) -> np.ndarray:
        exact = encoding.encode(self.as_trained(sheet), self._schema, options, warn)
        return rounded(exact, self.offset)

    def as_trained(self, sheet: Sheet) -> Sheet:
        return replace(super().as_trained(sheet), decimal_comma=self.decimal_comma)

    def convert(self, x: Any) -> np.ndarray:
        """Take a data frame by its columns' names, or an array with them in their order."""
        return self.encode(inputs.as_sheet(x, self.header), DEFAULTS, messages.warn)

    @property
    def measured_names(self) -> dict[int, str]:
        return {
            i: column.name for i, column in enumerate(self.columns) if isinstance(column, Numeric)
        }

    @property
    def categorical_columns(self) -> dict[int, Categorical]:
        return {
            i: column for i, column in enumerate(self.columns) if isinstance(column, Categorical)
        }

    def described(self) -> dict[str, Any]:
        columns = []
        for column in self.columns:
            unit = {"unit": unit_of(column)} if column.time else {}
            columns.append({"name": column.name, "categories": column.categories} | unit)
        return {"columns": columns}

    def random_rows(self, count: int) -> np.ndarray:
        random = np.random.default_rng(count)

        def cells(column: Numeric | Categorical) -> np.ndarray:
            if isinstance(column, Numeric):
                return random.normal(column.mean, column.std, count)
            return random.integers(-1, len(column.categories), count)

        return with_gaps(np.stack([cells(column) for column in self.columns], axis=1), random)

    @property
    def _by_name(self) -> list[tuple[int, Numeric | Categorical]]:
        """Columns and their places, so that a table gives one model whatever their order."""
        return sorted(enumerate(self.columns), key=lambda item: item[1].name.casefold())

    @property
    def _schema(self) -> list[Column]:
        """The columns as the reader of tables takes them."""
        return [
            Column(c.name, c.known, self.decimal_comma, c.verbatim, c.time, c.styles)
            for c in self.columns
        ]

    def _one_hot(self, raw: Array) -> Array:
        slots = [
            (i, code if seen else np.nan)  # NaN equals nothing
            for i, column in self._by_name
            if isinstance(column, Categorical)
            for code, seen in enumerate(column.seen)
        ]
        codes = raw[..., np.array([i for i, _ in slots], int)]
        return (codes == along_last_axis([code for _, code in slots], raw)).astype(np.float32)


def unit_of(column: Numeric | Categorical) -> str:
    """Return the unit in which an export takes a column of dates or times."""
    return "days" if column.time == "time" else "days since 1970-01-01 UTC"


def fit_table(data: DomainData, rows: np.ndarray, options: DataOptions) -> TablePreprocessing:
    """Fit to these rows of the table's columns, which come first in `data.x`."""
    columns, scaled = data.columns or (), options.scale != "none"
    cells = data.x[rows, : len(columns)].T
    return TablePreprocessing(
        columns=tuple(
            _fit_column(column, values, scaled)
            for column, values in zip(columns, cells, strict=True)
        ),
        missing_flags=options.missing_flags,
        decimal_comma=any(column.decimal_comma for column in columns),
        offset=data.offset,
    )


def _fit_column(column: Column, values: np.ndarray, scaled: bool) -> Numeric | Categorical:
    """Fit one column to its training values. Numbers are clipped to all but their tails."""
    known = present(values)
    if column.categories is not None:
        seen = np.isin(np.arange(len(column.categories)), known)
        return Categorical(
            name=column.name,
            categories=column.categories,
            seen=seen.tolist(),
            verbatim=column.verbatim,
        )
    shares = [0, TAIL, 1 - TAIL, 1]
    least, low, high, most = np.quantile(known, shares) if len(known) else np.zeros(4)
    if low == high:  # the tails are all that varies, as in a flag for something rare
        low, high = least, most
    mean, std = moments(known.clip(low, high))
    if not scaled:
        low, high, mean, std = -LARGEST, LARGEST, 0, 1
    ever_missing = len(known) < len(values)
    return Numeric(
        name=column.name,
        low=low,
        high=high,
        mean=mean,
        std=std,
        ever_missing=ever_missing,
        time=column.time,
        styles=column.styles,
    )


KIND = InputKind(
    "table",
    fit_table,
    settings=("missing_flags", "scale"),
    load_columns=encoding.load_table,
    needs_network="rows",
)
