"""What the engine and the user may expect of every algorithm in the registry."""

import dataclasses
import functools
import re

import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from datjax.algorithms import ALGORITHMS, summary
from datjax.algorithms.optimiser import Optimiser, with_optimiser
from datjax.errors import UserError
from datjax.support.settings import Range, declared, draw_values
from tests.algorithms import toy
from tests.algorithms.toy import LIVE_TASK, TASK, examples, settings, train, train_briefly

QUICK = {"erm", "irm", "dat"}
# The scope keeps an algorithm's tests together, so that they share its compiled steps.
pytestmark = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in ALGORITHMS],
    scope="module",
)

COMPARE_DOMAINS = {"vrex", "groupdro", "dann", "cdann", "mmd", "coral", "mldg", "mixup"}
COMPARE_DOMAINS |= {"fish", "fishr", "andmask", "eqrm"}
COMPARE_EXAMPLES = {"irm", "coral", "fishr", "ib-erm", "ib-irm"}
NEED_IMAGES = {"arm", "ldat", "colour-dat"}
NEED_CLASSES = {"rsc", "sagnet", "cdann"}
PERTURB_TABLES = {"at", "uat", "dat", "wrm", "ada", "mat", "ensemble-uat"}

# The forward passes of one step on 2 domains that reach the statistics, where there is not just one
PASSES = dict.fromkeys(["groupdro", "mixup", "mmd", "coral", "mtl", "andmask", "eqrm"], 2)
PASSES |= {"sagnet": 3, "mldg": 4, "fish": 2 * 0.5}  # Fish goes half of the way
PASSES["auto"] = np.array([1, 1, 2])  # of its members


def traced_settings(name):
    fields = dataclasses.fields(ALGORITHMS[name].hparams)
    return [field.name.rstrip("_") for field in fields if field.metadata["pytree_node"]]


def assert_finite(tree):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def refused(name, task, hp):
    try:
        ALGORITHMS[name].check(task, hp)
    except UserError as error:
        return str(error)
    return None


def test_learns(name):
    hp = settings(name)
    assert ALGORITHMS[name].check(TASK, hp) is None
    state, _ = train(name, TASK, hp, steps=120)
    x, y = examples(TASK, 64)
    logits = np.asarray(toy.predict(name, TASK, hp, state, x[0]))
    assert (logits.argmax(axis=1) == y[0]).mean() > 0.9
    assert summary(name).endswith(".")


def test_state_keeps_its_structure_and_metrics_are_scalars(name):
    first, _ = train(name, TASK, settings(name), steps=0)
    last, history = train(name, TASK, settings(name), steps=5)
    chex.assert_trees_all_equal_shapes_and_dtypes(first, last)
    assert last.step == 5
    assert all(leaf.size for leaf in jax.tree.leaves(last))
    assert "loss" in history[0]
    chex.assert_shape(jax.tree.leaves(history), ())


def test_new_draws_anneals_and_turns_do_not_retrace(name):
    known = declared(ALGORITHMS[name].hparams)
    space = {key: Range(known[key].default, known[key].search) for key in traced_settings(name)}
    traced_before = toy.TRACES.total()
    train(name, TASK, settings(name), steps=6)
    traced = toy.TRACES.total()
    assert traced - traced_before <= (2 if ALGORITHMS[name].refresh else 1)
    for draw in range(3):
        assert_finite(train(name, TASK, settings(name, **draw_values(space, draw, 0)), steps=2))
    assert toy.TRACES.total() == traced


def test_every_rate_weight_and_schedule_changes_the_update(name):
    known = declared(ALGORITHMS[name].hparams)
    followed = {setting.like for setting in known.values()}  # DANN's lr only sets lr_g and lr_d
    usual, _ = train(name, TASK, settings(name), steps=6)
    for key in set(traced_settings(name)) - followed:
        value = toy.SETTINGS.get(key, known[key].default)
        if value is not None:
            other = settings(name, **{key: value + 1 if known[key].kind is int else value / 4})
            changed, _ = train(name, TASK, other, steps=6)
            same = jax.tree.map(np.array_equal, changed.params, usual.params)
            assert not jax.tree.all(same), key


