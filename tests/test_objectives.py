import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, softmax

from datjax.objectives import (
    at_loss,
    at_penalty,
    cross_entropy,
    dat_loss,
    dat_penalty,
    erm_loss,
    irm_loss,
    irm_penalty,
    linearized_dat_penalty,
    risks,
    uat_loss,
    uat_penalty,
)
from datjax.perturbations import ascend
from tests.references import reference

pytestmark = pytest.mark.usefixtures("x64", "strict")

rng = np.random.default_rng(0)
X = rng.normal(size=(2, 8, 4))
Y = rng.integers(3, size=(2, 8))
W = rng.normal(size=(4, 3))
DELTAS = rng.normal(size=(2, 4)) / 2

LOSSES = {
    "erm": erm_loss,
    "irm": functools.partial(irm_loss, weight=3.0),
    "irm split": functools.partial(irm_loss, weight=3.0, estimator="split"),
    "at": functools.partial(at_loss, eps=0.3, alpha=0.2, steps=2),
    "uat": functools.partial(uat_loss, delta=DELTAS[0]),
    "dat": functools.partial(dat_loss, deltas=DELTAS),
}
PENALTIES = {
    "at penalty": at_penalty,
    "uat penalty": uat_penalty,
    "dat penalty": dat_penalty,
    "ldat penalty": functools.partial(linearized_dat_penalty, eps=0.1),
}
OBJECTIVES = LOSSES | PENALTIES


def linear(rows):
    return rows @ W


def curved(w):
    return lambda rows: 2 * jnp.tanh(rows @ w)


def compiled(function, *args, **kwargs):
    """One compilation is quicker than running operation by operation."""
    return jax.device_get(jax.jit(lambda: function(*args, **kwargs))())


def nll(logits, y=Y):
    return -np.take_along_axis(log_softmax(logits, axis=-1), y[..., None], axis=-1)[..., 0]


def linear_gradients(x):
    return (softmax(x @ W, axis=-1) - np.eye(3)[Y]) @ W.T


def derivative(function, h=1e-5):
    return (np.asarray(function(h)) - np.asarray(function(-h))) / (2 * h)


@pytest.mark.parametrize("name", ["relu_no_bias", "relu_bias", "tanh_no_bias"])
def test_penalties_match_pytorch(name):
    case = reference("penalties.json")
    net, x, y = case["nets"][name], np.array(case["x"]), np.array(case["y"])

    def f(rows):
        for layer in net["layers"]:
            output = rows @ np.array(layer["kernel"]) + np.array([layer.get("bias", [0.0])])
            rows = getattr(jax.nn, net["activation"])(output)
        return output

    def measure():
        logits = jax.vmap(f)(x)
        return {
            "risk": risks(logits, y),
            "penalty_irm": irm_penalty(logits, y, reduce=False),
            "penalty_dat": dat_penalty(f, x, y, reduce=False),
            "penalty_at": at_penalty(f, x, y),
            "penalty_at_per_domain": at_penalty(f, x, y, reduce=False).mean(axis=1),
            "penalty_uat": uat_penalty(f, x, y),
            "ldat squared": linearized_dat_penalty(f, x, y, eps=case["eps"], reduce=False) ** 2,
        }

    expected = net | {"ldat squared": net["remark_1"]["lhs"]}
    for key, value in compiled(measure).items():
        assert_allclose(value, expected[key], rtol=1e-8, atol=1e-12, err_msg=key)


def test_losses_follow_their_formulas():
    def slope(rows):
        return derivative(lambda h: nll((1 + h) * X @ W)[:, rows].mean(axis=1))

    risk = nll(X @ W).mean()
    expected = {
        "erm": risk,
        "irm": risk + 3 * np.mean(slope(np.s_[:]) ** 2),
        "irm split": risk + 3 * np.mean(slope(np.s_[::2]) * slope(np.s_[1::2])),
        "uat": nll((X + DELTAS[0]) @ W).mean(),
        "dat": nll((X + DELTAS[:, None]) @ W).mean(),
    }
    for name, value in expected.items():
        assert_allclose(compiled(LOSSES[name], linear, X, Y), value, rtol=1e-8, err_msg=name)


