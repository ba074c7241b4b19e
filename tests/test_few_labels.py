"""Adapting with a few labels: the pure function, its optimiser, and what a threshold becomes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

from datjax.adaptation import Adaptation, from_labels
from datjax.algorithms.base import Task
from datjax.core.prior_widths import cross_validated_path
from datjax.data.decisions import Threshold
from datjax.inference.adapted_decisions import for_labels, for_own_risks
from datjax.inference.adapting import most_rows
from datjax.study.execution.learners.few_labels import divide
from tests.test_adaptation import OFFSET, accuracy, bayes, rows


def test_each_prior_gives_the_ridge_solution_and_each_row_is_predicted_without_its_fold():
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.normal(size=(21, 3))), np.float32(rng.normal(size=21))
    weights = np.float32(np.arange(21) != 2)
    deviations = np.float32([[0.1, 0.2, 0.3], [1, 1, 2]])

    @jax.jit
    def fit():
        return cross_validated_path(
            lambda w: (x @ w)[:, None], lambda z: (z[:, 0] - y) ** 2 / 2, deviations, weights
        )

    def ridge(kept, deviation):
        return np.linalg.solve(x[kept].T @ x[kept] + np.diag(deviation**-2), x[kept].T @ y[kept])

    counted = np.flatnonzero(weights)
    for deviation, parameters, held_out in zip(deviations, *fit(), strict=True):
        assert_allclose(parameters, ridge(counted, deviation), atol=5e-3)
        for fold in (counted[first::5] for first in range(5)):
            without = ridge(np.setdiff1d(counted, fold), deviation)
            assert_allclose(held_out[fold, 0], x[fold] @ without, atol=2e-2)


def with_features(x):
    return bayes(x), x


@jax.jit
def fitted(x, y, shift, weights):
    """One compiled fit for all the tests of classes. The last input may not move."""
    start = Adaptation(1.0, shift, 0.0, 0)
    options = {"start": start, "movable": np.arange(6) < 5, "weights": weights}
    return from_labels(with_features, x, y, **options)


def fit(x, y, shift=0 * OFFSET, count=40):
    return fitted(x[:40], y[:40], shift, np.float32(np.arange(40) < count))


@pytest.mark.slow
def test_labels_undo_an_offset_and_teach_what_no_offset_explains():
    x, y = rows(offset=1.5 * OFFSET)
    adapted, choice = fit(x, y)
    assert accuracy(bayes(x), y) < 0.75 < 0.95 < accuracy(adapted.apply(with_features, x), y)
    assert (adapted.gain[5], adapted.shift[5]) == (pytest.approx(1), 0)
    moved = x * adapted.gain + adapted.shift
    formula = adapted.slope * bayes(moved) + moved @ adapted.kernel + adapted.bias
    assert_allclose(adapted.apply(with_features, x), formula, atol=1e-4)

    x, y = rows()
    swapped = np.array([1, 0, 2, 3, 4, 5])[y]
    adapted, choice = fit(x, swapped)
    assert accuracy(adapted.apply(with_features, x), swapped) > 0.9 and choice.width > 1


@pytest.mark.slow
def test_labels_that_the_model_already_explains_change_little():
    x, y = rows(noise=1.5)
    true = softmax(bayes(x) / 9, axis=1)
    adapted, choice = fit(x / 9, y)
    assert choice.width < 0.5
    assert abs(softmax(adapted.apply(with_features, x / 9), axis=1) - true).mean() < 0.02


@pytest.mark.slow
def test_the_labels_decide_whether_a_start_from_unlabelled_rows_is_used():
    x, y = rows(offset=1.5 * OFFSET)
    for shift, is_used in [(-1.5 * OFFSET, True), (1.5 * OFFSET, False), (OFFSET * np.nan, False)]:
        adapted, choice = fit(x, y, shift, count=12)
        assert choice.used_start == is_used
        assert accuracy(adapted.apply(with_features, x), y) > (0.98 if is_used else 0.75)


@pytest.mark.slow
def test_padding_counts_for_nothing_and_one_label_does_no_harm():
    x, y = rows(offset=OFFSET)
    spoilt_x, spoilt_y = x.copy(), y.copy()
    spoilt_x[30:], spoilt_y[30:] = np.nan, -1
    jax.tree.map(assert_array_equal, fit(x, y, count=30), fit(spoilt_x, spoilt_y, count=30))
    after = fit(x, y, count=1)[0].apply(with_features, x)
    assert accuracy(after, y) > accuracy(bayes(x), y) - 0.02
    assert_array_equal(fit(x * np.nan, y)[0].apply(with_features, x), bayes(jnp.asarray(x)))


@pytest.mark.slow
def test_a_regression_learns_an_offset_and_a_slope_despite_a_wild_label(strict):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(300, 2)))
    true = np.float32([1.5, 1]) * x + np.float32([0, -2])
    y = np.float32(true + 0.1 * rng.normal(size=x.shape))[:30]
    y[0] = 20
    adapted, _ = jax.jit(functools.partial(from_labels, lambda x: x))(x[:30], y)
    assert adapted.kernel is None
    assert abs(np.asarray(adapted.apply(lambda x: x, x)) - true).mean() < 0.1


def test_labels_of_the_wrong_form_are_named():
    x, y = rows()
    with pytest.raises(ValueError, match=r"integer class for each row.*float32 of the shape"):
        from_labels(bayes, x, np.float32(y))
    with pytest.raises(ValueError, match="at least two"):
        from_labels(lambda x: x[:, :1], x, y)
    with pytest.raises(ValueError, match="classes from 0 to"):
        from_labels(bayes, x, y + 1)
    with pytest.raises(ValueError, match="one-hot"):
        from_labels(bayes, x, np.eye(y.max() + 1, dtype=np.float32)[y])
    with pytest.raises(ValueError, match="returns features too"):
        Adaptation(1.0, 0.0, np.zeros(6), 0, 1.0, np.eye(6)).apply(bayes, x)


@pytest.mark.parametrize("goal", ["sensitivity", "specificity"])
@pytest.mark.parametrize("positive", [0, 1])
def test_a_threshold_from_right_risks_meets_its_goal_without_labels(goal, positive):
    rng = np.random.default_rng(0)
    margins = rng.normal(-2, 1.5, 20_000)
    is_positive = rng.random(len(margins)) < expit(margins)
    logits = np.eye(2)[positive] * margins[:, None]
    old = Threshold(positive=positive, log_odds=0, goal=goal, level=0.9)
    flagged = for_own_risks(old, logits).predict(logits, np) == positive
    is_right = flagged == is_positive
    of_goal = is_positive if goal == "sensitivity" else ~is_positive
    assert is_right[of_goal].mean() == pytest.approx(0.9, abs=0.015)
    alike = np.zeros((5, 2))
    all_flagged = (for_own_risks(old, alike).predict(alike, np) == positive).all()
    assert all_flagged == (goal == "sensitivity")


def test_a_handful_of_labels_does_not_replace_a_threshold():
    old = Threshold(positive=1, log_odds=-2, goal="sensitivity", level=0.8)
    before = np.eye(2)[1] * np.array([[-5.0], [-4], [-3]])
    new, notes = for_labels(old, before, before - [0, 0.25], np.zeros(3, int), None)
    assert new.log_odds == -2.25 and "too few positive" in notes[0]

    # Beside many unlabelled rows, one positive label that the model misses has little say.
    risks = np.append(1e-4, np.linspace(0.01, 0.2, 2000))
    logits = np.eye(2)[1] * np.log(risks / (1 - risks))[:, None]
    new, notes = for_labels(old, logits, logits, np.ones(1, int), None)
    assert 0.8 < risks[risks >= new.probability].sum() / risks.sum() < 0.9 and not notes


def test_large_rows_and_many_classes_shrink_the_sample():
    def most(shape, classes, **fields):
        task = Task(None, shape, classes, num_domains=2, domain_size=0, **fields)
        return [most_rows(task, classes, are_labelled) for are_labelled in (False, True)]

    assert most((1000,), 20) == [4096, 4096]
    # A gradient was measured at 1.5 MB for each such signal, and a label at 0.6 MB for each row.
    unlabelled, labelled = most((1000, 12), 5, by_channel=True)
    assert 1e9 < 1.5e6 * unlabelled < 2.2e9 and 1e9 < 6 * 1.5e6 * labelled < 2.2e9
    assert 1e9 < 0.6e6 * most((100,), 1000)[1] < 2.2e9


def test_no_scored_row_shares_a_group_or_its_content_with_a_labelled_one():
    order = np.random.default_rng(0).permutation(200)
    patients, contents = np.arange(200) // 10, np.arange(200) % 150
    labelled, scored = divide(order, 30, [patients, contents])
    assert len(labelled) == 30 and 1 < len(set(patients[labelled])) <= 10
    assert set(scored) == {
        row
        for row in order
        if patients[row] not in patients[labelled] and contents[row] not in contents[labelled]
    }
    assert len(scored) > 50


def test_at_most_half_of_a_domain_is_labelled():
    order = np.arange(41)[::-1]
    for wanted, count in [(5, 5), (30, 20)]:
        labelled, scored = divide(order, wanted, [])
        assert (list(labelled), list(scored)) == (list(order[:count]), list(order[count:]))
    assert not len(divide(order, 5, [np.zeros(41, int)])[0])
