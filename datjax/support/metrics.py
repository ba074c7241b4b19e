"""Scores of predictions. A metric is one record, which selection and every report follow.

The values agree with scikit-learn's, whose checks of its inputs would outlast a small run's steps.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

BINS = 10  # of confidence, all of one width
# It chooses checkpoints. Unlike the log loss it is bounded, so a few wrong labels cannot sway it.
PROPER_LOSS = "brier"
WORST_GROUP = "worst-group"  # its y also tells the subgroups: see `by_subgroup`
# The default for several targets. A plain mean of errors would follow the one with the largest
# unit, and R² is undefined on a single row, or wherever one target is constant.
OF_SEVERAL_TARGETS = "geometric-mae"

RowWeights = np.ndarray | None  # of the rows, which count alike without any
TaskName = Literal["classification", "regression"]
# The metrics that each task's records always hold. The first is its default.
RECORDED: dict[TaskName, tuple[str, ...]] = {
    "classification": ("accuracy",),
    "regression": ("mae", "rmse", "r2", "pearson"),
}


class Unit(NamedTuple):
    """How reports show a score: times `scale`, whereas records hold it as it is computed."""

    name: str
    scale: float
    decimals: int | None  # None in the user's own unit, which has three digits and relative margins
    margin: float  # scores closer than this are not told apart

    def text(self, shown: float, sign: str = "") -> str:
        """Format a score that is already scaled. `sign` is as in a format, such as "+"."""
        size = math.floor(math.log10(abs(shown))) if 0 < abs(shown) < math.inf else 2
        return f"{shown:{sign}.{max(0, 2 - size) if self.decimals is None else self.decimals}f}"

    def margin_at(self, score: float) -> float:
        """Return the margin around this score, which is relative in the user's own unit."""
        return self.margin * (abs(score) if self.decimals is None else 1)


MARGINS_ROWS = 10_000  # a margin is about two standard errors on so many examples
PER_CENT = Unit("%", 100, 1, 0.01)
NATS = Unit("nats", 1, 3, 0.01)
PLAIN = Unit("", 1, 3, 0.005)
OF_TARGET = Unit("", 1, None, 0.01)


class Metric(NamedTuple):
    """A way of scoring predictions, and all that is needed to compare and show its scores."""

    title: str  # as prose
    about: str
    compute: Callable[[np.ndarray, np.ndarray, RowWeights], float | None]  # of y and the outputs
    unit: Unit = PER_CENT
    lower_is_better: bool = False
    # The metric that shows whether a model has learned, if a trivial one does well on this one
    audited_by: str | None = None
    task: TaskName = "classification"
    of_positive: bool = False  # whether, of two classes, it depends on which is the positive one
    bounds: tuple[float, float] = (0, 1)  # of its scores, as records hold them

    @property
    def heading(self) -> str:
        remarks = [self.unit.name] if self.unit.name else []
        if self.lower_is_better:
            remarks.append("lower is better")
        return f"{self.title} ({', '.join(remarks)})" if remarks else self.title

    def merit(self, score: float) -> float:
        """Return the score with the sign that makes more better."""
        return -score if self.lower_is_better else score

    def best(self, scores: Iterable[float | None]) -> float | None:
        return max((score for score in scores if score is not None), key=self.merit, default=None)

    def shown(self, score: float | None) -> float | None:
        return None if score is None else self.unit.scale * score

    def phrase(self, score: float) -> str:
        """Format a score for a sentence, as `81.3%` or `0.412 nats`."""
        gap = " " if self.unit.name.isalpha() else ""
        return self.unit.text(self.unit.scale * score) + gap + self.unit.name


def record_key(env: int, split: str, metric: str = "accuracy") -> str:
    """Return the key under which a record holds the score of a domain's `in` or `out` split."""
    return f"env{env}_{split}_{'acc' if metric == 'accuracy' else metric.replace('-', '_')}"


def score(
    metric: str, y: np.ndarray, logits: np.ndarray, weights: RowWeights = None, positive: int = 1
) -> float | None:
    """Compute a metric. Means are over the classes in `y`; with only one, a ranking is None.

    Of two classes, `positive` is the number of the one that is looked for.
    """
    if METRICS[metric].of_positive and logits.shape[-1] == 2 and positive == 0:
        y, logits = 1 - y, logits[:, ::-1]
    return METRICS[metric].compute(y, logits, weights)


def binomial_error(share: float, rows: int) -> float:
    """Return the standard error of a share of so many independent rows."""
    return math.sqrt(share * (1 - share) / rows)


def weights_of(weights: RowWeights, rows: np.ndarray) -> RowWeights:
    """Return the weights of these rows, if there are any weights."""
    return None if weights is None else weights[rows]


