"""Recordings as log-mel features, and models of them."""

import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import soundfile
from numpy.testing import assert_allclose

import datjax as api
from datjax.data.kinds.audio import KIND, AudioPreprocessing, files
from datjax.data.kinds.audio.mel import LogMel
from datjax.errors import UserError
from datjax.support.former_rules import Former
from tests.shipping import saved_of
from tests.sources import data_options

TONES = {"low": 400, "high": 2000}


def decoded(paths, **options):
    result = KIND.medium.decode(paths, data_options(**options), None)
    return SimpleNamespace(**result._asdict(), **result.make_data.keywords)


def fitted(paths, y):
    """Return the preprocessing that training on these files gives, and the network's inputs."""
    labels = {"classes": ("no", "yes"), "y": np.array(y), "domain": np.zeros(len(y), int)}
    data = decoded(paths).make_data(domains=("a",), **labels)
    form = KIND.fit(data, np.arange(len(y)), data_options())
    return form, form.apply(data.x, np)


def features(samples, rate=16_000):
    return LogMel(rate).features(samples.reshape(len(samples), -1), rate)


def noise(seconds, rate=16_000, level=0.1):
    return np.random.default_rng(0).normal(0, level, round(rate * seconds))


def tone(hertz, rate=16_000, seconds=0.2, level=0.5):
    times = np.arange(round(rate * seconds)) / rate
    return level * np.sin(2 * np.pi * hertz * times)


