"""Adapted models, and the rows of a study that the engine does not train."""

import csv
import io
import json
import pickle
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import datjax as package
from datjax.data.splits import _shuffled
from tests.shipping import saved_of
from tests.stored.archives import VISITS
from tests.studies import cells, records, start, statuses, store_ending

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:These inputs lie further")]

SMALL = {"steps": 101, "eval_every": 50, "width": 16, "depth": 1, "lr": 0.02}
COLUMNS = {"label": "y", "domain": "site", "test_domain": "new"}
ROWS = {"algorithm": "erm", "adapt": "none,infomax,centre,prior", "baselines": ["linear", "trees"]}
SIZE = 300


def sites(shuffled=False):
    """Six classes. Each site has an offset, and the new one's is the largest."""
    rng, parts = np.random.default_rng(0), []
    offsets = {"a": [0, 0, 1.4, -1.4, 0, 0], "b": [0] * 6, "c": [0, 0, 0, 0, 1.4, -1.4]}
    for site, offset in (offsets | {"new": [1.8, -1.8, 0, 0, 0, 0]}).items():
        y = rng.permutation(np.arange(SIZE) % 6)
        x = 3 * np.eye(6)[y] + 0.5 * rng.normal(size=(SIZE, 6)) + offset
        y = np.roll(y, 1) if shuffled and site == "new" else y
        frame = pd.DataFrame(x, columns=list("uvwxpq"))
        parts.append(frame.assign(kind=np.resize(["s", "t"], SIZE), y=y, site=site))
    return pd.concat(parts, ignore_index=True)


NEW = sites().query("site == 'new'").reset_index(drop=True)
OUT_ROWS, IN_ROWS = np.split(_shuffled(np.arange(SIZE), 3, 0), [SIZE // 5])


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    sites().to_csv(file := tmp_path_factory.mktemp("sites") / "sites.csv", index=False)
    return file


@pytest.fixture(scope="module")
def study(table):
    return package.run(table, **COLUMNS, **ROWS, **SMALL, out=table.with_name("study"))


@pytest.fixture(scope="module")
def model(study):
    return study.model("erm")


def accuracy(model, rows):
    return 100 * np.mean(model.predict(rows) == rows.y.astype(str))


def by_row(study):
    return study.scores().query("test_domain == 'new'").set_index("algorithm")


def test_an_adapted_model_is_better_and_is_an_ordinary_model(datjax, model, tmp_path):
    adapted = model.adapt(NEW.drop(columns=["y", "site"]))
    assert accuracy(model, NEW) + 5 < accuracy(adapted, NEW) > 95
    changed = np.mean(adapted.predict(NEW) != model.predict(NEW))
    assert model.adaptation is None
    assert adapted.adaptation["rows"] == SIZE
    assert adapted.adaptation["changed"] == pytest.approx(changed)

    adapted.save(file := tmp_path / "adapted.safetensors")
    for again in (package.load(file), pickle.loads(pickle.dumps(adapted)), adapted.adapt(NEW)):
        assert_array_equal(again.logits(NEW), adapted.logits(NEW))
    head, logits = adapted.params["classifier"], adapted.logits(NEW)
    assert_allclose(adapted.features(NEW) @ head["kernel"] + head["bias"], logits, atol=1e-4)
    assert_allclose(adapted.apply(adapted.params, adapted.prepare(NEW)), logits, atol=1e-4)
    categories = saved_of(adapted).adaptation
    assert (categories.gain[6:].tolist(), categories.shift[6:].tolist()) == ([1, 1], [0, 0])

    datjax("export", file, "--out", tmp_path / "m.jaxexport")
    raw = NEW.iloc[:, :7].assign(kind=NEW.kind == "t").to_numpy(np.float32)
    served = jax.export.deserialize(bytearray((tmp_path / "m.jaxexport").read_bytes())).call(raw)
    assert_allclose(served, adapted.predict_proba(NEW), atol=1e-5)
    described = json.loads((tmp_path / "m.jaxexport.json").read_text())
    assert described["model"]["adapted"]["method"] == "infomax"


def test_it_declines_with_a_reason_unless_forced_or_told_the_shares(model):
    two = NEW[NEW.y >= 4]
    with pytest.warns(UserWarning, match="expected shares.*shares=.*unchanged"):
        assert model.adapt(two) is model
    with pytest.warns(UserWarning, match="at least 50 rows"):
        assert model.adapt(NEW[:20]) is model
    assert model.adapt(two, force=True).adaptation["forced"]
    assert accuracy(model.adapt(two, "prior", shares={4: 1, "5": 1}), two) == 100


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"method": "centre"}, "trained on centred domains"),
        ({"method": "infomx"}, "Did you mean 'infomax'"),
        ({"shares": [1, 2]}, "for each of the classes"),
        ({"shares": {"0": -1, "1": 2}}, "0 or more"),
        ({"shares": {"seven": 1}}, "seven"),
        ({"method": NEW.y}, r"model.adapt\(x, labels=y\)"),
        ({"method": "labels"}, "needs some"),
        ({"method": "infomax", "labels": "y"}, "reads no labels"),
        ({"shares": {"0": 0.1, "1": 0.3}}, "how common the classes 2, 3, 4, 5 are"),
        ({"labels": "y", "shares": [1] * 6}, "without labels"),
        ({"sample_weight": np.ones(SIZE)}, "needs labels"),
        ({"labels": [None] * SIZE}, "None of the 300 rows has a label"),
        ({"labels": NEW.y[:30]}, "one value for each of the 300 rows"),
        ({"labels": NEW.y.where(NEW.y > 0) + 1}, "no class '6'"),
    ],
)
def test_mistakes_are_named(model, asked, message):
    with pytest.raises(package.UserError, match=message):
        model.adapt(NEW, **asked)


