"""From a file or a text to a pretrained network, against transformers and sentence-transformers."""

import json
from types import SimpleNamespace

import huggingface_hub
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import datjax
from datjax.data.kinds.images import formats
from datjax.data.kinds.images.framing import Framing
from datjax.errors import UserError
from datjax.models import MODELS, hub
from datjax.models.families import inputs_of_weights, read_backbone
from datjax.models.pins import find_pin
from tests.plans import jobs_of_call, plan, plan_call
from tests.reference import pretrained_inputs as cases
from tests.references import reference

pytestmark = pytest.mark.filterwarnings("ignore:The model sees only|Cut 1 text")
REFERENCE = reference("pretrained_inputs.json")


def first_run(data, model, **keywords):
    """Return the model and the raw rows of a study's first run, with nothing trained."""
    workspace = jobs_of_call(data=data, model=model, algorithm="erm", keep_copies=True, **keywords)
    run = workspace.spec.runs[0]
    return workspace.model_spec(run), workspace.run_data(run).data


def features(spec, raw):
    network, x = spec.network.build(spec.settings), spec.preprocessing.apply(raw, np)
    return jax.jit(lambda variables: network.apply(variables, x, train=False))(spec.pretrained())


def twice(values, column):
    """Return a frame with the values at each of two sites."""
    y = np.resize([0, 1], 2 * len(values))
    return pd.DataFrame({column: [*values] * 2, "y": y, "site": np.repeat(["a", "b"], len(values))})


def on_photos(folder, photos, model, **keywords):
    twice(photos, "path").to_csv(folder / "photos.csv", index=False)
    return first_run(folder / "photos.csv", model, label="y", domain="site", **keywords)


def on_texts(texts, model, **keywords):
    return first_run(twice(texts, "text"), model, label="y", domain="site", text="text", **keywords)


def write_image_model(folder, name):
    case = REFERENCE["images"][name]
    return cases.write_network(folder / "model", case["network"], case["files"])


@pytest.mark.parametrize("name", REFERENCE["images"])
def test_images_reach_the_network_as_its_image_processor_gives_them(name, tmp_path):
    photos, model = cases.write_photos(tmp_path), write_image_model(tmp_path, name)
    spec, data = on_photos(tmp_path, photos, model, frozen=True)
    form, arrays = spec.preprocessing, [np.asarray(Image.open(photo)) for photo in photos]
    trained_on = data.x[[data.files.index(photo) for photo in photos]]
    pixels = cases.sample(form.apply(trained_on, np))
    assert_allclose(pixels, REFERENCE["images"][name]["pixels"], atol=1e-4)
    for raw in (form.read(photos).raw, form.convert(photos), form.convert(arrays)):
        assert_array_equal(raw, trained_on)
    assert_array_equal(form.convert(arrays[-1][None])[0], trained_on[-1])  # of the model's own size

    x, y, sites = np.stack([arrays[0]] * 4), [0, 1, 0, 1], list("aabb")
    assert_array_equal(first_run((x, y, sites), model)[1].x[0], trained_on[0])
    grey = first_run((x[..., 0], y, sites), model)[1].x[0]
    assert_array_equal(grey, np.repeat(trained_on[0, ..., :1], 3, axis=2))


def test_a_crop_is_counted_and_the_whole_image_can_be_kept_without_distortion(tmp_path):
    photos, model = cases.write_photos(tmp_path), write_image_model(tmp_path, "old clip")
    spec, data = on_photos(tmp_path, photos, model)
    assert "centre of 6 images: 65% of the area, and 33% at the least" in data.notes[-1]
    assert data.aspect is None  # so augmentation does not correct for a squash
    with pytest.warns(UserWarning, match="centre of 1 image: 33% of the area"):
        spec.preprocessing.convert(photos[0])

    spec, data = on_photos(tmp_path, photos, model, set={"center_crop": False})
    wide = spec.preprocessing.convert(photos[0])[0]
    assert_array_equal(wide[6:11], Image.open(photos[0]).resize((16, 5), Image.Resampling.BICUBIC))
    assert (wide[:6] == 128).all() and (wide[11:] == 128).all()
    assert not any("centre" in note for note in data.notes)


@pytest.mark.parametrize("center_crop", [False, True])
def test_a_very_long_strip_is_framed_in_little_memory(center_crop):
    strip = Image.new("RGB", (1, 5_000_000), "red")  # which, enlarged whole, would take 1 TB
    pixels = formats.framed(strip, 224, Framing(keep_aspect=True, center_crop=center_crop))
    assert pixels[112, 112].tolist() == [255, 0, 0]


