"""Optimisers, schedules and frozen parameters: against PyTorch, and through a study."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import datjax
from datjax.algorithms import (
    ALGORITHMS,
    Algorithm,
    Batch,
    HParams,
    Task,
    descend,
    hparam,
    init_state,
)
from datjax.algorithms.optimiser import Optimiser, is_frozen, with_optimiser
from datjax.models.mlp import MLP
from datjax.training.optimising import find_optimiser
from datjax.training.settings import RunSettings
from tests.algorithms.test_replay import as_params, assert_close, set_up, traced_step
from tests.algorithms.toy import KEY
from tests.plans import plan
from tests.references import reference
from tests.studies import records, write_blobs

X = np.random.default_rng(0).normal(size=(90, 4))
DATA = X, X[:, 0] > 0, np.arange(90) % 3
SMALL = {"steps": 6, "width": 4, "eval_every": 6, "select": "last"}
ERM = ALGORITHMS["erm"]


@pytest.mark.parametrize("wanted", reference("optimisers.json"), ids=lambda c: str(c["settings"]))
def test_trajectories_are_pytorchs(wanted, x64):
    case = reference("steps/erm_weight_decay.json")
    algorithm, task, hp, state = set_up(case)
    state = with_optimiser(state, find_optimiser(RunSettings(steps=6, **wanted["settings"]), {}))
    for step in case["steps"]:
        batch = Batch(np.array(step["x"]), np.array(step["y"]), KEY)
        state, _ = traced_step(algorithm, task, hp, state, batch, ())
    *body, head = wanted["layers"]
    assert_close(state.params, as_params({"featurizer": body, "classifier": head}))


@pytest.mark.parametrize(
    ("pattern", "frozen"),
    [
        ("layer1", [True, True, False]),
        ("layer1.0", [True, False, False]),
        ("layer1*", [True, True, True]),
        ("bn1, layer10/kernel", [False, True, True]),
        ("featurizer/conv1", [False, False, False]),
    ],
)
def test_a_pattern_is_whole_parts_of_a_name(pattern, frozen):
    names = "layer1.0/conv1/kernel", "layer1.1/bn1/bias", "layer10/kernel"
    assert [is_frozen(f"featurizer/{name}", pattern) for name in names] == frozen


def test_a_frozen_start_has_no_state_and_no_backward_pass():
    task, hp = Task(MLP(64, 4), (64,), 2, 1), HParams()
    batch = Batch(np.zeros((1, 256, 64), np.float32), np.zeros((1, 256), int), KEY)
    optimiser = Optimiser(freeze="layer[012]")
    state = jax.eval_shape(lambda: with_optimiser(init_state(task, hp, KEY), optimiser))
    assert len(jax.tree.leaves(state.opt_state.state.mu)) == 4
    compiled = jax.jit(lambda state, batch: ERM.step(task, hp, state, batch)).lower(state, batch)
    # Four products forwards, and one for the last layer's gradient. Unfrozen, there are eleven.
    assert 5 < compiled.compile().cost_analysis()["flops"] / (2 * 256 * 64 * 64) < 5.6


def constant_slope(task, hp, state, batch, draws):
    return descend(
        hp, state, lambda params: (params["classifier"]["bias"].sum(), (state.stats, {}))
    )


@pytest.mark.slow
def test_a_plug_in_gets_the_optimiser_and_frozen_weights_neither_decay_nor_round():
    def trained(**settings):
        own = Algorithm(HParams, constant_slope)
        return datjax.fit(*DATA, own, **SMALL | {"lr": 0.1, "weight_decay": 0} | settings).params

    first = trained(lr=0, average="none")
    found = trained(optimizer=optax.sgd(0.5), schedule="linear", average="none")
    assert_allclose(first["classifier"]["bias"] - found["classifier"]["bias"], 0.5 * 3.5, rtol=1e-5)
    found = trained(optimizer=optax.MultiSteps(optax.sgd(0.5), 2), average="none")
    assert_allclose(first["classifier"]["bias"] - found["classifier"]["bias"], 0.5 * 3, rtol=1e-5)
    found = trained(freeze="layer0", weight_decay=0.1, average="ema")["featurizer"]
    assert_array_equal(found["layer0"]["kernel"], first["featurizer"]["layer0"]["kernel"])
    assert (found["layer1"]["kernel"] != first["featurizer"]["layer1"]["kernel"]).all()


@pytest.mark.slow
def test_a_search_of_optimisers_pauses_resumes_and_reaches_workers(tmp_path):
    (tmp_path / "rules.py").write_text("import optax\n\nlion = optax.lion(1e-2)\n")
    asked = {"data": write_blobs(tmp_path / "blobs.npz"), "algorithm": "dat", "test_domain": "c"}
    asked |= {"steps": 9, "width": 4, "eval_every": 2, "batch_size": 8, "schedule": "cosine"}
    asked |= {"grid": {"optimizer": ["sgd", "adamw", f"{tmp_path}/rules.py:lion"]}, "warmup": 2}
    whole = datjax.run(**asked, out=tmp_path / "whole", workers=2)
    halved = datjax.run(**asked, out=tmp_path / "halved", strategy="halving", devices=1)
    assert whole.runs().validation.notna().all() and whole.records().loss.nunique() == 15
    (winner,) = halved.runs().query("status == 'done'").folder
    assert records(halved.folder)[winner] == records(whole.folder)[winner]


def test_a_plug_ins_name_keeps_a_key_from_the_other_methods():
    class Own(HParams):
        warmup: float = hparam(0.1)

    own = Algorithm(Own, constant_slope, name="own")
    spec = plan(data="tinted-digits", algorithm=["erm", own], set={"own.warmup": 0.5})
    assert [m.space["warmup"].default for m in spec.methods["tinted-digits"].values()] == [0, 0.5]


def with_own_optimiser(task, hp, key):
    return init_state(task, hp, key).replace(opt_state=())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": "layer0,layr1"}, "'layr1', which names no parameter.*featurizer/layer1"),
        ({"freeze": "*"}, "nothing would be trained"),
        ({"optimizer": "lion"}, "adam, adamw, sgd"),
        ({"optimizer": optax.lion}, "with its rate"),
        ({"optimizer": optax.lbfgs()}, "fails with TypeError"),
        ({"warmup": 5, "algorithm": ERM._replace(init=with_own_optimiser)}, "optimiser of its own"),
    ],
)
def test_what_cannot_work_is_refused_before_training(settings, message):
    with pytest.raises(datjax.UserError, match=message):
        datjax.fit(*DATA, **SMALL, **settings)
