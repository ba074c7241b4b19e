import runpy
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.io import savemat, wavfile

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "experiments/derive_sites.py"))


def tone(hertz, seconds=0.5):
    return (9000 * np.sin(2 * np.pi * hertz * np.arange(8000 * seconds) / 8000)).astype(np.int16)


def centre(band):
    """In hertz, of 24 bands up to 4 kHz on O'Shaughnessy's scale."""
    mel = (band + 1) / 25 * 2595 * np.log10(1 + 4000 / 700)
    return 700 * (10 ** (mel / 2595) - 1)


def test_log_mel_follows_the_pitch_and_ignores_the_loudness():
    sound = np.concatenate([tone(centre(5)), tone(centre(20))]) // 4
    levels = SCRIPT["log_mel"](8000, sound)
    assert levels.shape == (16, 24)
    assert levels.argmax(axis=1).tolist() == [5] * 8 + [20] * 8
    # A sine of amplitude 1 has 1/4 on this side of the spectrum, and Hann's window spreads 3/2.
    assert_allclose(np.exp(levels[[3, 12]]).sum(axis=1), 3 / 8, rtol=0.01)
    assert_allclose(SCRIPT["log_mel"](8000, 4 * sound), levels)


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("cloned what is there"))

    def file(repository, name):
        path = tmp_path / "sources" / repository / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    for batch in range(1, 11):
        file("BDProject", f"data/batch{batch}.dat").write_text("Ethanol,10.0" + f",{batch}.5" * 128)
    for name, band in {"0_theo_0": 3, "7_lucas_0": 9}.items():
        path = file("free-spoken-digit-dataset", f"recordings/{name}.wav")
        wavfile.write(path, 8000, tone(centre(band)))
    for label, name in enumerate(["amazon", "dslr"], 1):
        path = file("Optimal-Transport-Office-Caltech-dataset", f"Surf/{name}.mat")
        savemat(path, {"fts": [[0.0, 5.0 * label]], "labels": [[label]]})
    file("Daily-and-Sports-Activity-Detection", "data/a02/p7/s01.txt").write_text("1,10\n3,-2\n")
    patient = "1,63,Male,Hungary,asymptomatic,145,,TRUE,normal,150,FALSE,2.3,flat,,normal,2"
    file("Heart-Disease-UCI", "heart_disease_uci.csv").write_text("x," * 15 + f"x\n{patient}\n")
    return tmp_path / "sources"


def test_the_five_files_are_derived_and_then_kept(sources, tmp_path):
    out, names = tmp_path / "sites", list(SCRIPT["SITES"])[:5]
    SCRIPT["derive"](sources, out, names)
    gas = pd.read_csv(out / "gas.csv.gz")
    assert gas["batch"].tolist() == (gas["f128"] - 0.5).tolist() == [1, 2, 3, 4, 5, 6, 8, 9]
    assert pd.read_csv(out / "office-caltech-surf.csv.gz").to_dict("records") == [
        {"w0": 0, "w1": 5, "label": 1, "domain": "amazon"},
        {"w0": 0, "w1": 10, "label": 2, "domain": "dslr"},
    ]
    with np.load(out / "spoken-digits-mel.npz") as digits:
        found = zip(digits["domains"], digits["y"], digits["x"][:, 8].argmax(axis=1), strict=True)
        assert list(found) == [("lucas", "7", 9), ("theo", "0", 3)]
    with np.load(out / "activities.npz") as activities:
        assert {key: value.tolist() for key, value in activities.items()} == {
            "x": [[2, 4, 1, 6, 1, -2, 3, 10]],
            "y": ["a02"],
            "domains": ["p7"],
        }
    heart = pd.read_csv(out / "heart.csv")
    assert heart[["dataset", "thalch", "num"]].to_numpy().tolist() == [["Hungary", 150, 2]]

    (out / "heart.csv").write_text("mine")
    SCRIPT["derive"](sources, out, names)
    assert (out / "heart.csv").read_text() == "mine"


def test_only_the_needed_file_of_a_repository_is_checked_out(tmp_path, monkeypatch):
    origin = tmp_path / "hosted" / "seg" / "tutorials-2016"
    (origin / "1610_Facies_classification").mkdir(parents=True)
    (origin / "large.bin").write_text("not needed")
    rows = "Facies,Well Name,Depth,GR\n3,A,1,7\n3,A,1,7\n9,Recruit F9,2,8\n4,B,3,9\n"
    (origin / "1610_Facies_classification" / "facies_vectors.csv").write_text(rows)
    author = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Add"]):
        subprocess.run(["git", "-C", origin, *command], check=True, capture_output=True)
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{(tmp_path / 'hosted').as_uri()}/.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "https://github.com/")

    SCRIPT["derive"](tmp_path / "sources", tmp_path / "out", ["facies.csv.gz"])
    facies = pd.read_csv(tmp_path / "out" / "facies.csv.gz")
    assert facies.to_dict("list") == {"target": [3, 4], "domain": ["A", "B"], "GR": [7, 9]}
    assert not (tmp_path / "sources" / "tutorials-2016" / "large.bin").exists()
