"""Networks that their own files describe, against transformers and timm."""

import json

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

from datjax.errors import UserError
from datjax.models import build_backbone, hub
from datjax.models.families import FAMILIES, read_backbone
from datjax.models.weights import find_weights, load_pretrained
from tests.models.probes import shapes
from tests.reference import families
from tests.references import reference

REFERENCE = reference("families.json")
PIXELS = {"size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}


def write_model(folder, name, **changes):
    case = REFERENCE[name]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(case["config"] | changes))
    (folder / "preprocessor_config.json").write_text(json.dumps(PIXELS))
    save_file(families.weights(case["shapes"]), folder / "model.safetensors")
    return folder


def described(source):
    return read_backbone(hub.hub_name(str(source)))


def features(backbone, x):
    network, x = build_backbone(backbone, {}, None), np.float32(x)
    given = shapes(network, x), find_weights(backbone.source), FAMILIES[backbone.family].renamed
    return jax.jit(lambda v: network.apply(v, x, train=False))(load_pretrained(*given))


def text_rows(backbone, ids):
    return np.hstack([np.zeros((len(ids), backbone.shape.width)), ids])


def padded_ids():
    return np.array([row + [-1] * (41 - len(row)) for row in families.token_ids()])


QUICK = {"CLIPModel", "MPNetModel"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in families.RANDOM],
)
def test_a_small_random_model_matches_its_library(name, tmp_path):
    backbone, case = described(write_model(tmp_path, name)), REFERENCE[name]
    pixels = families.image(case["side"]) / 255
    x = text_rows(backbone, padded_ids()) if backbone.shape.tag == "bert" else pixels
    assert_allclose(features(backbone, x), case["features"], atol=1e-4)


@pytest.mark.parametrize("source", ["lab/sharded", "folder"])
def test_weights_in_shards_are_those_of_one_file(source, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    refs = tmp_path / "models--lab--sharded" / "refs"
    folder = refs.with_name("snapshots") / ("0" * 40)
    for one in (refs, folder):
        one.mkdir(parents=True)
    (refs / "main").write_text(folder.name)
    backbone = described(write_model(folder, "CLIPModel"))
    variables = shapes(build_backbone(backbone, {}, None), np.zeros((1, 16, 16, 3), np.float32))

    def load():
        found = find_weights(str(folder) if source == "folder" else source)
        return load_pretrained(variables, found, FAMILIES["clip"].renamed)

    whole, tensors = load(), families.weights(REFERENCE["CLIPModel"]["shapes"])
    (folder / "model.safetensors").unlink()
    files = {key: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for name in set(files.values()):
        save_file({key: tensors[key] for key in tensors if files[key] == name}, folder / name)
    assert jax.tree.all(jax.tree.map(np.array_equal, load(), whole))
    (folder / name).unlink()
    with pytest.raises(UserError, match=name):
        load()


@pytest.mark.slow
@pytest.mark.parametrize("repository", families.PRETRAINED)
def test_a_pretrained_model_matches_its_library_from_raw_inputs(repository):
    backbone = described(f"hf:{repository}")
    x = (families.image(backbone.image_size) / 255 - backbone.mean) / backbone.std
    assert_allclose(features(backbone, x), REFERENCE[repository], atol=1e-4)


def test_sentence_transformers_files_choose_the_pooling_and_the_length(tmp_path):
    write_model(tmp_path, "RobertaForMaskedLM")
    assert described(write_model(tmp_path / "plain", "RobertaForMaskedLM")).shape.longest == 42
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text('{"pooling_mode_cls_token": true}')
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    shape = described(tmp_path).shape
    assert (shape.pooling, shape.longest) == (("cls",), 20)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'.*features elsewhere.*arrays"),
        ({"hidden_act": "mish"}, "its activation is 'mish'.*features elsewhere"),
        ({"position_embedding_type": "relative_key"}, "positions are relative_key"),
    ],
)
def test_an_unknown_architecture_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        described(write_model(tmp_path, "BertForMaskedLM", **changes))


@pytest.mark.parametrize("name", ["facebook/dinov2-base", "hf:", "hf:bert", "./nowhere"])
def test_what_names_no_model_gets_the_spelling(name):
    with pytest.raises(UserError, match="hf:OWNER/NAME"):
        hub.hub_name(name)
