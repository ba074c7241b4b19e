import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from PIL import Image
from sklearn.metrics import roc_auc_score

from datjax import UserError, load
from datjax.data.splits import split_domains
from datjax.inference.prediction import batches, logits
from datjax.inference.saved import without_needless_code
from datjax.support import plugins
from tests.shipping import (
    COLUMNS,
    SMALL,
    patients,
    read_csv,
    read_saved,
    save_model,
    train,
    untrained,
    write_photos,
    write_resnet_weights,
)
from tests.sources import load_data
from tests.studies import chosen_runs, run_results

ERM = ("--algorithm", "erm", "--test-domain", "c")
PLUGIN = """
import pathlib
import flax.linen as nn

pathlib.Path({mark!r}).touch()

class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.tanh(nn.Dense(6)(x))
"""


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "patients.csv"
    patients().to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def study(table):
    out, methods = table.with_name("study"), ("--algorithm", "erm,mtl", "--test-domain", "b,c")
    train("--data", table, *COLUMNS, *SMALL, *methods, "--draws", 2, "--out", out)
    return out


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("images") / "photos")


def chosen(study, method="erm"):
    found = chosen_runs(study)
    return next(c for c in found if (c.result.run.method, c.result.run.test_envs) == (method, (2,)))


def assert_predicts_as_evaluated(datjax, study, table, tmp_path, method="erm", *flags):
    held_out = pd.read_csv(table).query("site == 'c'")
    held_out.to_csv(tmp_path / "c.csv", index=False)
    which = ("--algorithm", method, "--test-domain", "c", *flags)
    printed = datjax("predict", study, tmp_path / "c.csv", *which, "--format", "json")
    labels = [row["prediction"] for row in json.loads(printed.out)["predictions"]]
    assert len(set(labels)) == 2
    assert np.mean(held_out.y == labels) == chosen(study, method).record["env2_in_acc"]
    return printed


def assert_labels_photos_as_evaluated(datjax, study, photos, method="erm"):
    rows = read_csv(datjax("predict", study, photos / "c", "--format", "csv").out)
    right = sum(row["input"].split("/")[-2] == row["prediction"] for row in rows)
    record = chosen(study, method).record
    assert len(rows) == 24
    assert right == round(24 * record["env2_in_acc"])


@pytest.mark.parametrize("method", ["erm", "mtl"])
def test_predictions_are_those_of_the_runs_evaluation(datjax, study, table, tmp_path, method):
    printed = assert_predicts_as_evaluated(datjax, study, table, tmp_path, method)
    best = chosen(study, method)
    assert f"{method}, trained on a, b without c (draw {best.result.run.draw}," in printed.err
    assert f"step {best.record['step']})" in printed.err
    assert ("depend on the other inputs" in printed.err) == (method == "mtl")


@pytest.mark.slow
@pytest.mark.parametrize("average", ["ema", "swad"])
def test_averaged_models_predict_as_evaluated(datjax, table, tmp_path, average):
    out = tmp_path / "study"
    datjax("run", "--data", table, *COLUMNS, *SMALL, *ERM, "--average", average, "--out", out)
    assert_predicts_as_evaluated(datjax, out, table, tmp_path)


def test_columns_are_found_by_name(datjax, study, tmp_path):
    def predict(frame, status=0):
        frame.to_csv(tmp_path / "new.csv", index=False, sep=";")
        arguments = "predict", study, tmp_path / "new.csv", *ERM, "--format", "csv"
        return datjax(*arguments, status=status)

    new = patients()[:5]
    assert predict(new[["age", "pain", "weight"]].assign(note="x")).out == predict(new).out
    unseen = predict(new.assign(pain="odd"))
    assert "'odd' in column 'pain' (5 rows)" in unseen.err
    assert unseen.out == predict(new.assign(pain="")).out != predict(new).out
    assert "'age'" in predict(new.drop(columns="age"), status=2).err