@pytest.mark.parametrize("kept", [{"preset": "domainbed"}, {"former_rules": "plain-pretrained"}])
def test_presets_and_earlier_studies_squash_images(kept, tmp_path):
    photos = cases.write_photos(tmp_path)
    processor = cases.PROCESSORS["dinov2"][1] | {"do_center_crop": True, "do_normalize": False}
    model = cases.write_network(tmp_path, "Dinov2Model", {"preprocessor_config.json": processor})
    spec, _ = on_photos(tmp_path, photos, model, **kept)
    squashed = Image.open(photos[0]).resize((16, 16), Image.Resampling.BILINEAR)
    assert_array_equal(spec.preprocessing.convert(photos[0])[0], squashed)


def test_no_edge_is_dropped_for_want_of_a_whole_patch(tmp_path):
    photos, model = cases.write_photos(tmp_path), write_image_model(tmp_path, "vit")
    for network, side in {model: 20, "dinov2-small": 28, "resnet18": 17}.items():
        assert on_photos(tmp_path, photos, network, image_size=17)[1].x.shape[1:] == (side, side, 3)
    numbers = np.random.default_rng(0).normal(size=(20, 18, 18, 3))
    with pytest.raises(UserError, match="patches of 4 pixels, and would drop the edges"):
        datjax.fit(numbers, np.arange(20) % 2, ["a"] * 20, "erm", model=model)


def test_weights_bring_their_own_transform_and_a_trained_resnet_keeps_the_size_of_arrays(tmp_path):
    def settings(data, weights, **keywords):
        spec = plan_call(data=data, model="resnet18", weights=weights, **keywords).spec
        values = spec.values(spec.runs[0])
        names = "image_size", "keep_aspect", "crop_pct", "resample", "resize_arrays"
        return tuple(values[name] for name in names)

    timm = {"input_size": [3, 64, 64], "interpolation": "bilinear", "crop_pct": 0.9}
    timm |= {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": timm}))
    arrays = np.zeros((4, 8, 8, 3), np.uint8), [0, 1, 0, 1], list("aabb")
    assert settings(arrays, tmp_path, frozen=True) == (64, True, 64 / 71, "bilinear", True)
    assert not settings(arrays, tmp_path)[-1]
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": timm | {"std": [1] * 3}}))
    with pytest.raises(UserError, match="take pixels with the mean"):
        settings(arrays, tmp_path, frozen=True)


def test_the_default_rate_follows_a_resnets_weights():
    for weights, rate in {
        "timm/resnet18.a1_in1k": 3e-4,
        "timm/resnet18.tv_in1k@main": 5e-5,
    }.items():
        spec = plan(data="pacs", algorithm="erm", weights=weights)
        assert spec.values(spec.runs[0])["lr"] == rate


@pytest.mark.parametrize("name", REFERENCE["texts"])
def test_texts_get_the_features_of_sentence_transformers(name, tmp_path):
    case = REFERENCE["texts"][name]
    spec, data = on_texts(cases.TEXTS, cases.write_encoder(tmp_path, case["files"]))
    assert_array_equal(spec.preprocessing.convert(cases.TEXTS), data.x[:3])
    assert_allclose(features(spec, data.x[:3]), case["features"], atol=1e-4)


def test_a_trained_encoder_scales_its_normalised_features_for_the_classifier(tmp_path):
    files = cases.MEAN | {"modules.json": cases.modules("2_Normalize")}
    spec, data = on_texts(cases.TEXTS, cases.write_encoder(tmp_path, files), frozen=False)
    plain = np.array(REFERENCE["texts"]["plain"]["features"])
    expected = plain / np.sqrt((plain**2).mean(axis=1, keepdims=True))
    assert_allclose(features(spec, data.x[:3]), expected, atol=1e-4)


def test_e5_gets_its_prefix_unless_the_user_gives_another(tmp_path):
    model = cases.write_encoder(tmp_path / "e5-small-v2", {})
    for given, ids in {None: [2, 13, 14, 7, 3], "the ": [2, 10, 7, 3], "none": [2, 7, 3]}.items():
        spec, _ = on_texts(["bad", "good"], model, set={"prefix": given} if given else {})
        assert [i for i in spec.preprocessing.convert("bad")[0] if i >= 0] == ids


def test_an_earlier_study_keeps_its_features_and_a_new_one_pins_every_layer(tmp_path):
    model = cases.write_encoder(tmp_path, cases.ENCODERS["layers and a prompt"])
    spec, data = on_texts(cases.TEXTS, model, former_rules="plain-pretrained")
    assert_allclose(features(spec, data.x[:3]), REFERENCE["texts"]["plain"]["features"], atol=1e-4)

    before = [find_pin(f"hf:{model}", None, is_plain) for is_plain in (True, False)]
    (model / "4_Dense/model.safetensors").write_bytes(b"other weights")
    after = [find_pin(f"hf:{model}", None, is_plain) for is_plain in (True, False)]
    assert before[0] == after[0] and before[1] != after[1]


LAYERED = cases.ENCODERS["layers and a prompt"]
FOREIGN = {"path": "2_Dense", "type": "my_package.Dense"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (cases.MEAN | {"modules.json": cases.modules("2_CNN")}, "it has the module CNN"),
        (cases.MEAN | {"modules.json": [*cases.modules(), FOREIGN]}, "module my_package.Dense"),
        (cases.MEAN | {"modules.json": cases.modules()[:1]}, "its modules are Transformer"),
        (cases.MEAN | {"modules.json": [1, 2]}, "Cannot build the bert"),
        ({"modules.json": cases.modules()}, "no file .*1_Pooling"),
        (cases.MEAN | {"1_Pooling/config.json": {"pooling_mode": "median"}}, "pooling is 'median'"),
        (LAYERED | {"1_Pooling/config.json": {"include_prompt": False}}, "out of the pooling"),
        (LAYERED | {"2_Dense/config.json": {"use_residual": True}}, "no plain dense layer"),
        ({"tokenizer_config.json": {"truncation_side": "left"}}, "cuts off the start"),
    ],
)
def test_an_encoder_whose_files_cannot_be_followed_is_refused(files, message, tmp_path):
    with pytest.raises(UserError, match=message):
        on_texts(cases.TEXTS, cases.write_encoder(tmp_path, files))


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "processor is DonutImageProcessor"),
        ({"size": {"height": 32, "width": 16}}, "not square"),
        ({"size": 16, "do_center_crop": True, "crop_size": 20}, "crop of 20 pixels exceeds"),
        ({"do_resize": False}, "leaves them in any size"),
    ],
)
def test_an_image_processor_that_cannot_be_followed_is_refused(processor, message, tmp_path):
    files = {"preprocessor_config.json": processor}
    with pytest.raises(UserError, match=message):
        read_backbone(f"hf:{cases.write_network(tmp_path, 'ViTForImageClassification', files)}")


