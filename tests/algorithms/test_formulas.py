"""The algorithms that have no reference trajectory, on a linear model, worked out in NumPy."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from datjax.algorithms import ALGORITHMS, Batch, Task, ada, mldg
from datjax.algorithms.record import take_step
from datjax.errors import UserError
from datjax.support.settings import fill
from tests.algorithms.toy import KEY
from tests.uncompiled import op_by_op

pytestmark = pytest.mark.usefixtures("x64")


class Flatten(nn.Module):
    def __call__(self, x, train):
        return x.reshape(len(x), -1)


BLACK, SPAN = np.array([-1.0, -2.0]), np.array([3.0, 5.0])
TASK = Task(Flatten(), (2, 3, 2), 3, 2, domain_size=8, bounds=(tuple(BLACK), tuple(BLACK + SPAN)))

random = np.random.default_rng(0)
KERNEL, BIAS = random.normal(0, 0.4, (12, 3)), random.normal(0, 0.4, 3)
PIXELS = random.uniform(size=(2, 4, 2, 3, 2))
X, Y = BLACK + SPAN * PIXELS, random.integers(3, size=(2, 4))
BATCH = Batch(X, Y, KEY)

traced_step = op_by_op(take_step, static=2)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-6, rtol=0)


def losses(x):
    log_p = log_softmax(x.reshape(2, 4, 12) @ KERNEL + BIAS, axis=-1)
    return -np.take_along_axis(log_p, Y[..., None], axis=-1)[..., 0]


def errors(x):
    return softmax(x.reshape(2, 4, 12) @ KERNEL + BIAS, axis=-1) - np.eye(3)[Y]


def slopes(x):
    """∇ℓ of each example."""
    return (errors(x) @ KERNEL.T).reshape(x.shape)


def as_input(pixels):
    return BLACK + SPAN * pixels.clip(0, 1)


def climbed(pixels, clamp):
    """What an ascent raises: the sum of the domains' mean clamped losses."""
    return np.minimum(losses(as_input(pixels)), clamp).mean(axis=1).sum()


def finite_differences(f, at, h=1e-6):
    nudges = h * np.eye(at.size).reshape(-1, *at.shape)
    return np.reshape([(f(at + nudge) - f(at - nudge)) / (2 * h) for nudge in nudges], at.shape)


def lengths(array, leading=1):
    return np.sqrt((array**2).sum(axis=tuple(range(leading, array.ndim)), keepdims=True))


def start(name, task=TASK, **values):
    hp = fill(ALGORITHMS[name].hparams, {"batch_size": 4, **values})
    state = op_by_op(ALGORITHMS[name].init, static=1)(task, hp, KEY)
    head = {"kernel": KERNEL, "bias": BIAS}
    if name != "ensemble-uat":
        state = state.replace(params=state.params | {"classifier": head})
    return hp, state


def assert_trains_on(x, name, hp, state, draws=()):
    """One step is Adam's on the mean loss at `x`. Returns the new `extra`."""
    state, metrics = traced_step(ALGORITHMS[name], TASK, hp, state, BATCH, draws)
    gradient = x.reshape(8, 12).T @ errors(x).reshape(8, 3) / 8
    close(metrics["loss"], losses(x).mean())
    close(state.opt_state.mu["classifier"]["kernel"], 0.1 * gradient)
    return state.extra


@pytest.mark.slow
def test_wrm():
    x = X
    for _ in range(10):
        x = x + 0.1 * (slopes(x) - 2 * 0.7 * (x - X))
    assert_trains_on(x, "wrm", *start("wrm", wrm_lr=0.1, wrm_gamma=0.7))


@pytest.mark.slow
def test_mat():
    hp, state = start("mat", at_delta_num=3, at_eps=0.3, at_alpha=0.25, kat_alpha_step=2.0)
    deltas, scores = np.array(state.extra), np.random.default_rng(1).normal(size=(2, 4, 3))
    assert (lengths(deltas, 2) <= 0.3).all()

    def moved(deltas, scores):
        return PIXELS + np.einsum("eik,ekhwc->eihwc", softmax(scores, axis=-1), deltas)

    assert (losses(as_input(moved(deltas, scores))) > 2).any(), "the clamp should take effect"
    in_deltas = finite_differences(lambda d: climbed(moved(d, scores), 2), deltas)
    in_scores = finite_differences(lambda a: climbed(moved(deltas, a), 2), scores)
    deltas = deltas + 0.25 * in_deltas / lengths(in_deltas)
    assert (lengths(deltas, 2) > 0.3).any(), "the projection should take effect"
    deltas *= np.minimum(1, 0.3 / lengths(deltas, 2))
    x = as_input(moved(deltas, scores + 2.0 * in_scores))
    close(assert_trains_on(x, "mat", hp, state, scores), deltas)


