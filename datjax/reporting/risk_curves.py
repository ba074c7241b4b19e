"""The ROC curve of a model of two classes, and its predicted risks beside the observed rates."""

from typing import Any

import numpy as np

from datjax.data.decisions import margins
from datjax.inference.scoring import Scored
from datjax.support.metrics import BINS, PER_CENT, counts_above, log_probabilities, weights_of

ROWS_PER_BIN = 20  # or more
MOST_POINTS = 200  # of a curve


def risk_bins(scored: Scored) -> list[dict[str, Any]]:
    """Return the mean risk and the observed rate, in per cent, in bins of about equal size.

    Bins of equal width would put all the rows of a rare outcome into one.
    """
    positive = scored.model.spec.positive_number
    risk = PER_CENT.scale * np.exp(log_probabilities(scored.logits)[:, positive])
    count = min(max(len(risk) // ROWS_PER_BIN, 1), BINS)
    numbers = np.searchsorted(np.quantile(risk, np.arange(1, count) / count), risk)

    def described(rows: np.ndarray) -> dict[str, Any]:
        weights = weights_of(scored.weights, rows)
        observed = PER_CENT.scale * np.average(scored.y[rows] == positive, weights=weights)
        return {
            "from": float(risk[rows].min()),
            "to": float(risk[rows].max()),
            "rows": len(rows),
            "predicted": float(np.average(risk[rows], weights=weights)),
            "observed": float(observed),
        }

    return [described(np.flatnonzero(numbers == number)) for number in np.unique(numbers)]


def roc_curve(scored: Scored) -> dict[str, list[float]] | None:
    """Return the sensitivity and specificity, in per cent, from the highest threshold down.

    Rows of only one class have no curve.
    """
    positive = scored.model.spec.positive_number
    totals = counts_above(scored.y == positive, margins(scored.logits, positive), scored.weights)
    hits, false_alarms = (np.append(0, total) for total in totals)
    if not (hits[-1] and false_alarms[-1]):
        return None
    shown = np.linspace(0, len(hits) - 1, min(len(hits), MOST_POINTS)).round().astype(int)
    return {
        "sensitivity": (PER_CENT.scale * hits[shown] / hits[-1]).tolist(),
        "specificity": (PER_CENT.scale * (1 - false_alarms[shown] / false_alarms[-1])).tolist(),
    }