def test_a_model_of_format_1_needs_the_shares():
    folder = VISITS[1]
    old = package.load(folder / "study/visits_erm_test2_draw0_trial0")
    visits = pd.read_csv(folder / "visits.csv")
    with pytest.warns(UserWarning, match="too old to record its classes"):
        assert old.adapt(visits) is old
    assert old.adapt(visits, shares=[1, 1], force=True).adaptation["shares"] == [0.5, 0.5]


def test_the_commands_give_pythons_model(datjax, study, model, tmp_path):
    NEW.drop(columns="y").to_csv(new := tmp_path / "new.csv", index=False)
    erm, out = (study.folder, new, "--algorithm", "erm"), tmp_path / "model.safetensors"
    assert "Adapted by infomax to 300 rows" in datjax("adapt", *erm, "--out", out).err
    assert package.load(out).adaptation["source"] == "new.csv"
    expected = model.adapt(NEW).predict(NEW).tolist()
    for command in ((out, new), (*erm, "--adapt", "infomax")):
        printed = datjax("predict", *command, "--format", "csv").out
        assert [line["prediction"] for line in csv.DictReader(io.StringIO(printed))] == expected
    told = datjax("adapt", *erm, "--out", out, "--method", "prior", "--shares", "0=1,1=3")
    assert "Adapted by prior" in told.err
    assert package.load(out).adaptation["shares"] == [0.25, 0.75, 0, 0, 0, 0]
    assert "'0,5'" in datjax("adapt", *erm, "--out", out, "--shares", "1=2,0,5=1", status=2).err
    assert "safetensors" in datjax("adapt", *erm, "--out", new, status=2).err
    own = study.folder / "sites_erm_test3_draw0_trial0/model.safetensors"
    assert "place of results" in datjax("adapt", *erm, "--out", own, status=2).err
    assert "need --adapt" in datjax("predict", *erm, "--force", status=2).err


def test_the_command_tells_a_script_that_it_declined(datjax, study, tmp_path):
    NEW[:20].to_csv(few := tmp_path / "few.csv", index=False)
    out = tmp_path / "model.safetensors"
    told = datjax("adapt", study.folder, few, "--algorithm", "erm", "--out", out, status=3)
    assert "Give it more rows" in told.err and "--label COLUMN" in told.err
    assert not told.out and not out.exists()


def test_a_few_labels_adapt_a_model_in_python_and_in_the_shell(datjax, study, model, tmp_path):
    labels = NEW.y.where(NEW.index < 30)
    adapted = model.adapt(NEW, labels=labels)
    assert accuracy(model, NEW[30:]) + 5 < accuracy(adapted, NEW[30:]) > 95
    about = adapted.adaptation
    assert (about["method"], about["rows"], about["labelled"]) == ("labels", SIZE, 30)
    assert about["changed"] == pytest.approx(np.mean(adapted.predict(NEW) != model.predict(NEW)))
    before = -np.log(model.predict_proba(NEW)[np.arange(30), NEW.y[:30]]).mean()
    assert about["loss_after"] < about["loss_before"] == pytest.approx(before, abs=1e-4)
    assert_array_equal(adapted.adapt(NEW, labels=labels).logits(NEW), adapted.logits(NEW))
    assert_array_equal(adapted.adapt(NEW).logits(NEW), model.adapt(NEW).logits(NEW))

    NEW.assign(y=labels).to_csv(partly := tmp_path / "partly.csv", index=False)
    NEW[:30].to_csv(first := tmp_path / "first.csv", index=False)
    NEW[30:].drop(columns="y").to_csv(rest := tmp_path / "rest.csv", index=False)
    erm = "--algorithm", "erm", "--label", "y", "--out", (out := tmp_path / "model.safetensors")
    for inputs in ([partly], [first, "--unlabelled", rest]):
        assert "300 rows, with labels for 30" in datjax("adapt", study.folder, *inputs, *erm).err
        assert_allclose(package.load(out).logits(NEW), adapted.logits(NEW), atol=1e-3)
    assert "no column 'y'" in datjax("adapt", study.folder, rest, *erm, status=2).err
    assert adapted.export(tmp_path / "model.onnx")  # which compares the file with the model


