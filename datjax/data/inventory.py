"""What a data set holds: its counts, and the examples that occur in more than one domain."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from datjax.data.copies import in_several_domains
from datjax.data.domains import DomainData
from datjax.data.options import DataOptions
from datjax.data.sources import Source
from datjax.support.messages import abbreviate_list


@dataclass(frozen=True)
class Copy:
    """One occurrence of an input that lies in several domains."""

    domain: str
    label: str
    place: str  # its file, or its number among the examples


@dataclass(frozen=True)
class Inventory:
    """A data set's counts, duplicates and warnings."""

    name: str
    fingerprint: str
    counts: dict[str, dict[str, int]]  # by domain, then by class
    expected: dict[str, int] | None  # each domain's published total
    duplicates: list[list[Copy]]  # each list is one input, found in several domains
    notes: tuple[str, ...]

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
    )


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
