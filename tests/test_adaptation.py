import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.special import rel_entr, softmax
from scipy.stats import entropy

from datjax import adaptation
from datjax.adaptation import centre, infomax, prior

CLASSES = 6
MEANS = np.float32(3 * np.eye(CLASSES) - 0.5)
EQUAL = np.full(CLASSES, 1 / CLASSES)
OFFSET = np.float32([1.6, -1.6, 0, 0, 0, 0])


def bayes(x):
    """The true logits of classes that are normal around MEANS, with a deviation of 0.5."""
    return 4 * x @ MEANS.T


def rows(shares=EQUAL, count=300, offset=0.0, noise=0.5):
    rng = np.random.default_rng(0)
    y = rng.choice(CLASSES, count, p=shares)
    return np.float32(MEANS[y] + noise * rng.normal(size=(count, CLASSES)) + offset), y


def accuracy(logits, y):
    return np.mean(np.argmax(logits, axis=1) == y)


@pytest.mark.parametrize("method", [infomax, centre])
def test_an_offset_is_undone(method, strict):
    x, y = rows(offset=OFFSET)
    with_features = jax.jit(lambda x, shares: method(lambda rows: (bayes(rows), rows), x, shares))
    found = with_features(x, np.float32(EQUAL))
    assert found.declined is None
    assert accuracy(bayes(x), y) < 0.92
    assert accuracy(found.apply(bayes, x), y) > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("method", [infomax, centre, prior])
def test_nan_is_ignored_in_padding_and_elsewhere_makes_it_decline(method):
    x = rows([0.75] + [0.05] * 5)[0] if method is prior else rows(offset=OFFSET)[0]
    padded = np.vstack([x, np.full((1, CLASSES), np.nan, np.float32)])
    found = method(bayes, padded, EQUAL, weights=np.arange(301) < 300)
    assert found.declined is None
    assert_allclose(found.apply(bayes, x), method(bayes, x, EQUAL).apply(bayes, x), atol=1e-3)
    assert_array_equal(method(bayes, padded, EQUAL).apply(bayes, x), bayes(jnp.asarray(x)))


@pytest.mark.slow
def test_infomax_descends_on_its_formula(x64):
    """Adam's first step is its rate against the gradient's sign."""
    x, shares = np.float64(rows(offset=OFFSET)[0]) / 4, np.arange(1.0, 7) / 21

    def loss(delta):
        p = softmax(bayes(x * np.exp(delta[0]) + delta[1]), axis=1)
        return entropy(p, axis=1).mean() + rel_entr(p.mean(axis=0), shares).sum()

    nudges = 1e-6 * np.eye(12).reshape(12, 2, 6)
    signs = np.sign([loss(nudge) - loss(-nudge) for nudge in nudges]).reshape(2, 6)
    found = infomax(bayes, x, shares, steps=1, lr=0.1, guard=False)
    assert len(set(signs[1])) == 2
    assert_allclose([np.log(found.gain), found.shift], -0.1 * signs, rtol=1e-4)


@pytest.mark.slow
def test_centre_standardises_all_but_constants_and_what_may_not_move():
    x = 2 * rows(offset=OFFSET)[0]
    x[:, 4] = 3
    moved = centre(bayes, x, EQUAL, movable=np.arange(6) < 5, guard=False).move(x)
    assert_allclose(moved[:, :4], (x[:, :4] - x[:, :4].mean(0)) / x[:, :4].std(0), atol=1e-5)
    assert_allclose(moved[:, 4], 0, atol=1e-4)
    assert_array_equal(moved[:, 5], x[:, 5])


def test_prior_finds_the_likeliest_shares_and_its_guard_goes_part_of_the_way():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(np.where(rng.random(500) < 0.85, 1, -1)))[:, None]

    def f(x):
        return jnp.concatenate([-x, x], axis=1)

    def surprise(share):
        return -np.log(softmax(np.asarray(f(x)), axis=1) @ [1 - share, share]).sum()

    likeliest = minimize_scalar(surprise, bounds=(0, 1), method="bounded").x
    plain, guarded = (prior(f, x, [1, 1], guard=guard) for guard in (False, True))
    assert np.exp(plain.bias[1]) / 2 == pytest.approx(likeliest, abs=1e-3)
    assert 0.6 < np.exp(guarded.bias[1]) / 2 < likeliest
    given = prior(f, x[:1], [0.5, 0.5], new_shares=[1, 3])
    assert_allclose(given.apply(f, x), f(x) + np.log([[0.5, 1.5]]), atol=1e-6)


