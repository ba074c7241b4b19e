"""Tables, whose columns hold numbers or categories."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from types import ModuleType
from typing import Any, ClassVar, Literal

import numpy as np
import pydantic

from datjax.data import inputs
from datjax.data.domains import Column, DomainData, TimeForm
from datjax.data.inputs import Warn
from datjax.data.kinds.base import (
    LARGEST,
    InputKind,
    Preprocessing,
    Stored,
    along_last_axis,
    present,
    standard_scores,
    with_gaps,
)
from datjax.data.large_numbers import rounded
from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.scaling import Array, Scale, clipped_scale, fit_scale
from datjax.data.tabular import effects, encoding
from datjax.data.tabular.sheets import Sheet
from datjax.support import messages
from datjax.support.former_rules import Former

UNSCALED = Scale(-LARGEST, LARGEST, 0, 1)
FEWEST_GAPS = 10  # from which a column gets a flag for them
# Where the domain explains more of a column's gaps, a flag would tell the site and not the case.
MOST_GAPS_BY_DOMAIN = 0.3


class Numeric(Stored, frozen=True):
    """A column of numbers, which are standardised. A gap becomes the mean."""

    name: str
    low: float
    high: float
    mean: float
    std: float
    ever_missing: bool  # in training
    time: TimeForm | None = None  # its numbers are days, and a date's are those since 1970
    styles: tuple[str, ...] = ()  # in which the training rows were written
    flagged: bool = False  # a further input says whether it is missing

    verbatim: ClassVar[bool] = False
    categories: ClassVar[None] = None
    known: ClassVar[None] = None


class Categorical(Stored, frozen=True):
    """A column of categories. A gap or an unseen category becomes the mean of each input.

    Each category has an input. Where they are many, only the commonest have, and all are also
    given by their `effects` on the target.
    """

    name: str
    categories: tuple[str, ...]
    seen: tuple[bool, ...]  # in the rows that were trained on, and not only in those held back
    verbatim: bool = False  # each spelling is a category of its own
    commonest: tuple[int, ...] | None = None
    shares: tuple[float, ...] = ()  # of those with an input; without them, a gap sets no input
    effects: tuple[tuple[float, ...], ...] = pydantic.Field((), repr=False)  # `fit_effects`'s

    time: ClassVar[None] = None
    styles: ClassVar[tuple[str, ...]] = ()

    @property
    def shown(self) -> Sequence[int]:
        """The numbers of the categories that have an input."""
        return range(len(self.categories)) if self.commonest is None else self.commonest

    @property
    def effect_count(self) -> int:
        return len(self.effects[0]) if self.effects else 0

    @property
    def known(self) -> tuple[str, ...]:
        """The categories, with a blank for each that training never saw."""
        return tuple(
            name if seen else "" for name, seen in zip(self.categories, self.seen, strict=True)
        )


class TablePreprocessing(Preprocessing, frozen=True):
    """The preprocessing of a table. Its inputs are numbers, categories, flags, then effects."""

    kind: Literal["table"] = "table"
    columns: tuple[Numeric | Categorical, ...]  # in the order of a raw row
    missing_flags: bool = False  # for every column of numbers
    soft: bool = False  # numbers outside a column's range are damped, and not clipped
    spare: int = 0  # inputs at the end that are always 0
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
        categorical, flagged = self._categorical.values(), self._flagged.values()
        return [
            *self.numeric_names,
            *(f"{c.name}={c.categories[code]}" for c in categorical for code in c.shown),
            *(f"{c.name} is missing" for c in flagged),
            *(f"effect {n + 1} of {c.name}" for c in categorical for n in range(c.effect_count)),
            *["unused"] * self.spare,
        ]

    @property
    def input_shape(self) -> tuple[int, ...]:
        of_categories = sum(len(c.shown) + c.effect_count for c in self._categorical.values())
        return (self.numeric + of_categories + len(self._flagged) + self.spare,)

    def transform(self, rows: Array, xp: ModuleType) -> Array:
        numeric = {i: c for i, c in self._by_name if isinstance(c, Numeric)}
        scales = [[getattr(c, field) for c in numeric.values()] for field in Scale._fields]
        parts = [standard_scores(_at(rows, numeric, xp), scales, self.soft, xp)]
        parts.append(self._one_hot(rows, xp))
        if flagged := self._flagged:
            ever_missing = along_last_axis([c.ever_missing for c in flagged.values()], rows)
            parts.append(xp.where(xp.isnan(_at(rows, flagged, xp)), ever_missing, 0))
        for place, column in self._with_effects.items():
            levels = effects.level_places(rows[..., place], len(column.categories), xp)
            parts.append(xp.take(np.array(column.effects, np.float32), levels, 0, mode="clip"))
        if self.spare:
            parts.append(xp.zeros((*rows.shape[:-1], self.spare), np.float32))
        return xp.concatenate(parts, axis=-1)

    def for_training(self, data: DomainData, rows: np.ndarray) -> np.ndarray:
        """Give each training row the effects that other rows show, as a new row will get them."""
        inputs = super().for_training(data, rows)
        if not self._with_effects:
            return inputs
        end, targets = inputs.shape[1] - self.spare, effects.standard_targets(data, rows)
        for place, column in reversed(self._with_effects.items()):
            own, end = slice(end - column.effect_count, end), end - column.effect_count
            inputs[rows, own] = effects.cross_fitted(data, rows, place, targets)
        return inputs

    def with_spare_inputs(self) -> "TablePreprocessing":
        """Round up the inputs of categories and flags, of which each split may have a few more."""
        count = self.input_shape[0] - self.numeric
        step = min(64, max(16, 1 << count.bit_length()))
        return self.model_copy(update={"spare": -count % step})

    def encode(self, sheet: Sheet, options: DataOptions, warn: Warn) -> np.ndarray:
        exact = encoding.encode(self.as_trained(sheet), self._schema, options, warn)
        return rounded(exact, self.offset)

    def as_trained(self, sheet: Sheet) -> Sheet:
        return replace(super().as_trained(sheet), decimal_comma=self.decimal_comma)

    def convert(self, x: Any) -> np.ndarray:
        """Take a data frame by its columns' names, or an array with them in their order."""
        return self.encode(inputs.as_sheet(x, self.header), DEFAULTS, messages.warn)

    @property
    def date_columns(self) -> set[str]:
        return {column.name for column in self.columns if column.time not in (None, "time")}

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

    @property
    def _categorical(self) -> dict[int, Categorical]:
        return {i: column for i, column in self._by_name if isinstance(column, Categorical)}

    @property
    def _with_effects(self) -> dict[int, Categorical]:
        return {i: column for i, column in self._categorical.items() if column.effects}

    @property
    def _flagged(self) -> dict[int, Numeric]:
        numeric = ((i, column) for i, column in self._by_name if isinstance(column, Numeric))
        return {i: column for i, column in numeric if self.missing_flags or column.flagged}

    def _one_hot(self, raw: Array, xp: ModuleType) -> Array:
        places, codes, shares = list[int](), list[float](), list[float]()
        for place, column in self._categorical.items():
            places += [place] * len(column.shown)
            codes += [code if column.seen[code] else np.nan for code in column.shown]
            shares += column.shares or [0] * len(column.shown)
        cells = _at(raw, places, xp)
        is_own = (cells == along_last_axis(codes, raw)).astype(np.float32)  # NaN equals nothing
        return xp.where(cells >= 0, is_own, along_last_axis(shares, raw))


