"""The unpacked study of each format, as its release wrote it, opens and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import datjax as package
from tests.stored.archives import VISITS
from tests.studies import cells, records, statuses

FIRST = VISITS[1]


@pytest.fixture(params=VISITS)
def expected(request, tmp_path, monkeypatch):
    """In a copy of that format's files."""
    monkeypatch.chdir(shutil.copytree(VISITS[request.param], tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_the_study_is_reported(datjax, expected):
    found = {c["algorithm"]: c["mean"] for c in cells(datjax, "study") if c["test_domain"] == "c"}
    assert found == {"erm": pytest.approx(expected["erm"]), "dat": None}
    assert list(statuses(Path("study")).values()) == ["done", "interrupted"]


def test_the_checkpoint_resumes(datjax, expected):
    before = records(Path("study"))
    printed = datjax("run", "study.toml", "--out", "study")
    assert "1 of 2 runs" in printed.err and "damaged" not in printed.err
    for name, found in records(Path("study")).items():
        assert found[: len(before[name])] == before[name]
    (*_, last) = records(Path("study"))["visits_dat_test2_draw0_trial0"]
    assert (last["step"], last["loss"]) == (20, pytest.approx(expected["dat loss"], rel=1e-4))


def test_the_model_of_a_table_predicts(datjax, expected):
    model = package.load("study", algorithm="erm")
    assert list(model.classes) == ["ill", "well"]
    found = model.predict_proba(pd.read_csv("visits.csv")[:4])
    np.testing.assert_allclose(found, expected["table"], atol=1e-5)


def test_the_model_of_images_predicts():
    model = package.load(FIRST / "images.safetensors")
    expected = json.loads((FIRST / "expected.json").read_text())
    images = np.arange(2 * 8 * 8 * 3).reshape(2, 8, 8, 3).astype(np.uint8)
    assert list(model.classes) == [3, 7]
    np.testing.assert_allclose(model.predict_proba(images), expected["images"], atol=1e-5)


@pytest.mark.parametrize("name", ["saved", "adapted"])
def test_a_models_own_file_predicts(name):
    stored = VISITS[2]
    model = package.load(stored / f"{name}.safetensors")
    assert bool(model.adaptation) == (name == "adapted")
    found = model.predict_proba(pd.read_csv(stored / "visits.csv")[:4])
    expected = json.loads((stored / "expected.json").read_text())
    np.testing.assert_allclose(found, expected[name], atol=1e-5)
