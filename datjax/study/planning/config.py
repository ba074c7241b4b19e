"""What a user asks for, in a TOML file or in flags: read and checked for form, not yet resolved."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from datjax.algorithms import ALGORITHMS, Algorithm
from datjax.data.options import DataOptions
from datjax.errors import UserError
from datjax.study.options import FLAGGED_SETTINGS, StudyOptions
from datjax.study.store.spec import CODE_SETTINGS
from datjax.support.declarations import declared_options
from datjax.support.files import user_path
from datjax.support.messages import option
from datjax.support.names import choose, normalise_name
from datjax.support.plugins import is_code
from datjax.support.settings import Distribution

PRESETS = Path(__file__).parent / "presets"
DISTRIBUTIONS = ("uniform", "log10", "log2", "choice")
LARGEST = 10**7  # bytes of a study file
PASTED = set("“”‘’\N{NO-BREAK SPACE}")  # from a word processor or a web page

Key = tuple[str | None, str]  # the algorithm or variant that is meant, if only one; the setting
L = TypeVar("L", bound="Layer")


def _algorithm(value: Any) -> Any:
    """Refuse a value that is neither a name nor an `Algorithm`."""
    if isinstance(value, str | Algorithm):
        return value
    raise ValueError(
        "must be a name, FILE.py:NAME or a datjax.algorithms.Algorithm, such as from_penalty "
        f"returns, not {getattr(value, '__name__', None) or type(value).__name__}"
    )


def _keyed(table: Any) -> dict[Key, Any]:
    """Read `eps = 1`, `dat.eps = 1` and `"dat.eps" = 1` into values by (target, setting)."""
    if not isinstance(table, Mapping):
        raise ValueError("must be a table of settings")
    keyed: dict[Key, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping) and not set(value) <= set(DISTRIBUTIONS):
            keyed |= {(key, name): inner for name, inner in value.items()}
        else:
            target, _, name = key.rpartition(".")
            keyed[target or None, name] = value
    return keyed


def _distribution(value: Any) -> Distribution:
    """Read a table such as `{ log10 = [-4, -2] }`."""
    match list(value.items()) if isinstance(value, Mapping) else None:
        case [(kind, [*values])] if kind in DISTRIBUTIONS and values:
            return Distribution(kind, tuple(values))
    raise ValueError("must be like { log10 = [-4, -2] }, with uniform, log10, log2 or choice")


def checked_fields(*holders: type) -> dict[str, Any]:
    """Return the options that these classes declare, as pydantic's fields that default to None."""
    fields = {}
    for holder in holders:
        for name, declared in declared_options(holder).items():
            checks = [Field(ge=declared.low, le=declared.high)]
            if declared.parse:
                checks.append(BeforeValidator(declared.parse))
            fields[name] = Annotated[declared.kind, *checks] | None, None
    return fields


FIELDS = checked_fields(StudyOptions, DataOptions)
OF_A_DATA_SET = "select", "test_domain"  # options that an `on` table can set for one data set

if TYPE_CHECKING:

    class CheckedOptions(StudyOptions, DataOptions): ...  # type: ignore[misc]

    class DataSetOptions(pydantic.BaseModel, frozen=True):
        select: str | None = None
        test_domain: tuple[str, ...] | None = None

else:
    CheckedOptions = pydantic.create_model("CheckedOptions", **FIELDS)
    DataSetOptions = pydantic.create_model(
        "DataSetOptions", **{name: FIELDS[name] for name in OF_A_DATA_SET}
    )

NameOrAlgorithm = Annotated[Any, BeforeValidator(_algorithm)]
Keyed = BeforeValidator(_keyed)


class Layer(DataSetOptions, pydantic.BaseModel, frozen=True):
    """The settings that one source gives. A later layer overrides an earlier one."""

    set: Annotated[dict[Key, Any], Keyed] = {}  # fixed, in every draw
    default: Annotated[dict[Key, Any], Keyed] = {}  # of draw 0
    search: Annotated[dict[Key, Annotated[Any, BeforeValidator(_distribution)]], Keyed] = {}
    grid: Annotated[dict[Key, Annotated[tuple[Any, ...], Field(min_length=1)]], Keyed] = {}
    on: dict[str, "Layer"] = {}  # by data set, kind of data or model

    @pydantic.model_validator(mode="before")
    @classmethod
    def _spell_keys(cls, table: Any) -> Any:
        """Spell each key as its field is spelt, and move settings that have a flag into `set`."""
        if not isinstance(table, Mapping):
            return table
        spelt = {}
        for key, value in table.items():
            name = choose(key, [*cls.model_fields, *FLAGGED_SETTINGS], "key")
            if name in spelt:
                raise ValueError(f"{name} is given twice")
            spelt[name] = value
        if "variant" in cls.model_fields and isinstance(spelt.get("algorithm"), Mapping):
            spelt |= _as_variants(spelt["algorithm"], spelt.get("variant", {}))
        short = {name: spelt.pop(name) for name in FLAGGED_SETTINGS if name in spelt}
        fixed = spelt.get("set", {})
        return spelt | {"set": short | dict(fixed) if isinstance(fixed, Mapping) else fixed}

    def keys(self) -> list[Key]:
        """Return the keys of the settings in this layer and in the layers within it."""
        within = (key for layer in self.on.values() for key in layer.keys())  # noqa: SIM118
        return [*self.set, *self.default, *self.search, *self.grid, *within]


