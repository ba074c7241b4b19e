"""Recordings as log-mel features, and models of them."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import soundfile
from numpy.testing import assert_allclose

import datjax as api
from datjax.data.kinds.audio import AudioPreprocessing, decoding, mel
from datjax.errors import UserError
from tests.shipping import saved_of
from tests.sources import data_options

TONES = {"low": 400, "high": 2000}


def decoded(files, **options):
    result = decoding.decode_for_training(files, data_options(**options))
    return SimpleNamespace(**result._asdict(), **result.make_data.keywords)


def tone(hertz, rate=16_000, seconds=0.2, level=0.5):
    times = np.arange(round(rate * seconds)) / rate
    return level * np.sin(2 * np.pi * hertz * times)


def write(path, samples, rate=16_000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


@pytest.mark.parametrize("hertz", [300, 1000, 3000])
def test_a_tone_is_loudest_in_the_band_that_the_mel_scale_gives(hertz):
    low, at, high = (2595 * np.log10(1 + f / 700) for f in (50, hertz, 7200))
    found = mel.log_mel(tone(hertz), 16_000, 16_000)
    assert found.mean(axis=0).argmax() == round(33 * (at - low) / (high - low)) - 1
    assert found.shape[1] == 32 and abs(len(found) - 0.2 / 0.016) <= 1.5
    assert_allclose([found.max(), found.min()], [0, -60], atol=0.01)


def test_format_rate_channels_level_and_quiet_ends_change_little(tmp_path):
    def chord(rate, level=0.3):
        return tone(500, rate, 0.4, level) + tone(1500, rate, 0.4, level / 3)

    files = [
        write(tmp_path / "plain.wav", chord(16_000)),
        write(tmp_path / "stereo.flac", np.stack([chord(44_100)] * 2, axis=1), 44_100),
        write(tmp_path / "opposed.wav", np.stack([chord(16_000), -chord(16_000)], axis=1)),
        write(tmp_path / "quiet.wav", chord(48_000, 0.003), 48_000, subtype="FLOAT"),
        write(tmp_path / "late.wav", np.pad(chord(16_000), 8192)),
        write(tmp_path / "lossy.ogg", chord(22_050), 22_050),
        write(tmp_path / "lossy.mp3", chord(44_100), 44_100),
    ]
    x = decoding.Recordings(files, False, 20).rows(8000, 20)[:, 4:]
    loud = x[0] > -25
    assert loud.any() and np.abs(x - x[0])[:, loud].max() < 1.5


def test_the_narrowest_file_sets_the_rate_and_long_ones_are_cut_and_counted(tmp_path):
    files = [write(tmp_path / f"{i}.wav", tone(500, seconds=0.1)) for i in range(20)]
    files.append(write(tmp_path / "long.wav", tone(500, 8000, seconds=2), 8000))
    found = decoded(files)
    assert (found.rate, found.x.shape) == (8000, (21, 7, 32))
    assert found.notes == ("Cut 1 recording to the first 0.11 s.",)
    assert "1 recording below 16000 Hz" in next(
        decoding.Recordings(files, False, 200).notes(16_000, 200)
    )


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda path: write(path, np.zeros(800)), "it is silent"),
        (lambda path: write(path, np.full(800, 0.3)), "it is silent"),
        (lambda path: write(path, np.zeros(0)), "it is empty"),
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.write_bytes(b"RIFF" + bytes(range(99))), "it is corrupt"),
        (lambda path: write(path, np.full(800, np.nan), subtype="FLOAT"), "it has samples that"),
        (lambda path: None, "no such file"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(make, fault, tmp_path):
    make(tmp_path / "bad.wav")
    files = [tmp_path / "bad.wav", write(tmp_path / "good.wav", tone(500))]
    with pytest.raises(UserError, match=rf"bad\.wav \({fault}.*--skip-corrupt"):
        decoded(files)
    found = decoded(files, skip_corrupt=True)
    assert found.kept.tolist() == [1] and "bad.wav" in found.notes[0]


@pytest.mark.parametrize("suffix", ["wav", "aiff", "au", "w64", "mp3", "ogg"])
def test_a_file_that_was_cut_off_is_named(suffix, tmp_path):
    path = write(tmp_path / f"a.{suffix}", tone(500, seconds=3))
    assert decoded([path]).kept.tolist() == [0]
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=rf"a\.{suffix} \(it is cut short"):
        decoded([path])


def test_an_mp3s_length_is_found_behind_its_cover(tmp_path):
    path = write(tmp_path / "a.mp3", tone(500, seconds=3))
    tag, sound = b"ID3\3\0\0\0\x08\0\0" + bytes(8 << 14), path.read_bytes()
    path.write_bytes(tag + sound)
    assert decoded([path]).kept.tolist() == [0]
    path.write_bytes(tag + sound[: len(sound) // 2])
    with pytest.raises(UserError, match="it is cut short"):
        decoded([path])


@pytest.mark.parametrize("size", [0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_that_was_written_to_a_pipe_is_whole(size, tmp_path):
    path = write(tmp_path / "a.wav", tone(500))
    expected, content = decoded([path]).x, bytearray(path.read_bytes())
    content[4:8] = content[40:44] = size.to_bytes(4, "little")
    path.write_bytes(content)
    assert_allclose(decoded([path]).x, expected)


@pytest.mark.parametrize("x", [None, pd.DataFrame({"path": ["a.wav"]})])
def test_what_is_no_list_of_recordings_is_refused(x):
    with pytest.raises(UserError, match="takes a list of sound files"):
        AudioPreprocessing.model_construct().convert(x)


def test_samples_with_the_channels_first_are_refused():
    with pytest.raises(ValueError, match=r"not \[time, channel\]"):
        decoding.features_of(np.stack([tone(500)] * 2), 16_000, 16_000)


def test_too_many_hours_are_refused_from_the_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_read", None)
    files = [write(tmp_path / "one.wav", tone(500))] * 2
    with pytest.raises(UserError, match="limit of 75 hours"):
        decoding.Recordings(files, False, 2**23 + 1).decoded(16_000)


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(UserError, match=r"soundfile.*pip install '\.\[audio\]'"):
        decoded([])


@pytest.mark.slow
def test_a_folder_of_recordings_trains_predicts_scores_adapts_and_drifts(datjax, tmp_path):
    random = np.random.default_rng(0)

    def noisy(hertz):
        clean = tone(hertz * random.uniform(0.9, 1.1), seconds=random.uniform(0.05, 0.1))
        return clean + random.normal(0, 0.01, len(clean))

    for site in "abc":
        for name, hertz in TONES.items():
            for i in range(26):
                write(tmp_path / "data" / site / name / f"{i}.wav", noisy(hertz))
    study, new = tmp_path / "study", tmp_path / "data" / "c"
    given = "--algorithm", "dat", "--test-domain", "c", "--steps", 60, "--set", "width=8", "depth=2"
    datjax("run", "--data", tmp_path / "data", *given, "lr=0.01", "--out", study)

    model = api.load(study)
    assert {name: delta.shape for name, delta in model.deltas.items()} == {"a": (32,), "b": (32,)}
    pairs = [(tone(hertz, 44_100, 0.1), 44_100) for hertz in TONES.values()]
    with pytest.warns(UserWarning):  # of drift: these have no noise
        assert model.predict(pairs * 30)[:2].tolist() == list(TONES)
    assert model.drift(pairs * 30).drifted.any()
    files = sorted(new.glob("*/*.wav"))
    assert not model.drift(files).drifted.any()
    assert saved_of(model.adapt(files, force=True)).adaptation.shift.shape == (32,)

    (tmp_path / "list.csv").write_text("name,clip\nfirst,data/c/low/0.wav\n")
    said = datjax("predict", study, tmp_path / "list.csv", "--id", "name", "--format", "csv").out
    assert "first" in said and ",low," in said
    datjax("adapt", study, new, "--force", "--out", tmp_path / "new.safetensors")
    scored = datjax("score", tmp_path / "new.safetensors", new, "--format", "json").out
    assert '"accuracy": 100.0' in json.dumps(json.loads(scored))
