"""What becomes of a model's temperature, threshold, sets and intervals when it is adapted.

Adapting moves every risk, so a threshold that stayed might flag all rows, or none.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from datjax.adaptation import Adaptation
from datjax.data.decisions import Decisions, Threshold, margins
from datjax.inference.calibrating import CALIBRATED_ON, CALIBRATION
from datjax.inference.rule_fitting import quantile
from datjax.inference.saved import ADAPTATION, SavedModel
from datjax.support.metrics import RowWeights, log_probabilities
from datjax.training.flatten import to_arrays

UNADAPTED = "unadapted"  # in an adapted model's origin: the calibration that it had before
FEWEST_CASES = 5  # of the goal's class, among the new rows, for those to set a threshold
TRUSTED_CASES = 10  # among the labelled rows, for those to get their full say
DROPPED = (
    "What was calibrated after the model's earlier adaptation does not hold for this one, so only "
    "a threshold's goal is kept. Calibrate the model again."
)


def with_adaptation(trained: SavedModel, fitted: Adaptation, about: dict[str, Any]) -> SavedModel:
    """Return a model that has no adaptation with this one, and without its rules' old scores."""
    spec = trained.spec
    before = {"temperature": spec.temperature, "decisions": spec.decisions.model_dump(mode="json")}
    before |= {name: fact for name, fact in trained.origin.items() if name == CALIBRATED_ON}
    origin = {name: fact for name, fact in trained.origin.items() if name != CALIBRATION}
    arrays = trained.arrays | to_arrays({ADAPTATION: fitted._replace(withheld=None)._asdict()})
    origin |= {"adapted": about, UNADAPTED: before}
    return dataclasses.replace(trained, arrays=arrays, origin=origin)


def without_adaptation(
    model: SavedModel, logits: Callable[[SavedModel], np.ndarray]
) -> tuple[SavedModel, list[str]]:
    """Return the model as it was before any adapting, and a warning if that drops a calibration.

    A threshold that was given another goal since then is carried over, by the `logits` that models
    give the new rows. An older file does not say what it had before, and so keeps its temperature.
    """
    if not model.adaptation:
        return model, []
    spec = model.spec
    before: dict[str, Any] = {"temperature": spec.temperature, "decisions": spec.decisions}
    before |= model.origin.get(UNADAPTED, {})
    temperature = before.pop("temperature")
    decisions = Decisions.model_validate(before.pop("decisions"))
    later = "adapted", UNADAPTED, CALIBRATED_ON, CALIBRATION
    trained = dataclasses.replace(
        model.with_spec(temperature=temperature, decisions=decisions),
        arrays={name: a for name, a in model.arrays.items() if not name.startswith(ADAPTATION)},
        origin={name: fact for name, fact in model.origin.items() if name not in later} | before,
    )
    old, new = decisions.threshold, spec.decisions.threshold
    if new and not (old and UNADAPTED in model.origin and old.aim == new.aim):
        scale = spec.temperature / temperature
        new = _moved(new, (scale - 1) * new.log_odds)
        trained = trained.with_threshold(_following(new, scale * logits(model), logits(trained)))
    is_dropped = (temperature, decisions.conformal) != (spec.temperature, spec.decisions.conformal)
    return trained, [DROPPED] if is_dropped else []


def for_bias(threshold: Threshold, fitted: Adaptation) -> Threshold:
    """Return the threshold after an adaptation without labels.

    Moving the inputs makes the rows more like those that it was fitted to, so it only follows
    what the adaptation adds to the log odds of every row.
    """
    return _moved(threshold, float(margins(np.asarray(fitted.bias)[None], threshold.positive)[0]))


def for_labels(
    threshold: Threshold, before: np.ndarray, after: np.ndarray, y: np.ndarray, weights: RowWeights
) -> tuple[Threshold, list[str]]:
    """Return the threshold after an adaptation with labels, and a warning if they are too few.

    `before` and `after` are the logits of the new rows, of which the first have the labels `y`.
    """
    if threshold.goal == "threshold":
        return threshold, []
    sought = threshold.sought
    cases = np.sum(y == sought) + np.exp(log_probabilities(after[len(y) :])[:, sought]).sum()
    if cases >= max(FEWEST_CASES, threshold.level / (1 - threshold.level) - 1e-9):
        return for_own_risks(threshold, after, y, weights), []
    return _following(threshold, before, after), [
        f"These rows hold too few {'positive' if sought == threshold.positive else 'negative'} "
        "ones to fit a threshold, so it has only moved as far as their risks have on average."
    ]


def for_own_risks(
    threshold: Threshold,
    logits: np.ndarray,
    y: Sequence[int] | np.ndarray = (),
    weights: RowWeights = None,
) -> Threshold:
    """Return the threshold that meets its goal on these rows, of which the first have labels `y`.

    Each row counts as a positive by its risk, so none needs a label. A few labels leave the risks
    too timid, and are too few to go by alone, so the labels get up to half the say. Any `weights`
    are those of the labelled rows.
    """
    sought, row_weights = threshold.sought, np.ones(len(logits))
    if weights is not None:
        row_weights[: len(y)] = weights / weights.mean()
    risks = row_weights * np.exp(log_probabilities(logits)[:, sought])
    counts = risks / risks.sum()
    if len(cases := np.flatnonzero(np.asarray(y) == sought)):
        say = min(len(cases) / TRUSTED_CASES, 1)
        counts[cases] += say * row_weights[cases] / row_weights[cases].sum()
    odds = margins(logits, sought).astype(float)
    last = -quantile(-odds, counts, threshold.level)
    # It lies between two rows, since a row on it could flip with another runtime's rounding.
    limit = float(last + max(odds[odds < last], default=last - 1)) / 2
    log_odds = limit if sought == threshold.positive else -limit
    return threshold.model_copy(update={"log_odds": log_odds})


def notes_on_rules(trained: SavedModel, adapted: SavedModel) -> list[str]:
    """Return warnings about what adapting has done to each of the model's rules."""
    old, new, notes = trained.spec.decisions.threshold, adapted.spec.decisions.threshold, []
    if old and new and old.goal != "threshold":
        notes.append(
            f"The threshold was {old.probability:.3g} before adapting, and is now "
            f"{new.probability:.3g}, which aims at a {old.goal} of {old.level:.0%} in the new "
            "domain. That is an estimate, so score the model on further labelled rows."
        )
    if conformal := adapted.spec.decisions.conformal:
        notes.append(
            f"The {conformal.coverage:.0%} {conformal.noun} keep the rule that was fitted before "
            "adapting, so their coverage is no longer measured. To fit them anew, calibrate on "
            "labelled rows that were not adapted to."
        )
    return notes


def _following(threshold: Threshold, before: np.ndarray, after: np.ndarray) -> Threshold:
    """Return the threshold, moved by the mean change in the rows' log odds."""
    return _moved(threshold, float(margins(after - before, threshold.positive).mean()))


def _moved(threshold: Threshold, by: float) -> Threshold:
    """Add to the log odds of a threshold, unless the user gave it as a probability."""
    if threshold.goal == "threshold":
        return threshold
    return threshold.model_copy(update={"log_odds": threshold.log_odds + by})
