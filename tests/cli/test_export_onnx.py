"""ONNX files, as onnxruntime runs them."""

import dataclasses
import json
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from onnxruntime import InferenceSession

from datjax import Model, UserError, fit
from datjax.algorithms import ALGORITHMS
from datjax.data.kinds.arrays import ArrayPreprocessing
from datjax.data.kinds.table import Categorical, Numeric, TablePreprocessing
from datjax.data.targets import Quantities
from datjax.inference.onnx.exporting import OPSET, checked_difference, exported, serialized
from datjax.inference.onnx.graph import BATCH, Graph, Tensor
from datjax.inference.onnx.tracing import traced
from datjax.models.convnext import Depthwise
from datjax.support.plugins import Plugin
from datjax.training.flatten import to_arrays
from tests.shipping import save_model, untrained

pytestmark = pytest.mark.filterwarnings("ignore:The model does not know|Read as one")
slow = pytest.mark.slow
EPOCH = 1_700_000_000.0


def number(name):
    return Numeric(name=name, low=-2, high=3, mean=0.5, std=2, ever_missing=True)


def category(name, *names, unseen=()):
    return Categorical(name=name, categories=names, seen=[one not in unseen for one in names])


def model_of(form, model="mlp", algorithm="erm", **changes):
    """With random weights."""
    like = untrained("mlp", algorithm, size=1, width=6)
    like = like.with_spec(preprocessing=form, model=model, **changes)
    spec, random = like.spec, np.random.default_rng(0)
    state = jax.eval_shape(
        lambda: like.algorithm.init(spec.task(), spec.hparams(), jax.random.key(0))
    )

    def draw(path, leaf):
        values = np.float32(random.normal(size=leaf.shape) / np.prod(leaf.shape[:-1]) ** 0.5)
        return 1 + abs(values) if path[-1].key == "var" else values

    weights = jax.tree.map_with_path(draw, {"params": state.params, "stats": state.stats})
    return dataclasses.replace(like, arrays=to_arrays(weights))


def serve(content, frame):
    session = InferenceSession(content)
    kinds = {"tensor(string)": object, "tensor(double)": float}
    return session.run(
        None, {x.name: frame[x.name].to_numpy(kinds[x.type]) for x in session.get_inputs()}
    )


TABLE = TablePreprocessing(
    columns=(number("time"), category("pain", "a", "b", "c", unseen="b"), number("age")),
    missing_flags=True,
    offset=(EPOCH, 0, 0),
)
FRAME = pd.DataFrame(
    {
        "age": [1.0, np.nan, 9, -9, 0.3, 2],
        "pain": ["a", "b", "c", None, "new", ""],
        "time": EPOCH + np.array([0.25, 1, np.nan, 2, -1, 1e6]),
    }
)


def test_the_command_writes_a_file_that_describes_itself(datjax, tmp_path):
    saved = dataclasses.replace(model_of(TABLE, temperature=1.7), labels=[7, 3, 5])
    save_model(tmp_path / "model", saved)
    out = tmp_path / "new" / "m.onnx"
    assert datjax("export", tmp_path / "model", "--out", out).out == f"{out}\n"
    assert list(out.parent.iterdir()) == [out]

    session = InferenceSession(out)
    assert [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()] == [
        ("time", "tensor(double)", ["batch"]),
        ("pain", "tensor(string)", ["batch"]),
        ("age", "tensor(double)", ["batch"]),
        ("label", "tensor(int64)", ["batch"]),
        ("probabilities", "tensor(float)", ["batch", 3]),
    ]
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert about == {
        "classes": [7, 3, 5],
        "categories": {"pain": ["a", "c"]},
        "verbatim": [],
        "units": {},
        "model": saved.origin,
    }
    assert "NaN" in session.get_modelmeta().description

    expected, labels = Model(saved).predict_proba(FRAME), Model(saved).predict(FRAME)
    for rows in ([], [1], np.arange(600) % 6):
        label, probabilities = serve(out, FRAME.iloc[rows])
        assert_allclose(probabilities, expected[rows], atol=1e-6)
        assert label.tolist() == labels[rows].tolist()