@pytest.mark.parametrize(("norm", "clip"), [("l2", None), ("l2", (-1.0, 1.0)), ("linf", (-1, 1))])
def test_at_is_projected_ascent_with_a_constant_perturbation(norm, clip):
    x = attacked = X.clip(-1, 1)
    for _ in range(3):
        gradients = linear_gradients(attacked)
        if norm == "l2":
            delta = attacked - x + 0.2 * gradients / np.linalg.norm(gradients, axis=-1)[..., None]
            delta *= np.minimum(1, 0.3 / np.linalg.norm(delta, axis=-1))[..., None]
        else:
            delta = (attacked - x + 0.2 * np.sign(gradients)).clip(-0.3, 0.3)
        attacked = (x + delta).clip(*clip) if clip else x + delta

    def loss(w):
        return at_loss(lambda r: r @ w, x, Y, eps=0.3, alpha=0.2, steps=3, norm=norm, clip=clip)

    value, gradient = jax.jit(jax.value_and_grad(loss))(W)
    assert_allclose(value, nll(attacked @ W).mean())
    assert_allclose(np.vdot(gradient, W), derivative(lambda h: nll((1 + h) * attacked @ W).mean()))


def test_at_without_steps_is_erm():
    loss = compiled(at_loss, linear, X, Y, eps=1.0, alpha=1.0, steps=0)
    assert_allclose(loss, nll(X @ W).mean())


@pytest.mark.parametrize("steps", [0, 1, 2, 10])
def test_at_has_no_loop_on_the_cpu(steps):
    def loss(w):
        return at_loss(curved(w), X, Y, eps=0.3, alpha=0.1, steps=steps)

    assert "while" not in jax.jit(jax.grad(loss)).lower(W).as_text()


@pytest.mark.parametrize(("norm", "dual"), [("l2", 2), ("linf", 1)])
def test_penalties_measure_the_gradient_in_the_dual_norm(norm, dual):
    gradients = linear_gradients(X)
    for penalty, pooled in [(at_penalty, ()), (dat_penalty, 1), (uat_penalty, (0, 1))]:
        expected = np.linalg.norm(gradients.mean(axis=pooled), dual, axis=-1).mean()
        assert_allclose(compiled(penalty, linear, X, Y, norm=norm), expected)


@pytest.mark.parametrize("name", sorted(OBJECTIVES.keys() - {"at"}))
def test_parameter_gradients_match_finite_differences_under_vmap(name):
    """A penalty is itself a gradient, so these are second derivatives of the risk."""
    steps = 1e-5 * np.eye(W.size).reshape(-1, *W.shape)
    objective = jax.value_and_grad(lambda w: OBJECTIVES[name](curved(w), X, Y))
    points = np.concatenate([W + steps, W - steps, W[None]])
    values, gradients = jax.device_get(jax.jit(jax.vmap(objective))(points))
    above, below = values[:-1].reshape(2, *W.shape)
    assert_allclose(gradients[-1], (above - below) / 2e-5, atol=1e-7)


def test_the_gradient_in_delta_is_the_domain_mean_of_the_input_gradients():
    gradient = compiled(jax.grad(lambda d: dat_loss(linear, X, Y, d)), DELTAS)
    assert_allclose(gradient, linear_gradients(X + DELTAS[:, None]).mean(axis=1) / len(X))


def test_penalties_have_a_finite_gradient_where_the_input_gradient_is_zero():
    def total(w):
        return sum(penalty(curved(w), X, Y) for penalty in PENALTIES.values())

    value, gradient = jax.jit(jax.value_and_grad(total))(0 * W)
    assert value == 0
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("name", sorted(OBJECTIVES.keys() - {"at"}))
def test_f_is_called_once_on_all_domains(name):
    shapes = []

    def f(rows):
        shapes.append(rows.shape)
        return linear(rows)

    assert jax.eval_shape(lambda: OBJECTIVES[name](f, X, Y)).shape == ()
    assert shapes == [(16, 4)]