@pytest.mark.slow
def test_ldat():
    hp, state = start("ldat", at_cb_rank=1, at_eps=0.4, at_alpha=0.5, A_lr=0.2, B_lr=0.6)
    left, right = map(np.array, state.extra)

    def delta(left, right):
        product = np.moveaxis(left @ right, 1, -1)
        return product * np.minimum(1, 0.4 / lengths(product))

    in_left = finite_differences(lambda p: climbed(PIXELS + delta(p, right)[:, None], 2), left)
    in_right = finite_differences(lambda q: climbed(PIXELS + delta(left, q)[:, None], 2), right)
    left, right = (
        left + 0.1 * in_left / lengths(in_left),
        right + 0.3 * in_right / lengths(in_right),
    )
    factors = assert_trains_on(as_input(PIXELS + delta(left, right)[:, None]), "ldat", hp, state)
    close(factors.left, left)
    close(factors.right, right)
    close(ALGORITHMS["ldat"].deltas(TASK, hp, factors), SPAN * delta(left, right))


@pytest.mark.parametrize("eps", [2.0, 0.2])
def test_colour_dat(eps):
    """At D = 0 the gradient is the sum of pixel ⊗ slope, with its rows centred."""
    gradient = np.einsum("eihwc,eihwd->ecd", PIXELS, SPAN * slopes(X))
    gradient -= gradient.mean(axis=-1, keepdims=True)
    matrices = min(0.3, eps) * gradient / lengths(gradient)
    x = as_input(PIXELS + PIXELS @ matrices[:, None, None])
    close(assert_trains_on(x, "colour-dat", *start("colour-dat", eps=eps)), matrices)


def test_colour_dat_refuses_grey_images():
    algorithm, grey = ALGORITHMS["colour-dat"], dataclasses.replace(TASK, input_shape=(2, 3, 1))
    with pytest.raises(UserError, match="2 channels"):
        algorithm.check(grey, algorithm.hparams())


def test_simultaneous_dat_trains_on_the_delta_from_before_its_ascent():
    hp, state = start("dat", order="simultaneous", clip=False, eps=9.0, alpha=0.5)
    before = np.full((2, 2, 3, 2), 0.1)
    x = X + before[:, None]
    gradient = slopes(x).sum(axis=1)
    after = assert_trains_on(x, "dat", hp, state.replace(extra=before))
    close(after, before + 0.5 * gradient / lengths(gradient))


def test_orders_that_cannot_work_are_refused_or_warned_of():
    dat, live = ALGORITHMS["dat"], dataclasses.replace(TASK, live_batch_norm=True)
    with pytest.raises(UserError, match="cannot clamp"):
        dat.check(TASK, dat.hparams(order="simultaneous", loss_clamp=2.0))
    assert "live batch norm" in dat.check(live, dat.hparams(order="sequential"))
    ensemble = ALGORITHMS["ensemble-uat"]
    assert "live batch norm" in ensemble.check(live, ensemble.hparams())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dat", "uat", "mat", "ensemble-uat"])
def test_a_tables_delta_stays_on_its_numeric_columns(name):
    task = dataclasses.replace(TASK, input_shape=(12,), bounds=None, numeric=5)
    hp, state = start(name, task)
    algorithm, batch = ALGORITHMS[name], BATCH._replace(x=X.reshape(2, 4, 12))
    after, _ = traced_step(algorithm, task, hp, state, batch, algorithm.draw(task, hp, KEY))
    before, after = np.array(state.extra), np.array(after.extra)
    assert (after[..., :5] != before[..., :5]).all()
    assert not after[..., 5:].any()


add_copies = jax.jit(ada.add_copies, static_argnums=0)


@pytest.mark.slow
def test_ada_copies():
    hp, state = start("ada", ada_steps=3, ada_lr=2.0, ada_gamma=1.5)
    x = X
    for _ in range(3):
        x = x + 2.0 * (slopes(x) / 8 - 1.5 * 2 * (x - X) / X.size)
    assert_trains_on(X, "ada", hp, state)  # until the first round, it is ERM

    for call in range(2):
        state = add_copies(TASK, hp, state, BATCH, call)
    pool = state.extra
    assert (pool.y.shape, pool.written, pool.rounds) == ((2, 4 * 8), 8, 1)
    close(pool.x[:, :8], np.concatenate([x, x], axis=1))
    close(pool.y[:, :8], np.concatenate([Y, Y], axis=1))


