"""Modules of Linen, NNX and Equinox, with batch norm and dropout, in the steps and the losses."""

import dataclasses
import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from datjax import objectives, steps
from datjax.identities import check
from datjax.perturbations import ascend
from tests.steps import toy
from tests.steps.test_devices import WAYS, on_one_device
from tests.steps.toy import KEY, make, start

pytestmark = pytest.mark.slow
MOMENTUM = 0.9


class LinenNet(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(not train, momentum=MOMENTUM, name="norm")(x)
        return nn.Dense(3)(nn.Dropout(self.rate, deterministic=not train)(nn.relu(nn.Dense(8)(x))))


class EquinoxNet(eqx.Module):
    norm: eqx.nn.BatchNorm
    hidden: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    out: eqx.nn.Linear

    def __init__(self, rate):
        self.norm = eqx.nn.BatchNorm(4, "examples", momentum=MOMENTUM, mode="batch")
        self.hidden, self.out = eqx.nn.Linear(4, 8, key=KEY), eqx.nn.Linear(8, 3, key=KEY)
        self.dropout = eqx.nn.Dropout(rate)

    def __call__(self, x, state, *, key=None):
        x, state = self.norm(x, state)
        return self.out(self.dropout(jax.nn.relu(self.hidden(x)), key=key)), state


def nnx_net(rate):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.BatchNorm(4, momentum=MOMENTUM, rngs=rngs),
        nnx.Linear(4, 8, rngs=rngs),
        nnx.relu,
        nnx.Dropout(rate, rngs=rngs),
        nnx.Linear(8, 3, rngs=rngs),
    )


@dataclasses.dataclass
class Case:
    """A network, and how its own library evaluates a trained state and reads its running mean."""

    model: object
    params: object
    evaluate: object
    running_mean: object
    model_state: object = None

    def start(self, name, method):
        return start(name, method, self.params, model_state=self.model_state)


def linen_case(rate=0.3):
    model = LinenNet(rate)
    return Case(
        model,
        jax.jit(model.init)(KEY, np.ones((1, 4))),
        lambda state, x: model.apply(state.params | state.model_state, x),
        lambda state: state.model_state["batch_stats"]["norm"]["mean"],
    )


def nnx_case(rate=0.3):
    model = nnx_net(rate)

    def trained(state):
        copy = nnx.clone(model)
        nnx.update(copy, state.params, state.model_state)
        copy.eval()
        return copy

    return Case(model, model, lambda s, x: trained(s)(x), lambda s: trained(s).layers[0].mean[...])


def equinox_case(rate=0.3):
    model, model_state = eqx.nn.make_with_state(EquinoxNet)(rate)

    def evaluate(state, x):
        trained = eqx.nn.inference_mode(eqx.combine(state.params, model))
        return jax.vmap(lambda row: trained(row, state.model_state)[0])(x)

    def running_mean(state):
        return state.model_state.get(model.norm.batch_state_index)[0]

    return Case(model, model, evaluate, running_mean, model_state)


CASES = {"linen": linen_case, "nnx": nnx_case, "equinox": equinox_case}


@pytest.mark.parametrize("library", CASES)
def test_a_module_learns_predicts_and_is_checked(library):
    case, x = CASES[library](), toy.stacked(0)["x"]
    y, rows = x[..., :3].argmax(axis=-1), x.reshape(-1, 4)
    method = make("dat", case.model, optax.adam(0.05), eps=0.05)
    first = state = case.start("dat", method)
    step = jax.jit(method.step)

    after, metrics = step(state, x, y)
    # The statistics have moved once, by the descent, and so with the new δs.
    mean = (x + np.asarray(after.deltas)[:, None]).mean(axis=(0, 1))
    np.testing.assert_allclose(case.running_mean(after), (1 - MOMENTUM) * mean, atol=1e-6)
    assert step(state, x, y)[1]["loss"] == metrics["loss"]
    assert step(state._replace(step=after.step), x, y)[1]["loss"] != metrics["loss"]  # dropout

    for _ in range(80):
        state, _ = step(state, x, y)
    chex.assert_trees_all_equal_shapes_and_dtypes(first, state)
    assert step._cache_size() == 1
    logits = steps.predict(case.model, state, rows)
    np.testing.assert_allclose(logits, case.evaluate(state, rows), atol=1e-5)
    assert (logits.argmax(axis=1) == y.ravel()).mean() > 0.9

    result = check(case.model, x, y, state=state)
    assert result.cause == "offset" and max(dataclasses.astuple(result.corrected)) < 1e-10
    expected = objectives.irm_penalty(logits.reshape(3, 8, 3), y, reduce=False)
    penalties = [terms.irm_penalty for terms in result.by_domain.values()]
    np.testing.assert_allclose(penalties, expected, rtol=1e-3)


@pytest.mark.parametrize("name", sorted(toy.METHODS.keys() - {"dat"}))
@pytest.mark.parametrize("library", CASES)
def test_every_method_keeps_the_form_of_a_modules_state(library, name):
    case = CASES[library]()
    method = make(name, case.model, num_domains=3)
    state = jax.eval_shape(lambda: case.start(name, method))
    after, _ = jax.eval_shape(method.step, state, **toy.flat(0))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, after)


