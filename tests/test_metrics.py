import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn import metrics

from datjax.support.metrics import score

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


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_scores_of_probabilities_agree_with_scikit_learns(classes):
    random = np.random.default_rng(classes)
    y, logits = random.integers(classes, size=200), 2 * random.normal(size=(200, classes))
    shares = softmax(logits, axis=-1)
    assert score("log-loss", y, logits) == pytest.approx(metrics.log_loss(y, shares))
    assert score("brier", y, logits) == pytest.approx(metrics.brier_score_loss(y, shares))


def test_the_calibration_error_weighs_each_bin_by_its_rows():
    """Three rows in (0.6, 0.7], one of them right, and two in (0.9, 1], both right."""
    second = np.array([0.62, 0.32, 0.65, 0.92, 0.04])
    logits = np.log(np.stack([1 - second, second], axis=1))
    expected = 3 / 5 * abs(0.65 - 1 / 3) + 2 / 5 * abs(0.94 - 1)
    assert score("ece", np.array([1, 1, 0, 1, 0]), logits) == pytest.approx(expected)


def test_a_certain_mistake_has_a_finite_loss():
    y, logits = np.array([0]), np.array([[-500, 500]], np.float32)
    assert [score(name, y, logits) for name in ("log-loss", "brier", "ece")] == [1000, 1, 1]
