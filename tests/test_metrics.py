import numpy as np
import pytest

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