def test_categories_may_be_spelled_as_for_predict():
    names = "1", "10", "1.5", "TRUE", "New York", "Évry", "a.b", "(x|y", "Straße", "東京", "\\d"
    names += "02134", "2.50", "2024-03-31", "ガス", "5 kg", "ﬁn-]", "한국", "0117", "00117"
    saved = model_of(TablePreprocessing(columns=(category("c", *names),)))
    others = [1, 1.0, "10,00", "true", " new \xa0YORK\t", "éVRY", "E\u0301vry", "STRASSE"]
    others += [
        "Ｎｅｗ　Yorｋ",
        "１０",
        "ｶﾞｽ",
        "5 ㎏",
        "FIN-]",
        "\u1112\u1161\u11ab국",
        "Ｅ\u0301vry",
        "1.50",
    ]
    others += ["2134", "2134.0", "+02134", "2.5", "2,5", "2.500", "2024-03-31T00:00:00", "010"]
    unknown = ["axb", "x", "y", "5", "2,500", "117", "100", "21340", "newyork", "", None, np.nan]
    frame = pd.DataFrame({"c": [*names, *others, *unknown]})
    _, found = serve(exported(saved), frame)
    assert_allclose(found, Model(saved).predict_proba(frame), atol=1e-6)
    assert len(np.unique(found.round(5), axis=0)) == len(names) + 1


@slow
def test_a_column_may_have_many_long_categories(capfd):
    names = [f"{i} " + "long words " * 10 + str(i) for i in range(300)]
    saved = model_of(TablePreprocessing(columns=(category("c", *names),)))
    frame = pd.DataFrame({"c": [name.upper() for name in names[::37]]})
    assert_allclose(serve(exported(saved), frame)[1], Model(saved).predict_proba(frame), atol=1e-6)
    assert "re2" not in capfd.readouterr().err


def test_verbatim_categories_stay_apart_and_dates_are_days():
    code = category("code", "1", "1.0", "Aa", "aa", "NA").model_copy(update={"verbatim": True})
    seen = number("seen").model_copy(update={"time": "date"})
    saved = model_of(TablePreprocessing(columns=(code, seen)))
    frame = pd.DataFrame({"code": ["1", "1.0", " Aa", "aa", "AA", "NA"], "seen": "1970-01-03"})
    content = exported(saved)
    _, found = serve(content, frame.assign(seen=2))
    assert_allclose(found, Model(saved).predict_proba(frame), atol=1e-6)
    about = InferenceSession(content).get_modelmeta().custom_metadata_map
    assert json.loads(about["units"]) == {"seen": "days since 1970-01-01 UTC"}
    assert json.loads(about["verbatim"]) == ["code"]


def test_columns_may_have_any_names():
    names = "label", "label_", "Shape_0", "constant_0", "größe / m"
    saved = model_of(TablePreprocessing(columns=tuple(map(number, names))))
    frame, content = pd.DataFrame(np.eye(5), columns=names), exported(saved)
    assert InferenceSession(content).get_outputs()[0].name == "label__"
    assert serve(content, frame)[0].tolist() == Model(saved).predict(frame).tolist()


