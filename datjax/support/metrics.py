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


# A margin is about two standard errors on 10,000 examples.
PER_CENT = Unit("%", 100, 1, 0.01)
NATS = Unit("nats", 1, 3, 0.01)
PLAIN = Unit("", 1, 3, 0.005)
OF_TARGET = Unit("", 1, None, 0.01)


class Metric(NamedTuple):
    """A way of scoring predictions, and all that is needed to compare and show its scores."""

    title: str  # as prose
    about: str
    compute: Callable[[np.ndarray, np.ndarray], float | None]  # of y and the outputs
    unit: Unit = PER_CENT
    lower_is_better: bool = False
    # The metric that shows whether a model has learned, if a trivial one does well on this one
    audited_by: str | None = None
    task: TaskName = "classification"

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


def score(metric: str, y: np.ndarray, logits: np.ndarray) -> float | None:
    """Compute a metric. Means are over the classes in `y`; with only one, a ranking is None."""
    return METRICS[metric].compute(y, logits)


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class Reliability(NamedTuple):
    """Totals for each bin of confidence, which is the probability of the predicted class."""

    rows: np.ndarray
    confidence: np.ndarray
    hits: np.ndarray


def reliability(y: np.ndarray, logits: np.ndarray) -> Reliability:
    """Sort predictions into bins of confidence, each of which includes its upper edge."""
    confidence = np.exp(log_probabilities(logits).max(axis=-1))
    bins = np.searchsorted(np.arange(1, BINS) / BINS, confidence)
    weights = None, confidence, logits.argmax(axis=-1) == y
    return Reliability(*(np.bincount(bins, each, BINS) for each in weights))


def _accuracy(y: np.ndarray, logits: np.ndarray) -> float:
    return int(np.count_nonzero(logits.argmax(axis=-1) == y)) / len(y)


def _by_class(y: np.ndarray, logits: np.ndarray) -> list[np.ndarray]:
    """Count the hits, the rows and the predictions of each class in `y`."""
    predicted, present = logits.argmax(axis=-1), np.unique(y)
    return [
        np.bincount(labels, minlength=logits.shape[-1])[present]
        for labels in (y[predicted == y], y, predicted)
    ]


def _balanced_accuracy(y: np.ndarray, logits: np.ndarray) -> float:
    hits, true, _ = _by_class(y, logits)
    return float(np.mean(hits / true))


def _macro_f1(y: np.ndarray, logits: np.ndarray) -> float:
    hits, true, predicted = _by_class(y, logits)
    return float(np.mean(2 * hits / (true + predicted)))


def _ranking(
    area: Callable[[np.ndarray, np.ndarray], float], y: np.ndarray, logits: np.ndarray
) -> float | None:
    """Return the mean `area` of each class against the rest. Of two classes, the second counts."""
    if len(present := np.unique(y)) < 2:
        return None
    ranks, positives = log_probabilities(logits), [1] if logits.shape[-1] == 2 else present
    return float(np.mean([area(*_above(y == label, ranks[:, label])) for label in positives]))


def _above(positive: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the positives and the negatives that reach each threshold, from the highest down."""
    _, level = np.unique(-ranks, return_inverse=True)
    return np.bincount(level, positive).cumsum(), np.bincount(level, ~positive).cumsum()


def _auroc(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    area = np.trapezoid(np.append(0, hits), np.append(0, false_alarms))
    return float(area / (hits[-1] * false_alarms[-1]))


def _average_precision(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    return float(np.diff(hits, prepend=0) @ (hits / (hits + false_alarms)) / hits[-1])


def log_loss(y: np.ndarray, logits: np.ndarray) -> float:
    return float(np.mean(-log_probabilities(logits)[np.arange(len(y)), y]))


def _brier(y: np.ndarray, logits: np.ndarray) -> float:
    """Return the Brier score, whose usual definition counts only one of two classes' errors."""
    errors = np.exp(log_probabilities(logits))
    errors[np.arange(len(y)), y] -= 1
    return float(np.square(errors).sum() / len(y) / (2 if logits.shape[-1] == 2 else 1))


def _calibration_error(y: np.ndarray, logits: np.ndarray) -> float:
    _, confidence, hits = reliability(y, logits)
    return float(np.abs(confidence - hits).sum() / len(y))


def by_subgroup(groups: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count each group's hits and rows. Its number is its subgroup's × classes + its class."""
    is_hit = logits.argmax(axis=-1) == groups % logits.shape[-1]
    return np.bincount(groups, is_hit), np.bincount(groups)


def _worst_group(groups: np.ndarray, logits: np.ndarray) -> float:
    hits, rows = by_subgroup(groups, logits)
    return float(np.min(hits[rows > 0] / rows[rows > 0]))


def _absolute_error(y: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.abs(predicted - y).mean())


def _root_squared_error(y: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.sqrt(np.square(predicted - y).mean(axis=0)).mean())


def _explained(y: np.ndarray, predicted: np.ndarray) -> float | None:
    if not np.ptp(y, axis=0).all():
        return None
    return float(np.mean(1 - np.square(predicted - y).mean(axis=0) / y.var(axis=0)))


def _correlation(y: np.ndarray, predicted: np.ndarray) -> float | None:
    if not (np.ptp(y, axis=0).all() and np.ptp(predicted, axis=0).all()):
        return None
    a, b = ((part - part.mean(axis=0)) / part.std(axis=0) for part in (y, predicted))
    return float(np.mean(a * b))


_of_quantities = partial(Metric, task="regression")  # of several targets, each is their mean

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
    ),
    "log-loss": Metric("log loss", "The cross-entropy", log_loss, NATS, lower_is_better=True),
    "brier": Metric(
        "Brier score", "The squared error of the probabilities", _brier, PLAIN, lower_is_better=True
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
    "rmse": _of_quantities(
        "RMSE", "The root of the mean squared error", _root_squared_error, OF_TARGET, True
    ),
    "r2": _of_quantities(
        "R²", "The share of a domain's variance that is explained", _explained, PLAIN
    ),
    "pearson": _of_quantities(
        "correlation", "Pearson's r of predictions and targets", _correlation, PLAIN, False, "rmse"
    ),
}


def chooses_by_loss(select_by_loss: bool | None, metric: str) -> bool:
    """Return whether `PROPER_LOSS` has a part in choosing. A regression's metric needs no help."""
    return bool(select_by_loss) and METRICS[metric].task == "classification"


def metrics_of(task: str) -> dict[str, Metric]:
    """Return the task's metrics that need only labels, and no subgroups."""
    return {name: m for name, m in METRICS.items() if m.task == task and name != WORST_GROUP}