@pytest.mark.parametrize("classes", [1, 2])
def test_missing_classes(name, classes):
    data = functools.partial(examples, classes=classes)
    assert_finite(train(name, TASK, settings(name), 6, data))


def test_identical_examples_and_domains(name):
    """All variances and distances are 0, where a careless root or ratio gives NaN."""

    def blank(task, count, seed):
        return jax.tree.map(np.zeros_like, examples(task, count))

    assert_finite(train(name, TASK, settings(name), 6, blank))


@pytest.mark.slow
def test_one_domain_and_a_batch_of_one(name):
    """An algorithm trains with both, but for any that it refuses."""
    task, hp = dataclasses.replace(TASK, num_domains=1), settings(name, batch_size=1)
    if name in COMPARE_DOMAINS:
        assert "2 training domains, because" in refused(name, task, settings(name))
        task = TASK
    if name in COMPARE_EXAMPLES:
        assert "batch_size of at least 2, because" in refused(name, TASK, hp)
        hp = settings(name)
    if name in ("mixstyle", "dsu"):  # which need two examples, of any domains
        assert "batch_size of at least 2, because" in refused(name, task, hp)
        assert_finite(train_briefly(name, TASK, hp, steps=4))
        hp = settings(name)
    assert not refused(name, task, hp)
    assert_finite(train_briefly(name, task, hp, steps=4))


@pytest.mark.slow
def test_tables(name):
    task, hp = dataclasses.replace(TASK, input_shape=(12,), bounds=None, numeric=5), settings(name)
    if name in NEED_IMAGES:
        assert "needs images, because" in refused(name, task, hp)
        return
    assert not refused(name, task, hp)
    assert bool(refused(name, dataclasses.replace(task, numeric=0), hp)) == (name in PERTURB_TABLES)
    state = toy.shapes(name, task, hp)
    with jax.numpy_rank_promotion("raise"):
        after, _ = toy.step.eval_shape(name, task, hp, state, *examples(task, 8), toy.keys())
    chex.assert_trees_all_equal_shapes_and_dtypes(state, after)


@pytest.mark.slow
def test_regression_under_another_optimiser_with_frozen_parameters(name):
    task, hp = dataclasses.replace(TASK, regression=True), settings(name)
    if name in NEED_CLASSES:
        assert "needs classes, because" in refused(name, task, hp)
        task = TASK

    def data(task, count, seed):
        x, y = examples(task, count, seed)
        return x, 2 * np.eye(3, dtype=np.float32)[y] if task.regression else y

    first, _ = train(name, task, hp, steps=0)
    optimiser = Optimiser("adamw", "cosine", "layer0/bias", steps=150, warmup=3, clip_norm=5.0)
    state = with_optimiser(first, toy.as_arrays(optimiser))
    state, _ = train(name, task, hp, 120, data, state=state)
    before, after = (one.params["featurizer"]["layer0"] for one in (first, state))
    np.testing.assert_array_equal(after["bias"], before["bias"])
    assert (after["kernel"] != before["kernel"]).all()
    x, y = examples(task, 64)
    outputs = np.asarray(toy.predict(name, task, hp, state, x[0]))
    assert (outputs.argmax(axis=1) == y[0]).mean() > 0.9


@pytest.mark.slow
def test_sampled_domains_keep_their_own_state(name):
    task, hp = dataclasses.replace(TASK, num_domains=5, domains_per_step=2), settings(name)
    if name in ("ada", "ensemble-uat"):
        assert refused(name, task, hp)
        return
    first, _ = train(name, task, hp, steps=0)
    (x, y), domains = examples(task, 8), np.array([1, 3])
    batch = x[domains], y[domains], toy.keys(), domains
    after, _ = jax.device_get(toy.uncompiled_step(name, task, toy.as_arrays(hp), first, *batch))
    assert_finite(after)
    for old, new in zip(*(jax.tree.leaves(one.extra) for one in (first, after)), strict=True):
        assert ALGORITHMS[name].by_domain is not None
        if ALGORITHMS[name].by_domain and "dann" not in name:
            moved = (old != new).reshape(5, -1).any(axis=1)
            assert np.flatnonzero(moved).tolist() == [1, 3]
    if name == "groupdro":
        np.testing.assert_allclose(np.exp(after.extra).sum(), 1, rtol=1e-6)


