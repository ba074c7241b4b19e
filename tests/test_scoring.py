"""`score` and `calibrate`, in Python and as commands."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy.special import softmax
from sklearn import metrics

from datjax import Model, Study, UserError, load
from datjax.inference.saved import SavedModel
from datjax.training.loop import Training
from tests.shipping import COLUMNS, SMALL, patients, read_csv, saved_of, train, untrained
from tests.sources import load_data
from tests.stored.archives import VISITS
from tests.test_rule_fitting import best_temperature

FRAME = patients(300).assign(y=lambda f: np.where(f.y == "=1+1", 1 + (f.age > 55), 0))
FLAGS = (*COLUMNS, "--negative", 0, "--algorithm", "erm", *SMALL)
SICK = FRAME.y > 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A study, its final model, and its model without site c, which has left the study."""
    folder = tmp_path_factory.mktemp("scoring")
    FRAME.to_csv(folder / "patients.csv", index=False)
    train("--data", folder / "patients.csv", *FLAGS, "--out", folder / "study")
    train("--from", folder / "study", "--test-domain", "none", "--out", folder / "final")
    load(folder / "study", test_domain="c").save(folder / "c.safetensors")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return load(folder / "c.safetensors")


@pytest.fixture
def score(datjax, folder, tmp_path):
    def command(frame, *flags, status=0):
        frame.to_csv(tmp_path / "new.csv", index=False)
        return datjax(
            "score", folder / "c.safetensors", tmp_path / "new.csv", *flags, status=status
        )

    return command


def test_scores_by_domain_are_scikit_learns(model):
    found = model.score(FRAME, FRAME.y, FRAME.site).set_index("domain")
    assert found.rows.to_dict() == {"a": 100, "b": 100, "c": 100, "average": 300}
    assert list(found.trained_on) == [True, True, False, True]
    for site, rows in FRAME.groupby("site"):
        y, shares = rows.y > 0, model.predict_proba(rows)
        expected = {
            "accuracy": 100 * metrics.accuracy_score(y, shares.argmax(1)),
            "auroc": 100 * metrics.roc_auc_score(y, shares[:, 1]),
            "log-loss": metrics.log_loss(y, shares),
            "brier": metrics.brier_score_loss(y, shares[:, 1]),
            "confidence": 100 * shares.max(1).mean(),
        }
        assert dict(found.loc[site, list(expected)]) == pytest.approx(expected, rel=1e-5)
    assert found.auroc["average"] == pytest.approx(found.auroc[:3].mean())
    pd.testing.assert_frame_equal(model.score(FRAME, "y", "site").set_index("domain"), found)


def test_one_class_and_no_domains(model):
    rows = FRAME[~SICK][:20]
    (found,) = model.score(rows, ["0"] * 20).to_dict("records")
    assert found["domain"] == "all" and np.isnan(found["auroc"])
    assert found["accuracy"] == pytest.approx(100 * np.mean(model.predict(rows) == "0"))
    with pytest.warns(UserWarning, match="No label in y is '0', so every row counts as 'not 0'"):
        model.score(rows, ["no"] * 20)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((FRAME, FRAME.y[:5]), "one value for each of the 300 rows"),
        ((FRAME, FRAME.y.where(FRAME.index != 7)), r"y\[7\] is missing"),
        ((FRAME, "y", "clinic"), "no column 'clinic' for domains"),
        ((FRAME[:0], []), "no rows"),
    ],
)
def test_mistakes_in_python(model, given, message):
    with pytest.raises(UserError, match=message):
        model.score(*given)


def test_the_command_finds_the_columns_of_training(score, model, tmp_path):
    found = json.loads(score(FRAME, "--format", "json", "--plot", tmp_path / "plot.png").out)
    expected = model.score(FRAME, "y", "site")
    pd.testing.assert_frame_equal(pd.DataFrame(found["scores"]), expected)
    shares = model.predict_proba(FRAME)
    assert found["confusion"] == metrics.confusion_matrix(SICK, shares.argmax(1)).tolist()
    for one in found["reliability"]:
        inside = (one["from"] < 100 * shares.max(1)) & (100 * shares.max(1) <= one["to"])
        right = 100 * np.mean((shares.argmax(1) == SICK)[inside])
        assert (one["rows"], one["accuracy"]) == (inside.sum(), pytest.approx(right))
    assert sum(one["rows"] for one in found["reliability"]) == 300
    assert Image.open(tmp_path / "plot.png").format == "PNG"
    printed = score(FRAME).out
    assert f"{expected.accuracy[2]:.1f}" in printed and "The model trained on 'a', 'b'" in printed


def test_weights_count_in_the_bins_of_confidence(score, model):
    frame = FRAME.assign(w=np.where(SICK, 5, 1))
    found = json.loads(score(frame, "--format", "json", "--sample-weight", "w").out)
    shares = model.predict_proba(FRAME)
    for one in found["reliability"]:
        inside = (one["from"] < 100 * shares.max(1)) & (100 * shares.max(1) <= one["to"])
        right = np.average((shares.argmax(1) == SICK)[inside], weights=frame.w[inside])
        assert (one["rows"], one["accuracy"]) == (inside.sum(), pytest.approx(100 * right))


