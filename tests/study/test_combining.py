"""A search keeps its default unless that is clearly beaten, and its draws can become one model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose

from datjax import UserError, fit, load, run
from datjax.inference import combined
from datjax.models.ensemble import Ensemble
from datjax.study.results.selection import select
from datjax.study.store.records import Result, StoredStudy
from datjax.training.flatten import to_arrays
from datjax.training.loop import Hooks, Training
from tests.plans import jobs_of_call, plan_call
from tests.test_rule_fitting import best_temperature

slow = pytest.mark.slow
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(600, 3)), columns=["u", "v", "w"])
Y, SITE = (X.u + X.v + RANDOM.normal(size=600) > 0).to_numpy(int), np.resize(list("abc"), 600)
NEW = SITE == "c"
SMALL = {"algorithm": "erm", "model": "mlp", "width": 8, "steps": 60, "eval_every": 30}
SEARCH = {"data": (X, Y, SITE), "test_domain": "c", "metric": "log-loss", "draws": 3, **SMALL}
SEARCH |= {"search": {"lr": {"log10": [-2.5, -2]}}}


def winner(accuracies, rows=50_000, **asked):
    """Return the draw that is selected, given each one's accuracy on three training domains."""
    data = np.zeros((8, 1)), np.arange(8) % 2, np.arange(8) // 2
    asked = {"data": data, "draws": len(accuracies), "test_domain": "3"} | asked
    spec = plan_call(algorithm="erm", trials=1, select_by_loss=False, **asked).spec
    dataset = spec.datasets["data"].model_copy(update={"counts": (rows,) * 4})
    spec = spec.model_copy(update={"datasets": {"data": dataset}})
    results = []
    for one, scores in zip(spec.runs, accuracies, strict=True):
        record = {f"env{env}_out_acc": score for env, score in enumerate([*scores, scores[0]])}
        record |= {"step": 9, "hparams": spec.values(one)}
        results.append(Result(one, None, "done", [record]))
    (chosen,) = select(StoredStudy(None, spec, results))
    return chosen.result.run.draw


DEFAULT, SLIGHTLY, CLEARLY = [0.8, 0.8, 0.8], [0.802, 0.802, 0.802], [0.84, 0.84, 0.79]
IN_ONE_DOMAIN = [0.99, 0.79, 0.79]


@pytest.mark.parametrize(
    ("others", "asked", "expected"),
    [
        ([SLIGHTLY], {}, 0),
        ([IN_ONE_DOMAIN], {}, 0),
        ([IN_ONE_DOMAIN, CLEARLY, SLIGHTLY], {}, 2),
        ([CLEARLY], {"rows": 500}, 0),
        ([SLIGHTLY], {"prefer_default": False}, 1),
        ([SLIGHTLY], {"preset": "domainbed"}, 1),
        ([SLIGHTLY], {"select": "oracle"}, 1),
        ([SLIGHTLY], {"grid": {"lr": [0.1, 0.2]}, "draws": 1}, 1),
    ],
)
def test_the_default_draw_stays_unless_another_clearly_beats_it(others, asked, expected):
    assert winner([DEFAULT, *others], **asked) == expected


@slow
def test_halving_finishes_the_default_draw_and_keeps_the_winners_model():
    study = run(**SEARCH | {"strategy": "halving", "default": {"lr": 1e-9}})
    statuses = [result.status for result in study._stored.results]
    assert statuses[0] == "done" and sorted(statuses[1:]) == ["done", "pruned"]
    assert study.model()._saved.origin["draw"] == statuses.index("done", 1)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return run(combine="ensemble,soup", out=tmp_path_factory.mktemp("combined"), **SEARCH)


def models_of_draws(study):
    return [load(path) for path in sorted(study.folder.glob("data_erm_test*"))]


def reported(study, row):
    return study.scores().query("algorithm == @row and test_domain == 'c'")["mean"].item()


@slow
def test_an_ensemble_has_the_mean_logits_and_its_row_scores_them(study):
    model, draws = study.model("erm+ensemble"), models_of_draws(study)
    assert len(draws) == 3 and "3 draws" in repr(model)
    assert_allclose(model.logits(X), np.mean([own.logits(X) for own in draws], axis=0), atol=1e-5)
    scored = model.score(X[NEW], Y[NEW])["log-loss"].item()
    assert reported(study, "erm+ensemble") == pytest.approx(scored, rel=1e-5)
    report = study.report(baseline="erm")
    assert "erm+ensemble" in report and "erm+soup" in report and "adapted" not in report


@slow
def test_a_soup_has_the_mean_weights_and_its_row_scores_them(study):
    model, draws = study.model("erm+soup"), models_of_draws(study)
    used = [to_arrays(draws[number].params) for number in model._saved.origin["draws"]]
    for name, array in to_arrays(model.params).items():
        assert_allclose(array, np.mean([own[name] for own in used], axis=0), atol=1e-6)
    scored = model.score(X[NEW], Y[NEW])["log-loss"].item()
    assert reported(study, "erm+soup") == pytest.approx(scored, rel=1e-5)
    whole = combined.soup([own._saved for own in draws]).arrays["params/classifier/bias"]
    assert_allclose(whole, np.mean([own.params["classifier"]["bias"] for own in draws], 0), 1e-5)


