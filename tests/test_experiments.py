import re
import runpy
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest

import datjax
from datjax.algorithms import ALGORITHMS
from tests.layouts import write_tiny
from tests.plans import plan
from tests.shipping import SQUARED_MEANS
from tests.studies import cells, start, statuses
from tests.training.jobs import ON_DEMO

FOLDER = Path(__file__).parents[1] / "experiments"
NAMES = sorted(path.stem for path in FOLDER.glob("*.toml"))
INNER_LOOPS = {"pgd_steps", "wrm_steps", "ada_steps"}


def planned(name):
    return plan(FOLDER / f"{name}.toml")


@pytest.mark.parametrize(
    ("name", "cells_of_60_runs"),
    [
        ("table1", 18 * (3 + 1 + 4 + 4)),
        ("table2-3", 9 + 3),
        ("table7-9", 3 * (3 + 4 + 4)),
        ("table11-12", 2 * (3 + 2 + 4 + 4)),
        ("table13", 2 * (3 + 1)),
        ("imagenet9", 2),
        ("figure2-4", 3),
    ],
)
def test_the_papers_experiments_are_planned_in_full(name, cells_of_60_runs):
    assert len(planned(name).runs) == 60 * cells_of_60_runs


def exponents(method):
    return [list(method.space[name].search.values) for name in ("eps", "alpha")]


def test_the_ranges_steps_and_rules_are_the_papers():
    ranges = {
        "cmnist": {"dat": [[-1, 2], [-2, 1]], "at": [[-1, 1], [-2, 0]]},
        "nico": {"dat": [[-2, -1], [-4, -3]], "at": [[-1, 0], [-2, -1]]},
        "pacs": {"dat": [[-1, 2], [-2, 1]], "at": [[-2, -1], [-3, -2]]},
        "terra": {"dat": [[-0.5, 0.7], [-2, -1]], "at": [[-1, 0], [-2, -1]]},
    }
    table1, single = planned("table1"), planned("table11-12")
    for data, steps in {"cmnist": 10_000, "nico": 8000, "pacs": 10_000, "terra": 5000}.items():
        uat = [[0, 0.5], [-2, -1]] if data == "terra" else ranges[data]["dat"]
        for name, expected in (ranges[data] | {"uat": uat}).items():
            assert exponents(table1.methods[data][name]) == expected
            assert table1.methods[data][name].values(1, 0)["steps"] == steps
        alone = [[-2, -1], [-3, -2]] if data == "pacs" else ranges[data]["dat"]
        assert exponents(single.methods[data]["dat"]) == alone
        assert all(m.values(0, 0)["average"] == "none" for m in table1.methods[data].values())
    rules = [dataset.rule for dataset in table1.datasets.values()]
    assert rules == ["oracle", "ood-validation", "training-domain", "training-domain"]


def test_adas_first_draw_lies_within_the_papers_settings():
    for methods in planned("table1").methods.values():
        first = methods["ada"].values(0, 0)
        assert first["ada_steps"] == 10 and 0.5 <= first["ada_gamma"] <= 1.5
        assert 10**-1 <= first["ada_lr"] <= 10**0.5
        assert 10**0.5 <= first["ada_interval"] <= 10**2.5
        assert 10**0.5 <= first["ada_rounds"] <= 10**2


def test_the_script_lists_the_experiments(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["run.py", "table7"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(FOLDER / "run.py"), run_name="__main__")
    assert "Did you mean 'table7-9'" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_experiment_runs_on_tiny_data(datjax, tmp_path, name):
    spec, flags = planned(name), []
    for data in spec.datasets.keys() - {"tinted-digits"}:
        write_tiny(data, tmp_path / "data")
    if any("image_size" in m.space for ms in spec.methods.values() for m in ms.values()):
        flags = ["--image-size", 8, "--augment", "none"]
    # Compiling is the cost here, so one data set has every method and the others have one.
    # Where it can be, that is PACS, so that the experiments share their programs.
    in_full = "pacs" if "pacs" in spec.methods else next(iter(spec.methods))
    for data, methods in spec.methods.items():
        chosen = list(methods) if data == in_full else list(methods)[-1:]
        loops = {key for label in chosen for key in methods[label].space} & INNER_LOOPS
        datjax(
            *("run", FOLDER / f"{name}.toml", "--data", data, "--data-dir", tmp_path / "data"),
            *("--draws", 1, "--trials", 1, "--steps", 2, "--model", "mlp", "--no-frozen"),
            *("--set", "width=4", "depth=1", "batch_size=4", "eval_every=1", "eval_limit=16"),
            *(f"{key}=2" for key in loops),
            *(flags if "image_size" in next(iter(methods.values())).space else []),
            *(["--algorithm", list(methods)[-1]] if data != in_full else []),
            *("--keep", "none", "--out", tmp_path / "study"),
        )
    assert set(statuses(tmp_path / "study").values()) == {"done"}
    assert {cell["dataset"] for cell in cells(datjax, tmp_path / "study")} >= set(spec.datasets)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "figures"), [("figure2-4", ["figure2", "figure4"]), ("imagenet9", ["figure3"])]
)
def test_the_manuals_commands_draw_the_papers_figures(datjax, tmp_path, monkeypatch, name, figures):
    monkeypatch.chdir(tmp_path)
    write_tiny(*planned(name).datasets, tmp_path / "data")
    Path("net.py").write_text(SQUARED_MEANS.source)
    datjax(
        *("run", FOLDER / f"{name}.toml", "--data-dir", "data", "--model", "net.py:Net"),
        *("--draws", 1, "--trials", 2, "--steps", 1, "--image-size", 8, "--augment", "none"),
        *("--set", "batch_size=2", "--workers", 1),
    )
    manual = (FOLDER.parent / "docs/paper.md").read_text(encoding="utf-8")
    for command in re.findall(f"^datjax (explain runs/{name} .*)$", manual, re.MULTILINE):
        datjax(*shlex.split(command), "--trust")
    assert sorted(file.stem for file in tmp_path.glob("*.pdf")) == figures


