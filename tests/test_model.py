import copy
import json
import pickle
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from datjax import Model, UserError, fit, load
from datjax.algorithms import ALGORITHMS
from datjax.identities import check
from tests.shipping import patients, untrained, untrained_frozen
from tests.stored.archives import VISITS

SETTINGS = {"model": "mlp", "steps": 20, "width": 8, "eval_every": 10, "lr": 0.02, "devices": 1}
FRAME = patients()
X = FRAME[["weight", "pain", "age"]]
IMAGES = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    fit(X, FRAME.y, FRAME.site, eps=0.3, out=folder, **SETTINGS)
    return folder


@pytest.fixture
def model(study):
    return load(study)


def assert_slopes_are_differences(model, inputs):
    """Along one random direction in the parameters and the inputs, in float64."""
    random = np.random.default_rng(0)
    with jax.enable_x64():
        at = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (model.params, inputs))
        total = jax.jit(lambda at: jnp.sin(model.apply(*at)).sum())
        gradient = jax.jit(jax.grad(total))(at)
        for moved in (0, 1):
            way = jax.tree.map(lambda leaf: random.normal(size=leaf.shape), at[moved])

            def along(step, moved=moved, way=way):
                part = jax.tree.map(lambda a, b: a + step * b, at[moved], way)
                return float(total((at[0], part) if moved else (part, at[1])))

            slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient[moved], way)))
            assert slope == pytest.approx((along(1e-9) - along(-1e-9)) / 2e-9, rel=1e-3)
            assert slope != 0


def assert_predicts_in_a_fresh_process(model, file):
    joblib.dump((model, X, model.logits(X)), file)
    code = "import joblib, sys; m, x, z = joblib.load(sys.argv[1]); assert (m.logits(x) == z).all()"
    subprocess.run([sys.executable, "-c", code, file], check=True)


def test_logits_and_features_follow_from_the_parameters(model):
    params, features = jax.device_get(model.params), np.asarray(model.prepare(X))
    for layer in params["featurizer"].values():
        features = np.maximum(features @ layer["kernel"] + layer["bias"], 0)
    logits = features @ params["classifier"]["kernel"] + params["classifier"]["bias"]
    assert_allclose(model.features(X), features, atol=1e-5)
    assert_allclose(model.logits(X), logits, atol=1e-5)
    assert_allclose(model.apply(model.params, model.prepare(X)), logits, atol=1e-5)
    assert_allclose(model.predict_proba(X), softmax(logits, axis=1), atol=1e-5)
    assert (model.features(X[:0]).shape, model.logits(X[:0]).shape) == ((0, 8), (0, 2))


def test_a_tables_gradient_reaches_its_categories_too(model):
    assert_slopes_are_differences(model, model.prepare(X[:4]))


def test_a_tables_inputs_and_deltas_are_named(model):
    assert model.input_names == ["age", "weight", "pain=mild", "pain=severe"]
    inputs = np.asarray(model.prepare(X))
    assert np.corrcoef(inputs[:, 0], X.age)[0, 1] > 0.99
    assert_array_equal(inputs[:, 3], X.pain == "severe")
    assert list(model.deltas) == ["a", "b", "c"]
    for delta in model.deltas.values():
        assert 0 < np.linalg.norm(delta[:2]) < 0.3001 and not delta[2:].any()
    other = Model(untrained("mlp"))
    assert other.deltas is other.input_names is None


def test_what_a_model_returns_is_a_copy(study):
    model, before = load(study), load(study)
    model.params["classifier"].clear()
    jax.tree.map(lambda leaf: leaf.delete(), model.params)  # as donating them would
    model.deltas["a"][:] = 9
    history = model.history
    history.loc[:, "loss"] = 9.0
    assert_array_equal(model.logits(X), before.logits(X))
    assert_array_equal(model.deltas["a"], before.deltas["a"])
    assert model.history.equals(before.history)


def test_the_history_is_the_runs_and_moves_with_the_file(model, study, tmp_path):
    (file,) = study.glob("*/results.jsonl")
    records = list(map(json.loads, file.read_text().splitlines()))
    model.save(tmp_path / "moved")
    history = load(tmp_path / "moved").history
    assert history.step.tolist() == [0, 10, 19]
    for column, key in {"loss": "loss", "b_out_acc": "env1_out_acc"}.items():
        assert history[column].tolist() == [record[key] for record in records]
    best = history.filter(like="_out_").mean(axis=1).idxmax()
    assert history.attrs["step"] == history.step[best]


def test_a_model_of_format_1_has_the_history_that_lies_beside_it(tmp_path):
    stored = VISITS[1]
    history = load(stored / "study", algorithm="erm").history
    assert history.step.tolist() == [0, 10, 20]
    alone = shutil.copytree(stored / "study" / "visits_erm_test2_draw0_trial0", tmp_path / "run")
    assert load(alone).history.env2_in_acc.tolist() == history.c_in_acc.tolist()
    assert load(stored / "images.safetensors").history.empty


