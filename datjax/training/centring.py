"""The training data of a model that `centre` can adapt."""

from collections.abc import Sequence

import numpy as np

from datjax.adaptation import standardising
from datjax.training.loader import Examples


def with_centred_copy(
    examples: Examples,
    rows: Sequence[np.ndarray],
    shares: Sequence[float] | None,
    movable: np.ndarray,
) -> Examples:
    """`examples`, and after them a copy in which each training domain is standardised by itself.

    A model that learns from both still works where the guard declines. A domain's classes, if
    any, are weighted to the common `shares`, so that its mix of them is not taken for its offset.
    """
    centred = examples.x.copy()
    for own in rows:
        y = examples.y[own]
        weights = np.take(shares, y) / np.bincount(y)[y] if shares else np.ones(len(own))
        gain, shift = map(np.asarray, standardising(examples.x[own], weights.astype("f4"), movable))
        centred[own] = examples.x[own] * gain + shift
    return Examples(*map(np.concatenate, zip(examples, examples._replace(x=centred), strict=True)))