@pytest.mark.parametrize("library", CASES)
def test_a_module_trains_on_several_devices(library):
    """On a mesh, batch norm and dropout are those of one device. Replicas have their own."""
    case, batches = CASES[library](), [toy.stacked(0)]
    make_method = functools.partial(make, "dat", case.model)
    state = case.start("dat", make_method())
    expected, _ = jax.device_get(on_one_device(make_method, state, batches))
    for way, train in WAYS.items():
        if (library, way) == ("equinox", "shard_map"):
            with pytest.raises(TypeError, match="check_vma=False"):
                train(make_method, state, batches)
            train = functools.partial(train, check_vma=False)
        after, _ = jax.device_get(train(make_method, state, batches))
        if way.endswith("axes"):
            chex.assert_trees_all_close(after, expected, atol=1e-5)
        mean = (batches[0]["x"] + after.deltas[:, None]).mean(axis=(0, 1))
        np.testing.assert_allclose(case.running_mean(after), (1 - MOMENTUM) * mean, atol=1e-6)


def test_other_ways_to_write_a_module_take_the_same_step():
    class Flagged(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.ones((4, 3)))

        def __call__(self, x, *, deterministic, rngs):
            return nnx.Dropout(0.0)(x, deterministic=deterministic, rngs=rngs) @ self.w[...]

    class Batched(eqx.Module):
        w: jax.Array

        def __call__(self, x):
            return x.reshape(len(x), -1) @ self.w

    dense, w = nn.Dense(3, use_bias=False), jnp.ones((4, 3))
    forms = [
        (dense.apply, {"params": {"kernel": w}}),
        (dense, {"kernel": w}),
        (Flagged(), Flagged()),
        (Batched(w), Batched(w)),
        (eqx.filter_jit(lambda w, x: x @ w), w),
    ]
    x, y = toy.stacked(0).values()
    expected = w - toy.RATE * np.einsum("eif,eic->fc", x, 1 / 3 - np.eye(3)[y]) / y.size
    for network, params in forms:
        method = make("erm", network)
        after, _ = jax.jit(method.step)(method.init(KEY, params), x, y)
        np.testing.assert_allclose(*jax.tree.leaves(after.params), expected, atol=1e-6)


def test_a_module_without_what_it_needs_says_so():
    case, (x, y) = equinox_case(), toy.stacked(0).values()
    with pytest.raises(ValueError, match="make_with_state"):
        make("erm", case.model).init(KEY, case.model)
    state = make("erm", case.model).init(KEY, (case.model, case.model_state))
    chex.assert_trees_all_equal(state.model_state, case.model_state)
    with pytest.raises(TypeError, match="the module itself"):
        make("erm", nnx_net(0.1)).init(KEY, toy.PARAMS)
    with pytest.raises(TypeError, match="in place of the function"):
        make("erm", lambda model, x: model(x)).init(KEY, nnx_net(0.1))
    with pytest.raises(TypeError, match="`check` as state"):
        check(LinenNet(0.1), x, y)


def test_the_losses_take_an_nnx_module_in_training_and_only_the_descent_changes_it():
    model, (x, y), deltas = nnx_net(0.3), toy.stacked(0).values(), jnp.zeros((3, 4))

    @nnx.jit
    def step(model):
        def loss(model, deltas):
            return objectives.dat_loss(model, x, y, deltas)

        moved = ascend(functools.partial(loss, model), deltas, eps=1.0, alpha=0.5)
        return moved, objectives.dat_penalty(model, x, y), nnx.grad(loss)(model, moved)

    moved, penalty, _ = step(model)
    np.testing.assert_allclose(np.linalg.norm(moved, axis=1), 0.5, rtol=1e-5)
    mean = (x + np.asarray(moved)[:, None]).mean(axis=(0, 1))
    np.testing.assert_allclose(model.layers[0].mean[...], (1 - MOMENTUM) * mean, atol=1e-6)
    assert penalty > 0
    with pytest.raises(TypeError, match=r"nnx\.clone"):
        objectives.dat_penalty(lambda rows: model(rows), x, y)


@pytest.mark.parametrize("form", ["nnx", "linen", "bound", "closure"])
def test_a_new_flax_network_holds_as_printed_only_by_its_zero_biases(form):
    x, y = toy.stacked(0).values()
    linen = linen_case()
    network, options = {
        "nnx": (nnx_net(0.3), {}),
        "linen": (linen.model, {"state": linen.params}),
        "bound": (linen.model.bind(linen.params), {}),
        "closure": (lambda rows: linen.model.apply(linen.params, rows), {}),
    }[form]
    result = check(network, x, y, **options)
    assert result.cause in (None, "low precision") and result.zero_biases
    assert "Training moves them" in " ".join(str(result).split())
    if form == "nnx":  # it is still in training, and has seen no batch
        assert not network.layers[3].deterministic and not network.layers[0].mean[...].any()


def test_an_equinox_module_is_checked_with_its_state_or_without():
    case, (x, y) = equinox_case(), toy.stacked(0).values()
    mlp = eqx.nn.MLP(4, 3, 8, 1, use_bias=False, use_final_bias=False, key=KEY)
    assert check(mlp, x, y).cause is None
    assert check(case.model, x, y, state=case.model_state).cause == "offset"