def write(path, samples, rate=16_000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    options |= {"format": "OGG", "subtype": "OPUS"} if path.suffix == ".opus" else {}
    soundfile.write(path, samples, rate, **options)
    return path


@pytest.mark.parametrize(
    ("rate", "pitches"),
    [
        (1000, (60, 300)),
        (16_000, (300, 1000, 3000)),
        (44_100, (10_000, 14_000, 21_000)),
        (192_000, (400, 25_000, 45_000, 90_000)),
    ],
)
def test_a_tone_of_any_pitch_is_in_its_own_band_with_its_mean_square(rate, pitches, tmp_path):
    data = decoded([write(tmp_path / f"{f}.wav", tone(f, rate), rate) for f in pitches])
    bands = data.x.shape[2] - 1
    mels, top = (np.log10(1 + np.array(f) / 700) for f in (pitches, rate / 2))
    expected = np.clip(np.round((bands + 1) * mels / top) - 1, 0, bands - 1)
    assert data.x[:, 5, :-1].argmax(axis=1).tolist() == expected.tolist()
    assert_allclose(data.x[..., -1], 10 * np.log10(0.5**2 / 2), atol=0.3)
    assert (data.mel.rate, data.x.shape[1], data.notes) == (rate, 13, ())


def test_format_rate_channels_and_level_leave_the_bands_alike(tmp_path):
    def chord(rate, level=0.3):
        return tone(500, rate, 0.4, level) + tone(1500, rate, 0.4, level / 3)

    paths = [
        write(tmp_path / "plain.wav", chord(16_000)),
        write(tmp_path / "quiet.wav", chord(48_000, 0.00003), 48_000, subtype="FLOAT"),
        write(tmp_path / "stereo.flac", np.stack([chord(44_100)] * 2, axis=1), 44_100),
        write(tmp_path / "lossy.ogg", chord(22_050), 22_050),
        write(tmp_path / "lossy.mp3", chord(44_100), 44_100),
    ]
    x = decoded(paths, sample_rate=8000).x[:, 4:-4]
    loud = x[0, :, :-1] > -25
    assert loud.any() and np.abs(x - x[0])[..., :-1][:, loud].max() < 1.5
    assert_allclose(x[:, 0, -1] - x[0, 0, -1], [0, -80, 0, 0, 0], atol=0.5)


@pytest.mark.parametrize("level", [0.01, 0.0005])
def test_a_knock_takes_nothing_from_a_quiet_tone(level):
    quiet = tone(400, seconds=3, level=level)
    knocked = quiet.copy()
    knocked[16_000:16_320] += 0.3 + noise(0.02, level=0.2)
    plain, found = features(quiet), features(knocked)
    assert len(found) == 188
    heard = np.s_[np.r_[2:60, 70:186], plain[9, :-1].argmax()]
    assert_allclose(found[heard], plain[heard], atol=0.1)
    assert found[0, -1] == pytest.approx(10 * np.log10(level**2 / 2), abs=0.1)


@pytest.mark.parametrize(("gain", "delay"), [(-1, 0), (-0.8, 0), (1, 20), (0, 0)])
def test_channels_never_cancel(gain, delay):
    left = tone(400, seconds=0.5, level=0.1)
    stereo = np.column_stack([left, gain * np.roll(left, delay)])  # 20 samples are half a period
    stereo[100] += 0.9
    alone, both = features(left), features(stereo)
    band = alone[9, :-1].argmax()
    assert_allclose(both[4:-2, band], alone[4:-2, band], atol=0.1)
    assert both[0, -1] - alone[0, -1] == pytest.approx(10 * np.log10((1 + gain**2) / 2), abs=0.1)


def test_loudness_weighs_as_much_as_it_tells_of_the_label(tmp_path):
    levels = [0.02, 0.02, 0.04, 0.04]
    paths = [write(tmp_path / f"{i}.wav", noise(0.2, level=one)) for i, one in enumerate(levels)]
    telling, idle = (fitted(paths, y)[1][:, 0, -1] for y in ([0, 0, 1, 1], [0, 1, 0, 1]))
    assert (telling[:2] < -3).all() and (telling[2:] > 3).all() and np.abs(idle).max() < 0.01


def test_a_band_that_is_empty_in_training_cannot_swamp_the_others(tmp_path):
    paths = [write(tmp_path / f"{f}.wav", tone(f) * np.hanning(3200)) for f in (300, 500)]
    form, _ = fitted(paths, [0, 1])
    assert form.apply(form.convert([(noise(0.2), 16_000)]), np).max() < 15


def test_the_longest_and_widest_file_is_whole_and_only_training_files_count(tmp_path):
    paths = [write(tmp_path / f"{i}.wav", tone(500, 8000, 0.1), 8000) for i in range(30)]
    paths.append(write(tmp_path / "long.wav", np.pad(tone(6000), (28_800, 0))))
    data = decoded(paths)
    assert (data.mel.rate, data.x.shape[1]) == (16_000, 126) and data.x[-1, -3, :-1].max() > -6
    empty, padded = data.notes
    assert "empty in 30 recordings" in empty and "sample_rate=8000" in empty
    assert "long.wav" in padded and "seconds=0.1," in padded
    short = np.arange(30)
    assert data.relearn(short)["x"].shape == (31, 7, 33)
    assert list(data.losses(short, np.array([30]))) == [
        "Cut 1 recording to the loudest 0.112 s, which leaves out 1.89 s of 2.00 s.",
        "At a rate of 8,000 Hz, frequencies from 4,000 to 8,000 Hz are left out of 1 recording.",
    ]


def test_a_study_says_what_a_held_out_domain_loses(datjax, tmp_path):
    for number, (site, label) in enumerate((s, label) for s in "ab" for label in "xxxyyy"):
        samples = tone(300 + 50 * number, seconds=0.5 if site == "b" else 0.2)
        write(tmp_path / "data" / site / label / f"{number}.wav", samples)
    said = datjax("run", "--data", tmp_path / "data", "--algorithm", "erm", "--dry-run")
    said = " ".join((said.out + said.err).split())
    assert "With b held out: Cut 6 recordings" in said and "With a held out" not in said


def test_a_file_and_its_samples_give_the_same_row_and_the_same_warning(tmp_path):
    form, _ = fitted([write(tmp_path / f"{f}.wav", tone(f)) for f in (300, 500)], [0, 1])
    path = write(tmp_path / "late.wav", np.pad(tone(300), (12_800, 0)) + noise(1, level=1e-4))
    ways = [path, *(soundfile.read(path, dtype=kind) for kind in ("float64", "int16", "int32"))]
    with pytest.warns(UserWarning, match=r"leaves out 0\.79 s of 1\.00 s") as warned:
        rows = np.vstack([form.convert([way]) for way in ways])
    assert len(warned) == len(ways)
    assert_allclose(rows, rows[[0] * len(ways)], atol=1e-3)
    assert (rows[0, :, :-1].max(axis=1) > -10).all()  # the tone, and not the quiet before it


def test_a_file_past_a_minute_is_cut_and_counted(tmp_path):
    data = decoded([write(tmp_path / "a.wav", noise(90, 1000), 1000)])
    assert data.notes == (
        "Cut 1 recording to the first 60 s, which leaves out 30.00 s of 90.00 s.",
    )


def test_the_former_rule_trims_and_cuts_as_the_release_did(tmp_path):
    paths = [write(tmp_path / f"{i}.wav", np.pad(tone(500, seconds=0.1), 4096)) for i in range(20)]
    paths.append(write(tmp_path / "long.wav", tone(500, 8000, seconds=2), 8000))
    data = decoded(paths, former_rules=(Former.TRIMMED_SOUND,))
    assert (data.mel.rate, data.x.shape) == (8000, (21, 8, 32))
    assert data.notes == ("Cut 1 recording to the first 0.13 s.",)


def without_xing_frame(mp3):
    return mp3[re.search(re.escape(mp3[:2]), mp3[2:]).start() + 2 :]


def without_flacs_length(flac):
    return flac[:21] + bytes([flac[21] & 0xF0, 0, 0, 0, 0]) + flac[26:]


@pytest.mark.parametrize(
    ("name", "rate", "change"),
    [
        ("a.mp3", 44_100, without_xing_frame),
        ("a.mp3", 16_000, without_xing_frame),
        ("a.mp3", 8000, lambda mp3: b"ID3\3\0\0\0\0\1\0" + bytes(128) + without_xing_frame(mp3)),
        ("a.flac", 16_000, without_flacs_length),
        ("a.mp3", 16_000, lambda mp3: mp3 + b"APETAGEX" + bytes(range(256)) * 99),
        ("a.wav", 16_000, lambda wav: wav + bytes(99_999)),
    ],
)
def test_a_file_of_unknown_length_or_with_a_trailer_is_read_whole(name, rate, change, tmp_path):
    # The noise makes the first frames of an MP3 far larger than the rest.
    samples = np.hstack([noise(0.3, rate), tone(400, rate, 2.5, 0.01), tone(2000, rate, 0.3)])
    path = write(tmp_path / name, samples, rate)
    path.write_bytes(change(path.read_bytes()))
    data = decoded([path])
    assert 3.09 <= data.x.shape[1] * 0.016 < 3.35 and data.notes == ()
    assert data.x[0, 190, :-1].argmax() == features(tone(2000, rate), rate)[5, :-1].argmax()


@pytest.mark.parametrize("suffix", ["mp3", "ogg", "opus", "wav"])
def test_files_that_were_joined_are_named(suffix, tmp_path):
    path = write(tmp_path / f"a.{suffix}", noise(1))
    content = path.read_bytes()
    path.write_bytes(content + content[44 if suffix == "wav" else 0 :])  # one header of a WAV
    with pytest.raises(UserError, match="more sound than its header says"):
        decoded([path])


def test_an_ogg_file_that_ends_between_pages_is_read_and_named(tmp_path):
    path = write(tmp_path / "a.opus", noise(3))
    path.write_bytes(path.read_bytes().rpartition(b"OggS")[0])
    (note,) = decoded([path]).notes
    assert "may be cut short" in note and "a.opus" in note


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


@pytest.mark.parametrize("suffix", ["wav", "aiff", "au", "w64", "mp3", "ogg", "opus"])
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


@pytest.mark.parametrize(
    ("samples", "fault"),
    [
        (np.stack([tone(500)] * 2), r"not \[time, channel\]"),
        ([0, 9, -9], "int64 has no full scale"),
        (tone(500, level=16_384), "reach 16,384: scale them to lie from -1 to 1"),
    ],
)
def test_samples_that_could_be_misread_are_refused(samples, fault):
    form = AudioPreprocessing.model_construct(raw_shape=(9, 33), rate=8000)
    with pytest.raises(UserError, match=fault):
        form.convert([(samples, 8000)])


def test_what_is_past_a_limit_is_refused_from_the_first_header(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "read_samples", None)
    paths = [write(tmp_path / "one.wav", noise(60, 1000), 1000), *[None] * 4500]
    with pytest.raises(UserError, match="limit of 75 hours"):
        decoded(paths)
    monkeypatch.setattr(files, "MAX_SAMPLES", 9999)
    with pytest.raises(UserError, match="its 4 channels hold more than 9,999 samples"):
        decoded([write(tmp_path / "four.wav", noise(1).reshape(-1, 4))])


def test_only_memory_limits_what_a_model_predicts(tmp_path, monkeypatch):
    monkeypatch.setattr("datjax.data.kinds.audio.decoding.MAX_HOURS", 0)
    form = AudioPreprocessing.model_construct(raw_shape=(20, 33), rate=8000)
    path = write(tmp_path / "one.wav", tone(500, 8000), 8000)
    assert form.convert([path]).shape == (1, 20, 33)
    monkeypatch.setattr("datjax.data.memory_limit.available_bytes", lambda: 2000)
    for given in (path, soundfile.read(path)):
        with pytest.raises(UserError, match="fewer recordings at a time"):
            form.convert([given])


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
    assert {name: delta.shape for name, delta in model.deltas.items()} == {"a": (44,), "b": (44,)}
    pairs = [(tone(hertz, seconds=0.08), 16_000) for hertz in TONES.values()]
    with pytest.warns(UserWarning):  # of drift: these have no noise
        assert model.predict(pairs * 30)[:2].tolist() == list(TONES)
    assert model.drift(pairs * 30).drifted.any()
    files = sorted(new.glob("*/*.wav"))
    assert not model.drift(files).drifted.any()
    assert saved_of(model.adapt(files, force=True)).adaptation.shift.shape == (44,)

    (tmp_path / "list.csv").write_text("name,clip\nfirst,data/c/low/0.wav\n")
    said = datjax("predict", study, tmp_path / "list.csv", "--id", "name", "--format", "csv").out
    assert "first" in said and ",low," in said
    datjax("adapt", study, new, "--force", "--out", tmp_path / "new.safetensors")
    scored = datjax("score", tmp_path / "new.safetensors", new, "--format", "json").out
    assert '"accuracy": 100.0' in json.dumps(json.loads(scored))