def test_labels_that_were_picked_for_a_rare_class_need_force(model):
    picked = NEW.y.where(NEW.index.isin(NEW.index[NEW.y == 2][:30]))
    with pytest.warns(UserWarning, match="all 30 labelled rows are of the class '2'.*force=True"):
        assert model.adapt(NEW, labels=picked) is model
    with pytest.warns(UserWarning, match="expects little else"):
        assert model.adapt(NEW, labels=picked, force=True).adaptation["forced"]


def test_the_weights_of_labelled_rows_count_in_any_unit(model):
    is_labelled = NEW.index < 30
    rows = NEW.assign(y=NEW.y.where(is_labelled), n=(1 + 9 * (NEW.y == 0)).where(is_labelled))
    weighted = model.adapt(rows, labels="y", sample_weight="n")
    losses = -np.log(model.predict_proba(NEW)[np.arange(30), NEW.y[:30]])
    expected = np.average(losses, weights=rows.n[:30])
    assert weighted.adaptation["loss_before"] == pytest.approx(expected, abs=1e-4)
    scaled = model.adapt(rows, labels="y", sample_weight=1024 * rows.n)
    assert_allclose(scaled.logits(NEW), weighted.logits(NEW), atol=1e-3)
    assert abs(model.adapt(rows, labels="y").logits(NEW) - weighted.logits(NEW)).max() > 0.05


def test_it_says_when_it_reads_only_some_of_the_labels(model, monkeypatch):
    monkeypatch.setattr("datjax.inference.adapting.MOST_ROWS", 30)
    monkeypatch.setattr("datjax.inference.adapting.MOST_ROWS_A_CLASS", 1)
    with pytest.warns(UserWarning, match="read 30 of the 40 labelled rows"):
        assert model.adapt(NEW, labels=NEW.y.where(NEW.index < 40)).adaptation["labelled"] == 30


def test_a_study_scores_the_rows_adapted_to_and_the_others(study, model):
    rows, (seen, others) = by_row(study), (NEW.iloc[IN_ROWS], NEW.iloc[OUT_ROWS])
    adapted = {"erm+infomax", "erm+centre", "erm+prior"}
    assert set(rows.index) == {"erm", "linear", "trees", *adapted}
    assert set(rows.index[rows.adapted]) == adapted
    trained = {"erm+infomax": model, "erm+centre": study.model("erm-centred")}
    for label, before in trained.items():
        after = before.adapt(seen)
        assert rows.loc[label, "mean"] == pytest.approx(accuracy(after, NEW))
        assert rows.loc[label, "mean"] > rows.loc["erm", "mean"] + 5
        assert rows.loc[label, "other_rows"] == pytest.approx(accuracy(after, others))
        assert_allclose(study.model(label).logits(NEW), after.logits(NEW), atol=1e-4)
    assert rows.loc["erm+prior", ["mean", "declined"]].tolist() == [rows.loc["erm", "mean"], 1]


