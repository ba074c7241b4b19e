"""From a study to a decision: its predictions, the positive class, thresholds and intervals."""

import json
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy import stats
from sklearn import metrics

from datjax import Study, UserError, fit, load, run
from datjax.api.model import read_examples, score_examples
from datjax.data.options import DEFAULTS
from datjax.data.positive_class import rarer_class
from datjax.reporting.scorecard_figure import drawn
from tests.shipping import patients, read_csv
from tests.stored.archives import VISITS
from tests.tables import write_xlsx

pytestmark = pytest.mark.filterwarnings("ignore:These inputs lie further")

TINY = {"algorithm": "erm", "model": "mlp", "steps": 20, "width": 8, "eval_every": 10, "lr": 0.02}
ROLES = {"label": "y", "domain": "site"}
FRAME = patients(360, ("died", "survived"))
FRAME.loc[FRAME.age < 52, "y"] = "survived"
FRAME.loc[FRAME.site == "b", "weight"] += 30
FRAME.loc[4, "y"] = FRAME.loc[7, :] = None  # a row without a label, and one without anything
LABELLED = FRAME.dropna(subset="y")
DIED = LABELLED.y == "died"
NOISE = np.random.default_rng(0).lognormal(0, 0.3, len(LABELLED))
COSTS = LABELLED.assign(y=NOISE * np.exp(LABELLED.age / 12), days=LABELLED.age + 9 * NOISE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decisions")
    FRAME.to_csv(folder / "patients.csv", index=False)
    asked = {"metric": "average-precision", "baselines": "linear", "adapt": ["none", "prior"]}
    run(folder / "patients.csv", **ROLES, **TINY, **asked, out=folder / "study")
    return folder


@pytest.fixture(scope="module")
def study(folder):
    return Study(folder / "study")


@pytest.fixture(scope="module")
def model(study):
    return study.model("erm", "c")


@pytest.fixture(scope="module")
def costs():
    """Each run measures a radius of its own, and must still count as like the others."""
    asked = TINY | {"algorithm": "dat", "relative_eps": True}
    return run(COSTS, label=["y", "days"], domain="site", task="regression", **asked)


def cells(study, algorithm="erm"):
    every = json.loads(study.report("json"))["cells"]
    return {cell["test_domain"]: cell for cell in every if cell["algorithm"] == algorithm}


def test_predictions_join_the_users_rows_and_give_the_reported_scores(study, model):
    joined = study.predictions().join(FRAME, on="row")
    assert (joined.label == joined.y).all() and (joined.test_domain == joined.site).all()
    assert joined.algorithm.value_counts().to_dict() == dict.fromkeys(
        ["erm", "linear", "erm+prior"], len(LABELLED)
    )
    scores = study.scores().set_index(["algorithm", "test_domain"])["mean"]
    for place, rows in joined.groupby(["algorithm", "test_domain"]):
        precision = metrics.average_precision_score(rows.label == "died", rows["p(died)"])
        assert scores[place] == pytest.approx(100 * precision)
    own = joined.query("algorithm == 'erm' and site == 'c'")
    assert_allclose(own[["p(died)", "p(survived)"]], model.predict_proba(own), atol=1e-5)
    assert list(own.prediction) == list(model.predict(own))


def test_the_report_writes_predictions_without_any_model(datjax, folder, study, tmp_path):
    copy = shutil.copytree(
        study.folder, tmp_path / "study", ignore=shutil.ignore_patterns("model*")
    )
    for _ in range(2):  # the second replaces the first
        datjax("report", copy, "--rows", "linear", "--predictions", tmp_path / "p.csv")
    expected = study.predictions().query("algorithm == 'linear'").reset_index(drop=True)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "p.csv"), expected, check_dtype=False)
    for file, message in [("patients.csv", "no table of predictions"), ("p.txt", "writes CSV")]:
        assert message in datjax("report", copy, "--predictions", folder / file, status=2).err
    first, second, *_ = sorted(copy.glob("*linear*/predictions.safetensors"))
    first.unlink()
    with pytest.warns(UserWarning, match="no predictions of linear on patients, holding out a"):
        assert len(Study(copy).predictions()) < len(study.predictions())
    second.write_bytes(second.read_bytes()[:-1] + b"?")
    with pytest.raises(UserError, match=r"predictions\.safetensors is damaged"):
        Study(copy).predictions()


def test_an_earlier_study_keeps_its_meaning_and_says_what_it_lacks():
    old = Study(VISITS[2] / "study")
    with pytest.raises(UserError, match=r"Earlier releases did not keep any.*redo"):
        old.predictions()
    model = load(VISITS[2] / "saved.safetensors")
    assert model.positive == model.classes[1]


