"""What becomes of a model's threshold, sets and intervals when it is adapted.

Adapting moves every risk, so a threshold that stayed might flag all rows, or none.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from datjax.data.decisions import Threshold
from datjax.inference.saved import BY_LABELS, SavedModel


def with_fitting_decisions(
    before: SavedModel,
    adapted: SavedModel,
    logits: Callable[[SavedModel], np.ndarray],
    y: Sequence[int] | np.ndarray,
) -> tuple[SavedModel, list[str]]:
    """Return the adapted model with a threshold that suits it, and warnings about its rules.

    A threshold that the user gave as a probability stays. `logits` returns a model's
    logits for the rows of the new domain, of which the first have the labels `y`.
    """
    decisions, notes = adapted.spec.decisions, []
    if (old := decisions.threshold) and old.goal != "threshold":
        methods = {model.origin.get("adapted", {}).get("method") for model in (before, adapted)}
        if BY_LABELS in methods:
            new = for_own_risks(old, logits(adapted), y)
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
    if decisions.threshold:  # which predictions change then depends on it
        were, are = (model.spec.decisions.labels(logits(model)) for model in (before, adapted))
        about = adapted.origin["adapted"] | {"changed": float(np.mean(were != are))}
        adapted = dataclasses.replace(adapted, origin=adapted.origin | {"adapted": about})
    if conformal := decisions.sets or decisions.intervals:
        notes.append(
            f"The {conformal.coverage:.0%} {'sets' if decisions.sets else 'intervals'} keep the "
            "rule that was fitted before adapting, so their coverage is no longer measured. To fit "
            "them anew, calibrate on labelled rows that were not adapted to."
        )
    return adapted, notes


def for_own_risks(
    threshold: Threshold, logits: np.ndarray, y: Sequence[int] | np.ndarray = ()
) -> Threshold:
    """Return the threshold that meets its goal on these rows, of which the first have labels `y`.

    Each row counts as a positive by its risk, so none needs a label. A few labels leave the risks
    too timid, and are too few to go by alone, so the labels and the risks each get half the say.
    """
    # For specificity the classes change places: it is the sensitivity to the negative class.
    sign = 1 if threshold.goal == "sensitivity" else -1
    margins = sign * (logits[:, threshold.positive] - logits[:, 1 - threshold.positive])
    counts = np.exp(-np.logaddexp(0, -margins.astype(float))) * max(len(y), 1) / len(margins)
    counts[: len(y)] += (np.asarray(y) == threshold.positive) == (sign == 1)
    rising, places = np.unique(margins.astype(float), return_inverse=True)
    falling, caught = rising[::-1], np.cumsum(np.bincount(places, counts)[::-1])
    last = min(int(np.searchsorted(caught, threshold.level * caught[-1])), len(falling) - 1)
    # It lies between two rows, since a row on it could flip with another runtime's rounding.
    below = falling[last + 1] if last + 1 < len(falling) else falling[last] - 1
    return threshold.model_copy(update={"log_odds": sign * float(falling[last] + below) / 2})


def _lean(model: SavedModel, threshold: Threshold) -> float:
    """Return what a model's adaptation adds to the log odds of every row."""
    bias = model.adaptation.bias if model.adaptation else np.zeros(2)
    return float(bias[threshold.positive] - bias[1 - threshold.positive])