def _as_variants(labelled: Mapping[str, Any], variants: Any) -> dict[str, Any]:
    """Turn `algorithm = {label: algorithm}` into variants. A label names a nameless object."""
    if not isinstance(variants, Mapping) or not labelled:
        raise ValueError("algorithm and variant must each give an algorithm for a label")
    if twice := labelled.keys() & variants.keys():
        raise ValueError(f"{min(twice)} is a label in both algorithm and variant")

    def named(label: str, algorithm: Any) -> Any:
        is_own = isinstance(algorithm, Algorithm) and algorithm not in ALGORITHMS.values()
        return algorithm._replace(name=algorithm.name or label) if is_own else algorithm

    added = {label: {"algorithm": named(label, algorithm)} for label, algorithm in labelled.items()}
    return {"algorithm": [*added, *variants], "variant": added | dict(variants)}


class Variant(Layer, frozen=True):
    """An algorithm under a label, with settings of its own."""

    algorithm: NameOrAlgorithm


class Config(Layer, CheckedOptions, pydantic.BaseModel, frozen=True):
    """The options and the settings of a file, or of the flags. None means "not said here"."""

    variant: dict[str, Variant] = {}

    @pydantic.field_validator("algorithm", check_fields=False)
    @classmethod
    def _check_algorithms(cls, algorithms: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        return algorithms and tuple(map(_algorithm, algorithms))

    @property
    def data_options(self) -> dict[str, Any]:
        """The options that are set here for how a user's own files are read."""
        values = {name: getattr(self, name) for name in declared_options(DataOptions)}
        return {name: value for name, value in values.items() if value is not None}


def parse(kind: type[L], table: Mapping[str, Any], where: object) -> L:
    """Validate `table` as a `kind` of layer. An error names `where` it came from, and the key."""
    try:
        return kind.model_validate(table)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(_spelt, first["loc"]))
        reason = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise UserError(f"In {where}: {place + ': ' if place else ''}{reason}.") from None


def _spelt(part: int | str) -> str:
    """Return a part of an error's location as a user writes it. Pydantic gives a `Key`'s repr."""
    return str(part).replace("(None, ", "").replace("', '", ".").strip("()'")


def read_config(path: Path) -> Config:
    """Read a study file, whose paths are relative to its own folder."""
    is_toml = path.suffix.lower() == ".toml"
    hint = "" if is_toml else f" If it is data, pass {option('data', str(path))}."
    try:
        with path.open("rb") as file:
            if len(content := file.read(LARGEST + 1)) > LARGEST:
                raise UserError(f"{path} is too large for a study file.{hint}")
        text = content.decode("utf-8-sig")
        table = tomllib.loads(text)
    except (FileNotFoundError, IsADirectoryError):
        raise UserError(f"There is no study file {path}.{hint}") from None
    except UnicodeDecodeError:
        raise UserError(
            f"{path} is not UTF-8 text, as TOML must be.{hint or ' Save it as UTF-8.'}"
        ) from None
    except tomllib.TOMLDecodeError as error:
        if set(text) & PASTED and not hint:
            hint = " Replace its curly quotes and non-breaking spaces."
        raise UserError(f"{path} is not valid TOML: {error}.{hint}") from None
    return _anchored(parse(Config, table, path), path.resolve().parent)


def _anchored(layer: L, folder: Path) -> L:
    """Return `layer` with each relative path joined to `folder`."""

    def place(name: Any) -> Any:
        if not isinstance(name, str) or not name or name.startswith("~"):
            return name
        file = name.rpartition(":")[0] if is_code(name) else name
        # A bare word is a name, such as a benchmark's, even where a folder has it too.
        is_path = not file.replace("-", "_").isidentifier() and user_path(folder / file).exists()
        return str(folder / name) if is_path else name

    paths = {*CODE_SETTINGS, "weights"}
    changed: dict[str, Any] = {
        "set": {k: place(v) if k[1] in paths else v for k, v in layer.set.items()},
        "on": {tag: _anchored(inner, folder) for tag, inner in layer.on.items()},
    }
    if isinstance(layer, Variant):
        changed["algorithm"] = place(layer.algorithm)
    if isinstance(layer, Config):
        changed |= {
            "algorithm": layer.algorithm and tuple(map(place, layer.algorithm)),
            "data": layer.data and tuple(_data_beside(name, folder) for name in layer.data),
            "data_dir": layer.data_dir and str(folder / user_path(layer.data_dir)),
            "variant": {label: _anchored(inner, folder) for label, inner in layer.variant.items()},
        }
    return layer.model_copy(update=changed)


def _data_beside(name: str, folder: Path) -> str:
    """Return the path of data that lie in `folder`, and any other name as it is."""
    from datjax.data.sources import BENCHMARKS

    is_path = name and name not in BENCHMARKS and user_path(folder / name).exists()
    return str(folder / name) if is_path else name


def read_presets(name: str | None) -> list[Config]:
    """Return the named preset, after any that it builds on."""
    if name is None:
        return []
    preset = read_config(PRESETS / f"{choose(name, preset_summaries(), 'preset')}.toml")
    return [*read_presets(preset.preset), preset]


def preset_summaries() -> dict[str, str]:
    return {path.stem: read_config(path).about or "" for path in sorted(PRESETS.glob("*.toml"))}


def overlaid(configs: list[Config]) -> Config:
    """Merge the options of `configs`, of which the last to set one wins.

    Settings are left out, since their layers are applied one by one.
    """
    options = {
        name: value
        for config in configs
        for name, value in config
        if value is not None and name not in Layer.model_fields
    }
    options["variant"] = {label: v for config in configs for label, v in config.variant.items()}
    tests_nothing = list(map(normalise_name, configs[-1].test_domain or ())) == ["none"]
    if tests_nothing and not configs[-1].train_domain:
        for name in ("train_domain", "folds", "domain_order"):
            options.pop(name, None)
    return Config.model_construct(**options)
