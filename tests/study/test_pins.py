"""All the runs of a method begin from the same pretrained weights."""

import shutil

import huggingface_hub.constants
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import datjax as package
from datjax.study.execution.completing_plans import completed_spec
from datjax.study.planning.differences import method_differences
from tests.models.test_families import write_model
from tests.plans import jobs_of_call, plan_call
from tests.shipping import write_photos
from tests.studies import rerun_file, write_blobs

FIRST, SECOND = "1" * 40, "2" * 40
NETWORK = """
import flax.linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(2, use_bias=False, name="layer")(x)
"""


def write_weights(folder, value):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"layer.kernel": np.full((4, 2), value, np.float32)}, folder / "model.safetensors")
    return folder


@pytest.fixture
def run(datjax, tmp_path):
    (tmp_path / "net.py").write_text(NETWORK)
    given = "--data", write_blobs(tmp_path / "blobs.npz"), "--model", f"{tmp_path}/net.py:Net"
    given += "--test-domain", "c", "--steps", 2, "--set", "batch_size=8"

    def command(weights, *flags, algorithm="erm", out="w", status=0):
        more = "--weights", weights, "--algorithm", algorithm, "--out", tmp_path / out
        return datjax("run", *given, *more, *flags, status=status)

    return command


def starting_value(study, **choice):
    """Two small steps leave the weights nearly as they began."""
    kernel = package.load(study, trust=True, **choice).params["featurizer"]["layer"]["kernel"]
    return round(float(np.mean(kernel)))


def test_a_study_refuses_weights_that_have_changed(run, tmp_path):
    run(weights := write_weights(tmp_path / "weights", 1))
    write_weights(weights, 1)
    assert "0 of 1 runs" in run(weights).err
    write_weights(weights, 2)
    assert "pretrained files" in run(weights, "--trials", 2, status=2).err
    run(weights, "--redo", "erm")
    assert starting_value(tmp_path / "w") == 2


def settled_method(photos, model):
    """ERM's method on this network, as a new study would store it."""
    asked = {"data": photos, "model": model, "algorithm": "erm", "test_domain": "c"}
    asked["cache_dir"] = photos.with_name("cache")
    spec = completed_spec(plan_call(**asked), jobs_of_call(**asked))
    return spec.methods["photos"]["erm"]


def test_a_model_that_is_a_folder_or_a_revision_on_the_hub_is_pinned_too(tmp_path, monkeypatch):
    photos = write_photos(tmp_path / "photos", each=3)
    folder = write_model(tmp_path / "network", "Dinov2Model")
    before = settled_method(photos, str(folder))
    weights = load_file(file := folder / "model.safetensors")
    save_file({name: 2 * array for name, array in weights.items()}, file)
    (difference,) = method_differences(before, settled_method(photos, str(folder)), {})
    assert "pretrained files" in difference

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--lab--dino" / "refs").mkdir(parents=True)
    for ref, commit in {"v1": FIRST, "main": SECOND}.items():
        shutil.copytree(folder, refs.with_name("snapshots") / commit)
        (refs / ref).write_text(commit)
    for model, commit in {"hf:lab/dino": SECOND, "hf:lab/dino@v1": FIRST}.items():
        assert dict(settled_method(photos, model).pretrained)[model] == f"@{commit}"


@pytest.mark.slow
def test_a_study_stays_with_the_hubs_commit_that_it_began_with(run, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--lab--net" / "refs").mkdir(parents=True)
    for value, commit in enumerate((FIRST, SECOND), 1):
        write_weights(refs.with_name("snapshots") / commit, value)
    (refs / "main").write_text(FIRST)
    run("lab/net")
    (refs / "main").write_text(SECOND)
    run("lab/net", "--trials", 2, algorithm="erm,vrex")
    for choice in ({"algorithm": "erm", "trial": 1}, {"algorithm": "vrex", "trial": 0}):
        assert starting_value(tmp_path / "w", **choice) == 1
    assert rerun_file(tmp_path / "w")["set"]["weights"] == f"lab/net@{FIRST}"

    (refs / "v1").write_text(FIRST)
    for weights, value in {"lab/net": 2, "lab/net@v1": 1}.items():
        run(weights, out=f"new{value}")
        assert starting_value(tmp_path / f"new{value}") == value
