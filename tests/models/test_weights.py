import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

from datjax.errors import UserError
from datjax.models.families import FAMILIES
from datjax.models.weights import find_weights, load_pretrained

rng = np.random.default_rng(0)
SHAPES = {
    "conv1.weight": (4, 3, 7, 5),
    **{f"layer1.0.bn1.{name}": (4,) for name in ("weight", "bias", "running_mean", "running_var")},
    "dense.weight": (6, 4),
    "fc.weight": (1000, 4),
    "layer1.0.bn1.num_batches_tracked": (1,),
}
TENSORS = {key: np.float32(rng.integers(-99, 99, shape)) for key, shape in SHAPES.items()}


@pytest.fixture
def load(tmp_path):
    def load(tensors, channels=3):
        save_file(tensors, tmp_path / "model.safetensors")
        variables = {
            "params": {
                "conv1": {"kernel": np.zeros((7, 5, channels, 4))},
                "layer1.0": {"bn1": {"scale": np.zeros(4), "bias": np.zeros(4)}},
                "dense": {"kernel": np.zeros((4, 6))},
            },
            "batch_stats": {"layer1.0": {"bn1": {"mean": np.zeros(4), "var": np.zeros(4)}}},
        }
        return load_pretrained(variables, find_weights(str(tmp_path)), FAMILIES["dinov2"].renamed)

    return load


@pytest.mark.parametrize("prefix", ["", "dinov2."])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_pytorchs_names_and_layouts_become_float32_variables(load, dtype, prefix):
    tensors = {
        key if key.startswith("fc") else prefix + key: tensor.astype(dtype)
        for key, tensor in TENSORS.items()
    }
    loaded = load(tensors)
    params, stats = loaded["params"], loaded["batch_stats"]
    assert_array_equal(params["conv1"]["kernel"], np.einsum("oihw->hwio", TENSORS["conv1.weight"]))
    assert_array_equal(params["dense"]["kernel"], TENSORS["dense.weight"].T)
    assert_array_equal(params["layer1.0"]["bn1"]["scale"], TENSORS["layer1.0.bn1.weight"])
    assert_array_equal(stats["layer1.0"]["bn1"]["var"], TENSORS["layer1.0.bn1.running_var"])
    assert {leaf.dtype.name for leaf in jax.tree.leaves(loaded)} == {"float32"}


@pytest.mark.parametrize("copied", [[0], [0, 1], [0, 1, 2, 0, 1]])
def test_other_channel_counts_repeat_red_green_and_blue(load, copied):
    kernel = load(TENSORS, channels=len(copied))["params"]["conv1"]["kernel"]
    assert_array_equal(kernel, np.einsum("oihw->hwio", TENSORS["conv1.weight"][:, copied]))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"conv1.weight": TENSORS["conv1.weight"]}, "lacks dense.weight and 4 more"),
        (TENSORS | {"layer9.weight": np.zeros(1)}, "no place for layer9.weight"),
        (TENSORS | {"dense.weight": np.zeros((4, 6))}, r"dense.weight has the wrong shape"),
        (TENSORS | {"dense.weight": np.zeros((6, 3, 1, 1))}, r"dense.weight has the wrong shape"),
        (TENSORS | {"dense.weight": np.full((6, 4), np.nan)}, r"dense.weight is not finite"),
    ],
)
def test_weights_of_another_model_are_refused(load, tensors, message):
    with pytest.raises(UserError, match=message):
        load(tensors)


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_cut_file_is_named(tmp_path, length):
    path = tmp_path / "cut.safetensors"
    save_file(TENSORS, path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=r"cut\.safetensors: it is damaged"):
        load_pretrained({}, path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("models/resnet18.PTH", "pickle.*Convert it"),
        ("models/resnet18.safetensors", "no weights file"),
        (".", "no weights file model.safetensors"),
        ("resnet18", "no weights file.*such as timm/"),
        ("~no-such-user/weights", "no usable path"),
    ],
)
def test_a_source_that_is_no_safetensors_file_is_refused(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        find_weights(source)


def test_a_name_may_hold_a_slash_as_those_of_spectral_norm_do(tmp_path):
    save_file({"stats/featurizer/Norm/Dense_0/u": np.ones(2)}, file := tmp_path / "m.safetensors")
    loaded = load_pretrained({"batch_stats": {"Norm": {"Dense_0/u": np.zeros(2)}}}, file)
    assert_array_equal(loaded["batch_stats"]["Norm"]["Dense_0/u"], [1, 1])


def test_without_a_network_the_hubs_cache_serves_and_the_rest_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--lab--cached"
    cached = repository / "snapshots" / ("0" * 40) / "model.safetensors"
    for path, text in [(cached, "weights"), (repository / "refs" / "main", "0" * 40)]:
        path.parent.mkdir(parents=True)
        path.write_text(text)
    assert find_weights("lab/cached") == cached
    with pytest.raises(UserError, match=r"lab/other .*(?i:offline).*--weights FILE"):
        find_weights("lab/other")
