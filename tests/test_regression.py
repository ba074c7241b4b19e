"""Regression from a file or a frame to reports, predictions, scores and exports."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import pearsonr
from sklearn import metrics
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from datjax import Study, UserError, fit, load, run
from datjax.data.splits import split_domains
from datjax.support.metrics import METRICS, score
from tests.layouts import write_image
from tests.plans import plan_call
from tests.shipping import read_csv
from tests.sources import load_data, open_source
from tests.studies import store_spec

SMALL = {"steps": 150, "width": 16, "lr": 0.02, "eval_every": 50, "weight_decay": 0}
ROLES = {"label": "price", "domain": "site", "task": "regression"}
slow = pytest.mark.slow


def houses(rows=450, offsets=(0, 0, 0), seed=0):
    """The price is far from 0, where float32 would blur it. A site may misread the area."""
    random, site = np.random.default_rng(seed), np.arange(rows) % len(offsets)
    area, age = random.normal(size=(2, rows))
    price = 1e9 + 20 * area - 10 * age + random.normal(size=rows)
    columns = {"site": np.array(list("abcd"))[site], "area": area + np.take(offsets, site)}
    return pd.DataFrame(columns | {"age": age, "price": price.round(4)})


def loaded(path, **options):
    return load_data(path, **ROLES | options)


@pytest.mark.parametrize("targets", [1, 3])
def test_the_metrics_are_scikit_learns(targets):
    y, noise = np.random.default_rng(targets).normal(size=(2, 50, targets)) * (
        1 + np.arange(targets)
    )
    said = y + noise + 0.3
    expected = {
        "mae": metrics.mean_absolute_error(y, said),
        "rmse": metrics.root_mean_squared_error(y, said),
        "r2": metrics.r2_score(y, said),
        "pearson": pearsonr(y, said).statistic.mean(),
    }
    assert {name: score(name, y, said) for name in expected} == pytest.approx(expected)
    assert score("r2", 0 * y, said) is score("pearson", y, 0 * said) is None
    shown = [METRICS["mae"].unit.text(value) for value in (23456.7, 41.26, 0.001234)]
    assert shown == ["23457", "41.3", "0.00123"]


def test_no_unit_decides_among_models_of_several_targets_unless_the_study_began_so(tmp_path):
    asked = ROLES | {"data": houses(), "label": "price,age", "out": tmp_path}
    metric = plan_call(**asked).spec.datasets["data"].metric
    y = np.zeros((1, 2))  # one row, on which R² is undefined
    for unit in ([1, 1], [1000, 1], [1, 1000]):
        first, second = (score(metric, y, np.array([errors]) * unit) for errors in ([2, 8], [9, 1]))
        assert first / second == pytest.approx(4 / 3)
    assert plan_call(**asked | ROLES).spec.datasets["data"].metric == "mae"
    store_spec(tmp_path, plan_call(**asked, metric="mae").spec)
    assert plan_call(**asked).spec.datasets["data"].metric == "mae"


def test_targets_are_read_as_other_numbers_are(tmp_path):
    file = tmp_path / "t.csv"
    file.write_text("Report\nsite;x;price, EUR;days\na;1,5;1.234;1\na;2;NA;2\nb;3;2.000;3\n")
    data = loaded(file, label="price, EUR")
    assert (data.targets, data.y.tolist()) == (("price, EUR",), [[1234], [2000]])
    assert "Dropped 1 row (4)" in data.notes[0]
    assert loaded(file, label="days,X").y.tolist() == [[1, 1.5], [2, 2], [3, 3]]
    with pytest.raises(UserError, match="Several columns in --label need"):
        loaded(file, label="days,x", task=None)
    file.write_text("site,x,price\na,1,12\nb,2,cheap\n")
    with pytest.raises(UserError, match="'cheap' in row 3"):
        loaded(file)


@pytest.mark.parametrize(
    ("labels", "stops"),
    [
        (np.linspace(0, 1, 120), True),
        (np.arange(120), True),
        (np.arange(120) % 24, False),
        (np.resize([0.5, 1, 1.5], 120), None),
        (np.char.add("c", np.arange(120).astype(str)), None),
    ],
)
def test_labels_that_look_like_a_quantity_are_doubted(labels, stops, tmp_path, datjax):
    houses(120).assign(price=labels).to_csv(file := tmp_path / "t.csv", index=False)
    doubt = open_source(file, label="price", domain="site").doubt
    assert (doubt and doubt.stops) is stops
    flags = "run", "--data", file, "--label", "price", "--domain", "site", "--dry-run"
    said = datjax(*flags, status=2 * bool(stops)).err  # as an error, or else as a warning
    assert ("--task regression" in said) is (stops is not None)
    datjax(*flags, "--task", "classification")


@slow
def test_a_study_of_such_classes_resumes_and_whole_numbers_warn(tmp_path, caplog):
    frame, asked = houses(60), {"label": "price", "domain": "site", "algorithm": "erm", "steps": 1}
    run(frame, **asked, test_domain="a", task="classification", out=tmp_path)
    assert "like a quantity" not in caplog.text
    assert len(run(frame, **asked, test_domain="b", out=tmp_path).runs()) == 2
    caplog.clear()
    run(houses(120).assign(price=np.arange(120) % 24), **asked, test_domain="a")
    assert "task='regression'" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metric": "auroc"}, "mae, rmse, r2, pearson"),
        ({"task": "classification", "metric": "mae"}, "needs task='regression'"),
        ({"balance": "classes"}, "needs a model of classes"),
        ({"adapt": "infomax"}, "adapted by centre"),
        ({"algorithm": "rsc"}, "needs classes, because"),
        ({"negative": "1"}, "does not apply to a regression"),
        ({"data": houses().assign(price=1.5)}, "nothing to learn"),
        ({"data": "tinted-digits", "label": None, "domain": None}, "benchmark of classes"),
    ],
)
def test_what_needs_classes_says_so(settings, message):
    with pytest.raises(UserError, match=message):
        run(**{"data": houses()} | ROLES | settings)


@slow
def test_from_a_table_to_an_export(tmp_path, datjax):
    frame, file, folder = houses(), tmp_path / "t.csv", tmp_path / "study"
    frame.to_csv(file, index=False)
    study = run(file, **ROLES, **SMALL, algorithm="auto", baselines="linear,trees", out=folder)
    cells = study.scores().query("test_domain == 'c'").set_index("algorithm")
    data, x, y = loaded(file), frame[["area", "age"]].to_numpy(), frame.price.to_numpy()
    rows = np.concatenate([split_domains(data, 0.2, 0)[env].in_rows for env in range(2)])
    tested, model = np.flatnonzero(frame.site == "c"), study.model("auto", "c")
    without_tails = x[rows].clip(*np.quantile(x[rows], [0.01, 0.99], axis=0))
    scaled = StandardScaler().fit(without_tails).transform(x)
    errors = {
        "auto": model.predict(frame)[tested] - y[tested],
        "linear": Ridge().fit(scaled[rows], y[rows]).predict(scaled[tested]) - y[tested],
    }
    assert cells["mean"]["auto"] == pytest.approx(abs(errors["auto"]).mean(), rel=1e-4)
    assert cells["mean"]["linear"] == pytest.approx(abs(errors["linear"]).mean(), rel=1e-4)
    assert cells["mean"]["auto"] < 2 < cells["mean"]["trees"] < 6
    assert_allclose(cells["majority"], abs(y[rows].mean() - y[tested]).mean(), rtol=1e-5)
    assert "MAE (lower is better)" in study.report() and "\nmean " in study.report()
    assert "Targets: price" in study.report("html")

    datjax("run", "--from", folder, "--test-domain", "none", "--out", final := tmp_path / "final")
    said = load(final).predict(frame)
    lines = read_csv(datjax("predict", final, file, "--format", "csv").out)
    assert list(lines[0]) == ["input", "prediction"]
    assert_allclose([float(line["prediction"]) for line in lines], said, rtol=0, atol=1e-4)
    scored = datjax("score", final, file, "--format", "json", "--plot", tmp_path / "fit.png").out
    assert json.loads(scored)["scores"][-1]["mae"] == pytest.approx(abs(said - y).mean())
    datjax("export", final, "--out", artefact := tmp_path / "model.jaxexport")
    assert_allclose(
        jax.export.deserialize(bytearray(artefact.read_bytes())).call(np.float32(x)),
        said[:, None],
        rtol=1e-6,
    )
    assert not load(final).drift(frame[frame.price > frame.price.median()]).drifted.any()
    assert load(final).drift(frame.assign(age=frame.age + 9)).drifted.any()
    for command in (
        ["calibrate", final, folder, "--out", tmp_path / "m.safetensors"],
        ["identities", "--model", final],
    ):
        assert "needs a model of classes" in datjax(*command, status=2).err


@slow
def test_several_targets_keep_their_names_and_units_and_the_test_domain_scales_nothing(tmp_path):
    frame = houses().assign(price=lambda f: f.price - 1e9, tax=lambda f: f.age / 1000)
    x, y = frame[["area", "age"]], frame[["price", "tax"]]
    model = fit(x, y, frame.site, "erm", task="regression", **SMALL)
    model.save(tmp_path / "m.safetensors")
    said = load(tmp_path / "m.safetensors").predict(x)
    assert model.targets == ["price", "tax"]
    assert (metrics.r2_score(y, said, multioutput="raw_values") > 0.98).all()
    assert_allclose(model.apply(model.params, model.prepare(x)), said, rtol=1e-4, atol=1e-5)
    for given in (y[["tax", "price"]], ["tax", "price"], y.to_numpy()):
        assert model.score(frame, given).r2[0] == pytest.approx(metrics.r2_score(y, said))
    with pytest.raises(UserError, match="predict_proba needs a model of classes"):
        model.predict_proba(x)

    def without_c(y):
        data = x.to_numpy(), y, frame.site
        return run(data, task="regression", algorithm="erm", test_domain="c", **SMALL).model()

    other = np.where((frame.site == "c").to_numpy()[:, None], 1000.0, y)
    assert_array_equal(without_c(y).predict(x), without_c(other).predict(x))


@slow
def test_centre_undoes_an_offset_unless_the_targets_differ_too(tmp_path):
    frame = houses(1200, offsets=(0, 0.2, -0.2, 1))
    asked = ROLES | SMALL | {"algorithm": "erm", "test_domain": "d", "adapt": "none,centre"}
    study = run(frame, **asked, out=tmp_path)
    errors = Study(tmp_path).scores().query("test_domain == 'd'").set_index("algorithm")["mean"]
    assert errors["erm+centre"] < errors["erm"] / 3 and errors["erm"] > 15  # the offset is 20
    model, new = study.model("erm-centred"), frame[frame.site == "d"]
    with pytest.warns(UserWarning, match="span the targets"):
        assert model.adapt(new[new.price > new.price.quantile(0.7)]) is model
    dearer = frame.assign(price=frame.price + 30 * (frame.site == "a"))
    assert "training domains differ" in " ".join(run(dearer, **asked).report().split())


@slow
def test_images_get_their_targets_from_a_manifest(tmp_path, datjax):
    frame = houses(12).assign(file=[f"{n}.png" for n in range(12)])[["site", "file", "price"]]
    for name in frame.file:
        write_image(tmp_path / name)
    (tmp_path / "0.png").write_text("no image")
    frame.to_csv(file := tmp_path / "list.csv", index=False)
    assert_array_equal(loaded(file, skip_corrupt=True, image_size=8).y[:, 0], frame.price[1:])
    small = {"model": "mlp", "image_size": 8, "steps": 2, "width": 4, "skip_corrupt": True}
    run(file, **ROLES, **small, algorithm="dat", test_domain="none", out=tmp_path / "final")
    scored = datjax("score", tmp_path / "final", file, "--skip-corrupt", "--format", "json").out
    assert json.loads(scored)["scores"][-1]["rows"] == 11
