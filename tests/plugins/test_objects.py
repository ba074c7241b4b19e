"""Algorithms and models that are passed as Python objects."""

import json
import pickle
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import linen as nn
from flax import nnx

import datjax
from datjax import UserError, fit, load
from datjax.algorithms import ALGORITHMS, Algorithm, Batch, HParams, Task, forward, from_penalty
from datjax.algorithms.network import encode, init_network
from datjax.training.model_spec import as_object
from datjax.training.networks import as_network
from tests.plans import plan_call

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_algorithm.py"
X = np.random.default_rng(0).normal(size=(90, 3)).astype(np.float32)
DATA = X, (X[:, 0] > 0).astype(int), np.arange(90) % 3
BRIEF = {"steps": 4, "eval_every": 4, "batch_size": 8}
SCALE = 1.0


class Weighted(HParams):
    weight: float = 1.0


def size(hp, output, y):
    return SCALE * jnp.mean(output.logits**2)


Small = from_penalty(Weighted, size)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(6)(x))
        return nn.Dropout(0.5, deterministic=not train)(x)


class NNX(nnx.Module):
    def __init__(self, rngs, input_shape=(3,)):
        self.layers = nnx.Sequential(
            nnx.Linear(input_shape[0], 6, rngs=rngs),
            nnx.BatchNorm(6, momentum=0.5, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )

    def __call__(self, x):
        return self.layers(x)


def planned(**keywords):
    return plan_call(data=DATA, **keywords)


def labels(**table):
    (methods,) = planned(**table).spec.methods.values()
    return list(methods)


def records(out):
    lines = next(out.glob("*/results.jsonl")).read_text().splitlines()
    return [json.loads(line) | {"step_time": 0, "mem_gb": 0} for line in lines]


def test_each_object_gets_a_label_of_its_own():
    unnamed = [from_penalty(Weighted, size, separately=flag) for flag in (True, False)]
    assert labels(algorithm=Small) == ["Small"]
    assert labels(algorithm=["erm", Small, *unnamed, Small]) == ["erm", "Small", "size", "size-2"]
    assert labels(algorithm=[ALGORITHMS["dat"], Small._replace(name="Tiny")]) == ["dat", "Tiny"]
    assert labels(algorithm=ALGORITHMS["irm"]._replace(eval_batch=8)) == ["IRM-2"]
    assert labels(algorithm={"base": "erm", "a b": unnamed[0]}) == ["base", "a b"]
    variant = {"heavy": {"algorithm": Small, "set": {"weight": 9}, "model": Linen}}
    (methods,) = planned(variant=variant).spec.methods.values()
    assert methods["heavy"].space["weight"].default == 9
    assert methods["heavy"].space["model"].default.endswith(":Linen")


def test_an_object_trains_as_its_file_does_whatever_the_callers_settings(tmp_path):
    def settings():
        return dict(jax.config.values), [signal.getsignal(n) for n in (2, signal.SIGTERM)]

    def with_x64():
        with jax.enable_x64():
            model = fit(*DATA, {"Spread": spread}, out=tmp_path / "object", **BRIEF)
            assert jnp.ones(1).dtype == jnp.float64
            return model.predict_proba(X)

    spread, before = runpy.run_path(str(EXAMPLE))["Spread"], settings()
    from_file = fit(*DATA, f"{EXAMPLE}:Spread", out=tmp_path / "file", **BRIEF)
    with ThreadPoolExecutor() as threads:
        found = threads.submit(with_x64).result()
    assert settings() == before
    assert records(tmp_path / "object") == records(tmp_path / "file")
    np.testing.assert_allclose(found, from_file.predict_proba(X), atol=1e-6)
    np.testing.assert_allclose(load(tmp_path / "object").predict_proba(X), found, atol=1e-6)


@pytest.mark.slow
def test_an_edited_global_is_neither_pooled_nor_served_an_old_program(tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    fit(*DATA, Small, out=first, **BRIEF)
    written = next(first.glob("*/done")).stat().st_mtime_ns
    fit(*DATA, Small, out=first, **BRIEF)
    assert next(first.glob("*/done")).stat().st_mtime_ns == written

    monkeypatch.setitem(globals(), "SCALE", 1000.0)
    with pytest.raises(UserError, match="algorithm was object:"):
        fit(*DATA, Small, out=first, **BRIEF)
    fit(*DATA, Small, out=second, **BRIEF)
    assert records(second)[0]["penalty"] == pytest.approx(1000 * records(first)[0]["penalty"])


@pytest.mark.parametrize("model", [Linen, NNX, lambda rngs: NNX(rngs)])
def test_a_module_has_both_modes_and_starts_from_the_seed(model):
    task = Task(as_network(as_object(model)).build({}), (3,), 2, 1)

    @jax.jit
    def probe(seed, dropout_seed):
        params, stats = init_network(task, jax.random.key(seed))
        output = forward(task, params, stats, Batch(X[None], None, jax.random.key(dropout_seed)))
        return params["featurizer"], output, encode(task, params, output.stats, X)[0]

    def leaf(tree, name):
        return next(v for path, v in jax.tree.leaves_with_path(tree) if path[-1].key == name)

    params, output, evaluated = probe(0, 0)
    hidden, kept = X @ leaf(params, "kernel"), output.features[0] != 0
    standard = (hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-5)
    assert 0.4 < kept.mean() < 0.6
    np.testing.assert_allclose(output.features[0], 2 * standard * kept, atol=1e-4)
    running = (hidden - hidden.mean(0) / 2) / np.sqrt((1 + hidden.var(0)) / 2 + 1e-5)
    np.testing.assert_allclose(evaluated, running, atol=1e-4)
    assert (kept != (probe(0, 1)[1].features[0] != 0)).any()
    assert (leaf(params, "kernel") != leaf(probe(1, 0)[0], "kernel")).all()


@pytest.mark.slow
def test_an_instance_is_the_start_and_is_passed_again_to_load(datjax, tmp_path, caplog):
    net, out, file = NNX(nnx.Rngs(0)), tmp_path / "study", tmp_path / "model.safetensors"
    before, kernel = as_object(net).digest, np.array(net.layers.layers[0].kernel[...])
    model = fit(*DATA, Small, model=net, lr=1e-4, out=out, **BRIEF)
    assert as_object(net).digest == before
    model.save(file)
    trained = safetensors.numpy.load_file(file)["params/featurizer/layers/layers/0/kernel"]
    assert 0 < np.abs(trained - kernel).max() < 1e-3  # four steps of Adam

    with pytest.raises(UserError, match=r"its model NNX.*code="):
        load(file, trust=True)
    np.testing.assert_array_equal(load(file, code=net).predict_proba(X), model.predict_proba(X))
    assert "differs" not in caplog.text
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).logits(X), model.logits(X))
    load(file, code=[Small, NNX])
    assert "differs from the NNX" in caplog.text

    assert "Small" in datjax("report", out).out
    datjax("report", out, "--settings", tmp_path / "settings")
    assert "done" in datjax("status", out).out
    assert "code=" in datjax("export", out, "--out", tmp_path / "exported", status=2).err


