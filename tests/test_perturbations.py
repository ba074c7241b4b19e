import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from datjax.perturbations import (
    ascend,
    ascent_step,
    init_deltas,
    l2_norm,
    project,
    projected_ascent,
)

pytestmark = pytest.mark.usefixtures("strict")

ORDERS = {"l2": 2, "linf": np.inf}
both_norms = pytest.mark.parametrize("norm", ORDERS)


def lengths(deltas, norm):
    return np.linalg.norm(np.float64(deltas).reshape(len(deltas), -1), ORDERS[norm], axis=1)


def jitted(function, **static):
    return jax.jit(functools.partial(function, **static))


@both_norms
@pytest.mark.parametrize("eps", [0.0, 1e-3, 1.0, 50.0])
def test_projection_is_the_nearest_point_in_the_ball(norm, eps):
    rng = np.random.default_rng(0)
    deltas = np.float32(rng.normal(size=(200, 3, 2)) * 10 ** rng.uniform(-6, 6, (200, 1, 1)))
    onto_ball = jitted(project, norm=norm)
    projected = np.asarray(onto_ball(deltas, eps))

    assert (lengths(projected, norm) <= eps * (1 + 1e-6)).all()
    assert_allclose(onto_ball(projected, eps), projected, rtol=1e-6)
    inside = lengths(deltas, norm) <= eps
    assert_array_equal(projected[inside], deltas[inside])
    shrunk = deltas * np.minimum(1, eps / lengths(deltas, "l2"))[:, None, None]
    assert_allclose(projected, shrunk if norm == "l2" else deltas.clip(-eps, eps), rtol=1e-6)


@pytest.mark.parametrize("batch_dims", [0, 1, 2])
def test_batch_dims_says_which_entries_have_their_own_ball(batch_dims):
    projected = jitted(project, batch_dims=batch_dims)(np.ones((2, 3, 4), np.float32), 1.0)
    assert_allclose(projected, [24, 12, 4][batch_dims] ** -0.5, rtol=1e-6)


@both_norms
def test_the_start_is_uniform_in_the_ball(norm):
    draw = jitted(init_deltas, shape=(2000, 3), norm=norm)
    deltas = np.asarray(draw(jax.random.key(0), eps=0.5))
    assert deltas.shape == (2000, 3)
    assert lengths(deltas, norm).max() <= 0.5
    volumes = (lengths(deltas, norm) / 0.5) ** 3
    assert scipy.stats.kstest(volumes, "uniform").pvalue > 0.01
    assert_allclose(deltas.mean(axis=0), 0, atol=0.02)


def test_a_single_perturbation_starts_in_its_ball():
    delta = jitted(init_deltas, shape=(8, 8), batch_dims=0)(jax.random.key(0), eps=2.0)
    assert 1.5 < np.linalg.norm(delta) <= 2.0