def changed(found, f, x):
    return np.mean(np.argmax(found.apply(f, x), axis=1) != np.argmax(f(x), axis=1))


def test_prior_risks_little_where_an_offset_looks_like_new_shares():
    x, y = rows(offset=np.float32([2.6, 0, 0, 0, 0, 0]), noise=0.7)

    def unsure(x):
        return bayes(x) / 6

    guarded, forced = (prior(unsure, x, EQUAL, guard=guard) for guard in (True, False))
    assert accuracy(forced.apply(unsure, x), y) < accuracy(bayes(x), y) - 0.2
    assert guarded.declined is None and 0.04 < changed(guarded, unsure, x) <= 0.07


def test_a_move_that_splits_up_similar_rows_is_held_back():
    """The shares are skewed too little for the guard to decline, and nothing has moved."""
    x, y = rows([0.34, 0.34, 0.08, 0.08, 0.08, 0.08], noise=1.1)
    fit = jax.jit(lambda guard: centre(bayes, x, EQUAL, accuracy=1.0, guard=guard))
    guarded, forced = fit(True), fit(False)
    assert accuracy(forced.apply(bayes, x), y) < accuracy(bayes(x), y) - 0.07
    assert guarded.declined is None and 0 < changed(guarded, bayes, x) <= 0.07
    assert (guarded.withheld, forced.withheld) == (pytest.approx(changed(forced, bayes, x)), 0)


@pytest.mark.parametrize("method", [infomax, centre])
def test_two_classes_at_90_to_10_are_not_forced_into_equal_shares(method):
    def f(x):
        return bayes(x)[:, :2]

    x, _ = rows([0.9, 0.1, 0, 0, 0, 0], noise=1.0)
    fit = jax.jit(lambda guard: method(f, x, [0.5, 0.5], accuracy=1.0, guard=guard))
    assert changed(fit(False), f, x) > 0.07 >= changed(fit(True), f, x)


TWO = np.array([0.5, 0.5, 0, 0, 0, 0])


@pytest.mark.parametrize(
    ("method", "x", "reason"),
    [
        (infomax, rows(count=59)[0], "at least 50 rows, and 10 for each class"),
        (infomax, rows(TWO)[0], "expected shares"),
        (centre, rows(TWO)[0], "expected shares"),
        (infomax, rows()[0] / 30, "too unsure"),
        (infomax, rows()[0] * np.nan, "too unsure"),
        (prior, rows()[0], "about those of training"),
    ],
)
def test_a_guard_that_declines_changes_nothing_and_says_why(method, x, reason):
    found = method(bayes, x, EQUAL)
    assert reason in found.declined
    assert_array_equal(found.apply(bayes, x), bayes(jnp.asarray(x)))


def test_it_aims_at_the_training_shares_or_at_those_given():
    unequal = np.array([0.3, 0.3, 0.1, 0.1, 0.1, 0.1])
    x, y = rows(unequal, offset=OFFSET / 3)
    assert infomax(bayes, x, EQUAL).declined
    for found in (infomax(bayes, x, unequal), infomax(bayes, x, EQUAL, new_shares=unequal)):
        assert found.declined is None
        assert accuracy(found.apply(bayes, x), y) > 0.99


def test_an_unsure_model_is_trusted_if_it_was_accurate_in_training():
    x = rows()[0] / 30
    assert [infomax(bayes, x, EQUAL, accuracy=a).declined is None for a in (0.9, 0.95)] == [
        False,
        True,
    ]


@pytest.mark.slow
def test_padding_counts_for_nothing():
    x = rows(offset=OFFSET)[0]
    padded = np.concatenate([x, np.full((100, 6), 9, np.float32)])
    found = infomax(bayes, padded, EQUAL, weights=np.arange(400) < 300)
    assert_allclose(found.shift, infomax(bayes, x, EQUAL).shift, atol=1e-4)


def test_a_gain_in_agreement_that_chance_explains_allows_no_large_change(monkeypatch):
    """The gain of 0.035 is beyond the share that `centre` needs, and within 0.6 / √150."""
    gains = iter([0.035, 0.0])  # after and before
    monkeypatch.setattr(adaptation._Site, "agreement", lambda site: lambda logits: next(gains))
    x, _ = rows(count=150, offset=OFFSET)
    found = jax.jit(lambda x: centre(bayes, x, EQUAL))(x)
    assert found.declined is None and found.withheld > 0.07
    assert 1 - accuracy(found.apply(bayes, x), bayes(x).argmax(axis=1)) <= 0.07
