"""Each domain's rows to train on (`in`) and to validate on (`out`)."""

from typing import NamedTuple

import numpy as np

from datjax.data.domains import DomainData
from datjax.errors import UserError
from datjax.settings import seed_hash


class Split(NamedTuple):
    in_rows: np.ndarray  # indices into `data.x`, shuffled
    out_rows: np.ndarray


def split_domains(data: DomainData, holdout: float, trial: int, needed: bool = True) -> list[Split]:
    """DomainBed's, except that groups stay whole and that all but a lone row hold one out.

    Unless the split is `needed`, a domain whose groups allow none stays whole.
    """
    if not 0 <= holdout < 1:
        raise UserError(f"The holdout must be at least 0 and less than 1, not {holdout}.")
    held = None if data.groups is None else _held_out_groups(data, holdout, trial)[data.groups]
    return [
        _split(data, domain, holdout, trial, held, needed) for domain in range(len(data.domains))
    ]


def _split(
    data: DomainData, domain: int, holdout: float, trial: int, held: np.ndarray | None, needed: bool
) -> Split:
    rows = _shuffled(data.rows(domain), domain, trial)
    if holdout == 0 or len(rows) == 1:
        return Split(rows, rows[:0])
    out = np.arange(len(rows)) < _quota(len(rows), holdout) if held is None else held[rows]
    if needed and (out.all() or not out.any()):
        raise UserError(
            f"Domain {data.domains[domain]!r} cannot be split into training and validation rows: "
            f"it has {_size(data, rows)}. Remove it, or merge it with another domain."
        )
    return Split(rows[~out], rows[out])


def _shuffled(items: np.ndarray, domain: int, trial: int) -> np.ndarray:
    seed = seed_hash(int(trial), int(domain))  # NumPy's integers print, and so hash, differently
    return np.random.RandomState(seed).permutation(items)


def _quota(size: int, holdout: float) -> int:
    return max(1, int(size * holdout))


def _held_out_groups(data: DomainData, holdout: float, trial: int) -> np.ndarray:
    """A mask over the groups of all domains, as one group may have rows in several."""
    groups = np.asarray(data.groups)
    out, placed = np.zeros((2, groups.max() + 1), bool)
    tallies = [
        np.unique(groups[data.rows(domain)], return_counts=True)
        for domain in range(len(data.domains))
    ]
    # Domains with few groups have the least choice, so they choose first.
    for domain, tally in sorted(enumerate(tallies), key=lambda item: len(item[1][0])):
        ids, sizes = _shuffled(np.transpose(tally), domain, trial).T
        free = ~placed[ids]
        wanted = _quota(sizes.sum(), holdout) - sizes[out[ids]].sum()
        taken = free & (np.cumsum(sizes * free) - sizes < wanted)
        if (taken | out[ids]).all():
            taken[np.flatnonzero(taken)[-1:]] = False
        out[ids[taken]] = placed[ids] = True
    return out


def _size(data: DomainData, rows: np.ndarray) -> str:
    count = len(np.unique(np.asarray(data.groups)[rows]))
    return "1 group" if count == 1 else f"{count:,} groups, which other domains put on one side"
