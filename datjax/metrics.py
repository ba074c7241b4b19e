"""Scores of predictions, from 0 to 1."""

from typing import Literal

import numpy as np

Metric = Literal["accuracy", "balanced-accuracy", "macro-f1", "auroc", "average-precision"]


def record_key(env: int, split: str, metric: str = "accuracy") -> str:
    """Where a record holds the score of a domain's `in` or `out` split."""
    return f"env{env}_{split}_{'acc' if metric == 'accuracy' else metric.replace('-', '_')}"


def score(metric: str, y: np.ndarray, logits: np.ndarray) -> float | None:
    """Means are over the classes in `y`. With only one, a ranking has no score."""
    predicted, present = logits.argmax(axis=-1), np.unique(y)
    if metric == "accuracy":
        return float(np.mean(predicted == y))

    from scipy.special import log_softmax
    from sklearn import metrics

    if metric in ("balanced-accuracy", "macro-f1"):
        measure = metrics.f1_score if metric == "macro-f1" else metrics.recall_score
        return float(measure(y, predicted, labels=present, average="macro", zero_division=0))
    if len(present) < 2:
        return None
    measure = metrics.roc_auc_score if metric == "auroc" else metrics.average_precision_score
    ranks = log_softmax(logits.astype(np.float64), axis=-1)
    positives = [1] if logits.shape[-1] == 2 else present
    return float(np.mean([measure(y == label, ranks[:, label]) for label in positives]))
