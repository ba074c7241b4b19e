import dataclasses

import chex
import jax
import numpy as np
import pytest

from datjax.algorithms import ALGORITHMS
from datjax.study.execution.workspace import Workspace
from datjax.study.options import Machine
from datjax.training import compiled, evaluation, loop, step
from datjax.training.flatten import to_arrays
from datjax.training.loop import Diverged, Hooks, Training
from datjax.training.networks import variable_shapes
from datjax.training.placement import on_devices
from datjax.training.settings import RunSettings
from tests.plans import plan
from tests.training.jobs import ON_DEMO, RANDOM, SPLITS, X, Y, job, stop_at, train, untimed


def assert_resumes_exactly(made, folder, stop):
    unbroken = train(made)
    with pytest.raises(KeyboardInterrupt):
        train(made, on_step=stop_at(stop), checkpoints=folder)
    seen = []
    resumed = train(made, on_step=seen.append, checkpoints=folder)
    assert min(seen) > stop
    assert untimed(resumed) == untimed(unbroken)
    chex.assert_trees_all_equal(to_arrays(resumed.carry), to_arrays(unbroken.carry))
    chex.assert_trees_all_equal(resumed.best, unbroken.best)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (RunSettings(steps=601, eval_every=300), [0, 300, 600]),
        (RunSettings(steps=500, eval_every=300), [0, 300, 499]),
        (RunSettings(steps=3, eval_every=1), [0, 1, 2]),
        (RunSettings(steps=1), [0]),
    ],
)
def test_evaluations_follow_the_protocol(settings, expected):
    done, steps = 0, []
    while done < settings.steps:
        done = settings.next_evaluation(done)
        steps.append(done - 1)
    assert steps == expected


def test_records_hold_the_accuracy_of_each_split():
    training = train(job("erm"))
    params = jax.device_get(training.carry.state.params)
    layer, head = params["featurizer"]["layer0"], params["classifier"]
    hidden = np.maximum(X.reshape(len(X), -1) / 255 @ layer["kernel"] + layer["bias"], 0)
    right = (hidden @ head["kernel"] + head["bias"]).argmax(-1) == Y
    last = training.progress.records[-1]
    for env, split in SPLITS.items():
        assert last[f"env{env}_in_acc"] == right[split.in_rows].mean()
        assert last[f"env{env}_out_acc"] == right[split.out_rows].mean()
    assert [record["step"] for record in training.progress.records] == [0, 4, 8]
    assert last["epoch"] == 8 * 4 / 22


def test_a_record_averages_the_steps_since_the_one_before():
    each = [r["loss"] for r in train(job("erm", eval_every=1, steps_per_call=4)).progress.records]
    grouped = [record["loss"] for record in train(job("erm")).progress.records]
    assert grouped == pytest.approx([each[0], np.mean(each[1:5]), np.mean(each[5:])])


def test_the_best_ranked_weights_are_kept_and_ties_go_to_the_earliest():
    best = train(job(), rank=lambda record: min(record["step"], 4))
    assert best.progress.best_step == 4
    chex.assert_trees_all_equal(best.best, train(job(steps=5)).best)
    assert best.best["deltas"].shape == (2, 4, 4, 3)


@pytest.mark.slow
def test_the_accelerator_path_equals_the_cpu_path():
    settings = {"normed": True, "augment": "domainbed", "average": "ema"}
    single, scanned = train(job(**settings)), train(job(steps_per_call=3, **settings))
    assert (single.length, scanned.length) == (1, 3)
    chex.assert_trees_all_close(to_arrays(scanned.carry), to_arrays(single.carry), atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [4, 6])
