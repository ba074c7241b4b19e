import shutil

import numpy as np
import pytest

from datjax.support.former_rules import Former
from tests.plans import plan_call
from tests.shipping import COLUMNS, SMALL, patients, train
from tests.studies import (
    final_choice,
    run_results,
    store_ending,
    store_records,
    store_spec,
    stored_spec,
)

NONE = ("--test-domain", "none")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("final")
    patients().to_csv(table := folder / "patients.csv", index=False)
    flags = "--algorithm", "erm,mtl", "--test-domain", "b,c", "--draws", 2
    train("--data", table, *COLUMNS, *SMALL, *flags, "--out", folder / "study")
    return folder / "study"


@pytest.fixture
def study(trained, tmp_path):
    """MTL's draw 0 has the best single score and ERM's draw 1 the best mean."""
    scores = {("erm", 0): (0.5, 0.6), ("erm", 1): (0.7, 0.8), ("mtl", 0): (0.9, 0.5)}
    folder = shutil.copytree(trained, tmp_path / "study")
    for result in run_results(folder):
        (env,) = result.run.test_envs
        score = scores.get((result.run.method, result.run.draw), (0.6, 0.6))[env - 1]
        records = [record | {f"env{env}_in_acc": score} for record in result.records]
        store_records(result.folder, records)
        store_ending(result.folder / "done", result.outcome)
    return folder


def test_a_draw_that_halving_cut_on_one_domain_counts_with_its_last_score(study):
    for result in run_results(study):
        if result.run.method == "mtl" or result.run.test_envs == (1 + result.run.draw,):
            (result.folder / "done").unlink()
            (result.folder / "stopped.json").write_text('{"status": "pruned"}')
    result, score, candidates, _ = final_choice(study)
    assert (result.run.draw, result.status, score, candidates) == (1, "done", 0.75, 2)


def test_the_best_mean_is_retrained_on_all_domains(datjax, study, tmp_path):
    printed = datjax("run", "--from", study, *NONE, "--out", tmp_path / "final")
    assert "erm, draw 1 of trial 0" in printed.err
    assert "75.0%. As the best of 4, that is an optimistic estimate." in printed.err
    (final,) = run_results(tmp_path / "final")
    draws = {r.run.draw: r.hparams for r in run_results(study) if r.run.method == "erm"}
    assert (final.run.method, final.run.test_envs, final.status) == ("erm", (), "done")
    assert final.hparams == draws[1] != draws[0]
    assert np.isfinite([final.records[-1][f"env{env}_out_acc"] for env in range(3)]).all()
    again = datjax("run", "--from", tmp_path / "final", *NONE, status=2)
    assert "holds no domain out" in again.err


def test_a_final_model_keeps_the_former_rules_of_the_model_and_drops_the_leaks(study):
    kept = Former.GUESSED_CELLS, Former.PLAIN_PRETRAINED, Former.PLAIN_TABLES
    spec, rules = stored_spec(study), (*kept, Former.LEARNS_FROM_ALL, Former.WHOLE_RANGES)
    old = spec.datasets["patients"].model_copy(update={"former_rules": rules})
    store_spec(study, spec, datasets={"patients": old})
    assert plan_call(from_=study).spec.datasets["patients"].former_rules == kept


def test_algorithm_limits_the_choice(datjax, study, tmp_path):
    flags = "--algorithm", "MTL", "--out", tmp_path / "final", "--dry-run"
    assert "mtl, draw 0 of trial 0" in datjax("run", "--from", study, *NONE, *flags).err


def test_only_what_is_finished_on_every_domain_competes(datjax, study, tmp_path):
    arguments = "run", "--from", study, *NONE, "--out", tmp_path / "final", "--dry-run"
    shutil.rmtree(study / "patients_erm_test1_draw1_trial0")
    assert "mtl, draw 0 of trial 0" in datjax(*arguments).err
    for folder in study.glob("*_test1_*"):
        shutil.rmtree(folder)
    assert "no method that is finished" in datjax(*arguments, status=2).err