def test_the_formats_agree_and_text_stays_text(datjax, study, table):
    text = {
        format: datjax("predict", study, table, *ERM, "--format", format).out
        for format in ("table", "csv", "json")
    }
    rows, entries = read_csv(text["csv"]), json.loads(text["json"])["predictions"]
    assert {row["prediction"] for row in rows} == {"'=1+1", "<b>, well"}
    assert {entry["prediction"] for entry in entries} == {"=1+1", "<b>, well"}
    for row, entry, line in zip(rows, entries, text["table"].splitlines()[1:], strict=True):
        shares = entry["probabilities"]
        assert shares == {name: float(row[f"p({name})"]) for name in shares}
        assert sum(shares.values()) == pytest.approx(1, abs=1e-5)
        assert (
            line.split()
            == f"{row['input']} {entry['prediction']} {max(shares.values()):.3f}".split()
        )
    assert rows[0]["input"] == f"{table}:2"


def test_a_study_a_run_and_a_file_give_one_model(datjax, study, table):
    run = chosen(study).result.folder
    expected = datjax("predict", study, table, *ERM).out
    for place in (run, run / "model.safetensors"):
        assert datjax("predict", place, table).out == expected
    assert "Leave out --algorithm" in datjax("predict", run, table, *ERM, status=2).err


def test_missing_and_wrong_choices_are_listed(datjax, study, table):
    message = datjax("predict", study, table, status=2).err
    assert "--algorithm erm | mtl" in message
    assert "--test-domain b | c" in message
    assert "--trial" not in message
    assert "--algorithm" not in datjax("predict", study, table, "--algorithm", "ERM", status=2).err
    assert "from: b, c." in datjax("predict", study, table, "--test-domain", "a", status=2).err
    assert "from: 0." in datjax("predict", study, table, *ERM, "--trial", 1, status=2).err


def test_an_absent_model_is_explained(datjax, study, table, tmp_path):
    loser = next(r for r in run_results(study) if not (r.folder / "model.safetensors").exists())
    assert "--keep best" in datjax("predict", loser.folder, table, status=2).err

    out = tmp_path / "study"
    datjax("run", "--data", table, *COLUMNS, *SMALL, *ERM, "--keep", "none", "--out", out)
    assert "--keep none" in datjax("predict", out, table, status=2).err
    shutil.rmtree(chosen(out).result.folder)
    assert "is waiting" in datjax("predict", out, table, status=2).err
    assert "no study and no run" in datjax("predict", tmp_path, table, status=2).err
    assert "There is no study" in datjax("predict", tmp_path / "nothing", table, status=2).err


def test_a_damaged_or_newer_model_is_refused(datjax, study, table, tmp_path):
    file, copy = chosen(study).result.folder / "model.safetensors", tmp_path / "copy"
    with safetensors.safe_open(file, "numpy") as opened:
        card = json.loads(opened.metadata()["datjax"])
    header = {"datjax": json.dumps({key: card[key] for key in card if key != "checksum"})}
    arrays, newer = safetensors.numpy.load_file(file), {"datjax": json.dumps({"format": 99})}

    def without(name):
        return safetensors.numpy.save({k: v for k, v in arrays.items() if k != name}, header)

    for content, message in [
        (file.read_bytes()[:-9], "damaged"),
        (safetensors.numpy.save(arrays), "no model of datjax"),
        (without("params/classifier/bias"), "it has no params/"),
        (without("summary/low"), "damaged"),
        (safetensors.numpy.save(arrays, newer), "Upgrade datjax"),
    ]:
        copy.write_bytes(content)
        assert message in datjax("predict", copy, table, status=2).err


@pytest.mark.slow
def test_code_in_a_model_runs_only_with_trust(datjax, table, tmp_path):
    mark, file, out = tmp_path / "ran", tmp_path / "net.py", tmp_path / "study"
    file.write_text(PLUGIN.format(mark=str(mark)))
    settings = "--model", f"{file}:Net", "--steps", 20, "--set", "lr=0.02", "eval_every=10"
    datjax("run", "--data", table, *COLUMNS, *ERM, *settings, "--out", out)
    file.unlink(), mark.unlink(), plugins.importing.run.cache_clear()

    assert "--trust" in datjax("predict", out, table, status=2).err
    with pytest.raises(UserError, match="trust=True"):
        load(out)
    assert not mark.exists()
    assert_predicts_as_evaluated(datjax, out, table, tmp_path, "erm", "--trust")
    assert mark.exists()
    final = "--test-domain", "none", "--out", tmp_path / "final", "--dry-run"
    datjax("run", "--from", out, *final, "--trust")


