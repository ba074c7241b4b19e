"""Random folds, which stand in for the domains of data that name none."""

import numpy as np

from datjax.data.domains import strata
from datjax.data.tabular.cells import Coded
from datjax.data.tabular.quantities import Measured
from datjax.errors import UserError
from datjax.support.messages import counted


def random_folds(
    label: Coded | Measured, groups: np.ndarray | None, count: int, origin: str
) -> Coded:
    """Deal the rows into `count` folds, in the same way every time.

    Each fold gets its share of every class, or of every quarter of a target's values. With
    `groups`, those stay whole instead, and the folds get about equally many rows.
    """
    y = label.codes if isinstance(label, Coded) else label.values
    random = np.random.default_rng(0)
    units, noun = (len(y), "row") if groups is None else (len(np.unique(groups)), "group")
    if units < 2 * count:  # each fold holds some back, to choose the model by
        raise UserError(
            f"{origin} has {counted(units, noun)}, too few for {count} random folds. Name the "
            "column of the sites with --domain, or lower --folds."
        )
    folds = _by_rows(strata(y), count, random) if groups is None else _whole(groups, count, random)
    names = tuple(f"fold{number + 1:0{len(str(count))}}" for number in range(count))
    return Coded(names, folds.astype(np.int32))


def _by_rows(stratum: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Return each row's fold, dealing one shuffled stratum after another."""
    order = np.lexsort((random.permutation(len(stratum)), stratum))
    return np.argsort(order) % count


def _whole(groups: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Return each row's fold. From the largest on, each group goes to the emptiest fold."""
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rows, folds = np.zeros(count, int), np.zeros(len(sizes), int)
    for group in np.lexsort((random.permutation(len(sizes)), -sizes)):
        folds[group] = rows.argmin()
        rows[folds[group]] += sizes[group]
    return folds[numbers]
