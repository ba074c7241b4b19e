"""Declaring an option once, as a dataclass field, for its flag, its keyword and its key in a file.

`cli/flags.py` makes the flags from these fields, and `study/planning/config.py` the checks of
keywords and keys. Help must be quick, so this imports no library.
"""

import dataclasses
import pkgutil
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from datjax.support.names import choose

Parse = Callable[[Any], Any]


class Option(NamedTuple):
    """What a declaration says. `declared_options` adds the field's type."""

    help: str | None  # None for a key that has no flag
    metavar: str | None = None
    parse: Parse | None = None  # from any form that a user may write, to the field's type
    low: float | None = None
    high: float | None = None
    panel: str | None = None  # of the help, if it is not the class's own `PANEL`
    commas: bool = False  # in a shell, one flag may hold several items with commas between
    envvar: str | None = None
    negatable: bool = False  # the flag also has a form --no-NAME
    kind: Any = None


def declare(help: str | None, metavar: str | None = None, default: Any = None, **more: Any) -> Any:
    """Declare a dataclass field as an option. `more` are further fields of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(help, metavar, **more)})


def declared_options(holder: Any) -> dict[str, Option]:
    """Return the options of a dataclass, by name and in their order."""
    kinds, options = typing.get_type_hints(holder), {}
    for field in dataclasses.fields(holder):
        if option := field.metadata.get("option"):
            panel = option.panel or holder.PANEL
            options[field.name] = option._replace(kind=kinds[field.name], panel=panel)
    return options


# The forms in which a value may be written


def names(value: Any) -> Any:
    """Read one name or a list of them. A number stands for its text."""
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) if isinstance(item, int | float) else item for item in items]


def one_name(value: Any) -> Any:
    """Read one name, which may be a whole number."""
    return str(value) if type(value) is int else value


def one_label(value: Any) -> Any:
    """Read one class, which may be a number or a boolean of any library."""
    return str(value) if isinstance(value, int | float) or hasattr(value, "dtype") else value


def one_or_more_names(value: Any) -> Any:
    """Read a list of several names as a list, and a single one as text."""
    items = names(value)
    return items[0] if len(items) == 1 else items


def joined_names(value: Any) -> Any:
    """Read one name or a list of them as one text, with commas between."""
    items = names(value)
    return ",".join(items) if all(isinstance(item, str) for item in items) else value


def assignments(value: Any) -> Any:
    """Read `{train = [0, 1], test = 2}` or `"train=0,train=1,test=2"` as a list of such parts."""
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, items in value.items() for item in names(items)]
    return value.split(",") if isinstance(value, str) else value


def one_of(choices: str | Iterable[str], noun: str) -> Parse:
    """Read one of `choices`, which may be named as `module:NAME` so that they load on use."""
    return lambda value: choose(str(value), _loaded(choices), noun)


def some_of(choices: str | Iterable[str], noun: str) -> Parse:
    """Read several of `choices`, from a list or from text with commas."""

    def parse(value: Any) -> list[str]:
        typed = (part.strip() for item in names(value) for part in str(item).split(","))
        return list(dict.fromkeys(choose(part, _loaded(choices), noun) for part in typed))

    return parse


def _loaded(choices: str | Iterable[str]) -> Iterable[str]:
    return pkgutil.resolve_name(choices) if isinstance(choices, str) else choices
