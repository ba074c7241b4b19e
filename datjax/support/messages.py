"""Messages: the phrases that they share, and the caller's terms for an option.

A message names an option by its flag, as in `--ignore`, or with a value through `option`. For a
caller in Python, each flag then becomes a keyword.
"""

import functools
import inspect
import logging
import re
import shlex
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, ParamSpec, TypeVar

from datjax.errors import UserError

Caller = Literal["shell", "python"]
P = ParamSpec("P")
R = TypeVar("R")

SWITCHES = {
    "across_domains",
    "deltas",
    "details",
    "distributed",
    "dry_run",
    "estimate",
    "force",
    "frozen",
    "keep_copies",
    "pool",
    "skip_corrupt",
    "stream",
    "tensorboard",
    "trust",
    "verbatim",
}
RESERVED = {"from": "from_", "class": "class_name"}  # words that Python keeps for itself
# What stands in quotes is the user's own text, or a command that is meant for a shell.
FLAG = re.compile(r"""(?<!\w)(['"`]).*?\1|(?<![\w/=-])--([a-z][a-z-]*)(?![\w=/-])( [A-Z]{3,}\b)?""")

INNER_PACKAGES = "datjax", "contextlib", "functools"  # whose lines a warning does not point at

_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


@contextmanager
def called_from(caller: Caller) -> Iterator[None]:
    """Word the block's messages for `caller`, unless an outer caller is the one who reads them."""
    token = _caller.set(_caller.get() or caller)
    try:
        yield
    finally:
        _caller.reset(token)


def in_shell() -> bool:
    return _caller.get() == "shell"


def in_python() -> bool:
    return _caller.get() == "python"


def option(name: str, *values: object) -> str:
    """Spell an option for the caller, as `--keep all` or `keep='all'`. Values are alternatives."""
    if in_python():
        return f"{name}={' | '.join(map(repr, values))}"
    return f"--{name.replace('_', '-')} {' | '.join(shlex.quote(str(v)) for v in values)}"


def flags_to_keywords(message: str) -> str:
    """Turn each flag in `message` into a keyword, if the caller is in Python."""
    return FLAG.sub(_as_argument, message) if in_python() else message


def _as_argument(match: re.Match[str]) -> str:
    """Return a match of `FLAG` as a keyword argument. Quoted text stays as it is."""
    _, flag, placeholder = match.groups()
    if not flag:
        return match[0]
    name = RESERVED.get(flag, flag.replace("-", "_"))
    if name in SWITCHES:
        return f"{name}=True{placeholder or ''}"
    return f"{name}={(placeholder or '…').strip()}"


def warn(message: str) -> None:
    """Warn as the caller expects: with a line in a shell, or in Python at their own line."""
    if in_shell():
        logging.getLogger(__name__).warning("%s", message)
        return
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in INNER_PACKAGES:
        level, frame = level + 1, frame.f_back
    warnings.warn(flags_to_keywords(message), stacklevel=level)


def python_api(function: Callable[P, R]) -> Callable[P, R]:
    """Make a public function's messages name keywords, unless a command is calling it."""

    @functools.wraps(function)
    def speaking(*arguments: P.args, **keywords: P.kwargs) -> R:
        with called_from("python"):
            try:
                return function(*arguments, **keywords)
            except UserError as error:
                error.args = (flags_to_keywords(str(error)),)
                raise

    return speaking


def counted(number: int, noun: str) -> str:
    """Return a phrase such as "1 run" or "1,200 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def disambiguate(name: str, kind: str, words: Collection[str], others: Collection[str] = ()) -> str:
    """Return a user's `name`, marked with its kind if it is one of a report's own `words`."""
    return disambiguate(f"{name} ({kind})", kind, [*words, *others]) if name in words else name


def abbreviate_list(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """Join the first few of `items`, and say how many more there are."""
    rest = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join([*map(str, items[:limit]), *rest])
