import pytest

from tests.reporting.studies import Builder, dataset, read_cells, words


@pytest.fixture
def study(tmp_path):
    return Builder(tmp_path, toy=dataset(ceiling=0.75))


def test_flags_an_oracle_that_prefers_a_coin_toss(datjax, study):
    study.add("dat", (2,), [90, 80, 10])
    study.add("dat", (2,), [46, 46, 50], draw=1)
    cells = read_cells(datjax, study.write(), "--select", "oracle")
    claim = "The chosen model is no better than the majority class on its training domains"
    assert cells["dat", "c"]["warnings"] == [f"{claim} (46.0 against 50.0)."]
    assert cells["dat", "average"]["warnings"] == [f"c: {claim} (46.0 against 50.0)."]
    printed = words(datjax("report", study.folder, "--select", "oracle").out)
    assert "dat 50.0!" in printed
    assert f"! {claim}: dat (46.0 against 50.0)." in printed
    assert read_cells(datjax, study.folder)["dat", "c"]["warnings"] == []


@pytest.mark.parametrize(("score", "flagged"), [(69, True), (70.5, True), (72, False)])
def test_the_majority_class_sets_the_bar(datjax, study, score, flagged):
    study.add("erm", (2,), [(99, score), (99, score), 10], majority=70)
    assert bool(read_cells(datjax, study.write())["erm", "c"]["warnings"]) == flagged


def test_flags_a_trial_above_the_ceiling_though_the_mean_is_below(datjax, study):
    cells = read_cells(datjax, study.fill("dat", [[85.7, 75.4, 10], [60, 74, 10]]).write())
    (warning,) = cells["dat", "a"]["warnings"]
    assert "beats the 75% that the stable feature allows" in warning
    assert "(85.7, in 1 of 2 trials)" in warning
    assert cells["dat", "b"]["warnings"] == cells["dat", "c"]["warnings"] == []


@pytest.mark.parametrize(
    ("rule", "warned"),
    [("training-domain", True), ("oracle", True), ("ood-validation", False), ("last", False)],
)
def test_beside_a_validation_domain_other_rules_see_too_much(datjax, study, rule, warned):
    study.add("erm", (2,), [90, 60, 40], val_envs=(1,))
    cell = read_cells(datjax, study.write(), "--select", rule)["erm", "c"]
    assert ["--select ood-validation" in text for text in cell["warnings"]] == [True] * warned


def test_says_when_the_first_checkpoint_was_the_best(datjax, study):
    study.add("erm", (2,), [57, 57, 54], [85, 85, 10], val_envs=(1,))
    study.add("irm", (2,), [57, 55, 54], [85, 50, 10], val_envs=(1,))
    printed = words(datjax("report", study.write(), "--select", "ood-validation").out)
    assert "chosen at step 0, before they could learn: irm (1 of 1)." in printed


def test_leave_one_out_says_which_runs_it_lacks(datjax, study):
    for test_env in (0, 2):
        study.add("erm", (test_env,), [70, 70, 70])
    study.add("erm", (0, 1), [70, 70, 70], kind="pair", status="diverged")
    study.add("erm", (0, 2), [70, 70, 70], kind="pair")
    cells = read_cells(datjax, study.write(), "--select", "leave-one-out")
    assert cells["erm", "a"]["mean"] is cells["erm", "c"]["mean"] is None
    assert cells["erm", "a"]["warnings"] == ["Unfinished runs are left out (1 of 3)."]
    assert "lack the scores" in cells["erm", "c"]["warnings"][0]
