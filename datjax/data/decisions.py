"""The rules that turn a network's outputs into a class, a set of classes or an interval.

A saved model stores them in its spec. Each rule is one pure function, for NumPy or `jax.numpy`,
which serves predicting, scoring and exports alike.
"""

import math
from types import ModuleType
from typing import Any, ClassVar, Literal

import numpy as np
import pydantic

from datjax.data.scaling import Array

Goal = Literal["sensitivity", "specificity", "threshold"]


class _Rule(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The base of the rules, which are immutable and refuse unknown keys."""


class Threshold(_Rule, frozen=True):
    """Of two classes, the positive one is predicted wherever its log odds reach a limit."""

    positive: int  # the number of that class
    log_odds: float
    goal: Goal  # what the user asked for
    level: float  # and how much of it

    @property
    def probability(self) -> float:
        """The least probability of the positive class at which it is predicted."""
        if self.goal == "threshold":
            return self.level
        return math.exp(-np.logaddexp(0, -self.log_odds))

    @property
    def aim(self) -> tuple[int, Goal, float]:
        """What the user asked for, which stays when the threshold is fitted again."""
        return self.positive, self.goal, self.level

    @property
    def sought(self) -> int:
        """The class whose rows the goal counts: specificity is the sensitivity to the other one."""
        return 1 - self.positive if self.goal == "specificity" else self.positive

    def predict(self, logits: Array, xp: ModuleType) -> Array:
        is_flagged = margins(logits, self.positive) >= self.log_odds
        return xp.where(is_flagged, self.positive, 1 - self.positive)


class ClassSets(_Rule, frozen=True):
    """A row's set holds each class whose log odds reach a limit, so it can be empty."""

    noun: ClassVar[str] = "sets"
    coverage: float
    log_odds: float

    def members(self, logits: Array, xp: ModuleType) -> Array:
        return log_odds(logits, xp) >= self.log_odds


class Band(_Rule, frozen=True):
    """The offsets from one target's prediction to the ends of its interval.

    They are linear between the knots and constant beyond them. All are in the network's units.
    """

    knots: tuple[float, ...]  # predictions, strictly rising
    below: tuple[float, ...]
    above: tuple[float, ...]

    def ends(self, predicted: Array, xp: ModuleType) -> tuple[Array, Array]:
        """Return the low and the high ends for a column of predictions, as `[row, 1]`."""

        def offset(values: tuple[float, ...]) -> Array:
            # A sum of ramps needs no search, which few runtimes have.
            total = values[0]
            pieces = zip(self.knots, self.knots[1:], values, values[1:], strict=False)
            for start, stop, first, last in pieces:
                passed = xp.minimum(xp.maximum(predicted, start), stop) - start
                total = total + passed * ((last - first) / (stop - start))
            return total

        return predicted - offset(self.below), predicted + offset(self.above)


class Intervals(_Rule, frozen=True):
    """An interval for each target, whose width and skew follow the prediction."""

    noun: ClassVar[str] = "intervals"
    coverage: float
    bands: tuple[Band, ...]

    def ends(self, outputs: Array, xp: ModuleType) -> tuple[Array, Array]:
        ends = [band.ends(outputs[:, i : i + 1], xp) for i, band in enumerate(self.bands)]
        low, high = (xp.concatenate(side, axis=1) for side in zip(*ends, strict=True))
        return low, high


class Decisions(_Rule, frozen=True):
    """The rules that `calibrate` has given a model. A new model has none."""

    threshold: Threshold | None = None
    sets: ClassSets | None = None
    intervals: Intervals | None = None

    @property
    def conformal(self) -> ClassSets | Intervals | None:
        """The rule that has a coverage: a classifier's sets, or a regression's intervals."""
        return self.sets or self.intervals

    def apply(self, outputs: Array, xp: ModuleType) -> dict[str, Array]:
        """Return what all the rules make of the network's outputs, as an export names it.

        Args:
            outputs: Logits as `[row, class]`, with any temperature. Or a regression's standardised
                predictions, as `[row, target]`.
            xp: `numpy` or `jax.numpy`.

        Returns:
            With a threshold, `label`: the number of each row's class, in place of the likeliest.
            With sets, `set`: booleans, as `[row, class]`. With intervals, `low` and `high`:
            standardised like the outputs, for `Quantities.decode`.
        """
        decided = {}
        if self.threshold:
            decided["label"] = self.threshold.predict(outputs, xp)
        if self.sets:
            decided["set"] = self.sets.members(outputs, xp)
        if self.intervals:
            decided["low"], decided["high"] = self.intervals.ends(outputs, xp)
        return decided

    def labels(self, logits: np.ndarray) -> np.ndarray:
        """Return the number of each row's predicted class."""
        return self.threshold.predict(logits, np) if self.threshold else logits.argmax(axis=-1)

    def described(self) -> dict[str, Any]:
        """Return what a user needs to know of the rules, as JSON."""
        about: dict[str, Any] = {}
        if rule := self.threshold:
            about |= {"threshold": rule.probability, rule.goal: rule.level}
        if self.conformal:
            about["coverage"] = self.conformal.coverage
        return about


def margins(logits: Array, positive: int) -> Array:
    """Return each row's log odds of this one of two classes."""
    return logits[:, positive] - logits[:, 1 - positive]


def log_odds(logits: Array, xp: ModuleType) -> Array:
    """Return log p / (1 − p) for each class. Unlike p, it tells very confident rows apart."""
    shifted = logits - xp.max(logits, axis=1, keepdims=True)
    weights, is_top = xp.exp(shifted), shifted >= 0
    # The largest weights are summed apart, or the others would be lost in rounding.
    lesser = xp.sum(xp.where(is_top, 0.0, weights), axis=1, keepdims=True)
    tops = xp.sum(xp.where(is_top, weights, 0.0), axis=1, keepdims=True)
    return shifted - xp.log(xp.maximum((tops - weights) + lesser, 1e-37))
