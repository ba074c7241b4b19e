"""What each kind of input provides: an `InputKind` for training, a `Preprocessing` for a model.

Reading data loads no JAX, so nothing here imports it until `apply` is traced.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
import pydantic

from datjax.data import inputs
from datjax.data.domains import DomainData, Pixels
from datjax.data.inputs import Inputs, Paths, Warn
from datjax.data.listings.manifests import files_of_model, named_files
from datjax.data.listings.media import Medium
from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.scaling import Array, damped
from datjax.data.tabular import sheets
from datjax.data.tabular.labels import Labels
from datjax.data.tabular.sheets import Sheet, namesakes
from datjax.support import messages
from datjax.support.former_rules import FormerRules, in_order, of_reading

Numbers = Sequence[float] | np.ndarray
Bounds = tuple[tuple[float, ...], tuple[float, ...]]  # the least and greatest input, by channel

LARGEST = float(np.finfo(np.float32).max)
ROWS_AT_ONCE = 8192
_BY_STORED_KIND: dict[str, type["Preprocessing"]] = {}


class Stored(pydantic.BaseModel, frozen=True, extra="forbid"):
    """A part of a model's file: hashable, equal by value, and exact through JSON."""


class Preprocessing(Stored, frozen=True):
    """The way from a user's example to the network's input, which is stored with the model.

    `read` and `convert` give raw rows, as the training data hold them. `apply` turns those into
    the network's inputs. A subclass is found again by the default of its field `kind`.
    """

    former_rules: FormerRules = ()  # by which its training files were read, and new ones are
    namesakes: tuple[str, ...] = ()  # its training table's columns that differ only in spelling

    raw_dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    medium: ClassVar[Medium | None] = None  # if each example is a file
    takes_arrays: ClassVar[bool] = False  # from an .npz file
    adapts_features: ClassVar[bool] = False  # an adaptation cannot move the inputs themselves
    has_tokens: ClassVar[bool] = False
    onnx_usage: ClassVar[str | None] = None  # what an ONNX file says of its inputs, if it has one

    if TYPE_CHECKING:  # each subclass has these, as a field, a constant or a property

        @property
        def kind(self) -> str: ...
        @property
        def raw_shape(self) -> tuple[int, ...]: ...
        @property
        def pixels(self) -> Pixels | None: ...  # of images, which stay uint8 on the device
        @property
        def numeric(self) -> int | None: ...  # how many inputs δ may move, if not all
        @property
        def offset(self) -> tuple[float, ...]: ...  # a raw row is the user's numbers less this

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        if "kind" in cls.model_fields:
            _BY_STORED_KIND[cls.model_fields["kind"].default] = cls

    # Reading

    def read(
        self, paths: Paths, options: DataOptions = DEFAULTS, warn: Warn = messages.warn
    ) -> Inputs:
        """Return the raw rows in files or folders, by the rules that training read by."""
        return self.read_paths(inputs.existing(paths), self.with_former_rules(options), warn)

    def read_paths(self, paths: Sequence[Path], options: DataOptions, warn: Warn) -> Inputs:
        """Read tables if it takes columns, else files of its medium, or else arrays."""
        if self.header:
            tables = ((path, self.read_sheet(path, options)) for path in paths)
            return inputs.encode_tables(tables, self.encode, options, warn)
        if not self.medium:
            return inputs.read_arrays(paths, self.convert)
        files = []
        for path in paths:
            if sheets.is_table(path) and not path.is_dir():
                manifest = self.read_sheet(path, options)
                files += files_of_model(manifest, self.medium, options, path.parent)
            else:
                files += named_files(path, self.medium, warn)
        return self.decode(files, options, warn)

    def read_sheet(self, path: Path, options: DataOptions, labels: Sequence[str] = ()) -> Sheet:
        """Read a table or a manifest as the model's training table was read.

        The names of any `labels` help to find its header.
        """
        needed = self.header or filter(None, [options.path_column])

        def vet(head: Sheet) -> None:
            self.as_trained(head).require(self.header, "that the model needs")

        options = self.with_former_rules(options)
        return self.as_trained(sheets.read_sheet(path, options, [*needed, *labels], vet))

    def with_former_rules(self, options: DataOptions) -> DataOptions:
        """Return `options` with the rules by which the model's training files were read."""
        return replace(options, former_rules=self.former_rules)

    @property
    def header(self) -> list[str]:
        """The columns that it takes from a table."""
        return []

    def encode(self, sheet: Sheet, options: DataOptions, warn: Warn) -> np.ndarray:
        """Return the raw rows of a table. Only a kind with a `header` needs this."""
        raise NotImplementedError

    def as_trained(self, sheet: Sheet) -> Sheet:
        """Return `sheet` with what the model remembers of how its training table was read."""
        return replace(
            sheet,
            former_rules=in_order((*sheet.former_rules, *self.former_rules)),
            exact_names=sheet.exact_names | {*self.namesakes, *namesakes(self.header)},
        )

    def decode(self, files: Sequence[Path], options: DataOptions, warn: Warn) -> Inputs:
        """Return the raw rows of files. Only a kind with a `medium` needs this."""
        raise NotImplementedError

    def convert(self, x: Any) -> np.ndarray:
        """Return the raw rows of examples in memory."""
        raise NotImplementedError

    # The network's inputs

    def apply(self, raw: Array, xp: ModuleType | None = None) -> Array:
        """Return the network's inputs. This is pure, and with `xp=np` it compiles nothing."""
        xp = xp or importlib.import_module("jax.numpy")
        return self.transform(xp.asarray(raw, np.float32), xp)

    def transform(self, rows: Array, xp: ModuleType) -> Array:
        """Do the work of `apply` on float32 rows."""
        raise NotImplementedError

    def for_training(self, data: DomainData, rows: np.ndarray) -> np.ndarray:
        """Return the inputs of all the data, of which `rows` are those that this was fitted to."""
        inputs = np.empty((len(data.x), *self.input_shape), np.float32)
        for first in range(0, len(inputs), ROWS_AT_ONCE):
            part = slice(first, first + ROWS_AT_ONCE)
            inputs[part] = self.apply(data.x[part], np)
        return inputs

    def with_spare_inputs(self) -> "Preprocessing":
        """Return a preprocessing with a number of inputs that other splits of the data share."""
        return self

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.raw_shape

    @property
    def input_names(self) -> list[str] | None:
        """What each input is, where they have names."""
        return None

    @property
    def bounds(self) -> Bounds | None:
        return self.pixels.bounds if self.pixels else None

    @property
    def work_shape(self) -> tuple[int, ...]:
        """What one row costs the network, for the size of a batch."""
        return self.input_shape

    def order(self, rows: np.ndarray) -> np.ndarray:
        """Return the order in which to batch these rows."""
        return np.arange(len(rows))

    def trimmed(self, rows: np.ndarray) -> np.ndarray:
        """Return a batch, raw or prepared, without the padding that all its rows have."""
        return rows

    # With a frozen backbone

    def for_backbone(self) -> "Preprocessing":
        """Return the preprocessing of the part of a row that a frozen backbone reads."""
        return self

    def backbone_rows(self, raw: np.ndarray) -> np.ndarray:
        """Return that part of the raw rows."""
        return raw

    def head_for_training(
        self, features: np.ndarray, data: DomainData, rows: np.ndarray
    ) -> tuple[np.ndarray, int | None]:
        """Return a backbone's features, then any inputs that pass it by, and their `numeric`.

        Those inputs are as `for_training` gives them.
        """
        return features, None

    # Drift

    @property
    def measured_names(self) -> dict[int, str]:
        """The name of each number that is watched for drift, by its place in `offset`."""
        axes = ":, " * len(self.raw_shape)
        return {place: f"x[{axes}{place}]" for place in range(self.raw_shape[-1])}

    def measured(self, raw: np.ndarray) -> np.ndarray:
        """Return those numbers, along the last axis."""
        return raw[..., list(self.measured_names)]

    @property
    def categorical_columns(self) -> dict[int, Any]:
        """The columns of categories, by their places in a raw row."""
        return {}

    @property
    def date_columns(self) -> set[str]:
        """The names of the numbers that are days since 1970."""
        return set()

    # Importance

    @property
    def column_places(self) -> dict[str, slice]:
        """Where each of the user's columns, channels or bands lies along a raw row's last axis."""
        names = self.header or self.measured_names.values()
        return {name: slice(place, place + 1) for place, name in enumerate(names)}

    # Export

    def described(self) -> dict[str, Any]:
        """Return what the caller of an export must know to make raw rows."""
        return {}

    def random_rows(self, count: int) -> np.ndarray:
        """Return raw rows on which an export is compared with its model."""
        raise NotImplementedError