def test_a_model_pickles_before_and_after_use(model):
    unused = pickle.dumps(model)
    expected, _ = model.logits(X), model.features(X)
    for other in (pickle.loads(unused), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        # Its first use is under `jit`, whose tracers must not stay in it.
        traced = jax.jit(lambda inputs, other=other: other.apply(other.params, inputs))
        assert_allclose(traced(model.prepare(X)), expected, atol=1e-6)
        assert other.params["classifier"]["bias"].tolist() == (
            model.params["classifier"]["bias"].tolist()
        )


@slow
def test_a_dumped_model_predicts_in_a_fresh_process(model, tmp_path):
    assert_predicts_in_a_fresh_process(model, tmp_path / "dump")


def test_a_loop_compiles_once(model, caplog):
    def use(rows):
        model.predict(rows), model.features(rows), model.apply(model.params, model.prepare(rows))

    with jax.log_compiles():
        use(X[:5])
        assert "Compiling" in caplog.text
        caplog.clear()
        use(X[5:10])
        model.predict_proba(X[:7])
    assert "Compiling" not in caplog.text


def test_mistakes_with_apply_are_named(model):
    params, inputs = model.params, model.prepare(X)
    for given, message in [
        ((params, X), "model.prepare"),
        ((params, inputs[0]), r"row\[None\]"),
        (({"params": params}, inputs), "classifier, featurizer"),
    ]:
        with pytest.raises(UserError, match=message):
            model.apply(*given)


@pytest.mark.filterwarnings("ignore:The predictions of")
@pytest.mark.parametrize(
    ("make", "width"),
    [
        pytest.param(lambda: untrained("mlp", "mtl", width=8), 8, id="mtl"),
        pytest.param(lambda: untrained("mlp", "ensemble-uat", width=8), 16, id="vote", marks=slow),
        pytest.param(lambda: untrained("mlp", "arm", width=8), 8, id="arm", marks=slow),
        pytest.param(lambda: untrained("mlp", "sagnet", width=8), 8, id="sagnet", marks=slow),
        pytest.param(lambda: untrained("mnist-cnn"), 128, id="cnn", marks=slow),
        pytest.param(lambda: untrained("resnet18"), 512, id="batch norm", marks=slow),
        pytest.param(lambda: untrained_frozen("resnet18", 512), 8, id="frozen", marks=slow),
    ],
)
def test_apply_is_the_prediction_under_each_transformation(make, width):
    model = Model(make())
    params, inputs, logits = model.params, model.prepare(IMAGES), model.logits(IMAGES)
    assert_allclose(inputs[0, 0, 0, 0], (IMAGES[0, 0, 0, 0] / 255 - 0.485) / 0.229, rtol=1e-5)
    twice = jax.jit(jax.vmap(model.apply, (None, 0)))(params, jnp.stack([inputs, inputs[::-1]]))
    assert_allclose(twice, [logits, logits[::-1]], atol=1e-4)
    assert model.features(IMAGES).shape == (6, width)
    assert_slopes_are_differences(model, inputs)


@pytest.mark.filterwarnings("ignore:The predictions of")
def test_features_keep_their_order_where_batches_are_shuffled():
    model = Model(untrained("mlp", "mtl", width=8, depth=1))
    layer = jax.device_get(model.params["featurizer"]["layer0"])
    expected = np.reshape(model.prepare(IMAGES), (6, -1)) @ layer["kernel"] + layer["bias"]
    assert_allclose(model.features(IMAGES), np.maximum(expected, 0), atol=1e-4)


@slow
@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_a_model_of_objects_is_open_and_pickles_by_value(kind, tmp_path):
    class Linen(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return jnp.tanh(nn.Dense(5)(x))

    class Nnx(nnx.Module):
        def __init__(self, rngs):
            self.layer = nnx.Linear(4, 5, rngs=rngs)

        def __call__(self, x):
            return jnp.tanh(self.layer(x))

    erm = ALGORITHMS["erm"]
    doubled = erm._replace(predict=lambda *given: 2 * erm.predict(*given), name="doubled")
    module = {"linen": Linen(), "nnx": Nnx}[kind]
    model = fit(X, FRAME.y, FRAME.site, doubled, model=module, steps=5, devices=1)
    head = jax.device_get(model.params["classifier"])
    expected = 2 * (model.features(X) @ head["kernel"] + head["bias"])
    assert_allclose(model.logits(X), expected, atol=1e-5)
    assert check(model, X, FRAME.y).cause == "curvature"
    assert_predicts_in_a_fresh_process(model, tmp_path / "dump")


@slow
def test_features_that_predict_hides_are_refused():
    erm = ALGORITHMS["erm"]

    def predict(task, hp, params, stats, x):
        both = jax.vmap(lambda view: erm.predict(task, hp, params, stats, view))(jnp.stack([x, -x]))
        return both.mean(axis=0)

    model = fit(X, FRAME.y, FRAME.site, erm._replace(predict=predict, name="views"), **SETTINGS)
    with pytest.raises(UserError, match="has no features"):
        model.features(X)