@pytest.mark.slow
def test_ada_pool_keeps_the_newest_copies_within_its_memory():
    batch_mib = 4 * X.size / 2**20
    hp, state = start("ada", ada_steps=1, ada_lr=0.0, ada_pool_mib=2.5 * batch_mib)
    for call in range(3):
        state = add_copies(TASK, hp, state, BATCH._replace(x=np.full_like(X, call)), call)
    close(state.extra.x[0, :, 0, 0, 0], [2] * 4 + [1] * 4)

    schedule = ALGORITHMS["ada"].refresh
    assert schedule.after(hp) == [100, 200, 300, 400]
    assert schedule.batches(TASK, hp, 1000) == 2
    assert schedule.batches(TASK, hp.replace(ada_pool_mib=1.0), 1001) == 126
    with pytest.raises(UserError, match="ada_pool_mib"):
        ALGORITHMS["ada"].check(TASK, hp.replace(ada_pool_mib=0.5 * batch_mib))


@pytest.mark.parametrize(("rounds", "written"), [(0, 0), (1, 2), (3, 90)])
def test_ada_samples_copies_as_often_as_an_unbounded_pool_would(rounds, written):
    numbers = np.arange(1, 9).reshape(2, 4)
    originals = Batch(np.zeros((2, 8000, 1)), np.zeros((2, 8000), int), KEY)
    pool = ada.Pool(1.0 * numbers[..., None], numbers, written, rounds)
    x, y, _ = jax.device_get(compiled_mix(pool, originals))
    close(x[..., 0], y)
    assert (y > 0).mean() == pytest.approx(rounds / (rounds + 1), abs=0.02)
    assert [set(row) for row in y] == [{0, *own[:written]} for own in numbers]


compiled_mix = jax.jit(ada.mix_in)


@pytest.mark.slow
def test_ensemble_members_are_uat_on_their_own_domain():
    hp, state = start("ensemble-uat", clip=False, eps=9.0, alpha=0.5)
    heads = {"kernel": np.stack([KERNEL] * 2), "bias": np.stack([BIAS] * 2)}
    assert not np.array_equal(*state.params["classifier"]["kernel"])
    state = state.replace(params=state.params | {"classifier": heads}, extra=np.zeros((2, 2, 3, 2)))
    state, metrics = traced_step(ALGORITHMS["ensemble-uat"], TASK, hp, state, BATCH, ())

    deltas = 0.5 * slopes(X).sum(axis=1) / lengths(slopes(X).sum(axis=1))
    x = X + deltas[:, None]
    gradients = np.einsum("eif,eic->efc", x.reshape(2, 4, 12), errors(x)) / 4
    close(state.extra, deltas)
    close(metrics["loss"], losses(x).mean())
    close(state.opt_state.mu["classifier"]["kernel"], 0.1 * gradients)


@pytest.mark.parametrize(
    ("members", "winner"),
    [
        ([[0.4, 0.3, 0.3], [0.4, 0.3, 0.3], [0.01, 0.98, 0.01]], 0),  # votes beat confidence
        ([[0.4, 0.3, 0.3], [0.1, 0.8, 0.1], [0.3, 0.3, 0.4]], 1),  # a tie
        ([[0.5, 0.05, 0.45], [0.02, 0.53, 0.45]], 1),  # a tie is among those with most votes
    ],
)
def test_ensemble_vote(members, winner):
    count, algorithm = len(members), ALGORITHMS["ensemble-uat"]
    task = dataclasses.replace(TASK, num_domains=count)
    heads = {"kernel": np.zeros((count, 12, 3)), "bias": np.log(members)}
    state = {"featurizer": {}, "classifier": heads}, {"featurizer": {}}
    (logits,) = jax.jit(lambda: algorithm.predict(task, None, *state, X[0, :1]))()
    assert np.argmax(logits) == winner
    close(np.exp(logits).sum(), 1)


def test_mldg_pairs():
    assert mldg.pairs(3, None) == [(0, 1), (1, 2), (2, 0)]
    assert mldg.pairs(5, 2) == [(0, 3), (1, 4), (2, 3)]
    with pytest.raises(UserError, match="3 training domains"):
        mldg.check(TASK, mldg.MLDGParams(n_meta_test=2))