@slow
@pytest.mark.parametrize(("combine", "is_shared"), [("soup", True), ("ensemble", False)])
def test_the_draws_of_a_soup_share_their_start_and_not_their_batches(combine, is_shared):
    workspace = jobs_of_call(combine=combine, **SEARCH)
    jobs = [workspace.job(one)[0] for one in workspace.spec.runs if one.method == "erm"][:2]
    heads = [Training(job, Hooks()).carry.state.params["classifier"]["kernel"] for job in jobs]
    assert np.array_equal(*heads) == is_shared
    assert not np.array_equal(*(job.sampler.batches([0]) for job in jobs))


@slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # of drift
def test_an_ensemble_is_adapted_and_exported_like_any_model(study, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    moved = X[NEW] + 1
    model = study.model("erm+ensemble").adapt(moved, "infomax", force=True)
    assert model.adaptation["changed"] > 0
    session = runtime.InferenceSession(model.export(tmp_path / "model.onnx")[0])
    inputs = {own.name: moved[own.name].to_numpy() for own in session.get_inputs()}
    assert_allclose(
        session.run(["probabilities"], inputs)[0], model.predict_proba(moved), atol=1e-5
    )


@slow
def test_a_combination_is_added_later_and_follows_further_draws(tmp_path):
    asked = SEARCH | {"out": tmp_path, "draws": 2}
    before = reported(run(**asked), "erm")
    assert len(list(tmp_path.glob("*/model.safetensors"))) == 1
    study = run(combine="ensemble", **asked)  # which trains the beaten draw again
    assert reported(study, "erm") == before
    assert study.model("erm+ensemble")._saved.origin["draws"] == [0, 1]
    assert run(**asked | {"draws": 3}).model("erm+ensemble")._saved.origin["draws"] == [0, 1, 2]
    with pytest.raises(UserError, match=r"start from the same weights.*redo"):
        run(combine="soup", **asked)
    again = asked | {"draws": 3, "redo": "erm"}
    with pytest.raises(UserError, match="would have to delete 1 run"):  # that of the ensemble
        run(combine="soup", **again)
    assert run(combine="ensemble,soup", **again).model("erm+soup")


@slow
def test_a_final_model_repeats_the_search_and_is_its_combination(study):
    final = run(from_=study, algorithm="erm+ensemble", test_domain="none")
    model = final.model()
    assert model._saved.origin["method"] == "erm+ensemble"
    assert model._saved.spec.training_domains == ("a", "b", "c")
    rates = [own.runs().query("algorithm == 'erm'").lr.tolist() for own in (study, final)]
    assert rates[0] == rates[1] and len(set(rates[0])) == 3
    expected = best_temperature((Y[NEW], study.model("erm+ensemble").logits(X[NEW])))
    assert model.calibrate(study).temperature == pytest.approx(expected, rel=0.005)


class Layer(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        return nn.relu(nn.Dense(self.width)(x))


@slow
@pytest.mark.parametrize(
    "asked",
    [
        {"model": Ensemble((Layer(3), Layer(5))), "task": "regression"},
        {"model": "mlp", "grid": {"width": [8, 4]}, "draws": 1},
    ],
    ids=["of ensembles", "of unlike widths"],
)
def test_an_ensemble_takes_draws_of_any_shape(asked, tmp_path):
    asked = {"algorithm": "erm", "draws": 2, "steps": 4, "eval_every": 4} | asked
    study = run((X, Y, SITE), test_domain="none", combine="ensemble", out=tmp_path, **asked)
    code = {"code": asked["model"]} if "task" in asked else {}
    draws = [load(path, **code) for path in tmp_path.glob(f"data_{asked['algorithm']}_*")]
    outputs = [own.apply(own.params, own.prepare(X)) for own in (study.model(), *draws)]
    assert len(draws) == 2
    assert_allclose(outputs[0], np.mean(outputs[1:], axis=0), atol=1e-5)


@slow
def test_what_only_training_reads_is_no_obstacle(study):
    first, second = (
        replace(own._saved, arrays=own._saved.arrays | {"params/discriminator/w": np.ones(size)})
        for size, own in enumerate(models_of_draws(study)[:2], 1)
    )
    assert combined.can_share_a_soup(first, second)
    assert not any("discriminator" in name for name in combined.ensemble([first, second]).arrays)


@slow
def test_fit_returns_the_combination():
    model = fit(X, Y, SITE, draws=2, combine="ensemble", **SMALL)
    assert model._saved.origin["draws"] == [0, 1]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"draws": 1}, "needs several draws"),
        ({"select": "last"}, "needs several draws"),
        ({"keep": "none"}, "needs the trained models"),
        ({"grid": {"holdout": [0.1, 0.2]}}, "must agree in holdout"),
        ({"combine": "stew"}, "ensemble"),
    ],
)
def test_what_cannot_be_combined_is_refused(asked, message):
    with pytest.raises(UserError, match=message):
        run(dry_run=True, **SEARCH | {"combine": "ensemble"} | asked)
