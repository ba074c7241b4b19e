"""Settings: their declaration beside the code they steer, their checks and their random draws."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import pydantic

from datjax.errors import UserError
from datjax.support.names import choose
from datjax.support.plugins import is_code

Value = bool | int | float | str | None
T = TypeVar("T")

# Settings reach the device as 32-bit numbers.
LARGEST = {int: 2**31 - 1, float: 1e30}


@dataclass(frozen=True)
class Distribution:
    """Where a random search looks. `log10` and `log2` give the range of the exponent."""

    kind: Literal["uniform", "log10", "log2", "choice"]
    values: tuple[Value, ...]

    def at(self, quantile: float) -> Any:
        """Return the value at a quantile from 0 to 1."""
        if self.kind == "choice":
            return self.values[round(quantile * (len(self.values) - 1))]
        low, high = typing.cast(tuple[float, float], self.values)
        point = low + (high - low) * quantile
        return {"log10": 10, "log2": 2}[self.kind] ** point if self.kind != "uniform" else point

    def sample(self, name: str, draw: int, trial: int) -> Any:
        """Draw a value. Each name has its own stream, so a new setting changes no other."""
        if self.kind == "choice":
            return self.values[_random(name, draw, trial, len(self.values))]
        return self.at(_random(name, draw, trial, None))

    def few(self) -> list[Any]:
        """Return the middle of each third, or in `log2` the nearest power of two in range."""
        middles = [self.at((third + 0.5) / 3) for third in range(3)]
        if self.kind != "log2":
            return [float(f"{middle:.3g}") for middle in middles]
        powers = [2.0 ** round(math.log2(middle)) for middle in middles]
        return [p if self.covers(p) else m for p, m in zip(powers, middles, strict=True)]

    def covers(self, value: Value) -> bool:
        if self.kind == "choice":
            return value in self.values
        return isinstance(value, int | float) and self.at(0) <= value <= self.at(1)

    def __str__(self) -> str:
        return f"{self.kind} {list(self.values)}"


def Uniform(low: float, high: float) -> Distribution:
    """Return a uniform distribution between `low` and `high`."""
    return Distribution("uniform", (low, high))


def LogUniform(low: float, high: float, base: Literal[2, 10] = 10) -> Distribution:
    """Return the distribution of `base` to the power of a uniform draw from `low` to `high`."""
    return Distribution("log2" if base == 2 else "log10", (low, high))


def Choice(*values: Value) -> Distribution:
    """Return a distribution in which each of `values` is as likely as the others."""
    return Distribution("choice", values)


def hparam(
    default: Any = None,
    search: Distribution | None = None,
    *,
    static: bool = False,
    low: float = 0,
    high: float = math.inf,
    like: str | None = None,
) -> Any:
    """Declare a setting as a dataclass field, with its default and its search distribution.

    Args:
        default: Its value in draw 0.
        search: A `Uniform`, `LogUniform` or `Choice` for the other draws. Those of an `int` are
            truncated.
        static: For whatever sets a shape or a Python branch. Any other setting is traced, so a
            new value needs no compilation.
        low: The least number allowed.
        high: The greatest.
        like: The name of a setting whose default and search this one follows until it is changed.
    """
    about = {"pytree_node": not static, "search": search, "limits": (low, high), "like": like}
    return dataclasses.field(default=default, metadata=about)


def or_code(default: str) -> Any:
    """Declare a choice in whose place a user's own code may stand."""
    return dataclasses.field(default=default, metadata={"takes_code": True})


@dataclass(frozen=True)
class Range:
    """The values that one setting takes in a study: `default` in draw 0, then from `search`."""

    default: Value
    search: Distribution | None = None

    @property
    def named(self) -> tuple[Value, ...]:
        """The default, and any choices."""
        return self.default, *(self.search.values if self.search else ())

    def __str__(self) -> str:
        return f"{self.default}" + (f", searched in {self.search}" if self.search else "")