def _restored(stored: Any) -> Any:
    """Turn a stored dictionary into the subclass of `Preprocessing` that its `kind` names."""
    if not isinstance(stored, dict):
        return stored
    if stored.get("kind") not in _BY_STORED_KIND:
        raise ValueError(f"no preprocessing is called {stored.get('kind')!r}")
    return _BY_STORED_KIND[stored["kind"]].model_validate(stored)


# The type of a field that holds any subclass, and stores and restores it whole
AnyPreprocessing = Annotated[
    pydantic.SerializeAsAny[Preprocessing], pydantic.BeforeValidator(_restored)
]


@dataclass(frozen=True)
class InputKind:
    """A kind of input, as training sees it. Its defaults are under its name in `defaults.toml`."""

    name: str
    fit_to_rows: Callable[[DomainData, np.ndarray, DataOptions], Preprocessing]
    settings: tuple[str, ...] = ()  # those of `DataSettings` that apply

    # It is read from files that each hold one example,
    medium: Medium | None = None
    # or from a table's columns, if the option of this name is given.
    load_columns: Callable[[Sheet, Labels, DataOptions], DomainData] | None = None
    asked_by: str | None = None

    needs_network: str | None = None  # what a network must read, unless it reads anything
    tuning_epochs: int | None = None  # the default, where a pretrained network is trained on it

    def fit(self, data: DomainData, rows: np.ndarray, options: DataOptions) -> Preprocessing:
        """Return the preprocessing that these training rows call for."""
        fitted = self.fit_to_rows(data, np.sort(rows), options)  # sums depend on their order
        of_table = {"former_rules": of_reading(options.former_rules), "namesakes": data.namesakes}
        return fitted.model_copy(update=of_table)