def _at(rows: Array, places: Iterable[int], xp: ModuleType) -> Array:
    """Return these columns of raw rows."""
    return xp.take(rows, np.array(list(places), int), axis=-1)


def unit_of(column: Numeric | Categorical) -> str:
    """Return the unit in which an export takes a column of dates or times."""
    return "days" if column.time == "time" else "days since 1970-01-01 UTC"


def fit_table(data: DomainData, rows: np.ndarray, options: DataOptions) -> TablePreprocessing:
    """Fit to these rows of the table's columns, which come first in `data.x`."""
    columns = data.columns or ()
    targets = cache(partial(effects.standard_targets, data, rows))  # few tables need them
    return TablePreprocessing(
        columns=tuple(
            _fit_numbers(column, data.x[rows, place], data, rows, options)
            if column.categories is None
            else _fit_categories(column, data.x[rows, place], targets, options)
            for place, column in enumerate(columns)
        ),
        missing_flags=bool(options.missing_flags),
        soft=Former.PLAIN_TABLES not in options.former_rules,
        decimal_comma=any(column.decimal_comma for column in columns),
        offset=data.offset,
    )


def _fit_numbers(
    column: Column, values: np.ndarray, data: DomainData, rows: np.ndarray, options: DataOptions
) -> Numeric:
    fit = clipped_scale if Former.PLAIN_TABLES in options.former_rules else fit_scale
    scale = UNSCALED if options.scale == "none" else fit(present(values))
    gaps = np.isnan(values)
    return Numeric(
        name=column.name,
        **scale._asdict(),
        ever_missing=bool(gaps.any()),
        time=column.time,
        styles=column.styles,
        flagged=options.missing_flags is None and _are_telling(gaps, data.domain[rows]),
    )


def _are_telling(gaps: np.ndarray, domain: np.ndarray) -> bool:
    """Return whether a column's gaps may say something about a row, and not only about its site."""
    if min(gaps.sum(), (~gaps).sum()) < FEWEST_GAPS:
        return False
    shares = np.bincount(domain, gaps) / np.maximum(np.bincount(domain), 1)
    return bool(shares[domain].var() < MOST_GAPS_BY_DOMAIN * gaps.var())


def _fit_categories(
    column: Column, codes: np.ndarray, targets: Callable[[], np.ndarray], options: DataOptions
) -> Categorical:
    levels = len(column.categories or ())
    counts = np.bincount(codes[codes >= 0].astype(int), minlength=levels)
    fields: dict[str, Any] = {"seen": (counts > 0).tolist(), "verbatim": column.verbatim}
    if Former.PLAIN_TABLES not in options.former_rules:
        shown = np.arange(levels)
        if levels > encoding.MOST_ONE_HOT:
            shown = np.sort(np.argsort(-counts, kind="stable")[: encoding.MOST_ONE_HOT // 2])
            table = effects.fit_effects(codes, targets(), levels)
            fields |= {"commonest": shown.tolist(), "effects": table.round(5).tolist()}
        fields["shares"] = (counts[shown] / max(int(counts.sum()), 1)).tolist()
    return Categorical(name=column.name, categories=column.categories or (), **fields)


KIND = InputKind(
    "table",
    fit_table,
    settings=("missing_flags", "scale"),
    load_columns=encoding.load_table,
    needs_network="rows",
)
