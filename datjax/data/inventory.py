"""What a data set holds: its counts, and the examples that occur in more than one domain."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from datjax.data.copies import in_several_domains
from datjax.data.domains import DomainData
from datjax.data.kinds.base import present
from datjax.data.kinds.text.columns import TextData
from datjax.data.options import DataOptions
from datjax.data.sources import Source
from datjax.data.tabular.times import DAY
from datjax.support.messages import abbreviate_list

_WRITERS: dict[str, Callable[[float], str]] = {  # times are in days
    "number": "{:,.7g}".format,
    "date": lambda days: str(np.datetime64(math.floor(days), "D")),
    "time": lambda days: str(timedelta(seconds=round(days * DAY))),
}


@dataclass(frozen=True)
class Copy:
    """One occurrence of an input that lies in several domains."""

    domain: str
    label: str
    place: str  # its file, or its number among the examples


@dataclass(frozen=True)
class ColumnSummary:
    """What one input column of a table was read as."""

    name: str
    type: str  # number, date, time, category or text
    values: str  # their range, or the commonest categories
    missing: float  # the share of the rows


@dataclass(frozen=True)
class Inventory:
    """A data set's counts, duplicates and warnings."""

    name: str
    fingerprint: str
    counts: dict[str, dict[str, int]]  # by domain, then by class
    expected: dict[str, int] | None  # each domain's published total
    duplicates: list[list[Copy]]  # each list is one input, found in several domains
    notes: tuple[str, ...]
    shares: dict[str, float]  # of each class, among all examples
    columns: list[ColumnSummary]  # of a table

    @property
    def totals(self) -> dict[str, int]:
        return {domain: sum(by_class.values()) for domain, by_class in self.counts.items()}


def take_inventory(source: Source, options: DataOptions) -> Inventory:
    """Read all of the data, as the first trial of a study would, and count them."""
    data = source.load(options, 0)
    counts = np.zeros((len(data.domains), len(data.classes)), int)
    if data.classes:
        np.add.at(counts, (data.domain, data.y), 1)
    published = source.counts if source.benchmark else None
    return Inventory(
        name=source.name,
        fingerprint=data.fingerprint,
        counts={
            domain: dict(zip(data.classes, counts[i].tolist(), strict=True))
            or {"Rows": len(data.rows(i))}
            for i, domain in enumerate(data.domains)
        },
        expected=dict(zip(data.domains, published, strict=True)) if published else None,
        duplicates=[[_copy(data, row) for row in rows] for rows in duplicate_rows(data)],
        notes=(*data.notes, *([source.doubt.message] if source.doubt else [])),
        shares=dict(zip(data.classes, (counts.sum(axis=0) / len(data.y)).tolist(), strict=True)),
        columns=[
            *(ColumnSummary(name, "text", "", empty) for name, empty in _text_columns(data)),
            *(_summary(data, place) for place in range(len(data.columns or ()))),
        ],
    )


def _text_columns(data: DomainData) -> list[tuple[str, float]]:
    """Return the columns of free text, joined as they are for the model, and the empty share."""
    if not isinstance(data, TextData):
        return []
    return [(" + ".join(data.text_columns), float(np.mean([not any(text) for text in data.texts])))]


def _summary(data: DomainData, place: int) -> ColumnSummary:
    """Describe the column at this place of a table."""
    column, values = (data.columns or ())[place], present(data.x[:, place])
    missing = 1 - len(values) / len(data.x)
    if column.categories is not None:
        order = np.argsort(-np.bincount(values.astype(int)), kind="stable")
        names = abbreviate_list([column.categories[i][:20] for i in order], 3)
        return ColumnSummary(column.name, "category", names, missing)
    kind = {None: "number", "time": "time"}.get(column.time, "date")
    values += data.offset[place] if data.offset else 0
    ends = [_WRITERS[kind](end) for end in (values.min(), values.max())] if len(values) else []
    return ColumnSummary(column.name, kind, " to ".join(ends), missing)


def duplicate_rows(data: DomainData) -> list[list[int]]:
    """Return each set of rows with equal inputs that spans domains."""
    identities, rows_by_identity = data.identities, defaultdict(list)
    for row in np.flatnonzero(in_several_domains(identities, data.domain)).tolist():
        rows_by_identity[identities[row]].append(row)
    return list(rows_by_identity.values())


def _copy(data: DomainData, row: int) -> Copy:
    place = str(data.files[row]) if data.files else f"example {row + 1}"
    if data.classes:
        label = data.classes[data.y[row]]
    else:
        label = abbreviate_list([f"{value:g}" for value in data.y[row]])
    return Copy(data.domains[data.domain[row]], label, place)
