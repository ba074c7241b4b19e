"""Mistakes that a user can mend."""

import importlib
from typing import Any

__all__ = ["UserError"]

INSTALL = "In datjax's folder, run `pip install '.[{0}]'` or `uv sync --extra {0}`."


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line exits with 2."""


def first_line(error: object) -> str:
    """Return the first line of another library's error, to quote as a cause in a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def optional(module: str, extra: str) -> Any:
    """Import a library that only one kind of data needs, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = INSTALL.format(extra)
        raise UserError(
            f"This needs {module}, which cannot be imported ({error}). {remedy}"
        ) from None