def test_other_columns_and_rows_without_a_label(score, model):
    frame = FRAME.assign(y=np.where(SICK, "ill", "well"), site="=1+1")[:50]
    frame = frame.rename(columns={"y": "state", "site": "clinic"})
    frame.loc[0, "state"] = ""
    flags = "--label", "state", "--negative", "well", "--format", "csv"
    printed = score(frame, *flags)
    assert "no column 'site', so it is one domain" in printed.err and "Dropped" in printed.err
    (row,) = read_csv(score(frame, *flags, "--domain", "clinic").out)
    assert (row["domain"], row["rows"]) == ("'=1+1", "49")
    assert float(row["brier"]) == pytest.approx(model.score(FRAME[1:50], "y").brier[0])


@pytest.mark.parametrize(
    ("frame", "flags", "message"),
    [
        (FRAME.drop(columns="y"), (), "has no column 'y' of labels, as in training. Name it with"),
        (FRAME.drop(columns="age"), (), "no column 'age' that the model needs"),
        (FRAME, ("--domain", "clinic"), "no column 'clinic' for --domain"),
        (FRAME.assign(y=""), (), "No row of"),
        (FRAME, ("--plot", "plot.txt"), "suffix of --plot"),
    ],
)
def test_mistakes_in_the_shell(score, frame, flags, message):
    assert message in score(frame, *flags, status=2).err


def test_a_model_of_format_1_knows_its_columns_only_in_its_study(datjax, tmp_path):
    old = VISITS[1]
    (file,) = old.glob("study/*erm_test2*/model.safetensors")
    (table,) = old.glob("**/visits.csv")
    assert len(read_csv(datjax("score", file, table, "--format", "csv").out)) == 4
    alone = shutil.copy(file, tmp_path)
    assert "Name it with --label COLUMN" in datjax("score", alone, table, status=2).err
    with pytest.raises(UserError, match="no domain but the model's own"):
        load(file).calibrate(old / "study")
    saved = saved_of(load(file))
    final = dataclasses.replace(saved, origin=saved.origin | {"test_domains": []})
    with pytest.raises(UserError, match="did not record their confidence"):
        Model(final).calibrate(old / "study")


def test_images_as_folders_manifests_and_arrays(datjax, tmp_path):
    model = Model(untrained("mlp", width=4))
    model.save(path := tmp_path / "m.safetensors")
    x = np.random.default_rng(0).integers(256, size=(8, 16, 16, 3), dtype=np.uint8)
    y, sites = np.resize(["owl", "cat", "cat"], 8), np.repeat(["a", "z"], 4)
    files = [f"photos/{sites[i]}/{y[i]}/{i}.png" for i in range(8)]
    for file, image in zip(files, x, strict=True):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / file)
    pd.DataFrame({"file": files, "kind": y, "site": sites}).to_csv(tmp_path / "list.csv")
    np.savez(tmp_path / "all.npz", x=x, y=y, domains=sites)
    (tmp_path / "photos/a/cat/0.png").write_text("no image")

    def losses_of(name, *flags):
        printed = datjax("score", path, tmp_path / name, "--format", "csv", *flags).out
        return {row["domain"]: float(row["log-loss"]) for row in read_csv(printed)}

    each = -np.log(model.predict_proba(x)[np.arange(8), np.where(y == "owl", 2, 0)])
    expected = pytest.approx({"a": each[:4].mean(), "z": each[4:].mean(), "average": each.mean()})
    assert losses_of("photos", "--skip-corrupt") == expected
    assert losses_of("list.csv", "--label", "kind", "--domain", "site") == expected
    assert losses_of("all.npz") == expected
    assert losses_of("photos/z") == {"all": pytest.approx(each[4:].mean())}
    (tmp_path / "photos/z/owl").rename(tmp_path / "photos/z/fox")
    refusal = datjax("score", path, tmp_path / "photos", status=2).err
    assert "no class 'fox'" in refusal and "Its classes are: 'cat', '$dog$', 'owl'" in refusal


def test_a_model_that_reads_its_batch_sees_one_domain_at_a_time():
    model = Model(untrained("mlp", "mtl", size=8, width=4))
    x = np.random.default_rng(0).integers(128, size=(8, 8, 8, 3), dtype=np.uint8)
    x[4:] += 127
    together = model.score(x, ["cat"] * 8, np.repeat(["p", "q"], 4))
    assert together["log-loss"][0] == pytest.approx(model.score(x[:4], ["cat"] * 4)["log-loss"][0])


