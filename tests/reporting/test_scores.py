import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.reporting.studies import Builder, dataset, read_cells, read_json, words

REFERENCE = Path(__file__).parents[1] / "reference" / "selection"
SWEEP = REFERENCE / "results.jsonl"


@pytest.mark.parametrize("rule", ["training_domain", "leave_one_out", "oracle"])
def test_reproduces_domainbeds_tables(datjax, rule):
    expected = json.loads((REFERENCE / "expected.json").read_text())[rule]["table"]
    cells = read_cells(datjax, SWEEP, "--select", rule)
    unbiased = read_cells(datjax, SWEEP, "--select", rule, "--ddof", 1)
    printed = datjax("report", SWEEP, "--select", rule).out
    assert len(cells) == 8
    for name, row in expected.items():
        figures = [*row["per_test_env"], row["average"]]
        for domain, figure in zip(("+90%", "+80%", "-90%", "average"), figures, strict=True):
            cell = cells[name.lower(), domain]
            assert (cell["dataset"], cell["trials"]) == ("cmnist", 2)
            assert cell["rule"] == rule.replace("_", "-")
            assert cell["mean"] == pytest.approx(figure["mean"], abs=1e-9)
            assert cell["stderr"] == pytest.approx(figure["stderr"], abs=1e-9)
            wider = unbiased[name.lower(), domain]["stderr"]
            assert wider == pytest.approx(figure["stderr"] * math.sqrt(2), abs=1e-9)
        (line,) = re.findall(f"^{name.lower()} .*", printed, re.MULTILINE)
        texts = [figure["text"].replace("+/-", "±") for figure in figures]
        assert re.findall(r"\S+ ± [\d.]+", line) == texts


def test_one_trial_has_no_error(datjax, tmp_path):
    Builder(tmp_path).fill("erm", [[60, 30, 90]], majority=40).write()
    average = read_cells(datjax, tmp_path)["erm", "average"]
    assert (average["mean"], average["stderr"], average["trials"]) == (60, None, 1)
    assert (average["worst"], average["majority"]) == ({"domain": "b", "mean": 30}, 40)
    printed = datjax("report", tmp_path).out
    assert "models chosen on the training domains · 1 trial" in printed
    assert "±" not in printed
    assert "erm 60.0 30.0 90.0 60.0 30.0 majority 40.0" in words(printed)


def test_unfinished_runs_are_named_and_never_counted(datjax, tmp_path):
    study = Builder(tmp_path).fill("erm", [[60, 30, 90]])
    study.add("erm", (0,), [80, 70, 70], trial=1)
    study.add("erm", (1,), [99, 99, 99], trial=1, status="diverged")
    study.add("erm", (2,), [99, 99, 99], trial=1, status="interrupted")
    study.add("dat", (0,), status="waiting")
    cells = read_cells(datjax, study.write())
    summary = {key: (cell["mean"], cell["trials"]) for key, cell in cells.items()}
    assert [summary["erm", name] for name in ("a", "b", "average")] == [(70, 2), (30, 1), (60, 1)]
    assert summary["dat", "a"] == summary["dat", "average"] == (None, 0)
    assert cells["erm", "a"]["warnings"] == []
    assert cells["erm", "b"]["warnings"] == ["Unfinished runs are left out (1 of 2)."]
    printed = words(datjax("report", tmp_path).out)
    assert "1 to 2 trials" in printed
    assert "erm, test b, draw 0, trial 1: diverged at step 130" in printed
    assert "erm, test c, draw 0, trial 1: interrupted" in printed
    assert "1 run waiting: dat, test a" in printed
    assert "99" not in printed