def test_an_algorithm_that_predicts_as_erm_does_needs_no_trust(tmp_path):
    source = "from datjax.algorithms import ALGORITHMS\nOwn = ALGORITHMS[{!r}]"
    for name in ("irm", "mtl"):
        model = untrained("mlp", plugins.Plugin("own.py", "Own", source.format(name)), width=2)
        save_model(tmp_path / name, without_needless_code(model))
    assert len(load(tmp_path / "irm").classes) == 3
    with pytest.raises(UserError, match=r"own\.py"):
        load(tmp_path / "mtl")


def test_only_a_batch_of_the_images_is_read_at_a_time():
    class Watched(np.ndarray):
        def __getitem__(self, rows):
            sizes.append(len(rows))
            return np.asarray(self)[rows]

    sizes, model = [], untrained("mlp", size=128, width=2)
    raw = np.random.default_rng(0).integers(256, size=(21, 128, 128, 3), dtype=np.uint8)
    found = logits(model, raw.view(Watched))
    assert sizes == [8, 8, 8]
    np.testing.assert_allclose(found[16:], logits(model, raw[16:]), atol=1e-6)


def test_batches_that_matter_mix_sorted_inputs():
    parts = batches(untrained("mlp", "mtl"), np.zeros((150, 16, 16, 3), np.uint8))
    assert list(map(len, parts)) == [64, 64, 22]
    assert sorted(np.concatenate(parts)) == list(range(150))
    assert all(0.25 < np.mean(part < 75) < 0.75 for part in parts)


@pytest.mark.slow
def test_arm_predicts_as_evaluated_given_the_same_batches(datjax, photos, tmp_path):
    flags = "--algorithm", "arm", "--test-domain", "c", "--image-size", 8, "--augment", "none"
    small = *SMALL, "context_width=2", "batch_size=4"
    datjax("run", "--data", photos, *small, *flags, "--metric", "auroc", "--out", tmp_path)

    data = load_data(photos, image_size=8)
    best = chosen(tmp_path, "arm")
    rows = np.concatenate(split_domains(data, 0.2, 0)[2])
    model = best.result.folder / "model.safetensors"
    rows = rows[np.argsort(np.concatenate(batches(read_saved(model), data.x[rows])))]
    with pytest.warns(UserWarning, match="depend on the other inputs"):
        shares = load(model).predict_proba([data.files[row] for row in rows])
    assert roc_auc_score(data.y[rows], shares[:, 1]) == pytest.approx(best.record["env2_in_auroc"])


@pytest.mark.slow
def test_a_frozen_model_carries_its_backbone(datjax, photos, tmp_path):
    weights, out = write_resnet_weights(tmp_path / "weights.safetensors"), tmp_path / "study"
    flags = "--frozen", "--weights", weights, "--image-size", 16, "--steps", 20
    datjax("run", "--data", photos, *ERM, *flags, "--out", out)
    weights.unlink()
    assert_labels_photos_as_evaluated(datjax, out, photos)


@pytest.mark.slow
def test_a_moved_final_model_from_four_devices_labels_a_photo_on_one(datjax, tmp_path):
    photos, first, final = write_photos(tmp_path / "photos"), tmp_path / "first", tmp_path / "final"
    flags = "--image-size", 8, "--augment", "none", "--devices", 4
    datjax("run", "--data", photos, *SMALL, *ERM, *flags, "--out", first)
    assert_labels_photos_as_evaluated(datjax, first, photos)
    printed = datjax("run", "--from", first, "--test-domain", "none", *flags[-2:], "--out", final)
    assert "on 4 × cpu" in printed.err
    photo = Image.new("RGB", (50, 30), (170, 110, 110))
    photo.save(tmp_path / "new.png")
    expected = load(final).predict_proba([photo])[0]

    final.rename(tmp_path / "moved")
    shutil.rmtree(photos), shutil.rmtree(first)
    command = sys.executable, "-m", "datjax", "predict", "moved", "new.png", "--format", "json"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    (entry,) = json.loads(done.stdout)["predictions"]
    assert entry["prediction"] == "red"
    assert list(entry["probabilities"].values()) == pytest.approx(expected, abs=1e-5)