@pytest.mark.slow
def test_a_final_model_takes_the_temperature_of_the_held_out_runs(datjax, folder, tmp_path):
    data = load_data(folder / "patients.csv", label="y", domain="site", negative=("0",))
    held_out = []
    for site, rows in FRAME.groupby("site"):
        held_out.append((rows.y > 0, load(folder / "study", test_domain=site).logits(rows)))
    datjax("calibrate", folder / "final", folder / "study", "--out", tmp_path / "m.safetensors")
    final, found = load(folder / "final"), load(tmp_path / "m.safetensors")
    assert final.temperature == 1 != found.temperature
    assert found.temperature == pytest.approx(best_temperature(*held_out), rel=0.01)
    assert found.calibrate(Study(folder / "study")).temperature == found.temperature
    # A model's own test domain has no part.
    without_c = load(folder / "c.safetensors").calibrate(folder / "study")
    assert without_c.temperature == pytest.approx(best_temperature(*held_out[:2]), rel=0.01)

    expected = final.logits(FRAME) / found.temperature
    assert_allclose(found.logits(FRAME), expected, rtol=1e-5)
    assert_allclose(found.apply(found.params, found.prepare(FRAME)), expected, atol=1e-5)
    assert_allclose(found.predict_proba(FRAME), softmax(expected, axis=1), atol=1e-6)
    datjax("export", tmp_path / "m.safetensors", "--out", tmp_path / "m.jaxexport")
    artefact = jax.export.deserialize(bytearray((tmp_path / "m.jaxexport").read_bytes()))
    assert_allclose(artefact.call(data.x), softmax(expected, axis=1), atol=1e-5)


def test_labelled_rows_of_a_new_domain_give_a_temperature(datjax, folder, model, tmp_path):
    rows, out = FRAME[FRAME.site == "c"], tmp_path / "m.safetensors"
    rows.to_csv(tmp_path / "c.csv")
    datjax("calibrate", folder / "c.safetensors", tmp_path / "c.csv", "--out", out)
    expected = pytest.approx(best_temperature((rows.y > 0, model.logits(rows))), rel=0.01)
    assert load(out).temperature == expected
    assert load(out).calibrate(rows, rows.y).temperature == expected
    for domains in ("site", None):
        with pytest.raises(UserError, match="The model trained on 'a', 'b'"):
            model.calibrate(FRAME, "y", domains)
    assert [model.score(frame, "y").trained_on[0] for frame in (FRAME, rows)] == [True, False]
    # Rows of weight 0 are left out, and the others count as that many rows of their domain.
    weights = np.arange(len(rows)) % 3
    repeated = rows.loc[rows.index.repeat(weights)]
    weighted = model.calibrate(rows, "y", threshold=0.4, sample_weight=weights)
    flagged = weighted.predict(repeated) == weighted.positive
    truth = np.where(repeated.y > 0, "not 0", "0") == weighted.positive
    assert weighted.calibration.sensitivity[0] == pytest.approx(100 * flagged[truth].mean())
    with pytest.raises(UserError, match="a study, or examples with their labels"):
        model.calibrate(rows)


def test_a_temperature_divides_the_bias_of_a_prior_too(model):
    rows = FRAME[FRAME.site == "c"]
    adapted = model.adapt(rows, "prior", shares=[4, 1])
    found = adapted.calibrate(rows, rows.y)
    assert abs(found.temperature - 1) > 0.05 and abs(saved_of(adapted).adaptation.bias).max() > 0.1
    assert_allclose(found.logits(rows), adapted.logits(rows) / found.temperature, atol=1e-5)


def test_only_runs_like_the_model_give_it_a_temperature(folder, model):
    saved = saved_of(model)

    def changed(origin=saved.origin, **fields):
        return Model(SavedModel(saved.spec.model_copy(update=fields), saved.arrays, origin))

    def with_roles(**roles):
        return Model(dataclasses.replace(saved, roles=saved.roles | roles))

    form = saved.spec.preprocessing
    fewer = form.model_copy(update={"columns": form.columns[1:]})
    for other, message in [
        (with_roles(label="relapse"), "the model has 'relapse' as its label"),
        (with_roles(negative=["0", "1"]), "the model has '1' as negative"),
        (changed(preprocessing=fewer), "the study has 'weight' among its inputs"),
        (changed(settings=saved.spec.settings | {"steps": 99}), "has steps 20, not 99"),
        (changed(saved.origin | {"method": "coral"}), "the algorithm erm, not coral"),
        (changed(classes=("x", "y")), "other classes"),
    ]:
        with pytest.raises(UserError, match=message):
            other.calibrate(folder / "study")
    with pytest.raises(UserError, match="no finished run that held a domain out"):
        model.calibrate(folder / "final")


def test_a_resumed_run_records_the_same_losses(folder, tmp_path, monkeypatch):
    run = Training.run

    def as_after_a_checkpoint(self, until):
        run(self, until)
        self._best_logits = None

    monkeypatch.setattr(Training, "run", as_after_a_checkpoint)
    train("--data", folder / "patients.csv", *FLAGS, "--test-domain", "c", "--out", tmp_path)
    again, first = (next(study.glob("*test2*/done")) for study in (tmp_path, folder / "study"))
    again, first = (
        json.loads(done.read_text())["losses_by_temperature"] for done in (again, first)
    )
    assert again == first and list(first) == ["c"]