def test_an_archive_gives_a_temperature_and_no_more(study, model, tmp_path):
    with tarfile.open(archive := tmp_path / "study.tar.xz", "w:xz", preset=0) as packed:
        packed.add(study.folder, "study")
    expected = pytest.approx(model.calibrate(study).temperature, rel=0.01)
    assert model.calibrate(archive).temperature == expected
    for needs_rows in (Study(archive).predictions, lambda: model.calibrate(archive, coverage=0.9)):
        with pytest.raises(UserError, match="is an archive"):
            needs_rows()


def test_the_report_says_what_to_expect_in_a_new_domain(study):
    erm, linear = cells(study), cells(study, "linear")
    ours, theirs = ([row[site]["mean"] for site in "abc"] for row in (linear, erm))
    low, high = stats.t.interval(0.9, 2, np.mean(ours), np.std(ours, ddof=1) * np.sqrt(4 / 3))
    expected = {"low": max(low, 0), "high": min(high, 100), "level": 0.9, "domains": 3}
    assert linear["average"]["new_domain"] == pytest.approx(expected)
    gap = linear["average"]["difference_over_domains"]
    assert (gap["low"], gap["high"]) == pytest.approx(
        tuple(stats.ttest_rel(ours, theirs).confidence_interval())
    )
    assert (gap["baseline"], gap["better"]) == ("erm", np.greater(ours, theirs).sum())
    text = " ".join(study.report().split())
    assert (
        f"linear {expected['low']:.1f} to {expected['high']:.1f} {gap['mean']:+.1f} ±"
        in text.replace("*", "")
    )
    assert "positive class 'died'" in text


def test_each_domain_has_its_sampling_error_its_shares_and_what_moved(study):
    cell, rows = cells(study)["b"], study.predictions().query("algorithm + test_domain == 'ermb'")
    y, risk = (rows.label == "died").to_numpy(), rows["p(died)"].to_numpy()
    draws = np.random.default_rng(0).integers(len(y), size=(150, len(y)))
    bootstrap = np.std([metrics.average_precision_score(y[draw], risk[draw]) for draw in draws])
    assert cell["sampling_error"] == pytest.approx(100 * bootstrap, rel=0.3)
    assert cell["class_shares"]["died"] == pytest.approx(y.mean(), abs=1e-5)
    (moved,) = cell["moved"]
    mean = LABELLED.weight[LABELLED.site == "b"].mean()
    assert (moved["column"], moved["value"]) == ("weight", pytest.approx(mean, abs=0.01))
    assert f"In the domain b, weight averages {mean:.3g}" in study.report()


def test_an_earlier_studys_accuracy_has_the_binomial_error():
    (cell,) = (c for c in cells(Study(VISITS[2] / "study")).values() if "worst" not in c)
    share = cell["mean"] / 100
    assert cell["sampling_error"] == pytest.approx(
        100 * np.sqrt(share * (1 - share) / cell["rows"])
    )


def test_the_positive_class_is_the_rarer_unless_another_is_named(datjax, folder, model, tmp_path):
    assert DIED.mean() < 0.4 and model.positive == "died"
    shares = model.predict_proba(LABELLED)
    for column, (positive, truth) in enumerate([(None, DIED), ("Survived", ~DIED)]):
        (scores,) = model.score(LABELLED, "y", positive=positive).to_dict("records")
        precision = metrics.average_precision_score(truth, shares[:, column])
        assert scores["average-precision"] == pytest.approx(100 * precision)
        recall = metrics.recall_score(truth, shares.argmax(1) == column)
        assert scores["sensitivity"] == pytest.approx(100 * recall)
    model.save(file := tmp_path / "m.safetensors")
    printed = datjax("score", file, folder / "patients.csv", "--positive", "survived").out
    assert "positive class 'survived'" in printed
    with pytest.raises(UserError, match="no class 'dead' for positive"):
        model.score(LABELLED, "y", positive="dead")
    x = LABELLED.drop(columns=["y", "site"])
    assert fit(x, DIED, LABELLED.site, positive=False, **TINY).positive is False


@pytest.mark.parametrize(
    ("classes", "of_first", "positive"),
    [(("0", "1"), 45, "1"), (("No", "Yes"), 45, "Yes"), (("0", "1"), 30, "0"), ("ab", 45, "a")],
)
def test_chance_does_not_make_a_denial_the_positive_class(classes, of_first, positive):
    assert rarer_class(classes, np.arange(100) >= of_first) == positive


