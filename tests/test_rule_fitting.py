"""Thresholds, sets, intervals and temperatures, as pure functions of held-out predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, softmax
from sklearn.metrics import log_loss, recall_score

from datjax import UserError
from datjax.data.decisions import Band, ClassSets, Decisions, Intervals, Threshold, log_odds
from datjax.inference.adapted_decisions import for_own_risks
from datjax.inference.rule_fitting import HeldOut, fit_intervals, fit_sets, fit_threshold
from datjax.inference.temperature import RECORDED_EXPONENTS, fit_temperature, loss_curve
from datjax.study.execution.domain_facts import jackknife_error


def held_out(y, outputs):
    return HeldOut(y, outputs, np.ones(len(y)))


def classes(seed, rows, count=2, factor=1.0, shift=0.0):
    """Labels that follow their logits, which are then multiplied and moved."""
    random = np.random.default_rng(seed)
    logits = 2 * random.normal(size=(rows, count))
    y = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    return held_out(y, factor * logits + shift * np.arange(count))


def amounts(seed, rows, noise=0.3):
    """Errors that are skewed, and grow with the prediction."""
    random = np.random.default_rng(seed)
    predicted = random.lognormal(0, 0.7, (rows, 1))
    return held_out(predicted * random.lognormal(0, noise, (rows, 1)), predicted)


def covered(intervals, domain):
    low, high = intervals.ends(domain.outputs, np)
    return ((low <= domain.y) & (domain.y <= high))[:, 0]


def best_temperature(*domains):
    """The mode of the posterior, whose prior is log T ~ N(0, 0.5²)."""
    rows = len(domains) ** 2 / sum(1 / len(y) for y, _ in domains)

    def cost(log_t):
        losses = [log_loss(y, softmax(np.float64(z) / np.exp(log_t), -1)) for y, z in domains]
        return rows * np.mean(losses) + 2 * log_t**2

    return np.exp(minimize_scalar(cost, bounds=(-4, 4), method="bounded").x)


def temperature(*domains):
    return fit_temperature({str(i): loss_curve(domain) for i, domain in enumerate(domains)})


@pytest.mark.parametrize("true", [0.1, 1, 11])
def test_many_rows_give_the_temperature_that_made_them(true):
    domains = [classes(0, 3000, 3, 0.9 * true), classes(1, 1000, 3, 1.1 * true)]
    fitted = temperature(*domains)
    assert fitted == pytest.approx(best_temperature(*(d[:2] for d in domains)), rel=0.01)
    assert fitted == pytest.approx(true, rel=0.1)


def test_the_few_cases_of_a_rare_outcome_all_count_towards_the_temperature():
    random = np.random.default_rng(0)
    logits = np.eye(2)[1] * random.normal(-9, 1.7, (100_000, 1))
    y = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    weights = random.uniform(0.5, 1.5, len(y))
    curve = loss_curve(HeldOut(y, logits, weights), np.array([-1.0, 0, 1]))
    signed = np.where(y, -1, 1) * logits[:, 1]
    exact = [np.average(np.logaddexp(0, signed / t), weights=weights) for t in (0.5, 1, 2)]
    assert y.sum() < 100 and curve.losses == pytest.approx(exact, rel=0.005)
    assert temperature(held_out(y, logits)) == pytest.approx(1, abs=0.03)


def test_thirty_rows_at_chance_do_not_flatten_every_risk():
    logits = classes(0, 30).outputs
    coins = [np.random.default_rng(seed).integers(2, size=30) for seed in range(10)]
    fitted = [temperature(held_out(y, logits)) for y in coins]
    assert min(fitted) > 1 and max(fitted) < 6


def test_a_few_rows_without_a_mistake_change_little():
    assert temperature(held_out(np.arange(3), 9 * np.eye(3))) == pytest.approx(1, abs=0.01)


def test_recorded_losses_say_when_they_do_not_reach_low_enough(caplog):
    curve = loss_curve(classes(0, 3000, factor=0.1), RECORDED_EXPONENTS)
    assert fit_temperature({"a": curve}) == 0.25
    assert "may need a temperature below 0.25" in caplog.text


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("goal", ["sensitivity", "specificity"])
def test_a_threshold_weighs_a_small_domain_like_a_large_one(goal, positive):
    domains = [classes(0, 8000, shift=1.5), classes(1, 400, shift=-1.5)]
    rule = fit_threshold(domains, positive, goal, 0.9)
    label = positive if goal == "sensitivity" else 1 - positive
    shares = []
    for y, logits, *_ in domains:
        flagged = softmax(logits, 1)[:, positive] >= rule.probability
        assert (flagged == (rule.predict(logits, np) == positive)).all()
        shares.append(np.mean((flagged == (y == positive))[y == label]))
    assert 0.9 <= np.mean(shares) < 0.905 and np.ptp(shares) > 0.1


def test_one_domain_gives_the_order_statistic_of_split_conformal_prediction():
    domain = classes(0, 49, 4)
    of_truth = softmax(domain.outputs, 1)[np.arange(49), domain.y]
    least = np.sort(of_truth)[::-1][44]  # ⌈0.9 × 50⌉ = 45
    members = fit_sets([domain], 0.9).members(domain.outputs, np)
    assert (members == (softmax(domain.outputs, 1) >= least)).all()


def test_weights_count_within_a_domain():
    y, logits, *_ = classes(0, 2000)
    weights = np.where(logits[:, 0] > 0, 5, 1)
    flagged = fit_threshold([HeldOut(y, logits, weights)], 1, "sensitivity", 0.8).predict(
        logits, np
    )
    assert recall_score(y, flagged, sample_weight=weights) == pytest.approx(0.8, abs=0.005)
    assert recall_score(y, flagged) > 0.85


@pytest.mark.parametrize(("goal", "label"), [("sensitivity", 1), ("specificity", 0)])
def test_labels_and_risks_have_an_equal_say_in_an_adapted_threshold(goal, label):
    y, timid, *_ = classes(0, 20_000, factor=0.3)
    old = fit_threshold([held_out(y, timid)], 1, goal, 0.9)
    is_caught = for_own_risks(old, timid, y[:5000]).predict(timid, np) == label
    by_risk = np.average(is_caught, weights=softmax(timid, 1)[:, label])
    by_label = is_caught[y == label].mean()
    assert (by_risk + by_label) / 2 == pytest.approx(0.9, abs=0.005) and by_label > by_risk + 0.05


def test_too_few_rows_are_refused_however_many_trials_repeat_them():
    y, logits = np.ones(8, int), classes(0, 8).outputs
    thrice = HeldOut(np.tile(y, 3), np.tile(logits, (3, 1)), np.ones(24), repeats=3)
    with pytest.raises(UserError, match=r"needs at least 9 positive rows.*there are 8"):
        fit_threshold([thrice], 1, "sensitivity", 0.9)
    with pytest.raises(UserError, match=r"at least 9 negative rows.*there are 0"):
        fit_threshold([thrice], 1, "specificity", 0.9)
    with pytest.raises(UserError, match=r"A coverage of 0\.9 needs at least 9 rows"):
        fit_intervals([amounts(0, 8)], 0.9)


def test_intervals_cover_each_quarter_of_new_predictions():
    intervals, new = fit_intervals([amounts(i, 1500) for i in range(3)], 0.9), amounts(9, 20_000)
    quarters = np.array_split(covered(intervals, new)[np.argsort(new.outputs[:, 0])], 4)
    assert_allclose([quarter.mean() for quarter in quarters], 0.9, atol=0.03)
    low, high = intervals.ends(np.array([[0.5], [2.0]]), np)
    assert 3 < (high - low)[1, 0] / (high - low)[0, 0] < 5 and low.min() > 0


def test_intervals_weigh_a_small_domain_like_a_large_one():
    domains = [amounts(0, 10_000, noise=0.1), amounts(1, 500, noise=0.5)]
    easy, hard = (covered(fit_intervals(domains, 0.9), domain).mean() for domain in domains)
    assert easy > 0.99 and hard >= 0.8


def test_few_unlike_domains_give_the_coverage_in_a_further_one():
    random, shares = np.random.default_rng(0), []
    for seed in range(0, 400, 4):
        *known, new = (amounts(seed + i, 200, 0.3 * random.lognormal(0, 0.4)) for i in range(4))
        shares.append(covered(fit_intervals(known, 0.9), new).mean())
    assert 0.87 < np.mean(shares) < 0.94  # and 0.85 if the known domains are covered just enough


def test_constant_predictions_and_exact_ones_get_intervals_too():
    y = np.random.default_rng(0).normal(size=(600, 2))
    domain = held_out(y, np.stack([np.zeros(600), y[:, 1]], axis=1))
    low, high = fit_intervals([domain], 0.9).ends(domain.outputs, np)
    width = np.ptp(np.quantile(y[:, 0], [0.05, 0.95]))
    assert_allclose(high - low, np.tile([width, 0], (600, 1)), atol=0.1)


def test_log_odds_keep_very_confident_rows_apart_in_float32():
    logits = np.array([[30, 0, -1], [40, 0, -1], [1, 1, 0]], np.float32)
    others = np.where(np.eye(3, dtype=bool), -np.inf, np.float64(logits)[:, None, :])
    assert_allclose(log_odds(logits, np), logits - logsumexp(others, axis=2), rtol=1e-5)


def test_the_rules_give_the_same_under_jit():
    outputs = np.random.default_rng(0).normal(0, 2, (50, 2)).astype(np.float32)
    band = Band(knots=(-1, 0, 2), below=(1, 2, 1), above=(0.5, 1, 3))
    decisions = Decisions(
        threshold=Threshold(positive=0, log_odds=1, goal="sensitivity", level=0.9),
        sets=ClassSets(coverage=0.9, log_odds=-1),
        intervals=Intervals(coverage=0.9, bands=(band, band)),
    )
    decided = jax.jit(lambda x: decisions.apply(x, jnp))(outputs)
    assert (decided["label"] == (outputs[:, 0] - outputs[:, 1] < 1)).all()
    assert (decided["set"] == (softmax(outputs, 1) >= 1 / (1 + np.e))).all()
    assert_allclose(decided["low"], outputs - np.interp(outputs, band.knots, band.below), atol=1e-5)
    assert_allclose(
        decided["high"], outputs + np.interp(outputs, band.knots, band.above), atol=1e-5
    )


def test_the_jackknife_counts_groups_and_not_their_rows():
    values = np.random.default_rng(0).normal(size=60)
    expected = pytest.approx(values.std(ddof=1) / np.sqrt(60))
    assert jackknife_error(lambda rows: values[rows].mean(), np.arange(60)) == expected
    groups = np.repeat(np.arange(60), 5)
    assert jackknife_error(lambda rows: values[groups[rows]].mean(), groups) == expected
    assert jackknife_error(lambda rows: 0.0, np.zeros(9)) is None
    many = np.random.default_rng(0).normal(size=90_000)
    error = jackknife_error(lambda rows: many[rows].mean(), np.arange(90_000))
    assert error == pytest.approx(1 / 300, rel=0.3)
