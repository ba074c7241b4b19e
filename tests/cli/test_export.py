import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from datjax import UserError, fit, load
from datjax.data.kinds.audio import AudioPreprocessing
from datjax.inference.exporting import check_name, checked_difference, serialized
from tests.models.test_families import write_model as write_backbone
from tests.shipping import COLUMNS, patients, save_model, untrained


def export(datjax, model, folder):
    out = folder / "new" / "model.jaxexport"
    assert datjax("export", model, "--out", out).out == f"{out}\n{out}.json\n"
    about = json.loads(out.with_name("model.jaxexport.json").read_text())
    return jax.export.deserialize(bytearray(out.read_bytes())), about


def test_a_table_is_encoded_from_the_description_alone(datjax, tmp_path):
    frame = patients(classes=(7, 3))
    settings = {"steps": 20, "width": 8, "eval_every": 10, "devices": 1}
    model = fit(frame[["weight", "pain", "age"]], frame.y, frame.site, "erm", **settings)
    model.save(tmp_path / "model")
    exported, about = export(datjax, tmp_path / "model", tmp_path)
    assert exported.platforms == ("cpu", "cuda", "tpu")
    assert about["classes"] == [3, 7]

    frame.loc[1, "pain"] = None
    raw = np.column_stack(
        [
            frame[column["name"]].map({name: i for i, name in enumerate(column["categories"])})
            if column["categories"]
            else frame[column["name"]]
            for column in about["input"]["columns"]
        ]
    ).astype(about["input"]["dtype"])
    for rows in (1, 150):
        expected = model.predict_proba(frame[:rows])
        np.testing.assert_allclose(exported.call(raw[:rows]), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "algorithm", "batch"),
    [
        ("mlp", "mtl", 64),
        pytest.param("mlp", "arm", 64, marks=pytest.mark.slow),
        pytest.param("mlp", "ensemble-uat", None, marks=pytest.mark.slow),
        pytest.param("resnet18", "erm", None, marks=pytest.mark.slow),
    ],
)
def test_image_models_are_exported(datjax, tmp_path, model, algorithm, batch):
    saved = untrained(model, algorithm, context_width=2)
    save_model(tmp_path / "model", saved)
    exported, about = export(datjax, tmp_path / "model", tmp_path)
    assert (about["input"]["shape"], about["input"]["dtype"]) == ([batch, 16, 16, 3], "uint8")
    assert about["classes"] == list(load(tmp_path / "model").classes)
    assert str(exported.in_avals[0].shape[0]) == str(batch or "batch")


@pytest.mark.slow
def test_a_text_is_encoded_from_the_description_alone(datjax, tmp_path):
    words = {word: i for i, word in enumerate(["?", "mild", "severe", "pain"])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "?"},
    }
    encoder = write_backbone(tmp_path / "encoder", "MPNetModel")
    (encoder / "tokenizer.json").write_text(json.dumps(tokenizer))
    frame = patients().assign(note=lambda rows: rows.pain + np.resize(["", " pain"], len(rows)))
    frame[["note", "age", "y", "site"]].to_csv(tmp_path / "notes.csv", index=False)
    flags = [
        "--text",
        "note",
        "--algorithm",
        "erm",
        "--test-domain",
        "none",
        "--steps",
        "2",
        "--draws",
        "1",
        "--trials",
        "1",
    ]
    flags += [*COLUMNS, "--model", encoder, "--out", tmp_path / "model"]
    datjax("run", "--data", tmp_path / "notes.csv", *flags)
    exported, about = export(datjax, tmp_path / "model", tmp_path)

    given, frame = about["input"], frame[:4]
    assert given["text_columns"] == ["note"]
    vocabulary = json.loads(given["tokenizer"])["model"]["vocab"]
    ids = np.full((len(frame), given["tokens"]), given["padding"])
    for row, note in zip(ids, frame.note.str.split(), strict=True):
        row[: len(note)] = [vocabulary[word] for word in note]
    raw = np.hstack([frame[[c["name"] for c in given["columns"]]], ids]).astype(given["dtype"])
    expected = load(tmp_path / "model").predict_proba(frame)
    np.testing.assert_allclose(exported.call(raw), expected, atol=1e-5)
    refused = datjax("export", tmp_path / "model", "--out", tmp_path / "m.onnx", status=2)
    assert "it takes text" in refused.err


@pytest.mark.slow
def test_a_model_of_sound_takes_log_mel_features(datjax, tmp_path):
    form = AudioPreprocessing(raw_shape=(4, 33), mean=(-30,) * 33, std=(9,) * 33, rate=8000)
    saved = untrained("mlp", width=4, size=1)
    kernel = np.random.default_rng(0).normal(0, 0.1, (4 * 33, 4)).astype(np.float32)
    arrays = saved.arrays | {"params/featurizer/layer0/kernel": kernel}
    save_model(tmp_path / "model", replace(saved.with_spec(preprocessing=form), arrays=arrays))
    exported, about = export(datjax, tmp_path / "model", tmp_path)
    given = about["input"]
    assert (given["kind"], given["shape"], given["rate"]) == ("audio", [None, 4, 33], 8000)

    samples = np.random.default_rng(0).normal(0, 0.1, 300)
    raw = form.convert([(samples, 8000)])[0]
    expected = load(tmp_path / "model").predict_proba([(samples, 8000)])
    np.testing.assert_allclose(exported.call(raw[None]), expected, atol=1e-6)


def test_an_artefact_that_differs_is_refused():
    with pytest.raises(UserError, match="differ from the model's"):
        checked_difference(untrained("mlp", width=4), serialized(untrained("mlp", width=5)))


def test_a_name_that_promises_another_format_is_refused(datjax, tmp_path):
    save_model(file := tmp_path / "model", untrained("mlp", width=4))
    for name in ("m.tflite", "m.PT", "m.h5", "m.pb", "m.csv", "m.png", "m.zip", "m.onnx.gz"):
        refused = datjax("export", file, "--out", tmp_path / name, status=2)
        assert f"no {Path(name).suffix} file" in refused.err
    assert list(tmp_path.iterdir()) == [file]
    for name in ("m", "m.jaxexport", "m.bin", "m-1.2", "m.jax", "M.ONNX"):
        check_name(Path(name))


def test_out_cannot_replace_a_model_or_results(datjax, tmp_path):
    save_model(file := tmp_path / "model.safetensors", untrained("mlp", width=4))
    assert "no .safetensors file" in datjax("export", file, "--out", file, status=2).err
    assert "place of results" in datjax("export", file, "--out", tmp_path / "study", status=2).err


@pytest.mark.parametrize(("name", "out"), [("m", "m"), ("m.onnx", "m.onnx"), ("m.json", "m")])
def test_out_cannot_replace_the_input_whatever_its_name(datjax, tmp_path, name, out):
    save_model(file := tmp_path / name, untrained("mlp", width=4))
    (link := tmp_path / "link").symlink_to(file)
    before = file.read_bytes()
    assert "would replace" in datjax("export", link, "--out", tmp_path / out, status=2).err
    assert file.read_bytes() == before
