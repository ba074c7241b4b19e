"""A user's network with weights, frozen, and with its fields as settings."""

import functools

import flax.linen as nn
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import datjax
from datjax.errors import UserError
from datjax.models.own import own_settings
from datjax.models.weights import load_pretrained
from tests.models.probes import shapes
from tests.models.test_families import write_model
from tests.plans import jobs_of_call
from tests.sources import fitted_preprocessing, load_data

rng = np.random.default_rng(0)
X, SITE = rng.normal(size=(90, 4)), np.resize([0, 1, 2], 90)
Y = (X[:, 0] > 0).astype(int)
KERNEL, BIAS = np.float32(rng.normal(size=(4, 6))), np.float32(rng.normal(size=6))


class Net(nn.Module):
    width: int = 6
    eps: float = 0
    sizes: tuple = (1, 2)

    pixel_mean, pixel_std = 0.5, (0.1, 0.2, 0.3)

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.width, name="fc")(x.reshape(len(x), -1)) + self.eps


def first_spec(data=(X, Y, SITE), **keywords):
    workspace = jobs_of_call(**{"data": data, "model": Net, "algorithm": "dat"} | keywords)
    return [workspace.model_spec(run) for run in workspace.spec.runs if run.test_envs == (0,)]


def test_fields_are_settings_that_can_be_searched_and_keep_apart_from_the_runs():
    specs = first_spec(grid={"width": [3, 5]}, eps=2.0, model_eps=-0.5)
    assert [spec.task().featurizer.width for spec in specs] == [3, 5]
    assert (specs[0].hparams().eps, specs[0].task().featurizer.eps) == (2.0, -0.5)
    with pytest.raises(UserError, match="Unknown setting 'sizes'"):
        first_spec(sizes=3)


def test_the_maker_of_an_nnx_module_has_its_arguments_as_settings():
    def make(rngs, input_shape, hidden=3, kind="relu", dtype=None): ...

    assert {name: one.default for name, one in own_settings(make).items()} == {
        "hidden": 3,
        "kind": "relu",
    }

    class Net(nnx.Module):
        def __init__(self, rngs, hidden=3): ...

    assert own_settings(functools.partial(Net, hidden=5))["hidden"].default == 5


@pytest.mark.parametrize(
    "tensors",
    [
        {"fc.weight": KERNEL.T.copy(), "fc.bias": BIAS, "head.weight": KERNEL},
        {"fc/kernel": KERNEL, "fc/bias": BIAS},
        {"params.fc.kernel": KERNEL, "params.fc.bias": BIAS},
        {"params/featurizer/fc/kernel": KERNEL, "params/featurizer/fc/bias": BIAS, "deltas": BIAS},
    ],
    ids=["pytorch", "flax", "variables", "datjax"],
)
def test_weights_are_found_by_their_paths_in_each_spelling(tensors, tmp_path):
    save_file(tensors, tmp_path / "w.safetensors")
    found = load_pretrained(shapes(Net(), X), tmp_path / "w.safetensors")["params"]["fc"]
    assert_array_equal(found["kernel"], KERNEL), assert_array_equal(found["bias"], BIAS)


def test_weights_that_are_written_again_are_read_again(tmp_path):
    for kernel in (KERNEL, 2 * KERNEL):
        save_file({"fc/kernel": kernel, "fc/bias": BIAS}, file := tmp_path / "w.safetensors")
        assert_array_equal(
            first_spec(weights=file)[0].pretrained()["params"]["fc"]["kernel"], kernel
        )


def test_a_network_brings_its_own_statistics_of_images(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(90, 16, 16, 3), dtype=np.uint8), Y, SITE
    pixels = first_spec(images)[0].preprocessing.pixels
    assert (pixels.mean, pixels.std) == ((0.5,) * 3, (0.1, 0.2, 0.3))
    (spec,) = first_spec(images, model=write_model(tmp_path, "CLIPModel"))
    assert (spec.preprocessing.pixels.std, spec.settings["image_size"]) == ((0.25,) * 3, 16)


@pytest.mark.parametrize("as_table", [False, True])
def test_without_scaling_numbers_stay_as_they_are(as_table):
    import pandas as pd

    counts = np.float32([[0, 30_521], [3, np.nan], [900, 7], *[[1, 2]] * 200])
    x, labels = pd.DataFrame(counts, columns=["a", "b"]) if as_table else counts, np.arange(203) % 2
    data = load_data((x, labels, labels), scale="none")
    form = fitted_preprocessing(data, range(203), scale="none")
    assert_array_equal(form.apply(data.x, np), np.nan_to_num(counts))


@pytest.mark.slow
def test_a_frozen_network_keeps_its_weights_and_its_fields_under_a_head(tmp_path):
    with pytest.raises(UserError, match="needs pretrained weights"):
        datjax.fit(X, Y, SITE, model=Net, frozen=True)
    save_file({"fc/kernel": KERNEL, "fc/bias": BIAS}, file := tmp_path / "w.safetensors")
    given = {"weights": file, "frozen": True, "width": 8, "steps": 100, "lr": 0.02}
    model = datjax.fit(X, Y, SITE, model=Net, algorithm="erm", **given)
    assert_array_equal(model.params["backbone"]["fc"]["kernel"], KERNEL)
    assert model.params["featurizer"]["layer0"]["kernel"].shape == (6, 8)
    assert (model.predict(X) == Y).mean() > 0.9
    model.save(tmp_path / "m.safetensors")
    assert_allclose(datjax.load(tmp_path / "m.safetensors", code=Net).logits(X), model.logits(X))