def test_calibrating_asks_which_of_two_equally_common_classes_is_meant(study, model):
    even = type(model)(model._saved.with_spec(class_shares=(0.49, 0.51)))
    with pytest.warns(UserWarning, match="'died' is taken as the one to find.*positive='survived'"):
        even.calibrate(study, sensitivity=0.8)
    assert fit(LABELLED[["age"]], DIED, LABELLED.site, positive=True, **TINY)._saved.roles[
        "positive"
    ]


def test_a_study_keeps_its_positive_class(folder):
    asked = ROLES | TINY | {"metric": "average-precision", "out": folder / "study", "dry_run": True}
    run(folder / "patients.csv", **asked, positive="died")
    with pytest.raises(UserError, match="the positive class was died, and is now survived"):
        run(folder / "patients.csv", **asked, positive="survived")
    with pytest.raises(UserError, match="needs two classes, and there are 3"):
        run(LABELLED, label="site", domain="y", positive="a", **TINY, dry_run=True)


def test_a_threshold_comes_from_the_other_domains_and_stays_with_the_model(
    datjax, folder, study, tmp_path
):
    flags = "--algorithm", "erm", "--test-domain", "c", "--out", tmp_path / "m.safetensors"
    printed = datjax("calibrate", study.folder, study.folder, *flags, "--sensitivity", 0.9).out
    model = load(tmp_path / "m.safetensors")
    rows = study.predictions().query("algorithm == 'erm' and test_domain != 'c'")
    odds = (rows["p(died)"] / rows["p(survived)"]) ** (1 / model.temperature)
    rows = rows.assign(died=rows.label == "died", flagged=odds / (1 + odds) >= model.threshold)
    table = model.calibration.set_index("domain")
    for site, own in rows.groupby("test_domain"):
        expected = {
            "rows": len(own),
            "positives": own.died.sum(),
            "sensitivity": 100 * metrics.recall_score(own.died, own.flagged),
            "specificity": 100 * metrics.recall_score(~own.died, ~own.flagged),
            "precision": 100 * metrics.precision_score(own.died, own.flagged),
        }
        assert dict(table.loc[site]) == pytest.approx(expected)
        assert f"{expected['specificity']:.1f}" in printed
    assert list(table.index) == ["a", "b"] and 90 <= table.sensitivity.mean() < 95

    flagged = model.predict_proba(LABELLED)[:, 0] >= model.threshold
    assert ((model.predict(LABELLED) == "died") == flagged).all() and model.threshold < 0.45
    assert model.score(LABELLED, "y").accuracy[0] == pytest.approx(100 * np.mean(flagged == DIED))
    again = model.calibrate(study, coverage=0.8)
    assert again.threshold == pytest.approx(model.threshold) and "coverage" in again.calibration


def test_a_fixed_threshold_needs_no_study_and_score_shows_the_risks(
    datjax, folder, model, tmp_path
):
    model.save(plain := tmp_path / "plain.safetensors")
    datjax("calibrate", plain, "--threshold", 0.2, "--out", file := tmp_path / "m.safetensors")
    assert (load(file).threshold, load(file).temperature) == (0.2, 1)
    flags = "--format", "json", "--plot", tmp_path / "plot.png"
    scored = json.loads(datjax("score", file, folder / "patients.csv", *flags).out)
    risk = model.predict_proba(LABELLED)[:, 0]
    assert scored["confusion"] == metrics.confusion_matrix(~DIED, risk < 0.2).tolist()
    assert [one["rows"] for one in scored["risk"]] == pytest.approx([len(risk) / 10] * 10, abs=1)
    for one in scored["risk"]:
        inside = (one["from"] - 1e-5 < 100 * risk) & (100 * risk < one["to"] + 1e-5)
        expected = 100 * risk[inside].mean(), 100 * DIED[inside].mean()
        assert (one["predicted"], one["observed"]) == pytest.approx(expected)
    in_c = LABELLED.site == "c"
    alarms, hits, _ = metrics.roc_curve(DIED[in_c], risk[in_c], drop_intermediate=False)
    curve = scored["roc"]["c"]
    assert_allclose([curve["specificity"], curve["sensitivity"]], [100 - 100 * alarms, 100 * hits])
    assert Image.open(tmp_path / "plot.png").width > 1000
    with pytest.warns(UserWarning, match="Dropped 1 row"):
        examples = read_examples(model, folder / "patients.csv", DEFAULTS)
    panel = drawn(score_examples(model, examples)).axes[-1]
    names = panel.get_title(), panel.get_xlabel(), panel.get_ylabel()
    assert names == ("Risk of died", "predicted (%)", "observed (%)")
    means = 100 * risk[in_c].mean(), 100 * DIED[in_c].mean()  # of bins of equal size
    assert_allclose(panel.lines[-1].get_xydata().mean(axis=0), means, atol=1)
    assert "probability of 'died'" in datjax("score", file, folder / "patients.csv").out