@both_norms
@pytest.mark.parametrize("scale", [0.0, 1e-37, 1e-30, 1.0, 1e30, 8e37])
def test_a_step_has_length_alpha_whatever_the_size_of_the_gradient(norm, scale):
    gradient = np.float32([[3 * scale, -4 * scale], [0, 1]])
    step = jitted(ascent_step, norm=norm)
    moved = step(np.zeros((2, 2), np.float32), gradient, eps=1.0, alpha=0.5)
    direction = np.sign(scale) * np.array([0.6, -0.8] if norm == "l2" else [1, -1])
    assert_allclose(moved, [0.5 * direction, [0, 0.5]], rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_norm_and_its_gradient_neither_underflow_nor_overflow(scale):
    norm = jax.jit(jax.value_and_grad(lambda v: l2_norm(v, 0)))
    value, gradient = norm(np.float32([3 * scale, 4 * scale]))
    assert_allclose(value, 5 * scale, rtol=1e-6)
    assert_allclose(gradient, [0.6, 0.8], rtol=1e-6)


def test_gradients_at_zero_are_finite():
    zero = np.zeros((1, 2), np.float32)
    assert_array_equal(jax.jit(jax.grad(lambda d: l2_norm(d).sum()))(zero), 0)
    assert_array_equal(jax.jit(jax.grad(lambda d: project(d, 1.0).sum()))(zero), 1)


def test_a_nan_gradient_is_not_hidden():
    gradient = np.float32([[np.nan, 1], [0, 1]])
    moved = np.asarray(jax.jit(ascent_step)(np.zeros_like(gradient), gradient, eps=1.0, alpha=0.5))
    assert np.isnan(moved[0]).any()
    assert_array_equal(moved[1], [0, 0.5])


@both_norms
def test_ascent_reaches_the_maximum_of_a_linear_loss(norm):
    slope = np.float32([[3, -4], [-12, 5]])
    step = jax.jit(lambda d: ascend(lambda d: (slope * d).sum(), d, eps=2.0, alpha=1.5, norm=norm))
    deltas = np.float32([[0, 1], [1, 0]])
    for _ in range(40):
        deltas = step(deltas)
    best = slope / [[5], [13]] if norm == "l2" else np.sign(slope)
    assert_allclose(deltas, 2 * best, rtol=1e-5)


def test_the_leaves_of_a_pytree_share_one_ball():
    def loss(deltas):
        return 3 * deltas["image"].sum() + 8 * deltas["row"].sum()

    start = {"image": jnp.zeros((2, 2, 2)), "row": jnp.zeros((2, 1))}
    moved = jax.jit(lambda d: ascend(loss, d, eps=1.0, alpha=5.0))(start)
    assert_allclose(moved["image"], np.full((2, 2, 2), 0.3), rtol=1e-6)
    assert_allclose(moved["row"], np.full((2, 1), 0.8), rtol=1e-6)


def test_ascent_drops_aux_and_is_constant_to_an_outer_gradient():
    def first_entry(slope):
        def loss(deltas):
            return (slope * deltas).sum(), "aux"

        return ascend(loss, jnp.zeros((1, 2)), eps=9.0, alpha=1.0, has_aux=True)[0, 0]

    value, gradient = jax.jit(jax.value_and_grad(first_entry))(np.float32([[3, 4]]))
    assert_allclose(value, 0.6, rtol=1e-6)
    assert_array_equal(gradient, 0)


@both_norms
def test_the_radius_can_be_mapped_over(norm):
    radii = np.float32([0.5, 1, 8])
    projected = jax.jit(jax.vmap(lambda eps: project(jnp.array([[0.0, 4.0]]), eps, norm)))(radii)
    assert_allclose(projected[:, 0, 1], [0.5, 1, 4])


def test_mistakes_are_named():
    deltas = jnp.zeros((2, 3))
    with pytest.raises(ValueError, match=r"l2.*linf.*'l1'"):
        project(deltas, 1.0, "l1")
    with pytest.raises(ValueError, match=r"l2.*linf.*'inf'"):
        init_deltas(jax.random.key(0), (2, 3), 1.0, "inf")
    with pytest.raises(ValueError, match="batch_dims=0"):
        project(np.zeros(3), 1.0)
    with pytest.raises(AssertionError, match="shape"):
        ascent_step(deltas, np.zeros((1, 3)), eps=1.0, alpha=1.0)
    with pytest.raises(AssertionError, match="prefix"):
        project([deltas, np.zeros((3, 3))], 1.0)


@both_norms
def test_projected_ascent_climbs_by_its_schedule_and_stays_in_the_ball(norm):
    ascent = projected_ascent(1.0, optax.linear_schedule(0.5, 0.25, 1), norm, batch_dims=0)
    deltas, gradient = {"a": jnp.zeros(2)}, {"a": jnp.array([3.0, -4.0])}
    state, direction = ascent.init(deltas), {"l2": [0.6, -0.8], "linf": [1, -1]}[norm]
    with jax.numpy_dtype_promotion("standard"):  # which Optax's schedules need
        for length in (0.5, 0.75, 1.0, 1.0):
            updates, state = jax.jit(ascent.update)(gradient, state, deltas)
            deltas = optax.apply_updates(deltas, updates)
            assert_allclose(deltas["a"], length * np.array(direction), rtol=1e-6)
    with pytest.raises(ValueError, match="needs the δs"):
        ascent.update(gradient, state)


def test_after_adam_the_first_ascent_follows_the_gradients_signs():
    ascent = optax.chain(optax.scale_by_adam(), projected_ascent(9.0, 2**0.5))
    deltas = jnp.zeros((2, 2))
    with jax.numpy_dtype_promotion("standard"):
        gradient = jnp.array([[30.0, -0.1], [0.0, 0.0]])
        updates, _ = jax.jit(ascent.update)(gradient, ascent.init(deltas), deltas)
    assert_allclose(updates, [[1, -1], [0, 0]], rtol=1e-4)
