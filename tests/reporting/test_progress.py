import json

from tests.reporting.studies import Builder, words
from tests.studies import as_if_running


def test_status_counts_the_runs_and_names_those_in_trouble(datjax, tmp_path):
    study = Builder(tmp_path).fill("erm", [[60, 30, 90]])
    for draw, status in enumerate(["diverged", "failed", "waiting", "waiting", "interrupted"]):
        running = study.add("dat", (1,), [1, 2, 3], [1, 2, 3], draw=draw, status=status)
    with as_if_running(study.write() / running.name):
        printed = words(datjax("status", tmp_path).out)
        data = json.loads(datjax("status", tmp_path, "--format", "json").out)

    assert "3 of 8 runs done algorithm done running waiting diverged failed" in printed
    assert "erm 3 0 0 0 0 90 s dat 0 1 2 1 1 –" in printed
    assert "dat, test b, draw 0, trial 0: diverged at step 130: it [b]diverged" in printed
    assert "dat, test b, draw 4, trial 0: running at step 100" in printed
    counts = {"done": 3, "running": 1, "interrupted": 0, "waiting": 2, "diverged": 1, "failed": 1}
    assert data["counts"] == counts | {"pruned": 0}
    assert data["runs"][4] == {
        "dataset": "toy",
        "algorithm": "dat",
        "test_domains": ["b"],
        "train_domains": ["a", "c"],
        "draw": 1,
        "trial": 0,
        "folder": study.runs[4].name,
        "status": "failed",
        "step": 130,
        "cause": "it [b]failed",
        "seconds": None,
    }
