"""Each domain's rows to train on (`in`) and to validate on (`out`)."""

from typing import NamedTuple

import numpy as np

from datjax.data.domains import DomainData
from datjax.errors import UserError
from datjax.support.settings import seed_hash


class Split(NamedTuple):
    """One domain's rows to train on and to validate on."""

    in_rows: np.ndarray  # indices into `data.x`, shuffled
    out_rows: np.ndarray


def split_domains(
    data: DomainData,
    holdout: float,
    trial: int,
    needed: bool = True,
    usable: np.ndarray | None = None,
    roles: np.ndarray | None = None,
) -> list[Split]:
    """Split as DomainBed does, but keep groups whole, and hold out a row of any two.

    Args:
        data: The domains to split.
        holdout: The share of each domain that goes `out`.
        trial: The seed.
        needed: If not, a domain whose groups allow no split stays whole.
        usable: A mask of the rows to split. The others are as if they did not exist.
        roles: A number for each row. Rows of different roles never affect each other's split.
    """
    if not 0 <= holdout < 1:
        raise UserError(f"The holdout must be at least 0 and less than 1, not {holdout}.")
    by_domain = [data.rows(domain) for domain in range(len(data.domains))]
    if usable is not None:
        by_domain = [rows[usable[rows]] for rows in by_domain]
    is_held = None
    if (groups := data.groups) is not None:
        if roles is not None:
            groups = _by_first_row(groups + roles * (groups.max() + 1))
        is_held = _held_out_groups(groups, by_domain, holdout, trial)[groups]

    def split(domain: int) -> Split:
        rows = _shuffled(by_domain[domain], domain, trial)
        if holdout == 0 or len(rows) == 1:
            return Split(rows, rows[:0])
        is_first = np.arange(len(rows)) < _quota(len(rows), holdout)
        out = is_first if is_held is None else is_held[rows]
        if needed and (out.all() or not out.any()):
            raise UserError(
                f"Domain {data.domains[domain]!r} cannot be split into training and validation "
                f"rows: it has {_describe_groups(data, rows)}. Remove it, or merge it with another "
                "domain."
            )
        return Split(rows[~out], rows[out])

    return [split(domain) for domain in range(len(data.domains))]


def _by_first_row(groups: np.ndarray) -> np.ndarray:
    """Number the groups as they come, since the order of their names depends on all of them."""
    _, first, numbers = np.unique(groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[numbers]


def _shuffled(items: np.ndarray, domain: int, trial: int) -> np.ndarray:
    seed = seed_hash(int(trial), int(domain))  # NumPy's integers print, and so hash, differently
    return np.random.RandomState(seed).permutation(items)


def _quota(size: int, holdout: float) -> int:
    """Return how many of a domain's rows to hold out."""
    return max(1, int(size * holdout))


def _held_out_groups(
    groups: np.ndarray, by_domain: list[np.ndarray], holdout: float, trial: int
) -> np.ndarray:
    """Return a mask over the groups of all domains, as one group may have rows in several."""
    out, placed = np.zeros((2, groups.max() + 1), bool)
    tallies = [np.unique(groups[rows], return_counts=True) for rows in by_domain]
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


def _describe_groups(data: DomainData, rows: np.ndarray) -> str:
    """Describe the groups of a domain that cannot be split."""
    count = len(np.unique(np.asarray(data.groups)[rows]))
    return "1 group" if count == 1 else f"{count:,} groups, which other domains put on one side"