def present(values: np.ndarray) -> np.ndarray:
    """Return the values that are not missing, in float64."""
    return values[~np.isnan(values)].astype(np.float64)


def standard_scores(x: Array, scales: Sequence[Numbers], soft: bool, xp: ModuleType) -> Array:
    """Standardise the last axis by `scales`, which are the fields of a `Scale`. A gap becomes 0.

    Numbers outside a scale's range are damped if `soft`, and otherwise clipped.
    """
    low, high, mean, std = (along_last_axis(field, x) for field in scales)
    x = xp.where(xp.isnan(x), mean, x)
    if not soft:
        return standardise(x.clip(low, high), mean, std)
    # Nothing was learnt about a column that never varied, so it stays 0 whatever it holds now.
    x = xp.where(low < high, x, mean)
    standard = standardise(x, mean, std).clip(-LARGEST, LARGEST)
    return damped(standard, (low - mean) / std, (high - mean) / std, xp)


def standardise(x: Array, centre: Numbers, scale: Numbers) -> Array:
    """Standardise by a product, which NumPy and XLA round alike. XLA rewrites some divisions."""
    return (x - along_last_axis(centre, x)) * (1 / along_last_axis(scale, x))


def along_last_axis(values: Numbers, x: Array) -> np.ndarray:
    """Return `values` in a shape that broadcasts against the last axis of `x`."""
    return np.array(values, np.float32, ndmin=x.ndim)


def with_gaps(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return made-up numbers as raw rows, of which a tenth are missing."""
    return np.where(random.random(values.shape) < 0.1, np.nan, values).astype(np.float32)
