"""The importance of columns, on linear models whose every figure can be worked out."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from datjax import Model, UserError
from datjax.data.kinds.arrays import ArrayPreprocessing
from datjax.data.kinds.table import Categorical, Numeric, TablePreprocessing
from datjax.data.kinds.text import TextPreprocessing
from datjax.data.targets import Quantities
from datjax.inference.importance import Importance, Shuffling
from datjax.inference.saved import SavedModel
from datjax.reporting import importances
from datjax.reporting.importance_figure import importance_figure
from tests.shipping import SQUARED_MEANS, read_csv, save_model, untrained

pytestmark = pytest.mark.filterwarnings("ignore:These columns differ only")
SCALE = {"low": -1e6, "high": 1e6, "mean": 0, "std": 1, "ever_missing": False}
FORM = TablePreprocessing(
    columns=(
        Numeric(name="noise", **SCALE),
        Categorical(name="pain", categories=("mild", "severe", "none"), seen=(True,) * 3),
        Numeric(name="age", **SCALE),
        Numeric(name="seen", time="date", **SCALE),
        Numeric(name="altitude", **SCALE),
    )
)
WEIGHTS = {"age": 2, "pain=severe": 1, "pain=none": -1, "seen": 0.1, "altitude": 3}
COST = Quantities(names=("y",), mean=(0,), std=(1,), between=0)


def linear(form, kernel, **changes):
    like = untrained("mlp", size=1, depth=0).with_spec(preprocessing=form, **changes)
    arrays = {"kernel": kernel, "bias": np.zeros(kernel.shape[1])}
    arrays = {f"params/classifier/{name}": np.float32(array) for name, array in arrays.items()}
    return SavedModel(like.spec, arrays, like.origin, roles={"label": "y", "domain": "site"})


@pytest.fixture(scope="module")
def column():
    return np.array([[WEIGHTS.get(name, 0)] for name in FORM.input_names])


@pytest.fixture(scope="module")
def regression(column):
    return Model(linear(FORM, column, classes=(), quantities=COST))


@pytest.fixture(scope="module")
def classifier(column):
    return Model(linear(FORM, np.hstack([0 * column, column]), classes=("well", "ill")))


# With two rows in a domain, the only shuffle is to swap them.
PAIRS = pd.DataFrame(
    {
        "site": ["north", "south", "north", "south"],
        "noise": [5, 6, 7, 8],
        "pain": ["severe", "mild", "none", "mild"],
        "age": [1, 0, -1, 0.25],
        "seen": ["1970-01-02", "1970-01-01", "1970-01-04", "1970-01-01"],
        "altitude": [0, -0.1, 0, -0.1],
    }
)
EXACT = np.array([3.1, -0.3, -2.7, 0.2])
CHANGES = {"age": (4, 0.5), "pain": (2, 0), "seen": (0.2, 0), "noise": (0, 0), "altitude": (0, 0)}


def test_a_regression_loses_what_each_column_adds_in_each_domain(regression):
    with pytest.warns(
        UserWarning, match="only between domains.*: 'altitude'. .*across_domains=True"
    ):
        frame = regression.importance(PAIRS, EXACT, "site")
    assert list(frame) == ["column", "importance", "spread", "north", "south"]
    assert list(frame.column) == list(CHANGES)
    assert_allclose(frame[["north", "south"]], list(CHANGES.values()), atol=1e-5)
    assert_allclose(frame.importance, [2.25, 1, 0.1, 0, 0], atol=1e-5)
    assert_allclose(frame.spread, 0, atol=1e-6)
    assert frame.attrs["metric"] == "mae"


def test_classes_are_judged_by_log_loss_or_by_the_metric_asked_for(classifier):
    y, margins = ["ill", "well", "well", "ill"], np.array([3.1, 2.7])
    frame = classifier.importance(PAIRS, y, "site").set_index("column")
    rise = np.logaddexp(0, 4 - margins) - np.logaddexp(0, -margins)
    assert frame.north["age"] == pytest.approx(rise.mean(), abs=1e-5)
    by_accuracy = classifier.importance(PAIRS, y, "site", metric="accuracy")
    assert list(by_accuracy.importance) == [100, 0, 0, 0, 0]
    weighted = classifier.importance(PAIRS, y, "site", sample_weight=[3, 1, 1, 1])
    assert weighted.north[0] == pytest.approx(rise @ [0.75, 0.25], abs=1e-5)


def test_a_domain_without_a_figure_is_left_out_of_the_mean(classifier, regression):
    frame = classifier.importance(PAIRS, ["ill", "ill", "well", "ill"], "site", metric="auroc")
    assert frame.south.isna().all()
    assert list(frame.importance) == list(frame.north) == [100, 0, 0, 0, 0]
    frame = regression.importance(PAIRS, EXACT, ["spread", "lone", "spread", "alone"], repeats=1)
    assert frame[["spread", "lone", "alone"]].isna().all(axis=None)
    assert frame.importance[0] == frame["spread (domain)"][0] == pytest.approx(4)


def test_shuffling_across_domains_measures_what_is_fixed_in_each(regression):
    # Each row takes another's altitude, which in two cases of three is the other site's.
    frame = regression.importance(PAIRS, EXACT, "site", across_domains=True, repeats=40)
    altitude = frame.set_index("column").loc["altitude"]
    assert altitude.importance == pytest.approx(0.3 * 2 / 3, abs=0.03)
    assert altitude.spread == pytest.approx(0.15 * np.sqrt(2) / 3, abs=0.02)


def test_a_channel_of_signals_is_shuffled_whole_and_the_seed_decides_how():
    form = ArrayPreprocessing(raw_shape=(2, 3), mean=(0,) * 3, std=(1,) * 3)
    kernel = np.array([[0, 1, 0.5], [0, -1, 0.5]])
    model = Model(linear(form, kernel.reshape(-1, 1), classes=(), quantities=COST))
    x = np.random.default_rng(0).normal(size=(4000, 1, 3)).astype(np.float32).repeat(2, axis=1)
    before, y = x.copy(), (x * kernel).sum(axis=(1, 2))
    frame = model.importance(x, y, metric="rmse")
    assert list(frame) == ["column", "importance", "spread"]
    assert frame.column[0] == "x[:, :, 2]"
    assert_allclose(frame.importance, [np.sqrt(2), 0, 0], atol=0.05)
    assert frame.equals(model.importance(x, y, metric="rmse"))
    assert not frame.equals(model.importance(x, y, metric="rmse", seed=1))
    assert (x == before).all()


def test_the_columns_of_text_count_as_one():
    form = TextPreprocessing(text_columns=("a", "b"), tokenizer="", length=3, width=2, table=FORM)
    cells = np.arange(8)
    held = {name: cells[place].tolist() for name, place in form.column_places.items()}
    assert held == {name: [i] for i, name in enumerate(FORM.header)} | {"a + b": [5, 6, 7]}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"metric": "accuracy"}, "mae, rmse, r2, pearson"),
        ({"repeats": 0}, "repeats=… must be a whole number from 1"),
        ({"seed": 0.5}, "from 0, not 0.5"),
        ({"domains": list("abcd")}, "No domain has rows enough"),
    ],
)
def test_mistakes_are_named(regression, keywords, message):
    with pytest.raises(UserError, match=message):
        regression.importance(PAIRS, EXACT, **keywords)


def test_images_have_no_columns(datjax, tmp_path):
    saved, x = untrained(SQUARED_MEANS, size=8), np.zeros((2, 8, 8, 3), np.uint8)
    with pytest.raises(UserError, match="no columns to shuffle"):
        Model(saved).importance(x, ["cat", "owl"])
    save_model(tmp_path / "m", saved)
    for flags in (["--repeats", 2], ["--label", "y"], ["--across-domains"]):
        refused = datjax("explain", tmp_path / "m", "a.png", "--trust", *flags, status=2)
        assert f"{flags[0]} applies only" in refused.err


def test_the_command_prints_the_figures_and_draws_them(datjax, regression, tmp_path):
    regression.save(model := tmp_path / "m.safetensors")
    PAIRS.assign(y=EXACT + 1).to_csv(table := tmp_path / "t.csv", index=False)
    command = "explain", model, table, "--out", tmp_path / "f.svg"
    lines = [line.split() for line in datjax(*command).out.splitlines()]
    assert ["age", "1.50", "±", "0.00", "3.00", "0.00"] in lines
    assert ["MAE,", "unshuffled", "1.00", "1.00", "1.00"] in lines
    assert "rise in MAE when the column is shuffled" in (tmp_path / "f.svg").read_text()

    rows = read_csv(datjax(*command, "--format", "csv", "--metric", "rmse", "--seed", 3).out)
    assert (rows[0]["algorithm"], rows[0]["column"]) == ("erm", "age")
    assert float(rows[0]["north"]) == pytest.approx(np.sqrt(17) - 1)
    for flags, message in [([table], "one table"), (["--deltas"], "no part")]:
        assert message in datjax(*command, *flags, status=2).err


def made_up(model, columns, domains, method="erm"):
    losses = np.arange(columns * domains, 0, -1.0).reshape(columns, 1, domains)
    saved = dataclasses.replace(model._saved, origin={"method": method})
    names = [f"c{i}" for i in range(columns)], [f"d{i}" for i in range(domains)]
    return Importance(saved, "accuracy", Shuffling(repeats=1), *names, ["d0"], losses[0, 0], losses)


def test_models_stand_side_by_side_with_their_columns_aligned(classifier):
    first = made_up(classifier, 3, 2)
    second = made_up(classifier, 3, 2, "dat")._replace(columns=["c2", "c0", "c1"])
    left, right = importance_figure([first, second]).axes
    names = [label.get_text() for label in left.get_yticklabels()]

    def bars(panel):
        return {names[round(bar.get_center()[1])]: bar.get_width() for bar in panel.patches}

    assert names == ["c0", "c2", "c1"]
    assert bars(left) == {"c0": 5.5, "c1": 3.5, "c2": 1.5}
    assert bars(right) == {"c2": 5.5, "c0": 3.5, "c1": 1.5}
    assert right.collections[1].get_offsets()[:, 0].tolist() == [3, 5, 1]
    _, about = json.loads(importances.as_json([first, second]))
    assert about["scores"] == {"d0": 6, "d1": 5}
    assert list(about["columns"][0].values()) == ["c2", 5.5, None, 6, 5]


def test_a_terminal_gets_the_first_columns_and_the_extreme_domains(classifier):
    text = importances.as_table([made_up(classifier, 45, 10)])
    assert ["c0", "445.5", "441.0", "450.0"] in map(str.split, text.splitlines())
    assert "c40" not in text
    for words in ("fall in accuracy (points)", "5 more columns", "trained on 'd0'"):
        assert words in text
