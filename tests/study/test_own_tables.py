"""What tables come with: weights, no sites, a favourite estimator, and a rare class."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from jax import export
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier

from datjax import UserError, load, run
from datjax.data.sampling import make_sampler
from datjax.data.targets import Classes, Quantities
from datjax.sklearn import DomainClassifier
from datjax.study.baselines import fit_baseline
from datjax.study.execution.checks import check_settings
from datjax.support.metrics import METRICS, log_probabilities, score
from tests.plans import jobs_of_call, plan_call

# The tests share one compiled step.
SMALL = {"algorithm": "erm", "model": "mlp", "width": 8, "steps": 200, "eval_every": 100}
ROLES = {"label": "y", "domain": "site"}


def visits(rows=900):
    """A fifth died, and `dose` tells a little about who. `w` favours those who did."""
    random = np.random.default_rng(0)
    died = random.random(rows) < 0.2
    frame = pd.DataFrame({"dose": random.normal(size=rows) + 0.3 * died})
    frame["y"], frame["site"] = np.where(died, "died", "lived"), np.resize(list("abc"), rows)
    return frame.assign(w=np.where(died, 4.0, 1.0) * (np.arange(rows) % 10 > 0))


def cell(study, algorithm="erm", **options):
    cells = json.loads(study.report("json", **options))["cells"]
    return next(cell for cell in cells if cell["algorithm"] == algorithm)


# Sample weights


@pytest.mark.parametrize("name", METRICS)
def test_a_whole_weight_counts_as_that_many_rows_in_every_metric(name):
    random = np.random.default_rng(0)
    outputs, weights = random.normal(size=(60, 3)), random.integers(1, 5, 60)
    is_regression = METRICS[name].task == "regression"
    y = random.normal(size=(60, 3)) if is_regression else random.integers(3, size=60)
    repeated = score(name, y.repeat(weights, 0), outputs.repeat(weights, 0))
    assert score(name, y, outputs, weights / 7) == pytest.approx(repeated)
    assert score(name, y, outputs) != pytest.approx(repeated)


@pytest.mark.parametrize(
    ("balanced", "pooled", "expected"),
    [
        (False, False, [1 / 16, 3 / 16, 4 / 16, 1 / 4, 1 / 4]),
        (True, False, [1 / 4, 3 / 28, 4 / 28, 1 / 4, 1 / 4]),
        (False, True, [0.1, 0.3, 0.4, 0.1, 0.1]),
    ],
)
def test_rows_are_drawn_in_proportion_to_their_weights(balanced, pooled, expected):
    rows, y = [np.arange(3), np.arange(3, 5)], np.array([0, 1, 1, 0, 1])
    sampler = make_sampler(rows, 100, 0, y if balanced else None, np.array([1.0, 3, 4, 1, 1]))
    drawn = replace(sampler, pooled=pooled).batches(range(100)).ravel()
    assert_allclose(np.bincount(drawn) / len(drawn), expected, atol=0.01)


@pytest.mark.slow
def test_weights_reach_training_baselines_reports_and_score(datjax, tmp_path):
    frame = visits()
    frame.to_csv(path := tmp_path / "visits.csv", index=False)
    asked = {"sample_weight": "w", "test_domain": "c", "metric": "auroc", "out": tmp_path / "study"}
    study = run(path, baselines="linear", **ROLES, **asked, **SMALL)
    model, site = study.model(), frame[frame.site == "c"]
    assert model.input_names == ["dose"]
    risk = model.predict_proba(site)[:, 0]
    assert risk.mean() == pytest.approx(0.5, abs=0.07)  # where a fifth died

    expected = 100 * metrics.roc_auc_score(site.y == "died", risk, sample_weight=site.w)
    assert cell(study)["mean"] == pytest.approx(expected, abs=0.01)
    assert "weighted rows" in study.report()
    for weights in ("w", site.w):
        scores = model.score(site, "y", sample_weight=weights)
        assert (scores.auroc[0], scores.rows[0]) == (pytest.approx(expected, abs=0.01), 270)
    printed = datjax("score", tmp_path / "study", path, "--format", "json").out
    assert json.loads(printed)["scores"][2]["auroc"] == pytest.approx(expected, abs=0.01)
    # Unweighted, a linear model would name the majority, and so find no death at all.
    (linear,) = (result for result in study._stored.results if result.run.method == "linear")
    assert linear.outcome["ranking"]["c"]["hits"] > 15


def test_weights_are_read_alike_from_a_column_an_array_and_an_npz(tmp_path):
    frame = visits(90)
    x, y, site, w = frame[["dose"]], frame.y.to_numpy(str), frame.site.to_numpy(str), frame.w
    np.savez(tmp_path / "a.npz", x=x, y=y, domains=site, count=w)
    for asked in [
        {"data": frame, "sample_weight": "w", **ROLES},
        {"data": frame.drop(columns="w"), "sample_weight": w, **ROLES},
        {"data": (x, y, site), "sample_weight": w.tolist()},
        {"data": (x.to_numpy(), y, site), "sample_weight": w},
        {"data": tmp_path / "a.npz", "sample_weight": "count"},
    ]:
        jobs = jobs_of_call(**asked)
        run_data = jobs.run_data(jobs.spec.runs[0])
        assert_array_equal(run_data.whole.weights, w)
        assert run_data.whole.x.shape == (90, 1)
        used = np.concatenate([rows for split in run_data.splits.values() for rows in split])
        assert sorted(used) == np.flatnonzero(w).tolist()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.r_[-1, np.ones(89)], r"sample_weight\[0\] is -1"),
        (np.r_[1, np.nan, np.ones(88)], r"sample_weight\[1\] is nan"),
        (np.zeros(90), "Every weight in sample_weight is zero"),
        (np.ones(5), "one value for each of the 90 rows"),
        (np.arange(90) % 3, "Every row of domain 'a' has a weight of zero"),
        ("dose", "Column 'dose' of .* has no weight in"),
        ("wieght", "wieght"),
    ],
)
def test_wrong_weights_are_refused(weights, message):
    with pytest.raises(UserError, match=message):
        run(visits(90), sample_weight=weights, dry_run=True, **ROLES, **SMALL)


def test_an_estimator_passes_on_the_rows_that_have_a_weight(monkeypatch):
    def spy(x, y, domains, sample_weight, **keywords):
        raise LookupError(x.index.tolist(), list(domains), sample_weight.tolist())

    monkeypatch.setattr("datjax.fit", spy)
    with pytest.raises(LookupError) as passed:
        x = pd.DataFrame({"dose": [1.0, 2, 3, 4]})
        DomainClassifier().fit(x, [0, 1, 0, 1], list("abbb"), sample_weight=[0, 2, 1, 3])
    assert passed.value.args == ([1, 2, 3], ["b"] * 3, [2, 1, 3])


# Random folds


def folds_of(**asked):
    jobs = jobs_of_call(algorithm="erm", **asked)
    return jobs.run_data(jobs.spec.runs[0]).whole, jobs.spec


def test_without_domains_random_folds_share_the_classes_out_or_keep_groups_whole():
    frame = visits(200).drop(columns="site")
    for asked in ({"data": frame, "label": "y"}, {"data": (frame[["dose"]].to_numpy(), frame.y)}):
        data, spec = folds_of(**asked)
        assert [run.test_envs for run in spec.runs] == [(fold,) for fold in range(5)]
        assert np.ptp(pd.crosstab(data.domain, data.y), axis=0).max() <= 1

    frame["patient"] = np.arange(200) // 7
    data, spec = folds_of(data=frame, label="y", group="patient", folds=3)
    assert len(spec.runs) == 3 and np.ptp(np.bincount(data.domain)) <= 7
    assert (pd.Series(data.domain).groupby(frame.patient).nunique() == 1).all()
    with pytest.raises(UserError, match="has 29 groups, too few for 20 random folds"):
        folds_of(data=frame, label="y", group="patient", folds=20)
    with pytest.raises(UserError, match="needs domains"):
        folds_of(data=frame, label="y", test_domain="next")


@pytest.mark.slow
def test_a_study_of_random_folds_says_so_resumes_and_gives_a_final_model(tmp_path):
    visits().to_csv(path := tmp_path / "visits.csv", index=False)
    asked = {"label": "y", "ignore": ["site", "w"], "folds": 3, "out": tmp_path / "study", **SMALL}
    run(path, test_domain="fold1", **asked)
    assert "no estimate for a new site" in cell(run(path, **asked))["warnings"][0]
    with pytest.raises(UserError, match="differs from this one"):
        run(path, **asked | {"folds": 4})
    (final,) = plan_call(from_=tmp_path / "study", test_domain="none").spec.datasets.values()
    assert final.domains == ("fold1", "fold2", "fold3")


# Estimators as baselines


@pytest.mark.slow
def test_any_estimator_is_a_baseline_that_is_known_again_and_never_stored(tmp_path):
    frame, own = visits(), DummyClassifier(strategy="constant", constant=0)
    asked = {"test_domain": "c", "ignore": "w", "out": tmp_path, **ROLES, **SMALL}
    study = run(frame, baselines=["linear", LogisticRegression(), own], **asked)
    died = 100 * (frame.y[frame.site == "c"] == "died").mean()
    assert cell(study, "DummyClassifier")["mean"] == pytest.approx(died)
    assert cell(study, "LogisticRegression")["mean"] == cell(study, "linear")["mean"]
    assert not hasattr(own, "classes_")
    names = {path.name for path in tmp_path.glob("*dummy*/*")}
    assert {"done", "results.jsonl"} <= names and not any("model" in name for name in names)

    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/done")}
    run(frame, baselines=DummyClassifier(strategy="constant", constant=0), **asked)
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/done")}
    with pytest.raises(UserError, match="redo"):
        run(frame, baselines=DummyClassifier(strategy="constant", constant=1), **asked)


def test_baselines_get_distinct_labels():
    def labels(baselines):
        (methods,) = plan_call(
            data=visits(90), baselines=baselines, **ROLES, **SMALL
        ).spec.methods.values()
        return list(methods)[1:]

    assert labels([RidgeClassifier(1), RidgeClassifier(2)]) == [
        "RidgeClassifier",
        "RidgeClassifier-2",
    ]
    assert labels({"strong": RidgeClassifier(9)}) == ["strong"]


@pytest.mark.parametrize(
    ("baselines", "message"),
    [
        ([LogisticRegression], r"as in LogisticRegression\(\)"),
        ([len], "with fit, predict and get_params"),
        ([Ridge()], "it is a regressor, and the task is classification"),
        ({"erm": RidgeClassifier()}, "that name is taken"),
    ],
)
def test_what_cannot_be_a_baseline_is_refused(baselines, message):
    with pytest.raises(UserError, match=message):
        run(visits(90), baselines=baselines, dry_run=True, **ROLES, **SMALL)


def test_a_baseline_needs_neither_probabilities_nor_weights_nor_several_targets():
    random, classes = np.random.default_rng(0), Classes(names=("a", "b", "c"))
    x, y = random.normal(size=(400, 1)), 2 * random.integers(2, size=400)  # none is of class b
    logits = fit_baseline(RidgeClassifier(), classes, x + y[:, None], y, None, 0)(x)
    assert_allclose(
        logits[:, 2] - logits[:, 0], RidgeClassifier().fit(x + y[:, None], y).decision_function(x)
    )
    assert (logits[:, 1] < -20).all()

    weights = np.where(y, 9.0, 1.0)
    logits = fit_baseline(KNeighborsClassifier(400), classes, x, y, weights, 0)(x[:1])
    assert np.exp(log_probabilities(logits))[0, 2] == pytest.approx(0.9, abs=0.04)

    values = random.normal(size=(400, 2))
    target = Quantities(names=("u", "v"), mean=(0, 0), std=(1, 1), between=0)
    predicted = fit_baseline(DummyRegressor(), target, x, values, weights, 0)(x[:1])
    assert_allclose(predicted[0], np.average(values, 0, weights))


# Defaults


@pytest.mark.parametrize(
    ("asked", "corrects"),
    [
        ({"metric": "auroc"}, True),
        ({"metric": "balanced-accuracy"}, False),
        ({"metric": "macro-f1", "correct_balance": True}, True),
    ],
)
def test_a_metric_that_favours_rare_classes_is_not_undone_by_the_correction(asked, corrects):
    workspace = jobs_of_call(data=visits(), balance="classes", **ROLES, **SMALL, **asked)
    first = workspace.spec.runs[0]
    resolved = workspace.resolve(first)
    assert resolved.settings.corrects_balance == corrects
    notes = " ".join(check_settings(resolved, workspace.model_spec(first)))
    assert ("those of equally common classes" in notes) != corrects


@pytest.mark.slow
def test_balanced_classes_give_true_risks_in_the_report_the_model_and_its_export(tmp_path):
    frame = visits().drop(columns="w")
    asked = {"test_domain": "c", "balance": "classes", "metric": "log-loss", **ROLES, **SMALL}
    study, site = run(frame, baselines="linear", **asked), frame[frame.site == "c"]
    study.model().save(tmp_path / "model.safetensors")
    model = load(tmp_path / "model.safetensors")
    risks = model.predict_proba(site)
    assert risks[:, 0].mean() == pytest.approx(0.2, abs=0.04)
    assert cell(study)["mean"] == pytest.approx(metrics.log_loss(site.y, risks), abs=1e-4)
    assert cell(study, "linear")["mean"] < 0.6  # an even risk would lose 0.69

    model.export(tmp_path / "model.jaxexport")
    served = export.deserialize(bytearray((tmp_path / "model.jaxexport").read_bytes()))
    outputs = served.call(site[["dose"]].to_numpy(np.float32))
    assert_allclose(outputs, risks, atol=1e-5)

    uncorrected = run(frame, correct_balance=False, **asked).model().predict_proba(site)
    assert uncorrected[:, 0].mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.slow
def test_a_model_that_the_majority_matches_is_flagged_with_what_accuracy_hides():
    study = run(visits(), ignore="w", test_domain="c", trials=2, **ROLES, **SMALL)
    site = visits().query("site == 'c'")
    risks = [study.model(trial=trial).predict_proba(site)[:, 0] for trial in range(2)]
    auroc = 100 * np.mean([metrics.roc_auc_score(site.y == "died", risk) for risk in risks])
    (warning,) = (text for text in cell(study)["warnings"] if "Always naming" in text)
    assert f"finding 0 of {(site.y == 'died').sum()} rows of 'died'" in warning
    assert f"AUROC of {auroc:.1f}" in warning


@pytest.mark.slow
def test_the_standard_error_divides_by_one_less_outside_the_presets():
    study = run(visits(), ignore="w", test_domain="c", trials=3, metric="brier", **ROLES, **SMALL)
    site = visits().query("site == 'c'")
    scores = [study.model(trial=trial).score(site, "y").brier[0] for trial in range(3)]
    assert cell(study)["mean"] == pytest.approx(np.mean(scores), rel=1e-5)  # so of all the rows
    assert cell(study)["stderr"] == pytest.approx(stats.sem(scores), rel=0.01)
    assert cell(study, ddof=0)["stderr"] == pytest.approx(stats.sem(scores, ddof=0), rel=0.01)
    assert "some of the examples that it reports" in study.report(select="oracle")
    assert plan_call(data=visits(90), preset="domainbed", **ROLES).spec.ddof == 0


@pytest.mark.parametrize(
    ("asked", "rows"), [({}, 30), ({"select": "oracle"}, 24), ({"preset": "domainbed"}, 24)]
)
def test_all_test_rows_are_scored_unless_the_rule_or_a_preset_holds_some_back(asked, rows):
    jobs = jobs_of_call(data=visits(90), test_domain="c", **ROLES, **SMALL, **asked)
    splits = jobs.job(jobs.spec.runs[0])[0].splits
    assert (len(set(splits[2].in_rows)), len(splits[0].in_rows)) == (rows, 24)