@pytest.mark.parametrize("name", LOSSES)
def test_aux_comes_from_the_pass_that_gave_the_loss(name):
    def both():
        with_aux = LOSSES[name](lambda rows: (linear(rows), {"seen": rows}), X, Y, has_aux=True)
        return LOSSES[name](linear, X, Y), with_aux

    plain, (loss, aux) = compiled(both)
    assert_allclose(loss, plain)
    seen = aux["seen"].reshape(8, 2, 4).swapaxes(0, 1)
    if "irm" in name:
        assert_array_equal(seen, X)
    else:
        assert_allclose(nll(seen @ W).mean(), loss)


@pytest.mark.parametrize("column", [np.s_[0], np.s_[:1]], ids=["[n]", "[n, 1]"])
@pytest.mark.parametrize("y", [Y % 2, np.uint8(Y % 2), 2 * (Y % 2) - 1], ids=["0/1", "uint8", "±1"])
def test_one_logit_means_the_logistic_loss(column, y):
    margin = (2 * (Y % 2) - 1) * (X @ W[:, 0])
    penalty = np.mean((expit(-margin) * margin).mean(axis=1) ** 2)
    loss = compiled(irm_loss, lambda rows: rows @ W[:, column], X, y)
    assert_allclose(loss, np.logaddexp(0, -margin).mean() + penalty)


def test_a_label_that_is_no_class_gives_nan():
    for classes, y in [(3, [2, 3, -1]), (1, [1, 2, -2])]:
        losses = compiled(cross_entropy, np.zeros((3, classes)), np.array(y))
        assert_array_equal(np.isnan(losses), [False, True, True])


def test_narrow_labels_work_with_many_classes():
    losses = compiled(cross_entropy, np.zeros((2, 300)), np.uint8([0, 255]))
    assert_allclose(losses, np.log(300))


def test_huge_bfloat16_logits_give_a_finite_float32_loss():
    logits = jnp.array([[[2.0**15, -(2.0**15)]]], jnp.bfloat16)
    loss = compiled(risks, logits, np.array([[1]]))
    assert loss.dtype == np.float32
    assert_allclose(loss, 2.0**16)


@pytest.mark.parametrize("clip", [(-0.5, 0.5), (-np.arange(4.0), np.arange(4.0))])
def test_clip_bounds_the_perturbed_input(clip):
    for name, delta in [("dat", DELTAS[:, None]), ("uat", DELTAS[0])]:
        loss = compiled(LOSSES[name], linear, X, Y, clip=clip)
        assert_allclose(loss, nll((X + delta).clip(*clip) @ W).mean())


def test_an_input_on_the_bound_keeps_its_whole_gradient():
    x = X.clip(0, 1)
    gradient = compiled(jax.grad(lambda d: dat_loss(linear, x, Y, d, clip=(0, 1))), 0 * DELTAS)
    assert_allclose(gradient, linear_gradients(x).mean(axis=1) / len(x))


def test_clamp_caps_each_example_and_stops_its_gradient():
    perturbed = X + DELTAS[:, None]
    losses = nll(perturbed @ W)
    assert losses.min() < 2 < losses.max()
    clamped = jax.value_and_grad(lambda d: dat_loss(linear, X, Y, d, clamp=2.0))
    value, gradient = compiled(clamped, DELTAS)
    assert_allclose(value, np.minimum(losses, 2).mean())
    kept = linear_gradients(perturbed) * (losses < 2)[..., None]
    assert_allclose(gradient, kept.mean(axis=1) / len(X))


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize(
    ("f", "x", "y", "error", "message"),
    [
        (linear, X[0], Y[0], AssertionError, r"\[domain, example"),
        (linear, X, Y[..., None], AssertionError, r"\[domain, example"),
        (linear, X, Y.T, AssertionError, r"\[domain, example"),
        (linear, X, 1.0 * Y, AssertionError, "labels must be integers"),
        (lambda rows: rows[:8], X, Y, AssertionError, "dimension"),
        (lambda rows: rows[:, None], X, Y, AssertionError, "logits must be"),
        (lambda rows: (rows, {}), X, Y, TypeError, "has_aux=True"),
    ],
    ids=["no domains", "column", "transposed", "float labels", "rows lost", "rank", "tuple"],
)
def test_wrong_shapes_fail_at_once(name, f, x, y, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: OBJECTIVES[name](f, x, y))


