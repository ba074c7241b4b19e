"""The PyTorch peer must do the work that datjax does. DATJAX_TEST_TORCH names its Python."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

ROOT = Path(__file__).parents[2]
BENCHMARKS = ROOT / "benchmarks"

# The reference's network has no ReLU before its classifier.
REPLAY = """
import json, sys, torch
from searches_torch import DAT, mlp

case = json.load(open(sys.argv[1]))
layers = [*case["initial_params"]["featurizer"], case["initial_params"]["classifier"]]
pairs = [(torch.tensor(one["kernel"]).T.contiguous(), torch.tensor(one["bias"])) for one in layers]
weights = [part.requires_grad_() for pair in pairs for part in pair]
network = lambda weights, x: mlp(weights[-2:], mlp(weights[:-2], x))
clip, deltas = case["hparams"]["clip"], torch.tensor(case["initial_state"]["delta"])
dat = DAT(network, weights, deltas, case["hparams"], clip and torch.tensor(clip))
losses = [dat.step(torch.tensor(s["x"]), torch.tensor(s["y"])).item() for s in case["steps"]]
logits = network(weights, torch.tensor(case["probe"]["x"]))
print(json.dumps([losses, dat.deltas.tolist(), logits.tolist()]))
"""


@pytest.fixture
def torch_python():
    if not os.environ.get("DATJAX_TEST_TORCH"):
        pytest.skip("needs PyTorch: set DATJAX_TEST_TORCH (see CONTRIBUTING.md)")
    return os.environ["DATJAX_TEST_TORCH"]


def test_the_table_divides_our_time_and_memory_by_the_peers(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    searches = importlib.import_module("searches")
    ours = {"seconds": 19, "score": 81.9, "megabytes": 420, "runs": 240}
    full = {"score": 80.0, "by_trial": [78.0, 80.0, 82.0]}
    measured = {
        "halving": {"ours": ours, "full": full, "peer": {"seconds": 100, "score": 80.0}},
        "memory": {"ours": ours, "peer": {"megabytes": 400, "runs": 24}},
    }
    assert [row[1:] for row in searches.rows(measured, searches.SIZES["full"])] == [
        ("19.0 s", "100.0 s", "0.19×", "81.9; the full search 80.0 ± 2.0"),
        ("420 MB", "400 MB", "1.05×", ""),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dat_joint_l2", "dat_joint_l2_clip"])
def test_the_peers_step_follows_the_reference(torch_python, name):
    file = ROOT / f"tests/reference/steps/{name}.json"
    printed = subprocess.check_output([torch_python, "-c", REPLAY, file], cwd=BENCHMARKS)
    (losses, deltas, logits), case = json.loads(printed), json.loads(file.read_text())
    assert_allclose(losses, [step["log"]["loss"] for step in case["steps"]], rtol=1e-5)
    assert_allclose(deltas, case["final_state"]["delta"], atol=1e-5)
    assert_allclose(logits, case["probe"]["logits"], atol=1e-4)


@pytest.mark.slow
def test_both_sides_learn_the_features_equally_well(torch_python, tmp_path):
    flags = "--torch", torch_python, "--size", "smoke", "--only", "features"
    command = [sys.executable, BENCHMARKS / "searches.py", *flags]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    found = json.loads((tmp_path / "benchmark.json").read_text())["measured"]["features"]
    ours, peer = found["ours"], found["peer"]
    assert ours["runs"] == peer["runs"] == 2
    assert ours["score"] > 70  # chance is 14
    assert peer["score"] == pytest.approx(ours["score"], abs=4)
    assert f"| {ours['seconds'] / peer['seconds']:.2f}× |" in printed
