import io
import logging
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from rich.console import Console
from rich.progress import Progress
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from datjax import UserError, fit
from datjax.algorithms import ALGORITHMS
from datjax.sklearn import DomainClassifier, DomainRegressor
from datjax.support import progress
from tests.shipping import patients

SETTINGS = {"steps": 20, "width": 8, "eval_every": 10, "lr": 0.02}
FRAME = patients(classes=("b", "C"))  # which scikit-learn and datjax sort differently
X, Y, SITE = FRAME[["weight", "pain", "age"]], FRAME.y, FRAME.site
slow = pytest.mark.slow


@pytest.fixture(params=[True, False], ids=["routing", "no routing"])
def routing(request):
    with sklearn.config_context(enable_metadata_routing=request.param):
        yield request.param


@pytest.fixture
def calls(monkeypatch):
    """The domains and the keywords with which each model was trained."""
    seen = []

    def spy(x, y, domains, **keywords):
        seen.append(keywords | {"domains": "".join(map(str, np.unique(domains)))})
        return fit(x, y, domains, **keywords)

    monkeypatch.setattr("datjax.fit", spy)
    return seen


@slow
@parametrize_with_checks([DomainClassifier(steps=100), DomainRegressor(steps=300)])
def test_scikit_learns_checks(estimator, check):
    if check.func.__name__.startswith("check_sample_weight_equivalence"):
        pytest.xfail(
            "a weight of 2 is a repeated row only on average, as in scikit-learn's forests"
        )
    check(estimator)


@slow
def test_scikit_learns_check_of_column_names():
    check_dataframe_column_names_consistency("DomainClassifier", DomainClassifier(steps=40))


@slow
def test_a_regressors_targets_keep_their_names_even_that_of_an_input():
    targets = pd.DataFrame({"far": 1000.0 + X.age, "age": 1.0 * X.age})
    model = DomainRegressor(**SETTINGS).fit(X, targets, domains=SITE).model_
    assert model.targets == ["far", "age'"]
    assert model.score(X, targets[["age", "far"]]).equals(model.score(X, targets))


def test_it_is_the_model_of_fit_and_shows_no_progress(capsys, monkeypatch):
    terminal = Console(file=io.StringIO(), force_terminal=True)
    monkeypatch.setattr(progress, "_bars", lambda: Progress(console=terminal))
    found = DomainClassifier(eps=0.3, random_state=4, **SETTINGS).fit(X, Y, domains=SITE)
    assert terminal.file.getvalue() == capsys.readouterr().out == ""
    model = fit(X, Y, SITE, eps=0.3, seed=4, **SETTINGS)
    assert (list(found.classes_), list(model.classes)) == (["C", "b"], ["b", "C"])
    assert_array_equal(found.predict_proba(X), model.predict_proba(X)[:, ::-1])
    assert_array_equal(pickle.loads(pickle.dumps(found)).predict(X), model.predict(X))
    assert_array_equal(found.predict(pl.from_pandas(X)), model.predict(X))
    assert (found.n_features_in_, list(found.feature_names_in_)) == (3, list(X))
    assert "pain=severe" in found.model_.input_names


