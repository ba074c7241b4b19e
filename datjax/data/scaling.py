"""Standardising numbers so that no odd value upsets the others, and no two values become one."""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from datjax.data.large_numbers import TAIL

Array = Any  # of NumPy or of JAX

MOST_ODD = 0.2  # the share of values that a code, such as 999999 for "unknown", may make up
MOST_CODES = 3
MARGIN = 3  # deviations beyond the training range, for which a trend is still followed


class Scale(NamedTuple):
    """How to standardise a column, and the range within which that is linear."""

    low: float
    high: float
    mean: float
    std: float


def moments(values: np.ndarray) -> tuple[float, float]:
    """Return the mean, and a standard deviation that float32 can divide by."""
    mean, std = (values.mean(), values.std()) if len(values) else (0, 0)
    return float(mean), float(std) if std > np.finfo(np.float32).tiny else 1.0


def are_odd(values: np.ndarray, jump: float, most: float) -> np.ndarray:
    """Mark the values that lie `jump` times further from the median than all the others.

    They are at most the share `most`. Many different values out there are a population, such as
    firms among households, and are not odd.
    """
    distance = np.abs(values - np.median(values))
    ordered = np.sort(distance[distance > 0])
    for last in np.flatnonzero(ordered[1:] > jump * ordered[:-1]):
        beyond = ordered[last + 1 :]
        is_population = len(beyond) > TAIL * len(values) and len(np.unique(beyond)) > MOST_CODES
        if len(beyond) <= max(1, most * len(ordered)) < len(ordered) / 2 and not is_population:
            return distance > ordered[last]
    return np.zeros(len(values), bool)


def absurd_targets(y: np.ndarray) -> np.ndarray:
    """Mark the entries of `[row, target]` that can only be slips or codes.

    A rare large target may be the one that matters, so this asks far more than of an input.
    """
    return np.stack([are_odd(column, 100, TAIL) for column in y.T], axis=1)


def clipped_scale(values: np.ndarray) -> Scale:
    """Return the range of all but the tails, and the moments of the values once clipped to it."""
    shares = [0, TAIL, 1 - TAIL, 1]
    least, low, high, most = np.quantile(values, shares) if len(values) else np.zeros(4)
    if low == high:  # the tails are all that varies, as in a flag for something rare
        low, high = least, most
    return Scale(float(low), float(high), *moments(values.clip(low, high)))


def fit_scale(values: np.ndarray) -> Scale:
    """Fit to a column's training values, of which none is missing."""
    usual = values[~are_odd(values, 10, MOST_ODD)] if len(values) else np.zeros(1)
    _, _, mean, std = clipped_scale(usual)
    margin = MARGIN * std if np.ptp(usual) else 0
    return Scale(float(usual.min()) - margin, float(usual.max()) + margin, mean, std)


def damped(standard: Array, low: Array, high: Array, xp: ModuleType) -> Array:
    """Return standard scores that grow only as a logarithm below `low` and above `high`."""
    inside = xp.clip(standard, low, high)
    beyond = standard - inside
    return inside + xp.sign(beyond) * xp.log1p(xp.abs(beyond))


def undamped(scores: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Undo `damped`."""
    inside = np.clip(scores, low, high)
    beyond = scores - inside
    return inside + np.sign(beyond) * np.expm1(np.abs(beyond))