def weights_or_ones(weights: RowWeights, rows: int) -> np.ndarray:
    """Return the weights, or if there are none, a weight of 1 for each of so many rows."""
    return np.ones(rows) if weights is None else weights


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class Reliability(NamedTuple):
    """Totals for each bin of confidence, which is the probability of the predicted class."""

    rows: np.ndarray
    confidence: np.ndarray
    hits: np.ndarray


def reliability(y: np.ndarray, logits: np.ndarray, weights: RowWeights = None) -> Reliability:
    """Sort predictions into bins of confidence, each of which includes its upper edge."""
    confidence = np.exp(log_probabilities(logits).max(axis=-1))
    bins = np.searchsorted(np.arange(1, BINS) / BINS, confidence)
    totalled = weights, _times(confidence, weights), _times(logits.argmax(axis=-1) == y, weights)
    return Reliability(*(np.bincount(bins, each, BINS) for each in totalled))


def _times(values: np.ndarray, weights: RowWeights) -> np.ndarray:
    return values if weights is None else values * weights


def _accuracy(y: np.ndarray, logits: np.ndarray, weights: RowWeights) -> float:
    return float(np.average(logits.argmax(axis=-1) == y, weights=weights))


def _by_class(y: np.ndarray, logits: np.ndarray, weights: RowWeights) -> list[np.ndarray]:
    """Count the hits, the rows and the predictions of each class in `y`."""
    predicted, present = logits.argmax(axis=-1), np.unique(y)
    counted = (y, _times(predicted == y, weights)), (y, weights), (predicted, weights)
    return [np.bincount(labels, each, logits.shape[-1])[present] for labels, each in counted]


def _balanced_accuracy(y: np.ndarray, logits: np.ndarray, weights: RowWeights) -> float:
    hits, true, _ = _by_class(y, logits, weights)
    return float(np.mean(hits / true))


def _macro_f1(y: np.ndarray, logits: np.ndarray, weights: RowWeights) -> float:
    hits, true, predicted = _by_class(y, logits, weights)
    return float(np.mean(2 * hits / (true + predicted)))


def _ranking(
    area: Callable[[np.ndarray, np.ndarray], float],
    y: np.ndarray,
    logits: np.ndarray,
    weights: RowWeights,
) -> float | None:
    """Return the mean `area` of each class against the rest. Of two classes, the second counts."""
    if len(present := np.unique(y)) < 2:
        return None
    ranks, positives = log_probabilities(logits), [1] if logits.shape[-1] == 2 else present
    curves = (counts_above(y == label, ranks[:, label], weights) for label in positives)
    return float(np.mean([area(*curve) for curve in curves]))


def counts_above(
    positive: np.ndarray, ranks: np.ndarray, weights: RowWeights
) -> tuple[np.ndarray, np.ndarray]:
    """Count the positives and the negatives that reach each threshold, from the highest down."""
    _, level = np.unique(-ranks, return_inverse=True)
    hits, false_alarms = (np.bincount(level, _times(own, weights)) for own in (positive, ~positive))
    return hits.cumsum(), false_alarms.cumsum()


