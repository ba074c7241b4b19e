"""The mean and the spread by which each column of log-mel features is standardised."""

import numpy as np

from datjax.data.domains import strata
from datjax.data.kinds.audio.mel import LogMel
from datjax.data.kinds.base import present
from datjax.data.scaling import moments

# In decibels. A band that is empty in training must not swamp the rest when it is not.
LEAST_SPREAD = 5
GAIN_JITTER = 2  # decibels, by which the loudness of new recordings may differ for no reason
# The loudness's spread as an input grows with what it tells of the label, and at last steeply.
LOUDNESS_WEIGHTS, DECISIVE_WEIGHT = (0.01, 3), 10


def fit_scalings(x: np.ndarray, y: np.ndarray) -> list[tuple[float, float]]:
    """Scale each band by the frames that are not silent, so that padding has no part."""
    loudness, is_heard = present(x[:, 0, -1]), x[..., :-1].max(axis=2) > -LogMel.FLOOR
    bands = (moments(present(band[is_heard])) for band in np.moveaxis(x, -1, 0)[:-1])
    scalings = [(mean, max(std, LEAST_SPREAD)) for mean, std in bands]
    return [*scalings, (float(loudness.mean()), _loudness_scale(loudness, y))]


def _loudness_scale(loudness: np.ndarray, y: np.ndarray) -> float:
    """Return the decibels that count as one unit: the fewer, the more loudness tells of the label.

    Where it mostly tells speakers or microphones apart, a network that hears it does worse on new
    ones. Each class counts alike here, so that a rare fault is not drowned.
    """
    groups = strata(y)
    by_class = [loudness[groups == label] for label in np.unique(groups)]
    between = np.var([values.mean() for values in by_class])
    total = between + np.mean([values.var() for values in by_class]) + GAIN_JITTER**2
    told = between / total
    # Where it tells much, the classes must lie well beyond the reach of DAT's δ.
    spread = max(np.interp(told, [0, 1], LOUDNESS_WEIGHTS), DECISIVE_WEIGHT * told**2)
    return float(np.sqrt(total) / spread)
