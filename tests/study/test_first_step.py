"""Outside the presets, a new study chooses no network that has taken one step."""

import numpy as np
import pytest

import datjax
from tests.plans import plan
from tests.reporting.studies import Builder
from tests.studies import chosen_runs


@pytest.mark.parametrize("rule", ["training-domain", "leave-one-out"])
@pytest.mark.parametrize(
    ("hparams", "step"),
    [({}, 0), ({"select_step0": True}, 0), ({"select_step0": False}, 200)],
    ids=["older study", "preset", "new study"],
)
def test_the_first_record_is_chosen_only_where_it_always_was(tmp_path, rule, hparams, step):
    study, checkpoints = Builder(tmp_path), ([90] * 3, [60] * 3, [70] * 3)
    study.add("erm", (2,), *checkpoints, hparams=hparams | {"steps": 201})
    for other in (0, 1):
        study.add("erm", (other, 2), *checkpoints, kind="pair")
    (chosen,) = chosen_runs(study.write(), rule)
    assert chosen.record["step"] == step


def test_a_run_of_one_step_has_a_result(tmp_path):
    study = Builder(tmp_path)
    study.add("erm", (2,), [90, 90, 40], hparams={"select_step0": False, "steps": 1})
    assert [chosen.score for chosen in chosen_runs(study.write())] == [0.4]


@pytest.mark.parametrize("preset", [None, "domainbed", "oodbench", "paper"])
def test_only_the_presets_allow_it(preset):
    spec = plan(data="cmnist", **{"preset": preset} if preset else {})
    assert {spec.values(run)["select_step0"] for run in spec.runs} == {bool(preset)}


@pytest.mark.slow
def test_the_saved_model_is_the_one_that_the_report_chooses():
    x, y = np.arange(80.0).reshape(40, 2), np.arange(40) // 2 % 2
    # With no learning every evaluation ties, and a tie goes to the earliest.
    given = {"algorithm": "erm", "test_domain": "none", "lr": 1e-30, "steps": 3, "average": "none"}
    study = datjax.run((x, y, np.arange(40) % 2), **given)
    assert study.model().history.attrs["step"] == 1
    assert [chosen.record["step"] for chosen in chosen_runs(study.folder)] == [1]
