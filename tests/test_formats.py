"""Files of format 1, as the first release wrote them. Every later release must open them whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import datjax as package
from tests.studies import cells, records, statuses

STORED = Path(__file__).with_name("format1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "format1"))


def test_the_study_is_reported(datjax, copy):
    found = {c["algorithm"]: c["mean"] for c in cells(datjax, "study") if c["test_domain"] == "c"}
    assert found == {"erm": pytest.approx(EXPECTED["erm"]), "dat": None}
    assert list(statuses(Path("study")).values()) == ["done", "interrupted"]


def test_the_checkpoint_resumes(datjax, copy):
    before = records(Path("study"))
    printed = datjax("run", "study.toml", "--out", "study")
    assert "1 of 2 runs" in printed.err and "damaged" not in printed.err
    for name, found in records(Path("study")).items():
        assert found[: len(before[name])] == before[name]
    (*_, last) = records(Path("study"))["visits_dat_test2_draw0_trial0"]
    assert (last["step"], last["loss"]) == (20, pytest.approx(EXPECTED["dat loss"], rel=1e-4))


def test_the_model_of_a_table_predicts(datjax, copy):
    model = package.load("study", algorithm="erm")
    assert list(model.classes) == ["ill", "well"]
    found = model.predict_proba(pd.read_csv("visits.csv")[:4])
    np.testing.assert_allclose(found, EXPECTED["table"], atol=1e-5)


def test_the_model_of_images_predicts():
    model = package.load(STORED / "images.safetensors")
    images = np.arange(2 * 8 * 8 * 3).reshape(2, 8, 8, 3).astype(np.uint8)
    assert list(model.classes) == [3, 7]
    np.testing.assert_allclose(model.predict_proba(images), EXPECTED["images"], atol=1e-5)