@dataclass(frozen=True)
class Setting:
    """A declared setting."""

    name: str
    kind: Any
    default: Value
    search: Distribution | None = None
    limits: tuple[float, float] = (0, math.inf)
    like: str | None = None
    static: bool = False
    takes_code: bool = False

    def parse(self, value: Any) -> Any:
        """Convert `value`, which may be text as typed, to this setting's type, or refuse it."""
        if self.takes_code and is_code(str(value)):
            return str(value)
        if typing.get_origin(self.kind) is Literal:
            return choose(str(value), typing.get_args(self.kind), self.name)
        kinds = typing.get_args(self.kind) or (self.kind,)
        if type(None) in kinds and str(value).strip().casefold() == "none":
            return None
        if kinds[0] in LARGEST:
            return self._number(value, kinds[0])
        try:
            return pydantic.TypeAdapter(kinds[0]).validate_python(value)
        except pydantic.ValidationError:
            wanted = "true or false" if kinds[0] is bool else "text"
            raise UserError(f"{self.name} must be {wanted}, not {value!r}.") from None

    def described(self) -> str:
        """Return the default, the search and any choices, in words."""
        if self.like:
            return f"as {self.like}"
        choices = typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()
        values = Range(self.default, self.search)
        return f"{values} ({', '.join(choices)})" if choices else str(values)

    def from_draw(self, value: Any) -> Any:
        """Convert a drawn value to this setting's type. A whole number is truncated."""
        whole = value is not None and int in (self.kind, *typing.get_args(self.kind))
        return self.parse(int(value) if whole else value)

    def parse_search(self, search: Distribution) -> Distribution:
        """Return `search`, checked to give only values that this setting can take."""
        if search.kind == "choice":
            return Choice(*map(self.parse, search.values))
        try:
            low, high = (search.at(quantile) for quantile in (0, 1))
            if low > high:
                raise UserError("its lower end comes first.")
            for end in (low, high):
                self.from_draw(end)
        except (ValueError, TypeError, OverflowError) as error:
            reason = error if isinstance(error, UserError) else "it needs two moderate numbers."
            raise UserError(f"Cannot search {self.name} in {search}: {reason}") from None
        return search

    def _number(self, value: Any, kind: type) -> Any:
        low, high = self.limits
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)
            allowed = max(low, -LARGEST[kind]) <= number <= min(high, LARGEST[kind])
            if allowed and kind(number) == number and not isinstance(value, bool):
                return kind(number)
        wanted = "a whole number" if kind is int else "a number"
        upper = min(high, LARGEST[kind])
        raise UserError(f"{self.name} must be {wanted} from {low:g} to {upper:g}, not {value!r}.")


def declared(holder: type) -> dict[str, Setting]:
    """Return the settings of a dataclass by name. A field `lambda_` is the setting `lambda`."""
    return dict(_declared(typing.cast(Any, holder)))


@functools.lru_cache(maxsize=256)
def _declared(holder: Any) -> dict[str, Setting]:
    kinds = typing.get_type_hints(holder)
    settings = {}
    for field in dataclasses.fields(holder):
        name = field.name.rstrip("_")
        about = {key: value for key, value in field.metadata.items() if key != "pytree_node"}
        static, default = not field.metadata.get("pytree_node", True), field.default
        settings[name] = Setting(
            name, kinds[field.name], typing.cast(Value, default), static=static, **about
        )
    return settings


def fill(holder: type[T], values: Mapping[str, Any]) -> T:
    """Return the dataclass `holder` with those of `values` that it declares.

    A study that is older than a setting lacks it. If the declared default does not do what datjax
    did without the setting, `migration.py` must supply the value that does.
    """
    names = {field.name: field.name.rstrip("_") for field in dataclasses.fields(holder)}  # type: ignore[arg-type]
    return holder(**{field: values[name] for field, name in names.items() if name in values})


def seed_hash(*arguments: Any) -> int:
    """Return DomainBed's seed for a tuple of plain Python values."""
    digest = hashlib.md5(str(arguments).encode(), usedforsecurity=False).hexdigest()
    return int(digest, 16) % 2**31


@functools.lru_cache(maxsize=2**16)  # seeding is slow, and every test domain asks again
def _random(name: str, draw: int, trial: int, choices: int | None) -> Any:
    """Return one setting's random number: an index among `choices`, or else a quantile."""
    random = np.random.RandomState(seed_hash(seed_hash(draw, trial), name))
    return random.choice(choices) if choices else random.random_sample()


def draw_values(space: Mapping[str, Range], draw: int, trial: int) -> dict[str, Any]:
    """Draw each setting's value as DomainBed does. Draw 0 has the defaults."""
    values = {}
    for name, values_of in space.items():
        values[name] = values_of.default
        if draw and values_of.search:
            value = values_of.search.sample(name, draw, trial)
            whole = type(values_of.default) is int and value is not None
            values[name] = int(value) if whole else value
    return values
