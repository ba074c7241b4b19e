"""Help that shows what to type, where Typer would show Python's types."""

import functools
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption


def _shown(parameter: Any, ctx: Any) -> str | None:
    """Return what help shows as an option's value, or None for a switch or an argument."""
    if not isinstance(parameter, TyperOption) or parameter.is_flag:
        return None
    return parameter.metavar or parameter.display_type(ctx).strip("<>")


class _Plain:
    def get_params(self, ctx: Any) -> Any:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            parameter.display_type_rich = functools.partial(_shown, parameter)
        return parameters


class Command(_Plain, TyperCommand):
    pass


class Group(_Plain, TyperGroup):
    pass