@pytest.mark.slow
def test_a_script_with_x64_resumes_in_a_new_process_and_loads_no_nnx(tmp_path):
    script = f"""{EXAMPLE.read_text()}
import sys, jax, numpy as np, datjax
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_matmul_precision", "bfloat16")
before, x = dict(jax.config.values), np.random.default_rng(0).normal(size=(90, 3))
model = datjax.fit(x, x[:, 0] > 0, np.arange(90) % 3, Spread, model=Gated, steps=30, out="study")
np.save("found", model.predict_proba(x))
assert before.items() <= jax.config.values.items() and jnp.ones(1).dtype == "float64"
assert "flax.nnx" not in sys.modules
"""
    written = set()
    for moved in range(2):
        (tmp_path / f"cell{moved}.py").write_text("\n" * moved + script)
        subprocess.run([sys.executable, f"cell{moved}.py"], cwd=tmp_path, check=True)
        written |= {done.stat().st_mtime_ns for done in tmp_path.glob("study/*spread*/done")}
    assert len(written) == 1
    x, own = np.random.default_rng(0).normal(size=(90, 3)), runpy.run_path(str(EXAMPLE))
    data, spread = (x, x[:, 0] > 0, np.arange(90) % 3), {"Spread": own["Spread"]}
    expected = fit(*data, spread, model=own["Gated"], steps=30).predict_proba(x)
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), expected, atol=1e-4)


def test_an_algorithm_pickles():
    assert as_object(pickle.loads(pickle.dumps(Small))).digest == as_object(Small).digest


@pytest.mark.slow
def test_only_workers_that_were_asked_for_are_refused(tmp_path, monkeypatch):
    asked = {"algorithm": Small, "test_domain": "none", "trials": 2, "set": BRIEF}
    asked |= {"out": tmp_path / "study"}
    for machine in ({"workers": 2}, {"launcher": "slurm"}):
        with pytest.raises(UserError, match="the object Small or data in memory"):
            datjax.run(DATA, **asked, **machine)
    assert not (tmp_path / "study").exists()
    monkeypatch.setattr("datjax.study.launch.capacity.cpu_workers", lambda *given: 2)
    assert set(datjax.run(DATA, **asked, devices=1, workers="auto").runs().status) == {"done"}
    assert len(list(tmp_path.glob("study/*/done"))) == 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"algorithm": size}, "must be a name, .* not size"),
        ({"algorithm": Small._replace(name="DAT")}, "both called 'DAT'"),
        ({"algorithm": Algorithm(Weighted(), size)}, "the class itself"),
        ({"algorithm": from_penalty(Weighted, lambda hp, o, y: o.logit)}, r"py, line \d+, fails"),
        ({"algorithm": Small._replace(check=lambda task, hp: 1 / 0)}, "ZeroDivisionError"),
        ({"algorithm": Small._replace(predict=lambda *given: given[-1])}, "predict must return"),
        (
            {"algorithm": Small._replace(deltas=lambda *_: jnp.zeros((3, 2)))},
            r"shape \(3, 3\), but",
        ),
        ({"algorithm": Small._replace(deltas=lambda *_: jnp.zeros(3))}, "deltas must return"),
        ({"algorithm": Small._replace(deltas=lambda *_: {"x": jnp.zeros((3, 3))})}, "one array"),
        ({"model": size}, "must be a flax.linen.Module"),
        ({"model": nn.Dense}, "needs a default"),
        ({"model": nn.Sequential([nn.Dense(2)])}, "Use tuples"),
        ({"model": lambda rngs: 3}, "not a flax.nnx.Module"),
        ({"model": lambda rngs: NNX(rngs, (5,))}, r"cannot take inputs of shape \(3,\)"),
    ],
)
def test_a_mistake_is_named_before_training(given, message, tmp_path):
    with pytest.raises(UserError, match=message):
        fit(*DATA, **{"algorithm": "erm"} | given, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()
