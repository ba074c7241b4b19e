"""Which code may run: what the command itself names, and anything else only with `--trust`.

Studies and models may come from anyone, and they hold code. Whatever would take code from one asks
here first. A worker is told by its command which code it may load.
"""

from collections.abc import Iterable

from datjax.errors import UserError
from datjax.support.plugins import Code, Plugin


class Untrusted(UserError):
    """Code would have run that nobody asked for."""


def require_trust(what: str, trust: bool) -> None:
    """Refuse to go on without `trust`. `what` is a sentence that says which code would run."""
    if not trust:
        raise Untrusted(f"{what} If you trust its author, pass --trust.")


def is_among(held: Plugin, named: Iterable[Code]) -> bool:
    """Return whether the command has named all of the code that `held` would run."""
    return any(
        held.name == code.name and held.files.items() <= code.files.items() for code in named
    )