def test_an_adapted_network_of_signals_is_served():
    plain = model_of(ArrayPreprocessing(raw_shape=(11, 2), mean=(1, 0), std=(2, 1)), "conv1d")
    x = np.random.default_rng(0).normal(size=(5, 11, 2)).astype(np.float32)
    x[0, :3] = np.nan
    gain, shift = np.float32([[0.5, 2], [1, -1]])
    parts = {"gain": gain, "shift": shift, "bias": np.float32([1, 0, -1]), "verdict": np.int32(0)}
    adapted = dataclasses.replace(
        plain,
        arrays=plain.arrays | {f"adaptation/{name}": part for name, part in parts.items()},
        origin=plain.origin | {"adapted": {"method": "infomax", "rows": 99, "source": ""}},
    )
    model = Model(plain)
    logits = model.apply(model.params, model.prepare(x) * gain + shift) + parts["bias"]
    (found,) = InferenceSession(exported(adapted)).run(["probabilities"], {"x": x})
    assert_allclose(found, jax.nn.softmax(logits), atol=1e-5)


def test_a_regression_of_arrays_keeps_the_digits_of_large_numbers():
    form = ArrayPreprocessing(raw_shape=(3, 2), mean=(1, 0), std=(2, 1), offset=(EPOCH, 0))
    targets = Quantities(names=("end", "cost"), mean=(EPOCH, 5), std=(3, 2), between=0)
    saved = model_of(form, classes=(), quantities=targets)
    x = np.random.default_rng(0).normal((EPOCH, 0), size=(5, 3, 2))
    x[0, 0] = np.nan
    session = InferenceSession(exported(saved))
    (found,) = session.run(["predictions"], {"x": x})
    assert_allclose(found, Model(saved).predict(x), rtol=0, atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["targets"]) == ["end", "cost"]


@slow
def test_every_algorithm_whose_examples_are_independent_is_served():
    by_predict = {a.predict: name for name, a in ALGORITHMS.items() if not a.eval_batch}
    for name in {"dann", "sagnet", *by_predict.values()}:
        saved = model_of(TABLE, algorithm=name)
        _, found = serve(exported(saved), FRAME)
        assert_allclose(found, Model(saved).predict_proba(FRAME), atol=1e-6, err_msg=name)


KERNEL = np.random.default_rng(0).normal(size=(3, 2, 6)).astype(np.float32)
DEPTHWISE = {"kernel": np.resize(KERNEL, (7, 7, 1, 2)), "bias": KERNEL[0, 0, :2]}
FUNCTIONS = {
    "activations": lambda x: [
        *(
            f(x)
            for f in (
                nn.gelu,
                nn.elu,
                nn.silu,
                nn.softplus,
                nn.leaky_relu,
                nn.relu,
                jnp.sin,
                jnp.cos,
            )
        ),
        nn.gelu(x, approximate=False),
        jax.checkpoint(lambda x: abs(x) ** 1.5)(x),
        jax.nn.standardize(x),
        jnp.where((x <= 1) & ~(x < 0) | (x > 2), jnp.floor(x), jnp.sign(x)),
    ],
    "indexing": lambda x: [
        *(x[:, -1], x[:, ::2], x[:, 3, 1:], x[..., np.array([[3, 0], [1, 1]])]),
        *(x[:, 1::3, ::2], x[:, np.array([6, 0, 2]), np.array([1, 3, 1])]),
        *(*jnp.split(x, [1], axis=-1), *jnp.unstack(x, axis=2), jnp.tile(x, (1, 2, 1))),
        jnp.pad(x, ((0, 0), (2, 1), (0, 0)), constant_values=3),
        jnp.asarray(KERNEL[0])[(x > 0).astype(int)],
        x.reshape(-1, 4).min(axis=1).reshape(x.shape[0], 7) + jnp.ones((x.shape[0], 7)),
    ],
    "windows": lambda x: [
        nn.max_pool(x - 9, (3,), (2,), "SAME"),
        nn.avg_pool(x, (2,), (2,), "SAME"),
        jax.lax.conv_general_dilated(
            x, KERNEL, (2,), [(3, 1)], None, (2,), ("NWC", "WIO", "NWC"), feature_group_count=2
        ),
    ],
    "convnext": lambda x: [
        Depthwise().apply({"params": DEPTHWISE}, x.reshape(-1, 7, 2, 2)),
    ],
    "products": lambda x: [
        jnp.einsum("nij,nik->nkj", x, x),
        jnp.einsum("nij,nij->n", x, x),
        jnp.einsum("nij,abc->cnbjia", x[:, :2], KERNEL),
        jnp.einsum("ijk,nji->nk", KERNEL, x[:, :2, :3]),
    ],
    "attention": lambda x: [nn.dot_product_attention(*[x.reshape(-1, 7, 2, 2)] * 3)],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_a_users_network_may_do_is_translated(name):
    def flat(x):
        parts = FUNCTIONS[name](x)
        return jnp.concatenate([part.reshape(x.shape[0], -1) for part in parts], axis=1)

    graph = Graph([given := Tensor("x", (BATCH, 7, 4), np.dtype(np.float32))])
    file = onnx.helper.make_model_gen_version(
        graph.finished({"y": traced(graph, flat, given)}),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    x = np.random.default_rng(0).normal(size=(3, 7, 4)).astype(np.float32)
    (found,) = InferenceSession(file.SerializeToString()).run(None, {"x": x})
    assert_allclose(found, jax.jit(flat)(x), atol=1e-5)


def own(expression):
    source = (
        "import flax.linen as nn, jax.numpy as jnp\n"
        f"class Net(nn.Module):\n    def __call__(self, x, train): return {expression}\n"
    )
    return model_of(TABLE, Plugin("net.py", "Net", source))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: model_of(TABLE, algorithm="mtl"), "mtl affect each other"),
        (lambda: own("jnp.sort(x)"), "JAX's sort"),
        (lambda: own("x / len(x)"), "cannot be written"),
        (lambda: own("x - x.max(axis=0)"), "differ from the model's"),
    ],
)
def test_what_cannot_be_served_points_to_the_other_format(make, cause):
    with pytest.raises(UserError, match=rf"{cause}.*--out model\.jaxexport"):
        exported(make())


