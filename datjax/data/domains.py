"""The one form that every source of data takes."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from datjax.data.copies import digests
from datjax.support.messages import abbreviate_list

MAX_CLASSES = 1000
MOST_NOTES = 3  # of one kind
# Words of notes, which a stored study keeps and its report looks for
CROSSING_GROUPS, DEEP_IMAGES = "lie in several domains", "16-bit and float images"

# Dates, with the order of 01/02/2024 where they show one; or times of day and durations
TimeForm = Literal["date", "day first", "month first", "time"]


@dataclass(frozen=True)
class Pixels:
    """How uint8 images become the network's input: (x / 255 − mean) / std, per channel."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @property
    def bounds(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Black and white in the network's units: the range that `clip` keeps."""
        low = tuple(-mean / std for mean, std in zip(self.mean, self.std, strict=True))
        high = tuple((1 - mean) / std for mean, std in zip(self.mean, self.std, strict=True))
        return low, high


IMAGENET = Pixels(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


@dataclass(frozen=True)
class Column:
    """One input column of a table: numbers, or else indices into `categories`. NaN is missing."""

    name: str
    categories: tuple[str, ...] | None = None
    decimal_comma: bool = field(default=False, compare=False)  # as the file wrote its numbers
    verbatim: bool = False  # each spelling is a category of its own
    time: TimeForm | None = None  # its numbers are days
    # How training wrote its numbers or times, which settles what a doubtful new cell means
    styles: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True, eq=False)
class DomainData:
    """Labelled examples of several domains, one row each, with a domain's rows in a fixed order."""

    domains: tuple[str, ...]
    classes: tuple[str, ...]
    x: np.ndarray  # uint8 [row, height, width, channel], maybe memory-mapped; or float32 [row, ...]
    y: np.ndarray  # int32 [row], an index into `classes`; or float64 [row, target]
    domain: np.ndarray  # int32 [row], an index into `domains`
    pixels: Pixels = Pixels()
    aspect: np.ndarray | None = None  # float32 [row]: width / height before resizing; None is 1
    fingerprint: str = ""  # of the source's content: not of its place, the trial or the options
    notes: tuple[str, ...] = ()  # warnings for the user
    files: tuple[Path, ...] | None = None  # each row's image file, if it has one
    positions: np.ndarray | None = None  # [row]: its place in the user's table, which has more rows
    value_range: tuple[float, float] | None = None  # black and white of 16-bit and float images
    groups: np.ndarray | None = None  # int32 [row]: a group's rows stay on one side of a split
    weights: np.ndarray | None = None  # float64 [row]: how much it counts, in training and scores
    columns: tuple[Column, ...] | None = None  # of a table: what each column of `x` holds
    namesakes: tuple[str, ...] = ()  # a table's columns that differ only in spelling, as T and t
    offset: tuple[float, ...] = ()  # taken off each entry of `x`'s last axis before rounding
    targets: tuple[str, ...] = ()  # of a regression, which has no classes

    label_spellings: np.ndarray | None = None  # [row], if some class is spelt in several ways

    subgroups: np.ndarray | None = None  # [row]: its subgroup's number × classes + its class
    subgroup_names: tuple[str, ...] = ()  # by those numbers, as "subgroup, class"

    # uint64 [row], equal for copies. Rows of a table have none, as they can be equal by chance.
    digests: np.ndarray | None = None
    # A reader that takes anything from the rows themselves, such as a range, a rate or a list of
    # categories, supplies this: from some rows, to the fields that change if only those are heeded.
    relearn: Callable[[np.ndarray], dict[str, Any]] | None = None
    # From those rows and some others, to notes on what the others lose by being read that way.
    losses: Callable[[np.ndarray, np.ndarray], Iterable[str]] | None = None

    def learnt_from(self, rows: np.ndarray) -> Self:
        """Return all the data as they are read by someone who has seen only these rows."""
        changes = self.relearn(rows) if self.relearn else {}
        return replace(self, **changes) if changes else self

    @cached_property
    def fine_fingerprint(self) -> str:
        """A fingerprint that also covers the digits that an offset saves."""
        if not self.offset:
            return self.fingerprint
        return fingerprint((self.fingerprint,), np.array(self.offset), self.x)

    @cached_property
    def identities(self) -> np.ndarray:
        """A number for each row, which is the same for rows with equal inputs."""
        return digests(row.tobytes() for row in self.x) if self.digests is None else self.digests

    def rows(self, domain: int) -> np.ndarray:
        """Return the numbers of one domain's rows."""
        return self._rows_by_domain[domain]

    @cached_property
    def _rows_by_domain(self) -> list[np.ndarray]:
        ends = np.cumsum(np.bincount(self.domain, minlength=len(self.domains)))
        return np.split(np.argsort(self.domain, kind="stable"), ends[:-1])


class DecodedFiles(NamedTuple):
    """The files of a data set, decoded and waiting for their labels."""

    kept: np.ndarray  # [row], an index into the paths; a file that was skipped has no row
    file_hashes: np.ndarray  # uint8 [row, 32]: the SHA-256 of each file, for the fingerprint
    notes: tuple[str, ...]
    make_data: Callable[..., DomainData]  # takes the fields that the files do not give


def strata(y: np.ndarray) -> np.ndarray:
    """Return each row's class, or the quarter of the first target's values in which it lies."""
    return y if y.ndim == 1 else np.searchsorted(np.quantile(y[:, 0], [0.25, 0.5, 0.75]), y[:, 0])


def absence_notes(
    domain: np.ndarray, y: np.ndarray, domains: Sequence[str], classes: Sequence[str], noun: str
) -> list[str]:
    """Return notes on the classes that domains lack. Many notes become one."""
    present = np.zeros((len(domains), len(classes)), bool)
    present[domain, y] = True
    lacking = {
        repr(name): abbreviate_list([repr(classes[i]) for i in np.flatnonzero(~row).tolist()])
        for name, row in zip(domains, present, strict=True)
        if not row.all()
    }
    if len(lacking) <= MOST_NOTES:
        return [f"Domain {name} has no {noun} of class {which}." for name, which in lacking.items()]
    cases = abbreviate_list(
        [f"{name} lacks {which}" for name, which in lacking.items()], MOST_NOTES, "; "
    )
    return [f"{len(lacking)} domains have no {noun} of some class: {cases}."]


def fingerprint(*parts: np.ndarray | tuple[str, ...]) -> str:
    """Return a hash of arrays and lists of names."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(json.dumps([part.dtype.str, part.shape]).encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(json.dumps(part).encode())
    return digest.hexdigest()
