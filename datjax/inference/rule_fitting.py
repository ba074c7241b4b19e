"""Thresholds, sets and intervals from predictions for held-out domains. Each domain counts alike.

All three are a quantile of one score for each row, as in split conformal prediction. With one
domain and equal weights, the quantile is exactly that method's order statistic.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from datjax.data.decisions import Band, ClassSets, Goal, Intervals, Threshold, log_odds, margins
from datjax.errors import UserError
from datjax.support.messages import counted

ROUNDING = 1e-4  # in log odds, so that the row at a limit passes it in any runtime
ROWS_PER_KNOT, MOST_KNOTS = 50, 9
MOST_FOLDS = 10
LEAST_SIDE = 0.25  # of the other side's length, so that an interval surrounds its prediction


class HeldOut(NamedTuple):
    """One domain's labels beside the outputs of models that have not seen it."""

    y: np.ndarray  # the number of each row's class, or standardised targets
    outputs: np.ndarray  # logits, or standardised predictions
    weights: np.ndarray  # how much each row counts within the domain
    repeats: int = 1  # how often each row is there, which is once for each trial

    @property
    def rows(self) -> int:
        """The number of distinct rows."""
        return math.ceil(len(self.y) / self.repeats)

    def where(self, mask: np.ndarray) -> "HeldOut":
        return HeldOut(self.y[mask], self.outputs[mask], self.weights[mask], self.repeats)


Scores = Callable[[HeldOut], np.ndarray]  # how badly a rule would have to stretch for each row
Scorer = Callable[[Sequence[HeldOut]], Scores]  # which may be fitted to the domains that it gets


def fit_threshold(domains: Sequence[HeldOut], positive: int, goal: Goal, level: float) -> Threshold:
    """Return the threshold at which the domains' mean sensitivity or specificity is `level`."""
    label, sign, what = {
        "sensitivity": (positive, -1, "positive row"),
        "specificity": (1 - positive, 1, "negative row"),
    }[goal]
    own = [part for domain in domains if len((part := domain.where(domain.y == label)).y)]
    scores = [sign * margins(part.outputs, positive) for part in own]
    share = _with_margin(level, own, f"A {goal}", what)
    limit = quantile(np.concatenate(scores), _shares(own), share) + ROUNDING
    return Threshold(positive=positive, log_odds=sign * limit, goal=goal, level=level)


def fit_sets(domains: Sequence[HeldOut], coverage: float) -> ClassSets:
    """Return the rule for the smallest sets that hold the true class with this probability."""

    def scores(domain: HeldOut) -> np.ndarray:
        return -log_odds(domain.outputs, np)[np.arange(len(domain.y)), domain.y]

    limit = _limit(domains, lambda known: scores, coverage)
    return ClassSets(coverage=coverage, log_odds=-limit - ROUNDING)


def fit_intervals(domains: Sequence[HeldOut], coverage: float) -> Intervals:
    """Return, for each target, the rule for intervals that hold it with this probability."""
    targets = range(domains[0].y.shape[1])
    bands = [_fit_band(domains, target, coverage) for target in targets]
    return Intervals(coverage=coverage, bands=tuple(bands))