def test_a_file_that_differs_is_refused():
    saved = model_of(TABLE)
    with pytest.raises(UserError, match="differ from the model's"):
        checked_difference(saved, serialized(saved.with_spec(temperature=1.1)))


def test_a_failed_export_keeps_the_old_file(datjax, tmp_path, monkeypatch):
    save_model(tmp_path / "model", model_of(TABLE, algorithm="mtl"))
    (out := tmp_path / "m.onnx").write_bytes(old := exported(model_of(TABLE)))
    assert "jaxexport" in datjax("export", tmp_path / "model", "--out", out, status=2).err
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "--extra onnx" in datjax("export", tmp_path / "model", "--out", out, status=2).err
    assert out.read_bytes() == old


SERVER = """
import csv, json, sys
import numpy as np, onnxruntime

session, rows = onnxruntime.InferenceSession(sys.argv[1]), list(csv.DictReader(open(sys.argv[2])))
feed = {
    x.name: [row[x.name] if "string" in x.type else float(row[x.name] or "nan") for row in rows]
    for x in session.get_inputs()
}
print(json.dumps(session.run(["probabilities"], feed)[0].tolist()))
assert not {"jax", "datjax", "onnx", "pandas"} & set(sys.modules)
"""


@slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_heart_model_is_served_without_jax(datjax, real_data, tmp_path):
    frame = pd.read_csv(real_data / "heart" / "heart.csv")
    x = frame.drop(columns=["id", "dataset", "num"])
    model = fit(x, frame.num > 0, frame.dataset, "erm", steps=50, devices=1)
    model.save(tmp_path / "model")
    datjax("export", tmp_path / "model", "--out", tmp_path / "m.onnx")
    x.loc[::9, "cp"] = "never seen"
    x.to_csv(tmp_path / "new.csv")
    command = [sys.executable, "-c", SERVER, tmp_path / "m.onnx", tmp_path / "new.csv"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert_allclose(found, model.predict_proba(x), rtol=0, atol=1e-5)