def test_four_devices_equal_one(batch_size):
    one, four = (train(job("irm", n, normed=True, batch_size=batch_size)) for n in (1, 4))
    assert four.placement.shards == {4: 4, 6: 2}[batch_size]
    chex.assert_trees_all_close(to_arrays(four.carry), to_arrays(one.carry), atol=2e-5)
    for ours, theirs in zip(untimed(four), untimed(one), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.slow
def test_a_checkpoint_of_four_devices_resumes_on_one(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(job("irm", 4, normed=True), on_step=stop_at(3), checkpoints=tmp_path)
    resumed = train(job("irm", normed=True), checkpoints=tmp_path)
    chex.assert_trees_all_close(resumed.best, train(job("irm", normed=True)).best, atol=2e-5)


@pytest.mark.parametrize("stop", [1, 5])
def test_resuming_is_exact(tmp_path, stop):
    assert_resumes_exactly(job(), tmp_path, stop)


@pytest.mark.slow
def test_a_stop_between_a_refresh_and_its_evaluation_does_not_repeat_it(tmp_path, monkeypatch):
    made = job("ada", ada_interval=5, ada_rounds=1)

    def stopped(self, evaluate=Training._evaluate):
        stop_at(5)(self.progress.done)
        evaluate(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Training, "_evaluate", stopped)
        train(made, checkpoints=tmp_path)
    assert train(made, checkpoints=tmp_path).carry.state.extra.rounds == 1


@pytest.mark.slow
def test_swad_resumes_exactly(tmp_path):
    made = job(normed=True, average="swad", steps=12, eval_every=1, swad_tolerance=9.0, lr=0.1)
    assert_resumes_exactly(made, tmp_path, stop=10)


@pytest.fixture(scope="module")
def workspace():
    spec = plan(data="tinted-digits", algorithm=list(ALGORITHMS), steps=6, set=ON_DEMO)
    return Workspace(spec, {}, Machine(devices=1, steps_per_call=1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_resumes_exactly(workspace, tmp_path, name):
    (run,) = (run for run in workspace.spec.runs if run.method == name)
    assert_resumes_exactly(workspace.job(run)[0], tmp_path, stop=3)


def test_a_new_draw_of_rates_compiles_nothing():
    other = job(lr=0.02, eps=3.0, alpha=0.7, weight_decay=0.1)
    train(job())
    before = compiled._compile.cache_info().misses
    train(other)
    assert compiled._compile.cache_info().misses == before


@pytest.mark.parametrize(
    "name", ["erm", *(pytest.param(n, marks=pytest.mark.slow) for n in ("arm", "ensemble-uat"))]
)
def test_pretrained_weights_reach_each_featurizer(name):
    made = job(name, normed=True)
    shapes = variable_shapes(made.program.task.featurizer, X.shape[1:])
    pretrained = jax.tree.map(lambda leaf: RANDOM.random(leaf.shape, np.float32), shapes)
    (state, _), _ = jax.jit(step.start, static_argnums=0)(made.program, made.hp, 0, pretrained)
    kernel = pretrained["params"]["Conv_0"]["kernel"]
    expected = {"erm": kernel, "arm": kernel[:, :, [0, 1, 2, 0]], "ensemble-uat": [kernel] * 2}
    np.testing.assert_array_equal(state.params["featurizer"]["Conv_0"]["kernel"], expected[name])
    variance = pretrained["batch_stats"]["BatchNorm_0"]["var"]
    assert (state.stats["featurizer"]["BatchNorm_0"]["var"] == variance).all()


def test_divergence_names_its_step():
    with pytest.raises(Diverged, match="not finite") as raised:
        train(job(lr=1e30))
    assert raised.value.step <= 1


def test_convolutions_take_one_step_a_call_on_a_cpu():
    cpu = on_devices(1)
    assert cpu.steps_per_call(100, {"kernel": np.zeros((3, 3, 2, 8))}) == 1
    assert [cpu.steps_per_call(n, {"kernel": np.zeros((2, 8))}) for n in (100, 7)] == [50, 50]


def test_a_run_that_pauses_at_an_evaluation_goes_on_exactly(tmp_path):
    paused = Training(job(), Hooks(lambda record: record["step"], checkpoints=tmp_path))
    paused.run(until=5)
    paused.save_pause()
    assert [record["step"] for record in paused.progress.records] == [0, 4]
    assert untimed(train(job(), checkpoints=tmp_path)) == untimed(train(job()))


def test_records_are_reported_in_batches_and_before_each_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "REPORT_EVERY", np.inf)
    batches = []
    train(job(), on_records=lambda records, new: batches.append(new))
    assert batches == [3]
    monkeypatch.setattr(loop.checkpoints, "save", loop.checkpoints.save_pause)  # which is quicker
    hooks = {"checkpoints": tmp_path, "checkpoint_every": 0}
    train(job(), on_records=lambda records, new: batches.append(new), **hooks)
    assert batches == [3, 1, 1, 1]


@pytest.mark.parametrize(("name", "most"), [("erm", 2**22), ("erm", 1), ("mtl", 2**22), ("mtl", 1)])
def test_every_split_gets_the_logits_of_its_own_rows(monkeypatch, name, most):
    """MTL's depend on the batch, so each split is cut into batches of its own, with no padding."""
    monkeypatch.setitem(evaluation.NUMBERS_PER_CALL, False, most)
    monkeypatch.setattr(evaluation, "batch_size", lambda *given: 32)
    made = job(name)
    algorithm = made.program.algorithm._replace(eval_batch=10 if name == "mtl" else None)
    program, parts = (
        dataclasses.replace(made.program, algorithm=algorithm),
        [[5, 3], [], range(7, 88)],
    )
    training, calls = Training(made, Hooks()), []
    evaluator = evaluation.Evaluator(program, made.loader, [np.array(p, int) for p in parts])
    found = evaluator.logits(training.hp, training.carry.weights, lambda: calls.append(1))
    assert len(calls) == {"erm": (1, 3), "mtl": (3, 10)}[name][most == 1]
    predict = jax.jit(
        lambda x: algorithm.predict(program.task, made.hp, *training.carry.weights, x)
    )
    for logits, rows in zip(found, parts, strict=True):
        batches = [predict(X[rows[i : i + 10]] / 255) for i in range(0, len(rows), 10)]
        np.testing.assert_allclose(logits, np.concatenate([np.zeros((0, 2)), *batches]), atol=1e-5)
