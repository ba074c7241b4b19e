"""Categories with many levels, as the mean target of each level (Micci-Barreca, 2001).

A postcode then takes a few inputs, however many levels it has.
"""

from types import ModuleType

import numpy as np

from datjax.data.domains import DomainData
from datjax.data.scaling import Array, damped, fit_scale

PRIOR_ROWS = 10  # a level with this many rows is shrunk half of the way to the mean of all
MOST_EFFECTS = 16  # of one column: those of the commonest classes, or of the first targets
FOLDS = 5


def standard_targets(data: DomainData, rows: np.ndarray) -> np.ndarray:
    """Return the targets of `rows` as standardised numbers, `[row, effect]`."""
    y = data.y[rows]
    if y.ndim == 1:
        classes, counts = np.unique(y, return_counts=True)
        common = classes[np.argsort(-counts, kind="stable")]
        y = y[:, None] == common[: 1 if len(common) == 2 else MOST_EFFECTS]
        return ((y - y.mean(axis=0)) / np.maximum(y.std(axis=0), 1e-6)).astype(np.float32)
    y = y[:, :MOST_EFFECTS]
    low, high, mean, std = np.array([fit_scale(column) for column in y.T]).T
    scores = damped((y - mean) / std, (low - mean) / std, (high - mean) / std, np)
    return (scores - scores.mean(axis=0)).astype(np.float32)


def fit_effects(codes: np.ndarray, targets: np.ndarray, levels: int) -> np.ndarray:
    """Return `[level + 1, effect]`. The last row is for a gap or an unknown level, and is 0."""
    places = level_places(codes, levels, np)
    totals = np.stack([np.bincount(places, column, levels + 1) for column in targets.T], axis=1)
    totals[levels] = 0
    return totals / (np.bincount(places, minlength=levels + 1)[:, None] + PRIOR_ROWS)


def level_places(codes: Array, levels: int, xp: ModuleType) -> Array:
    """Return each cell's row in a table of effects."""
    return xp.where((codes >= 0) & (codes < levels), codes, levels).astype(np.int32)


def cross_fitted(
    data: DomainData, rows: np.ndarray, column: int, targets: np.ndarray
) -> np.ndarray:
    """Return each training row's effects in a column, as the rows of other groups give them.

    With its own target in its effect, a network would learn to trust rare levels far too much.
    """
    codes = data.x[rows, column]
    own = rows if data.groups is None else data.groups[rows]
    _, groups = np.unique(own, return_inverse=True)  # whatever numbers a test domain has taken
    levels = int(np.nanmax(codes, initial=0)) + 1
    folds = np.random.default_rng(0).integers(FOLDS, size=groups.max() + 1)[groups]
    effects = np.empty_like(targets)
    for is_held in (folds == fold for fold in range(FOLDS)):
        table = fit_effects(codes[~is_held], targets[~is_held], levels)
        effects[is_held] = table[level_places(codes[is_held], levels, np)]
    return effects