def test_one_study_holds_runs_of_every_kind(datjax, tmp_path):
    study = Builder(tmp_path)
    study.add("erm", (1,), [80, 55, 80])
    study.add("erm", (1, 2), [90, 20, 50], kind="single-source")
    study.add("erm", (0, 1), [40, 50, 90], kind="single-source")
    study.add("erm", (), [(99, 70), (99, 80), (99, 90)])
    report = read_json(datjax, study.write())
    assert [
        (c["test_domain"], c.get("train_domain"), round(c["mean"])) for c in report["cells"]
    ] == [
        ("b", None, 55),
        ("average", None, 55),
        ("b + c", "a", 35),
        ("a + b", "c", 45),
        ("average", "average", 40),
    ]
    assert report["cells"][2]["by_test_domain"] == {"b": 20, "c": 50}
    for rule in ("training-domain", "oracle", "last"):
        (final,) = read_json(datjax, tmp_path, "--select", rule)["final_models"]
        assert final["validation"] == pytest.approx(80)
    assert "no test score" in datjax("report", tmp_path).out


def test_another_metric_chooses_and_is_reported(datjax, tmp_path):
    study = Builder(tmp_path, toy=dataset(metric="auroc"))
    cells = read_cells(datjax, study.fill("erm", [[60, None, 90]], key="auroc").write())
    assert (cells["erm", "average"]["metric"], cells["erm", "average"]["mean"]) == ("auroc", 75)
    assert cells["erm", "b"]["mean"] is None
    assert "b: The auroc is undefined" in cells["erm", "average"]["warnings"][0]


def test_data_sets_are_grouped_by_their_kind_of_shift(datjax, tmp_path):
    shifts = {"x": "diversity", "y": None, "z": "correlation"}
    study = Builder(tmp_path, **{name: dataset(shift=shift) for name, shift in shifts.items()})
    for name, score in {"x": 10, "y": 20, "z": 60}.items():
        study.fill("erm", [[score] * 3], dataset=name)
    study.fill("dat", [[40] * 3], dataset="x").write()
    overall = {row["algorithm"]: row["mean"] for row in read_json(datjax, tmp_path)["overall"]}
    assert overall == {"erm": pytest.approx(30), "dat": None}
    printed = words(datjax("report", tmp_path).out)
    assert "correlation diversity algorithm z x y average" in printed
    assert "erm 60.0 10.0 20.0 30.0 dat – 40.0 – –" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--select", "orakle"], "Did you mean 'oracle'?"),
        (["--select", "ood-validation"], "no validation domain"),
        (["--select", "leave-one-out"], "no run holds out two domains"),
        (["--baseline", "irm"], "Choose from: erm"),
        (["--out", "."], "is a folder"),
        (["--out", "study.json"], "the place of results"),
        (["--out", "run/done"], "the place of results"),
        (["--out", "report.pdf"], "Choose from: .txt, .json"),
        (["--figures", "study.json"], "needs a folder"),
        (["--figure-format", "pdf"], "Add --figures"),
        (["--select", "oracle,lats"], "Did you mean 'last'?"),
        (["--select", "oracle,last", "--settings", "chosen"], "one rule"),
        (["--rows", "erm,dat"], "Choose from: erm, majority"),
        (["--rows", "majority"], "at least one of: erm"),
        (["--rename", "erm"], "takes ROW=NAME"),
        (["--rename", "irm=IRM"], "Unknown row 'irm'"),
        (["--rename", "erm= "], "must be some text"),
        (["--rename", "erm=majority"], "both be called"),
        (["--label", "tab:x"], "needs --format latex"),
        (["--label", r"a}\input{b", "--format", "latex"], "letters, digits"),
    ],
)
def test_refuses_what_cannot_be_done(datjax, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(Builder(tmp_path).fill("erm", [[60, 30, 90]]).write())
    assert message in datjax("report", ".", *arguments, status=2).err


def test_domainbeds_settings_are_not_offered_for_a_rerun(datjax, tmp_path):
    assert "--format json lists" in datjax("report", SWEEP, "--settings", tmp_path, status=2).err


def test_a_report_loads_no_heavy_library():
    script = (
        "import atexit, sys; from datjax.cli import main;"
        "heavy = {'jax', 'scipy', 'matplotlib', 'pandas', 'sklearn'};"
        "atexit.register(lambda: print(heavy & set(sys.modules))); main()"
    )
    command = [sys.executable, "-c", script, "report", SWEEP, "--against", "paper"]
    assert subprocess.check_output(command, text=True).endswith("\nset()\n")
