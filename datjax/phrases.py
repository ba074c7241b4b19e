"""Phrases that notes and errors share."""

from collections.abc import Collection, Sequence


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def apart(name: str, kind: str, words: Collection[str], others: Collection[str] = ()) -> str:
    """A user's `name`, marked with its kind if it is one of a report's own `words`."""
    return apart(f"{name} ({kind})", kind, [*words, *others]) if name in words else name


def some(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """The first few of `items`, and how many more there are."""
    rest = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join([*map(str, items[:limit]), *rest])