@pytest.mark.slow
def test_the_program_does_not_grow_with_the_domains(name):
    def size(domains):
        task, hp = dataclasses.replace(LIVE_TASK, num_domains=domains), settings(name)
        state = toy.shapes(name, task, hp)
        lowered = toy.step.lower(name, task, hp, state, *examples(task, 8), toy.keys())
        return len(lowered.as_text().splitlines())

    assert size(100) < 1.1 * size(10)


@pytest.mark.slow
def test_live_batch_norm_in_bfloat16(name):
    task, hp = dataclasses.replace(LIVE_TASK, featurizer=toy.ConvNet(jnp.bfloat16)), settings(name)
    state, history = train_briefly(name, task, hp, steps=4)
    assert_finite((state, history))
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state, history))} == {"float32", "int32"}
    assert (state.stats["featurizer"]["norm"]["mean"] != 0).all()
    np.testing.assert_array_equal(state.stats["featurizer"]["passes"], 4 * PASSES.get(name, 1))
    _, in_float32 = train_briefly(name, LIVE_TASK, hp, steps=1)
    np.testing.assert_allclose(history[0]["loss"], in_float32[0]["loss"], atol=0.03)


@pytest.mark.slow
def test_four_devices_equal_one(name):
    hp, mesh = settings(name), Mesh(jax.devices()[:4], ("examples",))
    shard = functools.partial(
        jax.device_put, device=NamedSharding(mesh, PartitionSpec(None, "examples"))
    )
    first, _ = train(name, LIVE_TASK, hp, steps=0)
    replicated = jax.device_put(first, NamedSharding(mesh, PartitionSpec()))
    one = train_briefly(name, LIVE_TASK, hp, steps=3)
    four = train(name, LIVE_TASK, hp, steps=3, place=shard, state=replicated)
    chex.assert_trees_all_close(one, four, atol=1e-4, rtol=1e-4)

    # Devices may exchange features and labels. If they gather images, each computes every row.
    batch = *shard(examples(LIVE_TASK, hp.batch_size)), toy.keys()
    program = toy.step.lower(name, LIVE_TASK, toy.as_arrays(hp), replicated, *batch).compile()
    gathered = re.findall(r"\[([\d,]*)\]\S* all-(?:gather|to-all)", program.as_text())
    assert all(len(shape.split(",")) <= 3 for shape in gathered)


@pytest.mark.slow
def test_no_convolution_is_left_in_a_loop_or_branch(name):
    def check(jaxpr, inside):
        for equation in jaxpr.eqns:
            kind, about = equation.primitive.name, equation.params
            assert not (inside and kind == "conv_general_dilated")
            rolled = kind == "scan" and about["unroll"] < max(about["length"], 2)
            for inner in jax.extend.core.jaxprs_in_params(about):
                check(inner, inside or rolled or kind in ("while", "cond"))

    hp, batch = toy.as_arrays(settings(name)), (*examples(LIVE_TASK, 8), toy.keys())
    state = toy.start(name, LIVE_TASK, hp)
    check(toy.step.trace(name, LIVE_TASK, hp, state, *batch).jaxpr.jaxpr, False)


@pytest.mark.slow
def test_prediction_exports_for_any_batch_size(name):
    hp, algorithm = settings(name), ALGORITHMS[name]
    state = toy.shapes(name, TASK, hp)
    (size,) = [algorithm.eval_batch] if algorithm.eval_batch else jax.export.symbolic_shape("n")
    x = jax.ShapeDtypeStruct((size, *TASK.input_shape), np.float32)
    predict = jax.jit(functools.partial(algorithm.predict, TASK, hp))
    (logits,) = jax.export.export(predict)(state.params, state.stats, x).out_avals
    assert logits.shape == (size, TASK.num_classes)
