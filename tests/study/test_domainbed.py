import json

import pytest

from tests.reporting.studies import read_cells, read_json, record, words


def write_run(folder, *checkpoints, done=True, **args):
    defaults = {"dataset": "PACS", "algorithm": "ERM", "test_envs": [0]}
    args = defaults | {"hparams_seed": 0, "trial_seed": 0, "hparams": None} | args
    folder.mkdir()
    records = [record(step, scores) | {"args": args} for step, scores in enumerate(checkpoints)]
    (folder / "results.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
    (folder / "out.txt").touch()
    if done:
        (folder / "done").write_text("done")


def test_a_sweep_counts_only_its_finished_runs(datjax, tmp_path):
    write_run(tmp_path / "a1", [(61, 1), 80, 80, 80], algorithm="IB_IRM")
    write_run(
        tmp_path / "b2", [(99, 1), 90, 90, 90], algorithm="IB_IRM", hparams_seed=1, done=False
    )
    write_run(tmp_path / "c3", done=False)
    report = read_json(datjax, tmp_path)
    cell = report["cells"][0]
    assert (cell["dataset"], cell["algorithm"]) == ("pacs", "ib-irm")
    assert (cell["test_domain"], cell["mean"]) == ("art_painting", 61)
    assert cell["majority"] == pytest.approx(100 / 7)
    assert [run["folder"] for run in report["unfinished"]] == ["b2"]
    assert report["unread"] == ["c3"]
    assert "chance 14.3" in words(datjax("report", tmp_path).out)
    assert "1 of 2 runs done" in datjax("status", tmp_path).out
    assert read_json(datjax, tmp_path / "a1")["cells"][0]["mean"] == 61
    assert read_json(datjax, tmp_path / "b2")["cells"][0]["mean"] is None
    assert read_json(datjax, tmp_path / "b2" / "results.jsonl")["cells"][0]["mean"] == 99


def test_runs_with_other_overrides_do_not_compete(datjax, tmp_path):
    write_run(tmp_path / "a", [10, 80], dataset="Mine")
    write_run(tmp_path / "b", [20, 90], dataset="Mine", hparams='{"lr": 1}')
    cells = read_cells(datjax, tmp_path)
    assert cells["erm", "env0"]["mean"] == 10
    assert cells['erm hparams={"lr": 1}', "env0"]["mean"] == 20
    assert cells["erm", "env0"]["majority"] is None


@pytest.mark.parametrize(("name", "score"), [("NICO_Mixed", 42), ("NICOMixed", 41)])
def test_reads_both_versions_of_oodbench(datjax, tmp_path, name, score):
    checkpoints = [90, 90, 50, (31, 32)], [80, 80, 60, (41, 42)]
    write_run(tmp_path / "a", *checkpoints, dataset=name, test_envs=[3], val_envs=[2])
    cell = read_cells(datjax, tmp_path)["erm", "test"]
    assert (cell["dataset"], cell["rule"], cell["mean"]) == ("nico", "ood-validation", score)


def test_one_training_domain_is_a_single_source(datjax, tmp_path):
    write_run(tmp_path / "a", [10, 90, 20, 60], test_envs=[0, 2, 3])
    cell = read_json(datjax, tmp_path)["cells"][0]
    assert (cell["train_domain"], cell["mean"]) == ("cartoon", pytest.approx(30))


def test_refuses_what_holds_no_results(datjax, tmp_path):
    assert "not a study" in datjax("report", tmp_path, status=2).err
    assert "not a study" in datjax("status", tmp_path / "nowhere", status=2).err
    (tmp_path / "notes.txt").write_text('{"step": 0, "args": {"dataset": 1}}\nhello')
    assert "no record" in datjax("report", tmp_path / "notes.txt", status=2).err
    write_run(tmp_path / "a", [10, 90], test_envs=[5])
    assert "lack scores" in datjax("report", tmp_path, status=2).err
