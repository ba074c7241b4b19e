"""The kinds of file that each hold one example, known by their extensions."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from datjax.data.domains import DecodedFiles
from datjax.data.options import DataOptions


class Medium(NamedTuple):
    """The files of one kind of input."""

    kind: str  # the name of that `InputKind`
    noun: str
    extensions: Callable[[], frozenset[str]]  # a function, since finding them may need a library
    # From a data set's files, the options, and the folder or manifest that lists them
    decode: Callable[[Sequence[Path], DataOptions, Path], DecodedFiles]
    # Extensions that make a table a manifest even if its files are not there
    usual: frozenset[str] = frozenset()

    def has(self, path: Path) -> bool:
        return path.suffix.lower() in self.extensions()

    def __str__(self) -> str:
        return f"{self.noun}s ({', '.join(sorted(self.usual or self.extensions()))})"


def extensions(names: str) -> Callable[[], frozenset[str]]:
    """Return a medium's `extensions` from names without dots, with spaces between."""
    known = frozenset(f".{name}" for name in names.split())
    return lambda: known


def medium_of(paths: Sequence[Path], media: Sequence[Medium]) -> Medium:
    """Return the one of `media` that most of the files belong to."""
    return max(media, key=lambda medium: sum(map(medium.has, paths)))