def test_any_setting_is_a_parameter():
    first = DomainClassifier("dann", mlp_width=4)
    second = clone(first).set_params(**{"lambda": 2.0, "steps": 7})
    second.lr = 0.1
    assert first.get_params() == {"algorithm": "dann", "mlp_width": 4} | {
        "steps": None,
        "random_state": 0,
    }
    assert repr(clone(second)) == (
        "DomainClassifier(algorithm='dann', lambda=2.0, lr=0.1, mlp_width=4, steps=7)"
    )
    with pytest.raises(ValueError, match="Invalid parameter"):
        first.set_params(model__width=3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "dat", "epss": 1}, "mean 'eps'"),
        ({"seed": 1}, "random_state"),
        ({"algorithm": "coral"}, "2 tr"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        DomainClassifier(**SETTINGS | settings).fit(X, Y)


@slow
def test_rows_may_come_as_an_array_with_an_identifier_and_labels_in_any_type():
    x = X.assign(id=np.arange(len(X)))
    estimator = DomainClassifier(**SETTINGS).fit(x, pl.Series(Y == "b").cast(pl.Int128), SITE)
    assert estimator.classes_.tolist() == [0, 1]
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert_array_equal(estimator.predict_proba(x.to_numpy()), estimator.predict_proba(x))


def test_labels_that_datjax_would_merge_are_refused():
    with pytest.raises(UserError, match="one way"):
        DomainClassifier(**SETTINGS).fit(X, np.resize(["ill", "Ill", "well"], len(X)))


@slow
def test_a_search_gives_each_fit_its_domains_and_settings(routing, calls):
    grid = {"eps": np.array([0.1, 1.0]), "lr": [0.03]}
    search = GridSearchCV(DomainClassifier(**SETTINGS), grid, cv=LeaveOneGroupOut())
    search.fit(X, Y, domains=SITE, groups=SITE)
    assert [call["domains"] for call in calls] == ["bc", "ac", "ab"] * 2 + ["abc"]
    assert [call["eps"] for call in calls[:6]] == [0.1] * 3 + [1.0] * 3
    assert {(call["lr"], call["groups"]) for call in calls} == {(0.03, None)}
    assert search.best_score_ > 0.6


@slow
def test_a_search_in_two_processes_finds_the_same():
    def scores(jobs):
        search = GridSearchCV(
            DomainClassifier(**SETTINGS),
            {"eps": [0.1, 3.0]},
            scoring="neg_log_loss",
            cv=LeaveOneGroupOut(),
            n_jobs=jobs,
            error_score="raise",
        )
        with sklearn.config_context(enable_metadata_routing=True):
            return search.fit(X, Y, domains=SITE, groups=SITE).cv_results_["mean_test_score"]

    assert_allclose(scores(2), scores(1), rtol=1e-5)


@slow
def test_a_pipeline_is_cross_validated(routing, calls):
    scale = make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough")
    pipeline = make_pipeline(scale, DomainClassifier(**SETTINGS))  # which gets an array with text
    given = {"params": {"domainclassifier__domains": SITE}, "groups": SITE}
    given = {"params": {"domains": SITE, "groups": SITE}} if routing else given
    scores = cross_val_score(pipeline, X, Y, cv=LeaveOneGroupOut(), error_score="raise", **given)
    assert [call["domains"] for call in calls] == ["bc", "ac", "ab"]
    assert scores.mean() > 0.6


@slow
def test_it_is_calibrated_and_finer_groups_are_kept(routing, calls):
    calibrated = CalibratedClassifierCV(DomainClassifier(**SETTINGS), cv=2)
    calibrated.fit(X, Y, domains=SITE, groups=np.arange(len(X)) // 6)
    assert [(call["domains"], len(call["groups"])) for call in calls] == [("abc", 75)] * 2
    assert calibrated.score(X, Y) > 0.6


def test_without_domains_groups_name_them_unless_they_are_too_small(calls):
    DomainClassifier(**SETTINGS).fit(X, Y, groups=["d", *SITE[1:]])
    assert (calls[0]["domains"], calls[0]["groups"]) == ("abcd", None)
    DomainClassifier(**SETTINGS).fit(X, Y, groups=np.arange(len(X)) // 6)
    assert (calls[1]["domains"], len(calls[1]["groups"])) == ("0", len(X))


@slow
def test_a_random_state_draws_the_seed(calls):
    for state in (np.random.RandomState(1), np.random.RandomState(1), None):
        DomainClassifier(random_state=state, **SETTINGS).fit(X, Y)
    assert calls[0]["seed"] == calls[1]["seed"] != calls[2]["seed"]


@slow
def test_the_package_does_not_import_scikit_learn():
    code = "import datjax, sys; datjax.fit, datjax.load; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@slow
def test_a_warning_about_the_data_is_given_once(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("datjax"), "propagate", True)
    sites = np.where((Y == "b") & (SITE == "a"), "of one class", SITE)
    for _ in range(2):
        DomainClassifier(**SETTINGS).fit(X, Y, domains=sites)
    records = set(caplog.records)  # after a command has run, pytest catches each one twice
    assert sum("'of one class' has no row" in record.getMessage() for record in records) == 1


@slow
def test_an_algorithm_object_is_cloned():
    found = clone(DomainClassifier(ALGORITHMS["dat"]._replace(name="mine"), **SETTINGS))
    assert list(found.fit(X, Y, domains=SITE).model_.deltas) == ["a", "b", "c"]