@pytest.mark.parametrize("goal", [{"threshold": 0.2}, {"sensitivity": 0.9}])
def test_another_positive_class_keeps_a_thresholds_decisions(study, model, goal):
    first = model.calibrate(study, **goal)
    turned = first.calibrate(study, positive="survived")
    assert turned.threshold == pytest.approx(1 - first.threshold)
    assert list(turned.predict(LABELLED)) == list(first.predict(LABELLED))


def test_one_share_leaves_the_rest_to_the_other_class(model):
    adapted = model.adapt(LABELLED, "prior", shares={"died": 0.1})
    assert adapted.adaptation["shares"] == pytest.approx([0.1, 0.9])
    with pytest.raises(UserError, match="how common the classes survived are"):
        model.adapt(LABELLED, "prior", shares={"died": 10})


def test_the_guard_counts_the_decisions_of_a_threshold_and_says_what_it_withheld(model):
    rows = LABELLED[LABELLED.age < 50]
    flagging = model.calibrate(threshold=np.quantile(model.predict_proba(rows)[:, 0], 0.6))
    with pytest.warns(UserWarning, match=r"would have changed at least \d\d% .* held to 7%"):
        guarded = flagging.adapt(rows, "prior")
    forced = flagging.adapt(rows, "prior", force=True)
    changes = [np.mean(one.predict(rows) != flagging.predict(rows)) for one in (guarded, forced)]
    assert [guarded.adaptation["changed"], forced.adaptation["changed"]] == pytest.approx(changes)
    assert 0 < changes[0] <= 0.07 < 0.2 < changes[1]


@pytest.mark.filterwarnings("ignore:The (threshold was|..% sets keep)")
def test_an_adapted_model_is_adapted_anew_from_its_earlier_calibration(study, model):
    start, rows = model.calibrate(study, sensitivity=0.9), LABELLED[LABELLED.site == "c"]
    first = start.adapt(rows, "prior", shares=[3, 1])
    assert first.calibration is None and first.temperature == start.temperature
    first = first.calibrate(rows, "y", coverage=0.8)
    with pytest.warns(UserWarning, match="only a threshold's goal is kept"):
        second = first.adapt(rows, "prior", shares=[1, 9])
    direct = start.adapt(rows, "prior", shares=[1, 9])
    assert first.temperature != second.temperature == start.temperature
    assert second.threshold == direct.threshold
    assert (second.logits(rows) == direct.logits(rows)).all()
    with pytest.raises(UserError, match="has no sets"):
        second.predict_set(rows)
    with pytest.warns(UserWarning, match="still adapted by prior to 1.. rows"):
        assert first.adapt(rows[:20], "prior") is first

    # A goal that was set after adapting makes the same decisions, where only shares change.
    later = model.adapt(rows, "prior", shares=[3, 1]).calibrate(rows, "y", sensitivity=0.8)
    with pytest.warns(UserWarning, match="only a threshold's goal is kept"):
        again = later.adapt(rows, "prior", shares=[1, 9])
    assert again.temperature == 1 and list(again.predict(rows)) == list(later.predict(rows))


def test_sets_are_predicted_printed_and_scored(datjax, study, model, tmp_path):
    with_sets = model.calibrate(study, coverage=0.95)
    members = with_sets.predict_set(LABELLED)
    assert set(members.sum(axis=1)) == {1, 2} and with_sets.calibration.coverage.mean() >= 95
    (scores,) = with_sets.score(LABELLED, "y").to_dict("records")
    assert scores["coverage"] == pytest.approx(100 * np.where(DIED, *members.T).mean())
    assert scores["set-size"] == pytest.approx(members.sum(axis=1).mean())
    with_sets.save(file := tmp_path / "m.safetensors")
    LABELLED.to_csv(table := tmp_path / "new.csv", index=False)
    rows = read_csv(datjax("predict", file, table, "--format", "csv").out)
    assert [[row[f"set({c})"] == "1" for c in model.classes] for row in rows] == members.tolist()
    entries = json.loads(datjax("predict", file, table, "--format", "json").out)["predictions"]
    assert [entry["set"] for entry in entries] == [list(model.classes[row]) for row in members]
    assert "{died, survived}" in datjax("predict", file, table).out


