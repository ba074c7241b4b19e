"""What becomes of a model's threshold, sets and intervals when it is adapted.

Adapting moves every risk, so a threshold that stayed might flag all rows, or none.
"""

from collections.abc import Callable

import numpy as np

from datjax.data.decisions import Threshold
from datjax.inference.saved import BY_LABELS, SavedModel

CARRIED = 1 / 3  # the weight of the earlier threshold, chosen on heart, support2 and gas


def with_fitting_decisions(
    before: SavedModel, adapted: SavedModel, logits: Callable[[SavedModel], np.ndarray]
) -> tuple[SavedModel, list[str]]:
    """Return the adapted model with a threshold that suits it, and warnings about its rules.

    A threshold that the user gave as a probability stays. `logits` returns a model's
    logits for the rows of the new domain.
    """
    decisions, notes = adapted.spec.decisions, []
    if (old := decisions.threshold) and old.goal != "threshold":
        methods = {model.origin.get("adapted", {}).get("method") for model in (before, adapted)}
        if BY_LABELS in methods:
            new = after_labels(old, logits(before), logits(adapted))
        else:
            new = old.model_copy(
                update={"log_odds": old.log_odds + _lean(adapted, old) - _lean(before, old)}
            )
        adapted = adapted.with_spec(decisions=decisions.model_copy(update={"threshold": new}))
        notes.append(
            f"The threshold was {old.probability:.3g}, and is now {new.probability:.3g}, which "
            f"aims at a {old.goal} of {old.level:.0%} in the new domain. That is an estimate, so "
            "score the model on further labelled rows."
        )
    if conformal := decisions.sets or decisions.intervals:
        notes.append(
            f"The {conformal.coverage:.0%} {'sets' if decisions.sets else 'intervals'} keep the "
            "rule that was fitted before adapting, so their coverage is no longer measured. To fit "
            "them anew, calibrate on labelled rows that were not adapted to."
        )
    return adapted, notes


def after_labels(threshold: Threshold, before: np.ndarray, after: np.ndarray) -> Threshold:
    """Return a threshold for the logits `after`, where the given one suited those `before`.

    The adapted risks of a few rows are a noisy guide. So the threshold is drawn part of the way
    towards the one that flags about the same rows as before, which whole domains have vouched for.
    """
    old, new = (z[:, threshold.positive] - z[:, 1 - threshold.positive] for z in (before, after))
    slope = new.std() / old.std() if np.ptp(old) > 0 else 1
    carried = float(new.mean() + slope * (threshold.log_odds - old.mean()))
    own = for_own_risks(threshold, after).log_odds
    return threshold.model_copy(update={"log_odds": own + CARRIED * (carried - own)})


def for_own_risks(threshold: Threshold, logits: np.ndarray) -> Threshold:
    """Return the threshold that meets its goal on these rows, if their probabilities are right.

    Each row counts as a positive by its risk, and as a negative by the rest, so none needs a label.
    """
    # For specificity the classes change places: it is the sensitivity to the negative class.
    sign = 1 if threshold.goal == "sensitivity" else -1
    margins = sign * (logits[:, threshold.positive] - logits[:, 1 - threshold.positive])
    falling, counts = (part[::-1] for part in np.unique(margins.astype(float), return_counts=True))
    caught = np.cumsum(counts * np.exp(-np.logaddexp(0, -falling)))
    last = min(int(np.searchsorted(caught, threshold.level * caught[-1])), len(falling) - 1)
    # It lies between two rows, since a row on it could flip with another runtime's rounding.
    below = falling[last + 1] if last + 1 < len(falling) else falling[last] - 1
    return threshold.model_copy(update={"log_odds": sign * float(falling[last] + below) / 2})


def _lean(model: SavedModel, threshold: Threshold) -> float:
    """Return what a model's adaptation adds to the log odds of every row."""
    bias = model.adaptation.bias if model.adaptation else np.zeros(2)
    return float(bias[threshold.positive] - bias[1 - threshold.positive])