def _fit_band(domains: Sequence[HeldOut], target: int, coverage: float) -> Band:
    """Find how the errors' size follows the prediction, and scale that shape to the coverage."""

    def errors(domain: HeldOut) -> np.ndarray:
        return domain.y[:, target] - domain.outputs[:, target]

    def shape(known: Sequence[HeldOut]) -> np.ndarray:
        predicted = np.concatenate([domain.outputs[:, target] for domain in known])
        count = min(sum(domain.rows for domain in known) // ROWS_PER_KNOT, MOST_KNOTS)
        return _shape(predicted, _joined(errors, known), _shares(known), count, coverage)

    def scorer(known: Sequence[HeldOut]) -> Scores:
        knots, *sides = shape(known)

        def scores(domain: HeldOut) -> np.ndarray:
            below, above = (np.interp(domain.outputs[:, target], knots, side) for side in sides)
            return np.maximum(-errors(domain) / below, errors(domain) / above)

        return scores

    factor, (knots, below, above) = _limit(domains, scorer, coverage), shape(domains)
    return Band(
        knots=knots.tolist(), below=(factor * below).tolist(), above=(factor * above).tolist()
    )


def _shape(
    predicted: np.ndarray, errors: np.ndarray, shares: np.ndarray, count: int, coverage: float
) -> np.ndarray:
    """Return up to `count` predictions, and the errors' low and high quantiles near each.

    The knots are evenly spread in rank, and a row counts towards the two between which it lies.
    """
    places = _share_up_to(predicted, shares, predicted) * max(count - 1, 0)
    floor, points = 1e-3 * np.abs(errors) @ shares + 1e-9, {}
    for place in range(max(count, 1)):
        near = shares * np.maximum(1 - np.abs(places - place), 0)
        if near.any():
            sides = [quantile(sign * errors, near, (1 + coverage) / 2) for sign in (-1, 1)]
            knot = float(np.float32(np.average(predicted, weights=near)))
            points[knot] = np.maximum(sides, max(LEAST_SIDE * max(sides), floor))
    return np.array([(knot, *points[knot]) for knot in sorted(points)]).T


def _limit(domains: Sequence[HeldOut], scorer: Scorer, coverage: float) -> float:
    """Return the score that this share of a new domain's rows is expected to stay within."""
    share = _with_margin(coverage, domains, "A coverage", "row")
    if len(domains) > 1:
        # Where one domain is unlike all the others, no share would do, so it has a ceiling.
        share = max(share, min(_share_for_others(domains, scorer, coverage), (1 + coverage) / 2))
    return quantile(_joined(scorer(domains), domains), _shares(domains), share)


def _share_for_others(domains: Sequence[HeldOut], scorer: Scorer, coverage: float) -> float:
    """Return the share of the known rows that a rule must cover, to reach `coverage` elsewhere.

    A rule covers less of a domain that it was not fitted to. So each domain is left out in turn,
    or a group of them if they are many, and its rows are ranked among those of the others.
    """
    ranks, left_out = [], list[HeldOut]()
    for fold in range(min(len(domains), MOST_FOLDS)):
        known = [domain for number, domain in enumerate(domains) if number % MOST_FOLDS != fold]
        scores, new = scorer(known), domains[fold::MOST_FOLDS]
        ranks.append(_share_up_to(_joined(scores, known), _shares(known), _joined(scores, new)))
        left_out += new
    return quantile(np.concatenate(ranks), _shares(left_out), coverage)


def _joined(scores: Scores, domains: Sequence[HeldOut]) -> np.ndarray:
    return np.concatenate([scores(domain) for domain in domains])


def _with_margin(level: float, domains: Sequence[HeldOut], goal: str, what: str) -> float:
    """Return the share of the known rows at which a further row has the probability `level`."""
    rows, needed = sum(domain.rows for domain in domains), math.ceil(level / (1 - level) - 1e-9)
    if rows < needed:
        raise UserError(
            f"{goal} of {level:g} needs at least {counted(needed, what)} of held-out domains, and "
            f"there are {rows:,}. Give it more rows, or ask for less."
        )
    return level * (rows + 1) / rows


def _shares(domains: Sequence[HeldOut]) -> np.ndarray:
    """Return the rows' weights, which add up to the same in each domain and to 1 in all."""
    return np.concatenate([d.weights / d.weights.sum() for d in domains]) / len(domains)


def quantile(values: np.ndarray, weights: np.ndarray, share: float) -> float:
    """Return the least of `values` at or below which lies this share of the weight."""
    order = np.argsort(values)
    reached = np.cumsum(weights[order]) / weights.sum()
    return float(values[order[np.searchsorted(reached, min(share, 1) - 1e-10)]])


def _share_up_to(values: np.ndarray, weights: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return the share of the weight that lies at or below each of `limits`."""
    order = np.argsort(values)
    reached = np.append(0, np.cumsum(weights[order])) / weights.sum()
    return reached[np.searchsorted(values[order], limits, side="right")]