def test_intervals_are_predicted_printed_and_scored(datjax, costs, tmp_path):
    held_out = costs.predictions()
    assert_allclose(held_out[["label(y)", "label(days)"]], COSTS.iloc[held_out.row][["y", "days"]])
    model = costs.model(test_domain="c").calibrate(costs, coverage=0.8)
    low, high = model.predict_interval(COSTS)
    predicted, truth = model.predict(COSTS), COSTS[["y", "days"]].to_numpy()
    assert (low < predicted).all() and (predicted < high).all()
    width = (high - low)[np.argsort(predicted[:, 0]), 0]
    assert width[-50:].mean() > 1.5 * width[:50].mean()
    inside = pd.Series(100 * ((low <= truth) & (truth <= high)).mean(axis=1), COSTS.index)
    scores = model.score(COSTS, ["y", "days"], "site").set_index("domain")
    assert dict(scores.coverage[:3]) == pytest.approx(dict(inside.groupby(COSTS.site).mean()))
    assert 70 < scores.coverage["c"] < 95 and model.calibration.coverage.mean() >= 80

    model.save(file := tmp_path / "m.safetensors")
    COSTS.to_csv(table := tmp_path / "new.csv", index=False)
    rows = pd.DataFrame(read_csv(datjax("predict", file, table, "--format", "csv").out))
    ends = rows[["low(y)", "low(days)", "high(y)", "high(days)"]].astype(float)
    assert_allclose(ends, np.hstack([low, high]), atol=1e-3)
    printed = datjax("score", file, table, "--plot", tmp_path / "plot.svg").out
    assert "80% intervals" in printed and f"{scores.coverage['c']:.1f}" in printed


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"sensitivity": 90}, "lies between 0 and 1, such as 0.9, and is not 90"),
        ({"coverage": "0.9"}, "lies between 0 and 1"),
        ({"threshold": float("nan")}, "lies between 0 and 1"),
        ({"sensitivity": 0.9, "threshold": 0.2}, "each decide the threshold"),
        ({"sensitivity": 0.999}, "needs at least 999 positive rows"),
    ],
)
def test_goals_that_cannot_be_met_are_refused(study, model, asked, message):
    with pytest.raises(UserError, match=message):
        model.calibrate(study, **asked)


def test_each_kind_of_model_names_what_it_can_do(study, model, costs):
    regression = costs.model(test_domain="c")
    for mistake, message in [
        (lambda: model.predict_set(LABELLED), "has no sets"),
        (lambda: model.predict_interval(LABELLED), "use predict_set"),
        (lambda: model.calibrate(sensitivity=0.9), "takes a study"),
        (lambda: regression.predict_interval(COSTS), "has no intervals"),
        (lambda: regression.calibrate(costs), r"add coverage=0\.9"),
        (lambda: regression.calibrate(costs, sensitivity=0.9), "needs a model of classes"),
        (lambda: regression.calibrate(study, coverage=0.9), "other classes, targets"),
    ]:
        with pytest.raises(UserError, match=message):
            mistake()


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_row_of_empty_cells_has_a_prediction_too(datjax, model, tmp_path, suffix):
    model.save(file := tmp_path / "m.safetensors")
    rows = FRAME[5:10].assign(name=["+49 170 1", "-A12", None, "x", "y"])
    padded = pd.concat([rows, rows[2:3]])  # a spreadsheet may save empty rows at its end
    table = tmp_path / f"new{suffix}"
    if suffix == ".csv":
        padded.to_csv(table, index=False)
    else:
        write_xlsx(table, new=[list(padded), *padded.astype(object).fillna("").to_numpy().tolist()])
    printed = datjax("predict", file, table, "--format", "csv", "--id", "name")
    lines = read_csv(printed.out)
    assert [line["input"][-2:] for line in lines] == [":2", ":3", ":4", ":5", ":6"]
    assert [line["name"] for line in lines] == ["'+49 170 1", "'-A12", "", "x", "y"]
    risks = [float(line["p(died)"]) for line in lines]
    assert_allclose(risks, model.predict_proba(rows)[:, 0], atol=1e-5)
    assert "1 row (4) in which every value is missing" in printed.err
    assert "2 values of 'name' as a formula" in printed.err and "--format json" in printed.err
    exact = datjax("predict", file, table, "--format", "json", "--id", "name")
    assert [row["id"] for row in json.loads(exact.out)["predictions"]][:2] == ["+49 170 1", "-A12"]
    assert "formula" not in exact.err