def _auroc(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    area = np.trapezoid(np.append(0, hits), np.append(0, false_alarms))
    return float(area / (hits[-1] * false_alarms[-1]))


def _average_precision(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    return float(np.diff(hits, prepend=0) @ (hits / (hits + false_alarms)) / hits[-1])


def log_loss(y: np.ndarray, logits: np.ndarray, weights: RowWeights = None) -> float:
    return float(np.average(-log_probabilities(logits)[np.arange(len(y)), y], weights=weights))


def _brier(y: np.ndarray, logits: np.ndarray, weights: RowWeights) -> float:
    """Return the Brier score, whose usual definition counts only one of two classes' errors."""
    errors = np.exp(log_probabilities(logits))
    errors[np.arange(len(y)), y] -= 1
    mean = np.average(np.square(errors).sum(axis=-1), weights=weights)
    return float(mean / (2 if logits.shape[-1] == 2 else 1))


def _calibration_error(y: np.ndarray, logits: np.ndarray, weights: RowWeights) -> float:
    rows, confidence, hits = reliability(y, logits, weights)
    return float(np.abs(confidence - hits).sum() / rows.sum())


def by_subgroup(
    groups: np.ndarray, logits: np.ndarray, weights: RowWeights = None
) -> tuple[np.ndarray, np.ndarray]:
    """Count each group's hits and rows. Its number is its subgroup's × classes + its class."""
    is_hit = logits.argmax(axis=-1) == groups % logits.shape[-1]
    return np.bincount(groups, _times(is_hit, weights)), np.bincount(groups, weights)


def _worst_group(groups: np.ndarray, logits: np.ndarray, weights: RowWeights) -> float:
    hits, rows = by_subgroup(groups, logits, weights)
    return float(np.min(hits[rows > 0] / rows[rows > 0]))


def _absolute_error(y: np.ndarray, predicted: np.ndarray, weights: RowWeights) -> float:
    return float(np.average(np.abs(predicted - y), 0, weights).mean())


def _geometric_error(y: np.ndarray, predicted: np.ndarray, weights: RowWeights) -> float:
    errors = np.average(np.abs(predicted - y), 0, weights)
    # One target without any error must not hide the others.
    return float(np.exp(np.log(np.maximum(errors, np.finfo(np.float32).tiny)).mean()))


def _root_squared_error(y: np.ndarray, predicted: np.ndarray, weights: RowWeights) -> float:
    return float(np.sqrt(_mean_square(predicted - y, weights)).mean())


def _explained(y: np.ndarray, predicted: np.ndarray, weights: RowWeights) -> float | None:
    if not np.ptp(y, axis=0).all():
        return None
    variance = _mean_square(_centred(y, weights), weights)
    return float(np.mean(1 - _mean_square(predicted - y, weights) / variance))


def _correlation(y: np.ndarray, predicted: np.ndarray, weights: RowWeights) -> float | None:
    if not (np.ptp(y, axis=0).all() and np.ptp(predicted, axis=0).all()):
        return None
    a, b = _centred(y, weights), _centred(predicted, weights)
    spreads = np.sqrt(_mean_square(a, weights)) * np.sqrt(_mean_square(b, weights))
    return float(np.mean(np.average(a * b, 0, weights) / spreads))


def _centred(values: np.ndarray, weights: RowWeights) -> np.ndarray:
    return values - np.average(values, 0, weights)


def _mean_square(values: np.ndarray, weights: RowWeights) -> np.ndarray:
    return np.average(np.square(values), 0, weights)


# Of several targets, each is a mean over them.
_of_quantities = partial(Metric, task="regression", bounds=(0, math.inf))

METRICS = {
    "accuracy": Metric("accuracy", "The share of right predictions", _accuracy),
    "balanced-accuracy": Metric(
        "balanced accuracy", "The mean of the classes' accuracies", _balanced_accuracy
    ),
    "macro-f1": Metric("macro F1", "The mean of the classes' F1 scores", _macro_f1),
    "auroc": Metric("AUROC", "The area under the ROC curve", partial(_ranking, _auroc)),
    "average-precision": Metric(
        "average precision",
        "The area under the precision-recall curve",
        partial(_ranking, _average_precision),
        of_positive=True,
    ),
    "log-loss": Metric(
        "log loss", "The cross-entropy", log_loss, NATS, lower_is_better=True, bounds=(0, math.inf)
    ),
    "brier": Metric(
        "Brier score",
        "The squared error of the probabilities",
        _brier,
        PLAIN,
        lower_is_better=True,
        bounds=(0, 2),
    ),
    "ece": Metric(
        "ECE",
        "The expected calibration error: how far confidence is from accuracy",
        _calibration_error,
        lower_is_better=True,
        audited_by="accuracy",
    ),
    WORST_GROUP: Metric(
        "worst-group accuracy",
        "The lowest accuracy of any class within a value of --subgroup",
        _worst_group,
    ),
    "mae": _of_quantities("MAE", "The mean absolute error", _absolute_error, OF_TARGET, True),
    OF_SEVERAL_TARGETS: _of_quantities(
        "geometric MAE",
        "The geometric mean of several targets' MAEs, in which no unit outweighs another",
        _geometric_error,
        OF_TARGET,
        True,
    ),
    "rmse": _of_quantities(
        "RMSE", "The root of the mean squared error", _root_squared_error, OF_TARGET, True
    ),
    "r2": _of_quantities(
        "R²",
        "The share of a domain's variance that is explained",
        _explained,
        PLAIN,
        bounds=(-math.inf, 1),
    ),
    "pearson": _of_quantities(
        "correlation",
        "Pearson's r of predictions and targets",
        _correlation,
        PLAIN,
        False,
        "rmse",
        bounds=(-1, 1),
    ),
}
# These count a rare class as much as a common one.
FAVOUR_RARE_CLASSES = "balanced-accuracy", "macro-f1", WORST_GROUP


def chooses_by_loss(select_by_loss: bool | None, metric: str) -> bool:
    """Return whether `PROPER_LOSS` has a part in choosing. A regression's metric needs no help."""
    return bool(select_by_loss) and METRICS[metric].task == "classification"


def metrics_of(task: str) -> dict[str, Metric]:
    """Return the task's metrics that suit any labels: they need no subgroups or second target."""
    special = WORST_GROUP, OF_SEVERAL_TARGETS
    return {name: m for name, m in METRICS.items() if m.task == task and name not in special}
