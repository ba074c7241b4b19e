"""Flags, made from the options that the library declares."""

import dataclasses
import enum
import functools
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, get_annotations, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from datjax.data.options import HOW_SAVED, DataOptions
from datjax.study.options import Machine
from datjax.support.declarations import Option, declared_options

Text = str | None
Texts = list[str] | None
Options = Mapping[str, Option]

OF_DATA = declared_options(DataOptions) | {"cache_dir": declared_options(Machine)["cache_dir"]}


class Format(enum.StrEnum):
    TABLE = "table"
    JSON = "json"


def of_data(*names: str) -> Options:
    """Return these options of reading a user's files."""
    return {name: OF_DATA[name] for name in names}


SAVING = of_data(*HOW_SAVED)
FILES = of_data("skip_corrupt", "cache_dir")
MANIFEST = of_data("path_column", "path_template")


def flag(panel: str | None, text: str | None, metavar: str | None, *names: str, **rest: Any) -> Any:
    """Return Typer's description of a flag, without the default that its help would repeat."""
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False, **rest
    )


def taking(*groups: Options) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each of these options. It finds their values through `passed`."""
    added = {
        name: _annotation(name, option)
        for group in groups
        for name, option in group.items()
        if option.help
    }

    def with_flags(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def called(**values: Any) -> None:
            command(**{name: value for name, value in values.items() if name not in added})

        further = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in added.items()
        ]
        own = signature(command)
        called.__signature__ = own.replace(parameters=[*own.parameters.values(), *further])  # type: ignore[attr-defined]
        called.__annotations__ = get_annotations(command) | added
        return called

    return with_flags


def _annotation(name: str, option: Option) -> Any:
    """Return the annotation from which Typer makes the option's flag."""
    is_union = typing.get_origin(option.kind) in (types.UnionType, typing.Union)
    first = typing.get_args(option.kind)[0] if is_union else option.kind
    kind: Any = first if first in (bool, int, float, Path) else str
    if typing.get_origin(first) is tuple:
        kind = list[str]
    spelt = name.rstrip("_").replace("_", "-")
    spelt = f"--{spelt}/--no-{spelt}" if option.negatable else f"--{spelt}"
    about = flag(option.panel, option.help, option.metavar, spelt, envvar=option.envvar)
    return Annotated[kind | None, about]


def passed(context: typer.Context, options: Options) -> dict[str, Any]:
    """Return the values of those `options` whose flags the user gave."""
    values = {name: context.params.get(name) for name in options}
    return {
        name: split_at_commas(value) if options[name].commas else value
        for name, value in values.items()
        if value is not None and value not in ((), [])
    }


def split_at_commas(texts: Iterable[str]) -> tuple[str, ...]:
    """Return the items of a repeated flag, split at commas except in a path that exists."""
    parts = ([text] if os.path.exists(text) else text.split(",") for text in texts)  # noqa: PTH110
    return tuple(item.strip() for part in parts for item in part if item.strip())


def data_options(context: typer.Context, **own: Any) -> DataOptions:
    """Return how the command is to read a user's files. `own` are from flags that it declares."""
    return dataclasses.replace(DataOptions(**passed(context, OF_DATA)), **own)
