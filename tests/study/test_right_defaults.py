"""With no flags, ordinary data give a model that is right, and a study says what beat it."""

import logging

import jax
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import datjax
from datjax.data.augment import AUGMENTATIONS, augment
from tests.plans import jobs_of_call

SMALL = {"algorithm": "erm", "width": 16, "steps": 200, "eval_every": 20}


def test_every_penalty_starts_within_a_short_default_run_but_a_preset_keeps_its_start():
    def starts(**asked):
        jobs = jobs_of_call(data=noisy_sites(), test_domain="a", **asked)
        resolved = map(jobs.resolve, jobs.spec.runs)
        return {start for run in resolved for start in run.algorithm.penalty_starts(run.hp)}

    late = ["irm", "vrex", "ib-erm", "ib-irm", "fishr", "eqrm"]
    assert 0 < max(starts(algorithm=late, draws=10)) < 400
    assert starts(algorithm="irm", preset="domainbed", draws=1, trials=1) == {500}


def test_a_penalty_that_starts_too_late_is_named_before_and_after_training(caplog):
    study = datjax.run(noisy_sites(), test_domain="a", **SMALL | {"algorithm": "irm", "steps": 20})
    assert "at step 100, which a run of 20 steps never reaches" in caplog.text
    assert "from before its penalty started in full" in " ".join(study.report().split())


def noisy_sites():
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 4))
    return x, x[:, 0] + random.normal(size=600) > 0, np.repeat(list("abc"), 200)


@pytest.mark.parametrize("metric", ["accuracy", "balanced-accuracy"])
def test_a_rare_class_is_learnt_though_the_metric_ties_at_every_checkpoint(metric):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(600, 4)), np.arange(600) % 120 == 0
    x[y, 0] += 5
    model = datjax.fit(x, y, np.arange(600) // 200, "erm", metric=metric)
    assert roc_auc_score(y, np.asarray(model.predict_proba(x))[:, 1]) > 0.9


@pytest.mark.parametrize(
    ("asked", "key", "sign"),
    [
        ({}, "brier", -1),
        ({"metric": "auroc"}, "auroc", 1),
        ({"select_by_loss": False}, "acc", 1),
        ({"preset": "domainbed", "draws": 1, "trials": 1, "select_step0": False}, "acc", 1),
    ],
)
def test_the_report_and_the_kept_model_have_the_best_checkpoint(asked, key, sign):
    study = datjax.run(noisy_sites(), test_domain="c", **SMALL | asked)
    (result,) = study._stored.results
    best = max(
        result.records[1:],
        key=lambda record: sign * (record[f"env0_out_{key}"] + record[f"env1_out_{key}"]),
    )
    assert study.runs().step.tolist() == [best["step"]]
    assert study.model()._saved.origin["step"] == best["step"]


def test_a_final_model_says_that_a_baseline_did_better(caplog):
    study = datjax.run(noisy_sites(), baselines="linear", lr=1e-9, **SMALL)
    means = study.scores().query("test_domain == 'average'").set_index("algorithm")["mean"]
    with caplog.at_level(logging.WARNING, "datjax"):
        datjax.run(from_=study, test_domain="none", dry_run=True)
    lead = means["linear"] - means["erm"]
    assert f"The baseline linear did better, by {lead:.1f}" in caplog.text


def test_a_users_images_keep_their_colours_and_sides():
    image = np.zeros((32, 32, 3), np.uint8)
    image[:, :16], image[:, 16:] = (200, 40, 10), (10, 40, 200)
    data = np.stack([image] * 40), np.arange(40) % 2, np.arange(40) // 20
    data[0][:, 16, 16, 1] = np.arange(40)  # so that none is a copy of another
    plan = datjax.run(data, algorithm="erm", test_domain="1", model="mlp", dry_run=True)
    (name,) = plan.runs().augment
    seen = augment(jax.random.key(0), data[0], np.ones(40, np.float32), AUGMENTATIONS[name])
    assert not np.allclose(255 * seen, data[0], atol=1)
    np.testing.assert_allclose(255 * seen[:, :, [0, -1]], data[0][:, :, [0, -1]], atol=0.01)
