"""Flags that several commands share: how a user's own files are read."""

import dataclasses
import enum
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, get_annotations, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from datjax.data.options import DataOptions

Text = str | None
Texts = list[str] | None
Count = int | None

LISTS = ("ignore", "categorical", "text", "negative", "split_roles")


class Format(enum.StrEnum):
    TABLE = "table"
    JSON = "json"


def flag(panel: str, text: str, metavar: str | None = None, *names: str, **rest: Any) -> Any:
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False, **rest
    )


_own = functools.partial(flag, "Your own data")

Task = Annotated[Text, _own("Is the label a class or a number?", "classification|regression")]
Label = Annotated[Text, _own("The column to predict; in a regression, also several.", "COLUMN")]
Domain = Annotated[Text, _own("The column that names the domain.", "COLUMN")]
Ignore = Annotated[Texts, _own("Columns to leave out.", "COLUMNS")]
Group = Annotated[Text, _own("Rows that share it stay on one side of a split.", "COLUMN")]
Categorical = Annotated[Texts, _own("Columns whose numbers are codes.", "COLUMNS")]
FreeText = Annotated[Texts, _own("Columns of free text.", "COLUMNS")]
Negative = Annotated[Texts, _own("Make the label binary: these against the rest.", "LABELS")]
Verbatim = Annotated[
    bool | None, _own("Keep Aa and aa apart, and NA as a category.", None, "--verbatim")
]
PathColumn = Annotated[Text, _own("A manifest's column of image or audio files.", "COLUMN")]
PathTemplate = Annotated[Text, _own("In its place, such as images/{site}/{id}.png.", "TEXT")]
Period = Annotated[Text, _own("The domain is a date: take it by this.", "year|quarter|month")]
Split = Annotated[Text, _own("The column that says train, val or test.", "COLUMN")]
SplitRoles = Annotated[Texts, _own("Its other values, as train=0,test=1.", "ROLE=VALUE")]
Subgroup = Annotated[Text, _own("Score each class within each of its values.", "COLUMN")]
KeepCopies = Annotated[
    bool | None, _own("Train on copies of test images, sounds and texts.", None, "--keep-copies")
]
Encoding = Annotated[Text, _own("Default: UTF-8.", "NAME")]
Separator = Annotated[Text, _own("One character, or tab.", "CHAR")]
DecimalMark = Annotated[Text, _own("The decimal mark.", ".|,")]
SkipRows = Annotated[Count, _own("Lines above the header.", "N")]
Sheet = Annotated[Text, _own("Of a workbook.", "NAME|N")]
SkipCorrupt = Annotated[
    bool | None, _own("Leave out files that cannot be read.", None, "--skip-corrupt")
]
CacheDir = Annotated[
    Path | None, flag("This machine", "For decoded images, features and compiled steps.", "DIR")
]

COLUMNS = {
    "task": Task,
    "label": Label,
    "domain": Domain,
    "ignore": Ignore,
    "group": Group,
    "categorical": Categorical,
    "text": FreeText,
    "negative": Negative,
    "verbatim": Verbatim,
    "path_column": PathColumn,
    "path_template": PathTemplate,
    "period": Period,
    "split": Split,
    "split_roles": SplitRoles,
    "subgroup": Subgroup,
    "keep_copies": KeepCopies,
}
SAVING = {
    "encoding": Encoding,
    "separator": Separator,
    "decimal": DecimalMark,
    "skip_rows": SkipRows,
    "sheet": Sheet,
}
FILES = {"skip_corrupt": SkipCorrupt, "cache_dir": CacheDir}


def taking(*groups: Mapping[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these flags too. It finds their values in `context.params`."""
    shared = {name: kind for group in groups for name, kind in group.items()}

    def with_flags(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def called(**said: Any) -> None:
            command(**{name: value for name, value in said.items() if name not in shared})

        more = [
            Parameter(n, Parameter.KEYWORD_ONLY, default=None, annotation=k)
            for n, k in shared.items()
        ]
        own = signature(command)
        called.__signature__ = own.replace(parameters=[*own.parameters.values(), *more])  # type: ignore[attr-defined]
        called.__annotations__ = get_annotations(command) | shared
        return called

    return with_flags


def listed(texts: Iterable[str]) -> tuple[str, ...]:
    """The items of a repeated flag, split at commas, except in a path that exists."""
    parts = ([text] if os.path.exists(text) else text.split(",") for text in texts)  # noqa: PTH110
    return tuple(item.strip() for part in parts for item in part if item.strip())


def given(flags: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that the user gave."""
    found = {name: flags[name] for name in names if flags.get(name) not in (None, (), [])}
    return {name: listed(value) if name in LISTS else value for name, value in found.items()}


def data_options(flags: Mapping[str, Any]) -> DataOptions:
    return DataOptions(**given(flags, (field.name for field in dataclasses.fields(DataOptions))))
