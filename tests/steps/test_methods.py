"""The steps against PyTorch's trajectories, steps written by hand, and their own definitions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from datjax import objectives, steps
from datjax.perturbations import projected_ascent
from tests.references import REFERENCE, reference
from tests.steps import toy
from tests.steps.toy import ALPHA, EPS, KEY, PARAMS, RATE, apply, assert_close, make, start
from tests.uncompiled import op_by_op

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow
TRAJECTORIES = sorted(
    path.stem
    for path in (REFERENCE / "steps").glob("*.json")
    if path.stem.split("_")[0] in toy.METHODS
)


def quick_only(names, *quick):
    return [pytest.param(name, marks=() if name in quick else slow) for name in names]


def reference_network(params, x):
    first, *rest = params["featurizer"]
    x = x.reshape(len(x), -1) @ first["kernel"] + first["bias"]
    for layer in rest:
        x = jax.nn.relu(x) @ layer["kernel"] + layer["bias"]
    return x @ params["classifier"]["kernel"] + params["classifier"]["bias"]


def arrays(stored):
    def is_numbers(node):
        return isinstance(node, list) and not isinstance(node[0], dict)

    return jax.tree.map(np.array, stored, is_leaf=is_numbers)


@pytest.mark.parametrize("name", quick_only(TRAJECTORIES, "irm", "dat_joint_l2_clip_clamp"))
def test_each_method_follows_pytorchs_trajectory(name):
    case, kind = reference(f"steps/{name}.json"), name.split("_")[0]
    hp, delta = case["hparams"], arrays(case["initial_state"]).get("delta")
    adam = optax.chain(optax.add_decayed_weights(hp["weight_decay"]), optax.adam(hp["lr"]))
    options = {key: hp[key] for key in ("eps", "alpha", "norm", "order", "clip") if key in hp}
    if hp.get("loss_clamp"):
        options["clamp"] = hp["loss_clamp"][1]
    if kind == "at":
        options["steps"] = hp["pgd_steps"]
    if kind == "irm":
        switch = hp["irm_penalty_anneal_iters"]
        options = {"estimator": "split", "restart_at": switch}
        options["weight"] = lambda step: jnp.where(step < switch, 1.0, hp["irm_lambda"])
    method = getattr(steps, kind)(reference_network, adam, **options)
    shape = {} if delta is None else {"delta_shape": delta.shape}
    state = method.init(KEY, arrays(case["initial_params"]), **shape)._replace(deltas=delta)

    step = jax.jit(method.step)
    for recorded in case["steps"]:
        state, metrics = step(state, np.array(recorded["x"]), np.array(recorded["y"]))
        for logged in recorded["log"].keys() - {"domain_losses"}:
            ours = metrics["risk" if logged == "nll" else logged]
            assert ours == pytest.approx(recorded["log"][logged], abs=1e-6)
        if delta is not None:
            assert_close(state.deltas, np.array(recorded["state"]["delta"]), atol=1e-6, rtol=0)
    assert_close(state.params, arrays(case["final_params"]), atol=1e-6, rtol=0)
    assert state.step == len(case["steps"])


def loss_by_hand(params, deltas, x, y):
    logits = apply(params, x + deltas[:, None])
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def ascent_by_hand(deltas, gradient):
    moved = deltas + ALPHA * gradient / jnp.linalg.norm(gradient, axis=1, keepdims=True)
    return moved * jnp.minimum(1, EPS / jnp.linalg.norm(moved, axis=1, keepdims=True))


def step_by_hand(name, params, deltas, x, y):
    if name == "dat simultaneous":
        gradient, slope = jax.grad(loss_by_hand, (0, 1))(params, deltas, x, y)
        deltas = ascent_by_hand(deltas, slope)
    else:
        deltas = ascent_by_hand(deltas, jax.grad(loss_by_hand, 1)(params, deltas, x, y))
        gradient = jax.grad(loss_by_hand)(params, deltas, x, y)
    return jax.tree.map(lambda value, slope: value - RATE * slope, params, gradient), deltas


@pytest.mark.parametrize("name", ["dat", "dat simultaneous"])
def test_a_step_equals_one_written_by_hand_and_has_no_more_products(name):
    method, (x, y) = make(name), toy.stacked(0).values()
    state = start(name, method)
    ours = jax.jit(method.step).lower(state, x, y).compile()
    by_hand = jax.jit(step_by_hand, static_argnums=0).lower(name, PARAMS, state.deltas, x, y)
    after, _ = ours(state, x, y)
    assert_close((after.params, after.deltas), by_hand.compile()(PARAMS, state.deltas, x, y))
    assert 0 < ours.as_text().count(" dot(") <= by_hand.compile().as_text().count(" dot(")


@pytest.mark.parametrize("norm", quick_only(["l2", "linf"], "l2"))
@pytest.mark.parametrize("name", quick_only(["dat", "uat"], "dat"))
def test_the_metrics_are_the_penalty_before_the_ascent_and_the_sizes_after_it(name, norm):
    method, batch = make(name, norm=norm, num_domains=3), toy.flat(1)
    state = start(name, method)
    after, metrics = jax.jit(method.step)(state, **batch)

    x = batch["x"] + np.broadcast_to(state.deltas, (3, 4))[batch["domains"]]
    penalty = jax.jit(
        lambda: getattr(objectives, f"{name}_penalty")(
            lambda rows: apply(PARAMS, rows), **batch | {"x": x}, norm=norm
        )
    )
    assert_close(metrics["penalty"], penalty())
    sizes = np.linalg.norm(after.deltas, 2 if norm == "l2" else np.inf, axis=-1)
    assert_close(metrics["delta_norm"], sizes)


@slow
def test_at_reports_the_mean_size_of_its_deltas():
    method = steps.at(apply, optax.sgd(RATE), eps=1.0, alpha=0.25, steps=1)
    _, metrics = jax.jit(method.step)(method.init(KEY, PARAMS), **toy.stacked(0))
    assert metrics["delta_norm"] == pytest.approx(0.25)


@slow
@pytest.mark.parametrize("name", toy.METHODS)
def test_flat_batches_scan_and_vmap_equal_plain_steps(name):
    method = make(name, optimiser=optax.sgd(RATE, momentum=0.5), num_domains=3)
    step, batches = jax.jit(method.step), [toy.stacked(seed) for seed in range(3)]
    first = state = start(name, method)
    for batch in batches:
        state, metrics = step(state, **batch)
    chex.assert_trees_all_equal_shapes_and_dtypes(first, state)

    def train(state):
        order = np.random.default_rng(0).permutation(24)
        x, y = (np.stack([batch[part] for batch in batches]) for part in "xy")
        rows = x.reshape(3, 24, 4)[:, order], y.reshape(3, 24)[:, order]
        return jax.lax.scan(lambda s, xy: method.step(s, *xy, domains=order // 8), state, rows)

    other = start(name, method, jax.tree.map(np.negative, PARAMS), jax.random.key(1))
    states, history = jax.jit(jax.vmap(train))(
        jax.tree.map(lambda *two: np.stack(two), other, first)
    )
    assert_close(jax.tree.map(lambda leaf: leaf[1], states), state)
    assert_close(jax.tree.map(lambda leaf: leaf[1, -1], history), metrics)


@slow
@pytest.mark.parametrize("unrolled", [8, 1])
def test_in_the_sequential_order_an_absent_domain_takes_no_turn(monkeypatch, unrolled):
    monkeypatch.setattr("datjax.core.loops.UNROLLED", unrolled)
    method, batch = make("dat sequential", optimiser=optax.adam(0.1)), toy.flat(1)
    state, step = start("dat", method), jax.jit(method.step)
    after, metrics = step(state, **batch)
    without = state._replace(deltas=state.deltas[::2])
    expected, its_metrics = step(without, **batch | {"domains": batch["domains"] // 2})
    assert_close((after.params, after.deltas[::2]), (expected.params, expected.deltas))
    assert_close(metrics["loss"], its_metrics["loss"])
    assert after.opt_state[0].count == 2 and (after.deltas[1] == state.deltas[1]).all()
    assert np.isnan(step(state, **batch | {"domains": batch["domains"] + 1})[1]["loss"])


@pytest.mark.parametrize("name", quick_only(["dat", "dat sequential"], "dat"))
def test_an_ascent_of_optax_gives_delta_momentum(name):
    """The loss is linear in x and nothing trains, so each δ's gradient is its domain's y."""
    ascent = optax.chain(optax.trace(0.5), projected_ascent(9.0, lambda count: 1 / (1 + count)))
    linear = {"loss": lambda out, y: (out * y).sum(axis=1), "eps": 9.0, "alpha": None}
    method = make(name, lambda params, x: x, ascent=ascent, **linear)
    state = method.init(KEY, (), (2, 2))._replace(deltas=np.zeros((2, 2)))
    for y in ([[[8.0, 0]], [[0, 8.0]]], [[[0, 3.0]], [[0, -5.0]]]):
        state, _ = jax.jit(method.step)(state, np.zeros((2, 1, 2)), np.array(y))
    assert_close(state.deltas, np.array([[1 + 0.4, 0.3], [0, 1 - 0.5]]), rtol=1e-6)


@slow
def test_eps_and_alpha_may_be_schedules():
    method = make("dat", eps=lambda step: 0.1 * step, alpha=lambda step: 5.0 * step)
    state, sizes = start("dat", method), []
    for seed in range(3):
        state, metrics = jax.jit(method.step)(state, **toy.stacked(seed))
        sizes.append(metrics["delta_norm"])
    assert_close(np.array(sizes), np.repeat([[0], [0.1], [0.2]], 3, axis=1), rtol=1e-6)


@slow
@pytest.mark.parametrize(
    "optimiser",
    [
        optax.lbfgs(),
        optax.polyak_sgd(0.5),
        optax.MultiSteps(optax.adamw(0.1), 2),
        optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau()),
    ],
)
def test_optimisers_that_need_more_than_a_gradient_learn(optimiser):
    method = make("dat", optimiser=optimiser)
    state, step, losses = start("dat", method), jax.jit(method.step), []
    for _ in range(30):
        state, metrics = step(state, **toy.stacked(0))
        losses.append(metrics["loss"])
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("name", quick_only(toy.METHODS, "dat"))
def test_a_stateful_function_keeps_only_the_descents_state_and_gets_new_keys(name):
    def counting(params, passes, key, x):
        noise = 0.0 if key is None else jax.random.uniform(key)
        return (apply(params, x), noise), passes + 1

    method = make(name, counting, stateful=True, has_aux=True)
    first, step = start(name, method, model_state=0), op_by_op(method.step)
    second, metrics = step(first, *toy.stacked(0).values())
    third, later = step(second, *toy.stacked(0).values())
    turns = 3 if name == "dat sequential" else 1
    assert third.model_state == 2 * turns
    assert len(np.unique([metrics["aux"], later["aux"]])) == 2 * turns
    assert_close(step(first, *toy.stacked(0).values())[1], metrics)
    assert steps.predict(counting, third, np.ones((1, 4)))[1] == 0


@slow
def test_a_pytree_of_inputs_with_a_regression_loss_moves_only_its_deltas_leaves():
    def network(w, x):
        return x["signal"].mean(axis=1) @ w + x["site"]

    x = {"signal": np.ones((2, 1, 5, 1)), "site": np.zeros((2, 1), int)}
    method = steps.dat(
        network, optax.sgd(1.0), eps=0.5, alpha=1.0, clip=(0, 1.25), loss=optax.squared_error
    )
    state = method.init(KEY, np.ones(1), {"signal": (2, 1)})
    state = state._replace(deltas={"signal": np.zeros((2, 1))})
    state, metrics = jax.jit(method.step)(state, x, np.array([[0.0], [2.0]]))
    assert_close(state.deltas, {"signal": np.array([[0.5], [-0.5]])})
    assert metrics["loss"] == pytest.approx((1.25**2 + 1.5**2) / 2)


def test_donating_the_state_leaves_the_callers_parameters():
    params, method = jax.device_put(PARAMS), make("erm")
    jax.jit(method.step, donate_argnums=0)(method.init(KEY, params), **toy.stacked(0))
    assert_close(params, PARAMS)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make("dat", order="together"), "order must be one of"),
        (lambda: make("dat", norm="l1"), "norm must be one of"),
        (lambda: make("dat", alpha=None), "either alpha"),
        (lambda: make("dat", alpha=-0.1), "alpha is a length"),
        (lambda: make("dat", ascent=optax.identity()), "either alpha"),
        (lambda: make("dat simultaneous", clamp=2), "cannot clamp"),
        (lambda: make("uat", order="sequential"), "no sequential order"),
        (lambda: make("dat", delta_shape=(3, 4)), "`init` takes delta_shape"),
        (lambda: make("erm", optimiser=optax.adam), r"optax.adam\(1e-3\)"),
        (lambda: make("erm", PARAMS), "not a dict"),
        (lambda: make("erm").init(KEY, PARAMS, model_state={}), "stateful=True"),
        (lambda: make("dat").init(KEY, PARAMS), "delta_shape"),
        (lambda: make("dat").init(KEY, PARAMS, (4,)), r"\(domains, \*input_shape\)"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@pytest.mark.parametrize("name", ["dat", "dat sequential"])
def test_a_batch_of_other_domains_than_the_deltas_is_refused(name):
    method = make(name)
    state = jax.eval_shape(lambda: method.init(KEY, PARAMS, (2, 4)))
    with pytest.raises(ValueError, match="3 domains, but there are 2"):
        jax.eval_shape(method.step, state, **toy.stacked(0))