@pytest.mark.slow
def test_the_demo_shows_dat_far_above_erm_without_a_warning(datjax, tmp_path):
    demo = start("run", "--out", tmp_path, XLA_FLAGS="")  # compiled as a user's is
    out, err = demo.communicate()
    assert demo.returncode == 0
    assert "Try next" in out and "warning" not in err.lower()
    means = {
        c["algorithm"]: c["mean"] for c in cells(datjax, tmp_path) if c["test_domain"] == "-90%"
    }
    assert list(means) == ["erm", "irm", "at", "uat", "dat"]
    assert means["dat"] > max(60, means["erm"] + 20)


@pytest.mark.slow
def test_all_the_algorithms_run_on_the_demos_data(datjax, tmp_path):
    small = "--steps", 2, "--steps-per-call", 1, "--set", *(f"{k}={v}" for k, v in ON_DEMO.items())
    datjax("run", "--algorithm", "all", "--out", tmp_path, *small)
    assert {cell["algorithm"] for cell in cells(datjax, tmp_path)} == set(ALGORITHMS) - {"auto"}


@pytest.mark.slow
def test_the_benchmarks_of_tables(real_data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER.parent / "benchmarks")
    peers, harm, few_labels = (
        runpy.run_path(str(FOLDER.parent / "benchmarks" / f"{script}.py"))
        for script in ("peers", "harm", "few_labels")
    )
    heart = peers["TABLES"]["heart"]
    small = {"steps": 60, "width": 8, "lr": 0.02, "test_domain": "Cleveland"}
    options = heart.options(real_data / "heart") | small
    study = datjax.run(**options, algorithm="erm", out=tmp_path / "heart")

    domain, fold, y = next(peers["folds"](heart, real_data / "heart", 0))
    assert (domain, len(y), len(fold.y)) == ("Cleveland", 304, 616)
    assert 84 < peers["timed"](peers["linear"], fold, y)[0] < 91
    scores = {"linear": (80, 10), "catboost": (70, 20), "erm": (83, 9), "dat": (82, 9)}
    fits = [
        (name, method, 0, "a", score, None)
        for method, both in scores.items()
        for name, score in zip(("heart", "bike"), both, strict=True)
    ]
    rows = peers["comparison"](pd.DataFrame(fits, columns=peers["COLUMNS"]))
    gains = rows.loc[["heart", "bike"], ["gain", "dat − erm"]].to_numpy().ravel()
    assert gains == pytest.approx([3, -1, 10, 0])

    (held_out,) = harm["held_out_models"]("heart", real_data / "heart", tmp_path / "heart")
    batches = list(harm["measured"](held_out, "infomax"))
    (whole,) = (batch for batch in batches if batch["case"] == "whole domain")
    model = study.model("erm")
    accuracy = model.history.set_index("step").Cleveland_in_acc[model.history.attrs["step"]]
    assert whole["before"] == pytest.approx(100 * accuracy)
    one_class = [batch for batch in batches if batch["case"] == "two classes"]
    assert all(batch["declined"] and batch["gain"] == 0 for batch in one_class)

    out = tmp_path / "fits.csv"
    few_labels["measure"]("heart", real_data / "heart", tmp_path, ["linear"], [30], 1, None, out)
    assert 80 < few_labels["read_fits"](out).score.item() < 95
    labelled, scored = few_labels["draw_rows"](held_out, 0, 30)
    assert (len(labelled), len(scored), len({*labelled, *scored})) == (30, 204, 234)
