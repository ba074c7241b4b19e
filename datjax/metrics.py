"""Scores of predictions, from 0 to 1."""

from typing import Literal

import numpy as np

Metric = Literal["accuracy", "balanced-accuracy", "macro-f1", "auroc", "average-precision"]


def record_key(env: int, split: str, metric: str = "accuracy") -> str:
    """Where a record holds the score of a domain's `in` or `out` split."""
    return f"env{env}_{split}_{'acc' if metric == 'accuracy' else metric.replace('-', '_')}"


def score(metric: str, y: np.ndarray, logits: np.ndarray) -> float | None:
    """Means are over the classes in `y`. With only one, a ranking has no score.

    These agree with scikit-learn's, whose checks of its inputs would outlast a small run's steps.
    """
    predicted, classes = logits.argmax(axis=-1), logits.shape[-1]
    if metric == "accuracy":
        return int(np.count_nonzero(predicted == y)) / len(y)
    present = np.unique(y)
    if metric in ("balanced-accuracy", "macro-f1"):
        hits, true, said = (
            np.bincount(labels, minlength=classes)[present]
            for labels in (y[predicted == y], y, predicted)
        )
        return float(np.mean(2 * hits / (true + said) if metric == "macro-f1" else hits / true))
    if len(present) < 2:
        return None
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    ranks = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    area = _auroc if metric == "auroc" else _average_precision
    positives = [1] if classes == 2 else present
    return float(np.mean([area(*_above(y == label, ranks[:, label])) for label in positives]))


def _above(positive: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positives and the negatives that reach each distinct threshold, from the highest down."""
    _, level = np.unique(-ranks, return_inverse=True)
    return np.bincount(level, positive).cumsum(), np.bincount(level, ~positive).cumsum()


def _auroc(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    area = np.trapezoid(np.append(0, hits), np.append(0, false_alarms))
    return float(area / (hits[-1] * false_alarms[-1]))


def _average_precision(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    return float(np.diff(hits, prepend=0) @ (hits / (hits + false_alarms)) / hits[-1])