def test_wrong_options_are_named():
    with pytest.raises(AssertionError, match="shape"):
        dat_loss(linear, X, Y, DELTAS[0])
    with pytest.raises(AssertionError, match="shape"):
        uat_loss(linear, X, Y, DELTAS)
    with pytest.raises(ValueError, match=r"squared.*split.*'halves'"):
        irm_penalty(X, Y, estimator="halves")
    with pytest.raises(ValueError, match="2 examples"):
        irm_penalty(X[:, :1], Y[:, :1], estimator="split")
    with pytest.raises(ValueError, match=r"l2.*linf"):
        compiled(dat_penalty, linear, X, Y, norm="l1")
    with pytest.raises(TypeError, match=r"has_aux=True.*\(logits, aux\)"):
        erm_loss(lambda rows: rows, X[:, :1], Y[:, :1], has_aux=True)


def replicated_loss(name, w, x, y, axis_name):
    if name == "dat":
        loss = functools.partial(dat_loss, curved(w), x, y)
        return loss(ascend(loss, DELTAS, eps=1.0, alpha=0.5, axis_name=axis_name))
    options = {"axis_name": axis_name} if "irm" in name else {}
    return LOSSES[name](curved(w), x, y, **options)


def under_pmap(loss):
    def replica(x, y):
        return jax.lax.pmean(jax.value_and_grad(loss)(W, x, y, "replicas"), "replicas")

    shards = (np.stack(np.split(array, 4, axis=1)) for array in (X, Y))
    values, gradients = jax.device_get(jax.pmap(replica, "replicas")(*shards))
    return values[0], gradients[0]


def under_shard_map(loss):
    @jax.shard_map(
        mesh=Mesh(jax.devices(), ("replicas",)),
        in_specs=(P(), P(None, "replicas"), P(None, "replicas")),
        out_specs=P(),
        check_vma=True,
    )
    def replica(w, x, y):
        return jax.value_and_grad(lambda w: jax.lax.pmean(loss(w, x, y, "replicas"), "replicas"))(w)

    return jax.jit(replica)(W, X, Y)


@pytest.mark.parametrize(
    "name", [*(pytest.param(n, marks=pytest.mark.slow) for n in ("irm", "irm split", "at")), "dat"]
)
def test_four_devices_equal_one(name):
    assert jax.device_count() == 4
    loss = functools.partial(replicated_loss, name)
    expected_value, expected_gradient = compiled(jax.value_and_grad(loss), W, X, Y, None)
    for value, gradient in (under_pmap(loss), under_shard_map(loss)):
        assert_allclose(value, expected_value, rtol=1e-12)
        assert_allclose(gradient, expected_gradient, atol=1e-12)


def test_the_core_imports_no_heavy_library():
    code = "import sys, datjax.objectives, datjax.identities; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "datjax.objectives" in loaded
    assert not {"flax", "orbax", "tensorflow_datasets", "matplotlib"} & set(loaded)


def test_a_label_that_is_no_class_spoils_the_gradient_unless_it_is_padding():
    x, y = jnp.ones((1, 3, 2)), jnp.array([[0, 1, 2]])

    def gradient(**options):
        return jax.grad(lambda w: erm_loss(lambda r: r @ w, x, y, **options))(jnp.eye(2))

    assert jnp.isnan(gradient()).all()
    # At equal logits, the two rows that count pull equally in opposite directions.
    assert (gradient(weights=jnp.array([[1, 1, 0]])) == 0).all()


def test_a_float64_delta_does_not_widen_float32_inputs(x64):
    def f(rows):
        assert rows.dtype == jnp.float32
        return rows

    x, y = jnp.zeros((1, 3, 2), jnp.float32), jnp.zeros((1, 3), int)
    assert dat_loss(f, x, y, jnp.zeros((1, 2))) == pytest.approx(np.log(2))