def test_a_study_scores_a_few_labels_on_the_other_rows(study, model, table, tmp_path):
    folder = shutil.copytree(study.folder, tmp_path / "study")
    asked = COLUMNS | SMALL | {"algorithm": "erm", "adapt": "labels", "out": folder}
    trained = folder / "sites_erm_test3_draw0_trial0/done"
    written = trained.stat().st_mtime_ns
    extended = package.run(table, **asked, labelled_rows=12)
    given, others = NEW.iloc[IN_ROWS[:12]], NEW.drop(IN_ROWS[:12])
    order = np.concatenate([IN_ROWS, OUT_ROWS])

    def by_hand(count):
        rows = NEW.iloc[np.concatenate([order[:count], order[12:]])]
        return model.adapt(rows, labels=rows.y.where(rows.index.isin(given.index[:count])))

    row = by_row(extended).loc["erm+labels"]
    assert (row["mean"], row["rows"]) == (pytest.approx(accuracy(by_hand(12), others)), SIZE - 12)
    assert_allclose(extended.model("erm+labels").logits(NEW), by_hand(12).logits(NEW), atol=1e-3)
    expected = [accuracy(one, others) for one in (model, *map(by_hand, (3, 10, 12)))]
    (line,) = extended.plot("labels").axes[0].lines
    assert_allclose(line.get_xydata().T, [[0, 3, 10, 12], expected])
    report = extended.report()
    assert "erm+labels had 12 labels" in report and "though not its labels" not in report
    assert f"{expected[0]:.1f}" in next(row for row in report.splitlines() if "unadapted" in row)

    # Another number of labels is another experiment, but needs no other trained model.
    with pytest.raises(
        package.UserError, match=r"labelled_rows was 12.*\n.*redo=.{1,2}erm\+labels"
    ):
        package.run(table, **asked, labelled_rows=3)
    again = package.run(table, **asked, labelled_rows=3, redo="erm+labels")
    assert by_row(again).loc["erm+labels", "rows"] == SIZE - 3
    assert trained.stat().st_mtime_ns == written


def test_adapted_rows_stand_apart_in_every_form_of_report(study, tmp_path):
    report = " ".join(study.report(baseline="erm").split())
    plain, _, adapted = report.partition("sites, adapted ")
    assert "linear" in plain and "erm+" not in plain
    assert "seen the test domain's inputs" in adapted and "erm+prior declined" in adapted
    assert "sites, adapted, against erm" in adapted and "budgets" not in adapted
    for format in ("markdown", "latex", "html", "csv"):
        assert "erm+infomax" in study.report(format, figures=tmp_path, settings=tmp_path)
    assert (tmp_path / "sites_adapted_domains.png").exists()
    last = study.scores("last").query("test_domain == 'new'").set_index("algorithm")["mean"]
    assert np.isnan(last["erm+infomax"]) and last["linear"] == by_row(study).loc["linear", "mean"]


