"""ONNX files of images and of sound, against `predict_proba`."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnxruntime import InferenceSession
from PIL import ExifTags, Image

from datjax import Model, UserError
from datjax.data.kinds.audio import AudioPreprocessing, mel
from datjax.inference.onnx import exporting, sound
from datjax.inference.onnx.exporting import exported
from datjax.inference.onnx.graph import Graph
from datjax.support.former_rules import Former
from tests.cli.test_export_onnx import model_of
from tests.models.test_families import described, write_model
from tests.shipping import untrained, untrained_frozen
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow
SOUND = AudioPreprocessing(raw_shape=(20, 33), mean=(-30,) * 33, std=(15,) * 33, rate=8000)


def served(content, **feed):
    return InferenceSession(content).run(["probabilities"], feed)[0]


def adapted(saved, features):
    gain, shift = np.random.default_rng(0).normal(1, 0.3, (2, features)).astype(np.float32)
    parts = {"gain": gain, "shift": shift, "bias": np.float32([1, 0, -1]), "verdict": np.int32(0)}
    return dataclasses.replace(
        saved,
        arrays=saved.arrays | {f"adaptation/{name}": part for name, part in parts.items()},
        origin=saved.origin | {"adapted": {"method": "infomax", "rows": 99, "source": ""}},
    )


def frozen_clip(folder):
    backbone = described(write_model(folder, "CLIPModel"))
    return untrained_frozen(backbone, backbone.shape.projection)


def dinov2_with_lora(folder):
    return untrained(described(write_model(folder, "Dinov2Model")), lora_rank=2)


def adapted_convnext(folder):
    backbone = described(write_model(folder, "ConvNextModel"))
    return adapted(untrained(backbone, size=32), backbone.shape.widths[-1])


def resnet(folder):
    return untrained("resnet18", size=33)


@pytest.mark.parametrize("make", [frozen_clip, dinov2_with_lora, adapted_convnext, resnet])
def test_each_family_of_image_networks_is_served(make, tmp_path):
    saved = make(tmp_path)
    shape = 3, *saved.spec.preprocessing.raw_shape
    x = np.random.default_rng(1).integers(256, size=shape, dtype=np.uint8)
    x //= np.uint8([1, 2, 8]).reshape(3, 1, 1, 1)
    expected = np.exp(Model(saved).logits(x))
    expected /= expected.sum(axis=1, keepdims=True)
    assert np.ptp(expected, axis=0).max() > 1e-3
    assert_allclose(served(exporting.serialized(saved), x=x), expected, atol=1e-5)


def write_pictures(folder):
    """A photograph on its side, one from a large camera, and files with other kinds of pixels."""
    noise = np.random.default_rng(0).integers(256, size=(30, 50, 4), dtype=np.uint8)
    photo, exif = Image.fromarray(noise[..., :3]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo.save(folder / "part.jpg", exif=exif)
    photo.resize((3600, 2400), Image.Resampling.NEAREST).save(folder / "large.jpg")
    photo.convert("CMYK").save(folder / "print.jpg")
    photo.convert("L").save(folder / "grey.png")
    photo.convert("P").save(folder / "palette.gif", transparency=0)
    Image.fromarray(noise).save(folder / "clear.png")
    Image.fromarray(noise | np.uint8([255, 255, 255, 0])).save(folder / "white.png")
    return sorted(folder.iterdir())


ON_EACH_FILE = """
import sys
batch = np.stack([pixels(path) for path in sys.argv[1:]])
print(json.dumps(session.run(["probabilities"], {"x": batch})[0].tolist()))
assert not {"jax", "datjax", "onnx", "scipy"} & set(sys.modules)
"""


@pytest.mark.parametrize(
    "framing",
    [
        {"center_crop": True},
        {"center_crop": True, "keep_aspect": True, "resample": "bicubic"},
        {"keep_aspect": True},
    ],
)
@pytest.mark.filterwarnings("ignore:The model sees only")
def test_the_manuals_recipe_gives_datjaxs_probabilities(tmp_path, framing):
    (recipe,) = [code for _, code in blocks(ROOT / "docs/deploying.md") if "def pixels" in code]
    files, saved = write_pictures(tmp_path), untrained("mlp", size=24, width=8)
    form = saved.spec.preprocessing.model_copy(update=framing)
    model = Model(saved.with_spec(preprocessing=form))
    model.export(tmp_path / "photos.onnx")
    command = [sys.executable, "-c", recipe + ON_EACH_FILE, *files]
    printed = subprocess.check_output(command, cwd=tmp_path)
    assert_allclose(json.loads(printed), model.predict_proba(files), rtol=0, atol=1e-5)


def test_weights_that_no_file_can_hold_are_refused(monkeypatch):
    monkeypatch.setattr(exporting, "LARGEST_FILE", 1000)
    with pytest.raises(UserError, match="a file holds at most 2"):
        exported(untrained("mlp", width=4))


@pytest.fixture(scope="module")
def listener():
    saved = model_of(SOUND, "conv1d")
    return Model(saved), exported(saved)


@pytest.mark.parametrize("rate", [8000, 4000, 11_025, 48_000, 22_051])
@pytest.mark.filterwarnings("ignore:Cut |At a rate")
def test_recordings_of_any_rate_and_length_are_served(listener, rate):
    model, content = listener
    noise = np.random.default_rng(rate).normal(0, 0.1, rate)
    beep = np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)
    clips = [
        noise,  # longer than the model's rows
        np.hstack([noise[: rate // 2] / 1000, beep, noise[: rate // 4] / 1000]),  # quiet ends
        0.5 + beep / 100,  # on an offset
        noise[: 3 * round(0.016 * rate)],
        noise[:5],
    ]
    clips = [np.column_stack([clip, -np.roll(clip, 1) / 2]) for clip in clips]
    batch = np.full((len(clips), rate, 2), np.nan, np.float32)
    for row, clip in zip(batch, clips, strict=True):
        row[: len(clip)] = clip
    expected = model.predict_proba([(clip, rate) for clip in clips])
    assert np.ptp(expected, axis=0).max() > 1e-2
    assert_allclose(served(content, waveform=batch, rate=np.array(rate)), expected, atol=1e-4)
    mono = np.float32(clips[1][:, :1])
    alone = served(content, waveform=mono[None], rate=np.array(rate))
    assert_allclose(alone, model.predict_proba([(mono, rate)]), atol=1e-4)


@pytest.mark.parametrize("rate", [44_100, 192_000])
def test_the_features_of_a_high_rate_agree_and_take_little_room(rate):
    columns = len(mel.LogMel(rate).columns)
    form = SOUND.model_copy(update={"rate": rate, "raw_shape": (9, columns)})
    graph = Graph(sound.declared(form))
    file = onnx.helper.make_model_gen_version(
        graph.finished({"rows": sound.raw_rows(graph, form)}),
        opset_imports=[onnx.helper.make_opsetid("", exporting.OPSET)],
    )
    assert file.ByteSize() < 2e6
    session = InferenceSession(file.SerializeToString())
    for feed, rows in sound.examples(form):
        assert_allclose(session.run(None, feed)[0], rows, atol=0.01)


def test_a_model_that_trims_as_a_release_did_is_refused(listener):
    former = SOUND.model_copy(update={"former_rules": (Former.TRIMMED_SOUND,)})
    with pytest.raises(UserError, match="as an earlier release did"):
        exported(listener[0]._saved.with_spec(preprocessing=former))


def test_a_file_of_sound_describes_its_inputs_and_survives_silence(listener):
    session = InferenceSession(listener[1])
    assert [(x.name, x.type, x.shape) for x in session.get_inputs()] == [
        ("waveform", "tensor(float)", ["batch", "samples", "channels"]),
        ("rate", "tensor(int64)", []),
    ]
    silence = np.zeros((1, 99, 1), np.float32)
    assert np.isfinite(served(listener[1], waveform=silence, rate=np.array(8000))).all()


def test_a_file_whose_features_differ_from_the_readers_is_refused(listener, monkeypatch):
    monkeypatch.setattr(mel, "SUSTAINED", 1)
    with pytest.raises(UserError, match="differ from the model's"):
        exporting.checked_difference(listener[0]._saved, listener[1])
