"""How a model's decisions fare on labelled rows: its threshold, its sets and its intervals."""

import numpy as np

from datjax.support.metrics import OF_TARGET, PER_CENT, RowWeights, Unit, weights_or_ones
from datjax.training.model_spec import ModelSpec

CLASSES = Unit("", 1, 2, 0.01)


def decision_units(spec: ModelSpec) -> dict[str, Unit]:
    """Return the unit of each score that this model's decisions have, by its name."""
    units: dict[str, Unit] = {}
    if len(spec.classes) == 2:
        units |= dict.fromkeys(["sensitivity", "specificity", "precision"], PER_CENT)
    if spec.decisions.sets:
        units |= {"coverage": PER_CENT, "set-size": CLASSES}
    if spec.decisions.intervals:
        units |= {"coverage": PER_CENT, "width": OF_TARGET}
    return units


def decision_scores(
    spec: ModelSpec, y: np.ndarray, outputs: np.ndarray, weights: RowWeights
) -> dict[str, float | None]:
    """Return those scores in their units. One without any row to count is None.

    `y` and `outputs` are as the user sees them: classes and logits, or quantities in their units.
    """

    def mean(values: np.ndarray, among: np.ndarray | None = None) -> float | None:
        counted = weights_or_ones(weights, len(y))
        counted = counted if among is None else counted * among
        return float(np.mean(counted @ values) / counted.sum()) if counted.any() else None

    scores = {}
    if len(spec.classes) == 2:
        is_positive = y == spec.positive_number
        is_flagged = spec.decisions.labels(outputs) == spec.positive_number
        scores["sensitivity"] = mean(is_flagged, is_positive)
        scores["specificity"] = mean(~is_flagged, ~is_positive)
        scores["precision"] = mean(is_positive, is_flagged)
    if sets := spec.decisions.sets:
        members = sets.members(outputs, np)
        scores["coverage"] = mean(members[np.arange(len(y)), y])
        scores["set-size"] = mean(members.sum(axis=1))
    if spec.decisions.intervals:
        low, high = interval_ends(spec, outputs)
        scores["coverage"], scores["width"] = mean((low <= y) & (y <= high)), mean(high - low)
    units = decision_units(spec)
    return {name: score and units[name].scale * score for name, score in scores.items()}


def interval_ends(spec: ModelSpec, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the intervals' low and high ends. All are `[row, target]`, in the user's units."""
    assert spec.quantities and spec.decisions.intervals
    standardised = spec.quantities.standardise(predicted)
    low, high = spec.decisions.intervals.ends(standardised, np)
    return spec.quantities.decode(low), spec.quantities.decode(high)
