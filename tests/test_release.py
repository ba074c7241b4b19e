"""The first release, taken out of git, gives the expected values. Both sides run `release/`."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import datjax as package
from tests.release import studies
from tests.studies import TIMINGS, cells, statuses

pytestmark = pytest.mark.slow

RELEASE = "d895ec1"
ROOT = Path(__file__).parents[1]
NAMES = list(studies.STOPS)
ANSWERS = """
import json, pandas, datjax
from datjax.cli import main
for name, wanted in {"plugin": "Spread", "search": None, "fit": None}.items():
    model = datjax.load(f"whole/{name}", algorithm=wanted, trust=True)
    found = model.predict_proba(pandas.read_csv("visits.csv"))
    json.dump(found.tolist(), open(f"{name}-probabilities.json", "w"))
    model.save(f"{name}.safetensors")
    try:
        main(["report", f"whole/{name}", "--format", "json", "--out", f"{name}-report.json"])
    except SystemExit as stopped:
        assert stopped.code == 0
"""


def python(source, folder, *arguments):
    """What Python prints in `folder`, with the datjax that is in `source`."""
    ran = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(source), "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr[-3000:]
    return ran.stdout


def users_folder(path):
    shutil.copytree(ROOT / "tests/release", path, dirs_exist_ok=True)
    shutil.copy(ROOT / "tests/format1/visits.csv", path)
    return path


def assert_kept(found, expected, where=""):
    """Today's JSON may have further keys, and may round otherwise."""
    if isinstance(expected, dict):
        for key in expected.keys() - set(TIMINGS):
            assert_kept(found[key], expected[key], f"{where}/{key}")
    elif where.endswith("/warnings"):  # a score on few rows has gained one
        assert [one for one in found if "fewer than 20 rows" not in one] == expected, where
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_kept(*pair, f"{where}/{index}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-6), where
    else:
        assert found == expected, where


def stored_records(study):
    return {
        path.parent.name: list(map(json.loads, path.read_text().splitlines()))
        for path in Path(study).glob("*/results.jsonl")
    }


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    git = ["git", "-C", ROOT, "archive", RELEASE, "datjax"]
    if not shutil.which("git") or (archive := subprocess.run(git, capture_output=True)).returncode:
        pytest.skip(f"needs git, and a clone whose history has {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    imported = python(folder, folder.parent, "-c", "import datjax; print(datjax.__file__)")
    assert Path(imported.strip()).is_relative_to(folder)
    return folder


@pytest.fixture(scope="module")
def made(release, tmp_path_factory):
    folder = users_folder(tmp_path_factory.mktemp("studies"))
    python(release, folder, "studies.py")
    python(release, folder, "-c", ANSWERS)
    return folder


def assert_answers_as_the_release(datjax, study, name):
    assert_kept(cells(datjax, study), read(f"{name}-report.json")["cells"])
    model = package.load(study, algorithm="Spread" if name == "plugin" else None, trust=True)
    found = model.predict_proba(pd.read_csv("visits.csv"))
    np.testing.assert_allclose(found, read(f"{name}-probabilities.json"), atol=1e-5)


def go_on(datjax, name, study):
    if name == "fit":
        studies.fit(study)
    else:
        datjax(*studies.COMMANDS[name].split(), "--out", study)


@pytest.mark.parametrize("name", NAMES)
def test_a_finished_study_is_reported_predicts_and_needs_no_training(
    datjax, made, monkeypatch, name
):
    monkeypatch.chdir(made)
    study = f"whole/{name}"
    before = stored_records(study)
    assert_answers_as_the_release(datjax, study, name)
    go_on(datjax, name, study)
    assert stored_records(study) == before  # the timings too, so nothing was trained again


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_model_predicts_away_from_its_study(datjax, made, monkeypatch, name):
    monkeypatch.chdir(made)
    printed = datjax("predict", f"{name}.safetensors", "visits.csv", "--trust", "--format", "csv")
    found = pd.read_csv(io.StringIO(printed.out)).iloc[:, -2:]
    np.testing.assert_allclose(found, read(f"{name}-probabilities.json"), atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_stopped_study_ends_as_the_releases_unbroken_one(datjax, made, monkeypatch, name):
    monkeypatch.chdir(made)
    study = f"stopped/{name}"
    assert "interrupted" in statuses(Path(study)).values()
    before = stored_records(study)
    go_on(datjax, name, study)
    found, expected = stored_records(study), stored_records(f"whole/{name}")
    assert found.keys() == expected.keys()
    for run, records in before.items():  # a run that began again would have other timings
        assert found[run][0]["step_time"] == records[0]["step_time"]
    assert_kept(found, expected)
    assert_answers_as_the_release(datjax, study, name)
    if name == "search":
        assert len({records[0]["hparams"]["batch_size"] for records in found.values()}) > 1


def test_a_program_for_the_release_prints_the_same(release, tmp_path):
    def results(source, folder):
        printed = python(source, users_folder(folder), "program.py").splitlines()
        lines = [json.loads(line) for line in printed if line.startswith('{"')]
        report = {"cells": read(folder / "report.json")["cells"]}
        return [*lines, report, stored_records(folder / "digits")]

    expected = results(release, tmp_path / "then")
    assert all(line in expected for line in ({"run": [0]}, {"mistake": [2]}, {"refused": [True]}))
    for record in (record for records in expected[-1].values() for record in records):
        assert record["hparams"]["precision"] == "auto"
        record["hparams"]["precision"] = "float32"  # a new study records what that meant
    assert_kept(results(ROOT, tmp_path / "now"), expected)
