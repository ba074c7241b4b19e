import importlib
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import pytest

from datjax.models import MODELS

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
FULL = tomllib.loads((BENCHMARKS / "sizes.toml").read_text())["full"]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_resnet18_has_its_published_count_of_operations(load):
    """torchvision lists 1.81 billion multiply-adds for an image of 224 pixels."""
    one_image = load("workloads").step_flops(FULL, "resnet18", "erm") / (3 * 3 * 32)
    assert one_image / 2 == pytest.approx(1.81e9, abs=0.005e9)


def test_the_counted_convolutions_are_those_of_the_mnist_cnn(load):
    network = MODELS["mnist-cnn"]().build(None)
    params = jax.eval_shape(
        lambda: network.init(jax.random.key(0), jax.numpy.zeros((1, 28, 28, 2)), False)
    )["params"]
    counted = [layer[1:] for layer in load("workloads").convolutions("mnist-cnn", 28)]
    assert counted == [params[f"conv{index}"]["kernel"].shape[1:] for index in range(4)]


def test_the_ratios_divide_the_right_way(load):
    seconds = {"datjax/resnet18/erm": 0.004, "datjax/resnet18/dat": 0.007}
    seconds |= {"tuned/resnet18/erm": 0.005, "datjax/resnet18/run": 25, "eager/resnet18/run": 500}
    measured = {name: {"seconds": value} for name, value in seconds.items()}
    measured["datjax/search"] = {"seconds": 200, "busy_seconds": 180}
    measured["datjax/precision"] = {"float32": [0.7, 0.72, 0.74]}
    rows = load("summary").ratios({"size": FULL, "measured": measured})
    assert [row[1] for row in rows] == [
        *["not measured"] * 4,
        *("20.00×", "0.80×", "1.75×", "not measured", "10%", "float32 72.0 ± 2.0"),
    ]


@pytest.mark.slow
def test_the_command_measures_datjax(tmp_path):
    command = [sys.executable, BENCHMARKS / "run.py", "--size", "smoke", "--peak-tflops", "0.1"]
    command += ["--set", "mnist-cnn.steps=6", "mnist-cnn.eval_every=4", "precision.steps=300"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    measured = json.loads((tmp_path / "benchmark.json").read_text())["measured"]
    erm, dat, run = (measured[f"datjax/mnist-cnn/{name}"] for name in ("erm", "dat", "run"))
    assert f"DAT over ERM | {dat['seconds'] / erm['seconds']:.2f}× |" in printed
    assert f"| MNIST-CNN | {run['cold_seconds']:.1f} | {run['seconds']:.1f} |" in printed
    assert run["evaluated"] == [0, 4, 5]  # as the eager loop does
    search = measured["datjax/search"]
    assert (search["runs"], search["compiled_steps"]) == (3, 1)
    assert f"| {1 - search['busy_seconds'] / search['seconds']:.0%} |" in printed
    # The shapes allow 75%, and without the tint nothing else beats chance.
    learnt = {
        name: [0.65 < accuracy < 0.78 for accuracy in seeds]
        for name, seeds in measured["datjax/precision"].items()
    }
    assert learnt == {"float32": [True, True], "bfloat16": [True, True]}
