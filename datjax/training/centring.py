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
    """Return `examples`, followed by a copy in which each domain is standardised by itself.

    A model that learns from both still works where the guard declines. A domain's classes, if
    any, are weighted to the common `shares`, so that its mix of them is not taken for its offset.
    """
    centred = examples.x.copy()
    for own in rows:
        y = examples.y[own]
        weights = np.take(shares, y) / np.bincount(y)[y] if shares else np.ones(len(own))
        gain, shift = map(np.asarray, standardising(examples.x[own], weights.astype("f4"), movable))
        centred[own] = examples.x[own] * gain + shift
    return Examples(
        x=np.concatenate([examples.x, centred]),
        y=np.concatenate([examples.y, examples.y]),
        aspect=np.concatenate([examples.aspect, examples.aspect]),
    )
