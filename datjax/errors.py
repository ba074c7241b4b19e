"""Mistakes that a user can mend."""

import importlib
from typing import Any

__all__ = ["UserError"]

INSTALL = "In datjax's folder, run `pip install '.[{0}]'` or `uv sync --extra {0}`."


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line exits with 2."""


def first_line(error: object) -> str:
    """Of another library's error, as the cause in a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def optional(module: str, extra: str) -> Any:
    """A library that only one kind of data needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = INSTALL.format(extra)
        raise UserError(
            f"This needs {module}, which cannot be imported ({error}). {remedy}"
        ) from None
