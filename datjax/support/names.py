"""Looking up a name as a user has typed it."""

import difflib
import re
from collections.abc import Collection, Iterable

from datjax.errors import UserError


def normalise_name(name: str) -> str:
    """Return `name` without case, spaces, `_` and `-`. A leading `-` is a sign, as in `-90%`."""
    return re.sub(r"(?<!^)-|[_\s]", "", name.strip().casefold())


def choose(name: str, choices: Iterable[str], kind: str) -> str:
    """Return the one of `choices` that `name` spells, or raise an error that lists them."""
    choices, name = list(choices), str(name)
    if name in choices:
        return name
    matches = [choice for choice in choices if normalise_name(choice) == normalise_name(name)]
    if len(matches) == 1:
        return matches[0]
    close = matches or difflib.get_close_matches(name.casefold(), choices, n=1)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def choose_several(texts: object, choices: Collection[str], kind: str) -> list[str]:
    """Return each choice that a text, or a list of texts, names, once and in the order given.

    A comma separates two names, unless the whole text is one of the choices.
    """
    items = map(str, texts if isinstance(texts, list | tuple) else [texts])
    typed = (name for text in items for name in ([text] if text in choices else text.split(",")))
    return list(dict.fromkeys(choose(name, choices, kind) for name in typed))
