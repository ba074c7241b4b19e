import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn import metrics

from datjax.metrics import score

Y = np.array([0, 0, 0, 1, 1])
# Ranked from the most positive: 1, 0, 1, 0, 0. Predicted: 0, 0, 1, 0, 1.
LOGITS = np.stack([np.zeros(5), [-3, -2, 1, -1, 2]], axis=1)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("accuracy", 3 / 5),
        ("balanced-accuracy", (2 / 3 + 1 / 2) / 2),
        ("macro-f1", (2 / 3 + 1 / 2) / 2),
        ("auroc", 5 / 6),
        ("average-precision", (1 + 2 / 3) / 2),
    ],
)
def test_binary_scores(metric, expected):
    assert score(metric, Y, LOGITS) == pytest.approx(expected)


def test_means_leave_out_a_class_that_the_domain_lacks():
    y, logits = np.array([0, 0, 2, 2]), np.eye(3)[[0, 1, 2, 2]]
    assert score("balanced-accuracy", y, logits) == pytest.approx((1 / 2 + 1) / 2)
    assert score("macro-f1", y, logits) == pytest.approx((2 / 3 + 1) / 2)
    assert score("auroc", y, logits) == pytest.approx((3 / 4 + 1) / 2)


def test_one_class_cannot_be_ranked():
    assert score("auroc", Y[:3], LOGITS[:3]) is None


@pytest.mark.parametrize("seed", range(6))
def test_scores_agree_with_scikit_learns_even_with_ties(seed):
    random, classes = np.random.default_rng(seed), 2 + seed % 3
    y, logits = random.integers(classes, size=60), random.integers(3, size=(60, classes)) / 1.0
    predicted, ranks = logits.argmax(-1), log_softmax(logits, axis=-1)
    positives = [1] if classes == 2 else range(classes)
    expected = {
        "balanced-accuracy": metrics.balanced_accuracy_score(y, predicted),
        "macro-f1": metrics.f1_score(y, predicted, average="macro"),
        "auroc": np.mean([metrics.roc_auc_score(y == k, ranks[:, k]) for k in positives]),
        "average-precision": np.mean(
            [metrics.average_precision_score(y == k, ranks[:, k]) for k in positives]
        ),
    }
    assert {name: score(name, y, logits) for name in expected} == pytest.approx(expected)