def test_a_cache_that_may_lack_a_file_stops_until_the_hub_has_been_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    commit = "3" * 40
    cases.write_encoder(tmp_path / "models--lab--partial/snapshots" / commit, {})
    source = f"lab/partial@{commit}"
    with pytest.raises(UserError, match=r"whether lab/partial.* has a file modules\.json"):
        read_backbone(f"hf:{source}")

    def not_found(url):
        error = OSError()
        error.response = SimpleNamespace(status_code=404)
        raise error

    with monkeypatch.context() as connected:
        connected.setattr(huggingface_hub, "get_hf_file_metadata", not_found)
        assert hub.optional_json(source, "modules.json") == {}
    assert hub.optional_json(source, "modules.json") == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.PRETRAINED_ENCODERS)
def test_a_pretrained_encoder_matches_sentence_transformers(name):
    spec, data = on_texts(cases.SENTENCES, f"hf:{name}")
    actual = features(spec, data.x[:3])[:, : cases.KEPT]
    assert_allclose(actual, REFERENCE["pretrained"][name], atol=1e-4)


@pytest.mark.slow
def test_the_default_image_model_matches_transformers_from_the_file(tmp_path):
    photos = cases.write_photos(tmp_path, [(900, 300), (224, 224)])
    spec, _ = on_photos(tmp_path, photos, None)
    actual = features(spec, spec.preprocessing.convert(photos))[:, : cases.KEPT]
    assert_allclose(actual, REFERENCE["pretrained"]["facebook/dinov2-small"], atol=1e-3)
    for name in ("resnet18", "resnet50", "dinov2-small"):
        assert inputs_of_weights(MODELS[name].weights)[:2] == MODELS[name].INPUTS[:2]
