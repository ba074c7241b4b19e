"""The default model for tables. The fits share two shapes, and so compile twice."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, metrics

import datjax
from datjax.algorithms.base import Batch
from datjax.data.sampling import make_sampler
from datjax.models.ensemble import members_of
from datjax.models.forest import Forest
from datjax.study.execution.radius import domain_distance
from datjax.training import boosting
from datjax.training.compiled import _compile
from datjax.training.loader import Examples
from tests.plans import jobs_of_call

pytestmark = [
    pytest.mark.table_model,
    pytest.mark.filterwarnings("ignore:These inputs lie", "ignore:The model does not know"),
]


def frame(rows, seed=0, **columns):
    random = np.random.default_rng(seed)
    usual = {"a": random.normal(size=rows), "b": random.normal(size=rows)}
    return pd.DataFrame(usual | {"shop": random.choice(["x", "y"], rows)} | columns)


def fit(x, y, **options):
    options = {"steps": 400} | options
    return datjax.fit(x, y, np.arange(len(x)) % 3, eval_every=options["steps"] // 2, **options)


# The trees


@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 3]])
def test_the_stored_trees_predict_as_scikit_learn_does(classes):
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 4)).astype(np.float32)
    y = np.take(classes, (abs(x[:, 0]) + x[:, 1] > 1) * 1 + (x[:, 2] > 1) * (len(classes) - 2))
    forest, rows = Forest(6 * len(classes), max(classes) + 1), np.arange(400)
    sampler = make_sampler([rows], 1, 0)
    params = boosting.fit_forest(forest, Examples(x, y, y), sampler, rows[:0], rows[:0], seed=3)

    rounds = 12 if len(classes) == 2 else 6
    peer = ensemble.HistGradientBoostingClassifier(
        max_iter=rounds, learning_rate=0.3, max_features=0.2, random_state=3, **boosting.GROWTH
    ).fit(x, y, sampler.chances * 400 / sampler.chances.sum())
    new = x[:50]
    odds = np.exp(forest.apply({"params": params}, new, False))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    assert probabilities[:, classes] == pytest.approx(peer.predict_proba(new), abs=1e-5)


def test_no_threshold_lies_on_a_value_that_rows_share_and_a_tiny_table_is_split():
    amounts = np.random.default_rng(0).lognormal(size=2000) * (np.arange(2000) % 2)
    for x in (amounts[:, None].astype("f4") + 0.3, amounts[:30, None].astype("f4") + 0.3):
        y, rows = (x[:, 0] > x.min()).astype(int), np.arange(len(x))
        sampler = make_sampler([rows], 1, 0)
        params = boosting.fit_forest(Forest(1, 2), Examples(x, y, y), sampler, *[rows[:0]] * 2, 0)
        assert params["thresholds"][0, 0] == pytest.approx(np.unique(x)[:2].mean())


@pytest.mark.parametrize(
    ("asked", "columns", "members"),
    [
        ({"algorithm": "erm"}, 3, ["TableNetwork", "Forest"]),
        ({"algorithm": "dat"}, 3, ["TableNetwork", "Forest"]),
        ({"algorithm": "erm"}, 600, ["TableNetwork", "TableNetwork"]),
        ({"algorithm": "irm"}, 3, ["TableNetwork", "TableNetwork"]),
        ({"algorithm": "dat", "set": {"eps": 1}}, 3, ["TableNetwork", "TableNetwork"]),
        ({"algorithm": "erm", "set": {"depth": 0}}, 3, []),
        ({"algorithm": "erm", "preset": "domainbed"}, 3, []),
    ],
)
def test_trees_join_where_they_undo_nothing_that_was_asked_for(asked, columns, members):
    x = np.random.default_rng(0).normal(size=(90, columns))
    jobs = jobs_of_call(data=(x, x[:, 0] > 0, np.arange(90) % 3), **asked)
    featurizer = jobs.model_spec(jobs.spec.runs[0]).featurizer()
    assert [type(member).__name__ for member in members_of(featurizer)] == members


# The radius


def test_the_distance_of_domains_is_their_offset_and_not_their_mix_of_classes():
    random = np.random.default_rng(0)
    rows = np.split(np.arange(3000), 3)
    y = (random.random(3000) < np.repeat([0.1, 0.5, 0.9], 1000)).astype(int)
    x = random.normal(size=(3000, 20)) + 2 * y[:, None]
    assert domain_distance(x, y, rows) == 0
    assert domain_distance(x, y, rows[:1]) == 0
    x[:, 0] += np.repeat([-3, 0, 3], 1000)
    assert domain_distance(x, y, rows) == pytest.approx(np.sqrt(6), rel=0.05)


@pytest.mark.parametrize(
    ("shift", "asked", "eps"),
    [(0, {}, 0), (1, {}, 0.03 * np.sqrt(2 / 5)), (1, {"eps": 0.5}, 0.5), (0, {"alpha": 0.2}, 1)],
)
def test_dats_radius_follows_the_domains_unless_it_is_given(shift, asked, eps):
    x, sites = frame(3000), np.arange(3000) % 3
    x["b"] += shift * sites  # the means' variance is 2/3, of 5/3 in all
    jobs = jobs_of_call(data=(x, x.a > 1, sites), algorithm="dat", test_domain="none", set=asked)
    job, spec = jobs.job(jobs.spec.runs[0])
    assert job.hp.eps == spec.algorithm_settings["eps"] == pytest.approx(eps, rel=0.1)


# Every algorithm


@pytest.mark.slow
def test_a_study_with_trees_resumes_combines_and_samples_domains(tmp_path):
    x, sites = frame(600), np.arange(600) % 4
    settings = {"steps": 20, "eval_every": 10, "trees": 10, "domains_per_step": 2, "clip_norm": 5}
    options = {"algorithm": "dat", "test_domain": "3", "draws": 3, "combine": "ensemble,soup"}
    study = datjax.run((x, x.a > 0, sites), **options, strategy="halving", set=settings)
    held_out = study.predictions().query("algorithm == 'dat+soup'")
    risk = study.model("dat+soup").predict_proba(x.iloc[held_out["row"]])[:, 1]
    assert risk == pytest.approx(held_out["p(True)"].to_numpy(), abs=1e-5)
    assert (study.scores()["mean"] > 90).all()
    assert "Boosted trees" not in study.report()


@pytest.mark.slow
def test_a_report_says_which_algorithms_have_trees():
    x, sites = frame(600), np.arange(600) % 4
    options = {"test_domain": "3", "steps": 2, "baselines": "linear"}
    study = datjax.run((x, x.a > 0, sites), algorithm=["erm", "irm"], **options)
    said = " ".join(study.report().split())
    assert "Boosted trees are part of the model for erm, but not for irm." in said


@pytest.mark.slow
def test_every_algorithm_has_a_step_for_it():
    x = frame(90)
    asked = {"algorithm": ["all", "auto"], "test_domain": "none", "set": {"trees": 2}}
    jobs = jobs_of_call(data=(x, x.a > 0, np.arange(90) % 3), **asked)
    refused = set()
    for run in jobs.spec.runs:
        spec = jobs.model_spec(run)
        algorithm, task, hp = spec.trained_algorithm(), spec.task(), spec.hparams()
        try:
            algorithm.check(task, hp)
        except datjax.UserError:
            refused.add(run.method)
            continue

        def first_step(key, algorithm=algorithm, task=task, hp=hp):
            state = algorithm.init(task, hp, key)
            batch = Batch(jnp.zeros((3, 32, *task.input_shape)), task.blank_targets(3, 32), key)
            return state, algorithm.step(task, hp, state, batch, algorithm.draw(task, hp, key))[0]

        before, after = jax.eval_shape(first_step, jax.random.key(0))
        assert jax.tree.structure(before) == jax.tree.structure(after), run.method
    assert refused <= {"arm", "colour-dat", "ldat", "mat", "mixstyle"}  # which need images


# Whole fits


@pytest.mark.slow
def test_the_rare_large_values_that_matter_are_found_and_another_fold_compiles_nothing():
    amount = np.random.default_rng(1).lognormal(3, 1, 20_000)
    x, y = frame(20_000, a=amount), amount > np.quantile(amount, 0.9975)
    model = fit(x[:14_000], y[:14_000])
    risk = model.predict_proba(x[14_000:])[:, 1]
    assert metrics.average_precision_score(y[14_000:], risk) > 0.95

    compiled = _compile.cache_info().misses
    x = frame(3000, shop=np.resize(["x", "y", "z", "w"], 3000))
    y = x.a > 1
    x.loc[7, "a"] = 999_999
    new = frame(2000, seed=1)
    predicted = fit(x, y).predict(new)
    assert metrics.recall_score(new.a > 1, predicted) > 0.95
    assert metrics.accuracy_score(new.a > 1, predicted) > 0.98
    assert _compile.cache_info().misses == compiled


@pytest.mark.slow
def test_five_positives_are_enough_and_balancing_does_not_overstate_a_risk():
    x, y = frame(600), np.arange(600) % 121 == 0
    x.loc[y, "a"] += 5
    assert metrics.roc_auc_score(y, fit(x, y).predict_proba(x)[:, 1]) > 0.9

    x = frame(3000)
    y = x.a + np.random.default_rng(1).normal(size=3000) > 1.2
    risk = fit(x, y, balance="classes").predict_proba(frame(2000, seed=2))[:, 1]
    assert risk.mean() == pytest.approx(y.mean(), abs=0.04)  # about a fifth


@pytest.mark.slow
def test_a_category_with_900_levels_is_learnt():
    codes = np.random.default_rng(1).integers(900, size=12_000)
    x, y = frame(12_000, shop=[f"s{code}" for code in codes]), codes % 2
    model = fit(x[:10_000], y[:10_000], steps=100)
    assert metrics.accuracy_score(y[10_000:], model.predict(x[10_000:])) > 0.95


@pytest.mark.slow
def test_a_regression_follows_a_trend_and_is_upset_by_no_slip_or_new_category(tmp_path, caplog):
    random = np.random.default_rng(1)
    amount = random.lognormal(3, 1, 20_000)
    model = fit(frame(20_000, a=amount), 2 * amount, task="regression", steps=1000)
    large = frame(3, a=[200.0, 300.0, 400.0])
    assert model.predict(large) == pytest.approx([400, 600, 800], rel=0.05)

    x = frame(3000)
    y = 50 + 10 * x.a + random.normal(size=3000)
    y[7] = 999_999
    new = frame(500, seed=1)
    assert abs(fit(x, y, task="regression").predict(new) - (50 + 10 * new.a)).mean() < 1.5
    assert "In 1 row, the target lies over 100 times further out" in caplog.text

    shops = random.choice(["x", "y", "z"], 3000, p=[0.49, 0.49, 0.02])
    y = pd.Series(shops).map({"x": 100, "y": 110, "z": 300}) + random.normal(size=3000)
    model = fit(frame(3000, shop=shops), y, task="regression")
    new = frame(3, shop=["z", "new", None])
    assert model.predict(new) == pytest.approx([300, 109, 109], rel=0.07)

    onnxruntime = pytest.importorskip("onnxruntime")
    model.export(tmp_path / "m.onnx")
    feed = {"a": new.a.to_numpy(), "b": new.b.to_numpy(), "shop": np.array(["z", "new", ""])}
    exported = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feed)[0]
    assert exported.ravel() == pytest.approx(model.predict(new), abs=1e-2)