def test_the_linear_baseline_is_scikit_learns_on_the_same_rows(study, model):
    parts = [part for _, part in sites().groupby("site")][:3]
    kept = (_shuffled(np.arange(SIZE), env, 0)[SIZE // 5 :] for env in range(3))
    known = pd.concat(part.iloc[rows] for part, rows in zip(parts, kept, strict=True))
    fitted = LogisticRegression(max_iter=1000).fit(np.asarray(model.prepare(known)), known.y)
    expected = fitted.score(np.asarray(model.prepare(NEW)), NEW.y)
    assert by_row(study).loc["linear", "mean"] == pytest.approx(100 * expected)
    with pytest.raises(package.UserError, match="linear"):
        study.model("linear")


def test_shuffling_the_test_domains_labels_changes_no_adapted_prediction():
    asked = {"algorithm": ["erm", "auto"], "adapt": ["infomax", "centre"]}
    one, other = (package.run(sites(s), **COLUMNS, **asked, **SMALL) for s in (False, True))
    for label in ("erm+infomax", "erm+centre", "auto+infomax"):
        assert one.model(label).adaptation
        assert_array_equal(one.model(label).logits(NEW), other.model(label).logits(NEW))
        assert by_row(other).loc[label, "mean"] < 30 < 90 < by_row(one).loc[label, "mean"]


def test_trained_runs_are_reused_and_adapted_rows_follow_them(study, table, tmp_path):
    folder = shutil.copytree(study.folder, tmp_path / "study")
    (adapted,) = folder.glob("sites_erm-infomax*")
    trained = folder / "sites_erm_test3_draw0_trial0/done"
    shutil.rmtree(adapted)
    written, asked = trained.stat().st_mtime_ns, COLUMNS | SMALL | {"algorithm": "erm"}
    package.run(table, **asked, adapt="infomax", out=folder)
    assert trained.stat().st_mtime_ns == written
    assert records(folder) == records(study.folder)

    # As if an earlier search had chosen another draw
    outcome = json.loads((adapted / "done").read_text())
    store_ending(adapted / "done", outcome | {"source": ["another", 0]})
    package.run(table, **asked, out=folder)
    assert json.loads((adapted / "done").read_text())["source"] == outcome["source"]

    changed = asked | {"steps": 51, "redo": "erm", "out": folder}
    with pytest.raises(package.UserError, match=r"would have to delete 4 runs.*erm\+infomax"):
        package.run(table, **changed)
    with pytest.raises(package.UserError, match=r"redo=.*erm.*linear"):
        package.run(table, **changed, adapt=ROWS["adapt"], baselines="linear")
    again = package.run(table, **changed, adapt=ROWS["adapt"])
    assert set(by_row(again).index) == set(by_row(study).index)
    assert by_row(again).index.size > 3 and records(folder) != records(study.folder)


def test_studies_that_are_read_as_one_adapt_only_the_model_that_is_shown(study, tmp_path, caplog):
    other = shutil.copytree(study.folder, tmp_path / "other")
    (done,) = other.glob("sites_erm-infomax*/done")
    store_ending(done, json.loads(done.read_text()) | {"source": ["erm_draw7_trial0", 0]})
    both = package.Study(other, study.folder).runs().set_index("algorithm")
    assert both.status["erm+infomax"] == "done" and "Left out" not in caplog.text
    again = shutil.copytree(other, tmp_path / "again")
    assert package.Study(other, again).runs().set_index("algorithm").status["erm+infomax"] != "done"
    assert "Left out erm+infomax" in caplog.text


def test_workers_and_halving_give_the_same_adapted_rows(datjax, table, tmp_path):
    flags = "--data", table, "--label", "y", "--domain", "site", "--algorithm", "erm"
    flags += "--test-domain", "new", "--adapt", "infomax", "--baselines", "linear", "--draws", 3
    flags += "--strategy", "halving", "--set", *(f"{k}={v}" for k, v in SMALL.items() if k != "lr")
    said = datjax("run", *flags, "--out", tmp_path / "here").err
    # Three draws, then one adapted row and one baseline
    assert "5 of 5 runs to train" in said
    assert "Networks to train: 3. Adapted, combined and baseline runs: 2." in said
    workers = start("run", *flags, "--workers", 2, "--out", tmp_path / "there")
    _, err = workers.communicate()
    assert workers.returncode == 0 and "with 2 workers" in err, err
    assert statuses(tmp_path / "there") == statuses(tmp_path / "here")
    here, there = ([c["mean"] for c in cells(datjax, tmp_path / n)] for n in ("here", "there"))
    assert there == pytest.approx(here, abs=1)


def test_auto_adapts_only_where_that_helped_on_training_domains(study, table):
    known = sites().query("site != 'new'")
    x = known.drop(columns=["y", "site"])
    helped = package.fit(x, known.y, known.site, "auto", **SMALL)
    assert set(saved_of(helped).origin["rehearsal"]["gains"]) == {"a", "b", "c"}
    assert helped.adapt(NEW).adaptation
    assert helped.features(NEW).shape == (SIZE, 3 * 16)

    # Domains that are too small for the guard show no gain.
    few = package.fit(x[::6], known.y[::6], known.site[::6], "auto", **SMALL)
    with pytest.warns(UserWarning, match="did not help on the held-out training domains a, b, c"):
        assert few.adapt(NEW) is few
    assert few.adapt(NEW, force=True).adaptation


def test_a_final_model_comes_from_the_row_that_is_named(study):
    final = package.run(from_=study, algorithm="erm+centre", test_domain="none").model()
    assert final.adapt(NEW).adaptation["method"] == "centre"
    plain = package.run(from_=study, test_domain="none").model()
    assert plain.adapt(NEW).adaptation["method"] == "infomax"


def test_a_network_on_images_is_adapted_at_its_last_features():
    frame = sites()
    images = np.uint8((40 * frame.iloc[:, :6] + 90).clip(0, 255)).reshape(-1, 2, 3, 1)
    data, asked = (images, frame.y, frame.site), {"model": "mlp", "augment": "none"} | SMALL
    study = package.run(data, test_domain="new", **ROWS | {"adapt": "infomax"}, **asked)
    before, after, new = study.model("erm"), study.model("erm+infomax"), images[-SIZE:]
    gain, shift = saved_of(after).adaptation[:2]
    assert_allclose(after.features(new), before.features(new) * gain + shift, atol=1e-4)
    score = 100 * np.mean(after.predict(new) == NEW.y)
    assert by_row(study).loc["erm", "mean"] < by_row(study).loc["erm+infomax", "mean"]
    assert by_row(study).loc["erm+infomax", "mean"] == pytest.approx(score)
    with pytest.raises(package.UserError, match="not pixels"):
        package.run(data, algorithm="erm", adapt="centre", **asked)


def test_a_study_refuses_what_it_could_not_adapt(table):
    with pytest.raises(package.UserError, match="needs the trained models"):
        package.run(table, **COLUMNS, adapt="infomax", keep="none")
    with pytest.raises(package.UserError, match="Did you mean 'centre'"):
        package.run(table, **COLUMNS, adapt="center")
    with pytest.raises(package.UserError, match="labelled_rows cannot be searched"):
        package.run(table, **COLUMNS, adapt="labels", grid={"labelled_rows": [10, 30]})
