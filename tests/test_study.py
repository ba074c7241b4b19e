"""`datjax.run` and `Study`: Python underneath the commands."""

import ast
import functools
import gc
import inspect
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer

import datjax as package
from datjax import Study, UserError, run
from datjax.algorithms import HParams, from_penalty, hparam
from datjax.api.request import KEYWORDS
from datjax.cli import app
from datjax.cli.run import _once
from datjax.support.messages import called_from, flags_to_keywords
from tests.studies import TINY, as_if_running, cells, records, store_spec, stored_spec

SMALL = {
    "steps": 21,
    "eval_every": 10,
    "eval_limit": 64,
    "width": 16,
    "batch_size": 8,
    "devices": 1,
}
COLUMNS = {"label": "ill", "domain": "site"}


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    y = random.integers(2, size=180)
    x = (y[:, None] + 1.5 * random.normal(size=(180, 4))).round(3)
    sites = np.repeat(["a", "<b>", "c"], 60)
    return pd.DataFrame(x, columns=list("pqrs")).assign(ill=y, site=sites)


@pytest.fixture(scope="module")
def study(frame):
    return run(frame, **COLUMNS, **SMALL, draws=2, trials=2)


@pytest.fixture
def small(frame):
    return lambda data=frame, **more: run(data, **COLUMNS | SMALL | {"test_domain": "c"} | more)


def test_python_and_the_shell_give_the_same_records(datjax, study, frame, tmp_path):
    frame.to_csv(tmp_path / "data.csv", index=False)
    flags = "--label", "ill", "--domain", "site", "--draws", 2, "--trials", 2, *TINY
    printed = datjax("run", "--data", tmp_path / "data.csv", "--out", tmp_path / "shell", *flags)
    assert records(tmp_path / "shell") == records(study.folder)
    assert study.report() == f"{study!r}\n"
    with called_from("shell"):  # whose notes name flags
        assert printed.out == Study(tmp_path / "shell").report()
        *scores, _ = study.report().partition("data, training time")  # the clock differs
    assert printed.out.startswith("".join(scores))


def test_every_flag_is_a_keyword():
    flags = {one.name for one in typer.main.get_command(app).commands["run"].params}
    assert flags - KEYWORDS == {"words"}


def test_scores_are_the_cells_of_the_report(datjax, study):
    for rule in (None, "oracle"):
        expected = pd.DataFrame(cells(datjax, study.folder, *(["--select", rule] if rule else [])))
        with called_from("shell"):  # whose warnings name flags
            found = study.scores(rule)
        assert list(found.columns) == list(expected.columns)
        pd.testing.assert_frame_equal(
            found.drop(columns="by_trial"), expected.drop(columns="by_trial")
        )
    assert "compare with metric='auroc'" in study.scores().warnings[0][-1]


def test_the_frames_agree_with_each_other(study):
    runs, evaluations = study.runs(), study.records()
    assert (len(runs), len(evaluations)) == (2 * 3 * 2 * 2, 24 * 3)
    assert runs.query("algorithm == 'erm'").eps.isna().all() and runs.lr.nunique() == 3
    chosen = runs[runs.chosen]
    means = study.scores().set_index(["algorithm", "test_domain"])["mean"]
    for place, found in chosen.groupby(["algorithm", "test_domain"]):
        assert found.test.mean() == pytest.approx(means[place])
    for _, row in chosen[["folder", "step", "test"]].merge(evaluations).iterrows():
        assert row.test == pytest.approx(100 * row[f"{row.test_domain}_in_acc"])


def test_a_model_has_the_callers_labels_and_the_reported_score(study, frame):
    model = study.model("dat", "c", trial=1)
    assert model.classes.tolist() == [0, 1]
    last = study.runs().query("chosen and algorithm == 'dat' and test_domain == 'c' and trial == 1")
    (at,) = model.history.set_index("step").loc[last.step].to_dict("records")
    held_out = frame[frame.site == "c"]
    right = (model.predict(held_out) == held_out.ill).sum()
    assert right == pytest.approx(60 * at["c_in_acc"])
    with pytest.raises(UserError, match=r"algorithm='erm' \| 'dat'\n(.*\n)+  trial=0 \| 1"):
        study.model()


def test_a_notebook_shows_the_table_and_the_figures(study):
    html = study._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html and "<html" not in html
    assert f"{study.scores()['mean'][0]:.1f}" in html
    figure = study.plot()
    assert [axes.get_title() for axes in figure.axes] == ["<b>", "a", "c", "average"]
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert "eps" in {axes.get_xlabel() for axes in study.plot("settings", algorithm="dat").axes}
    with pytest.raises(UserError, match=r"algorithm='erm' \| 'dat'"):
        study.plot("settings")


def test_without_out_no_data_are_written_and_nothing_stays(small, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    study = small(algorithm="erm")
    written = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    of_a_run = {"results.jsonl", "done", "model.safetensors", "predictions.safetensors"}
    assert written == {".lock", "study.json", *of_a_run}
    model = study.model()
    del study
    gc.collect()
    assert not list(tmp_path.iterdir()) and len(model.history) == 3


def test_a_dry_run_lists_the_runs_and_writes_nothing(small, tmp_path, capsys):
    planned = small(draws=3, out=tmp_path / "study", dry_run=True).runs()
    assert planned.status.tolist() == ["waiting"] * 6 and planned.lr.nunique() == 3
    assert "With keep='best'" in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_a_study_file_and_arrays_are_data_too(frame, tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text('data = "tinted-digits"\nalgorithm = "irm"\ngrid.lr = [0.1, 0.2]')
    assert run(file, dry_run=True).runs().lr.tolist() == [0.1, 0.2]
    arrays = frame[list("pqrs")].to_numpy(), frame.ill, frame.site
    planned = run(arrays, file=file, test_domain=np.array(["a"]), dry_run=True).runs()
    assert (
        planned[["dataset", "algorithm", "test_domain"]].values.tolist()
        == [["data", "irm", "a"]] * 2
    )


class Params(HParams):
    weight: float = hparam(1.0)


def spread(scale):
    return from_penalty(Params, lambda hp, output, y: scale * output.logits.var(), name="spread")


@pytest.mark.slow
def test_a_final_model_follows_from_a_study_of_objects_in_memory(small):
    final = run(from_=small(algorithm=spread(1)), test_domain="none", devices=1)
    assert final.runs()[["algorithm", "train_domains"]].values.tolist() == [
        ["spread", "<b> + a + c"]
    ]
    assert final.scores().empty and final.model().classes.tolist() == [0, 1]


@pytest.mark.slow
def test_redo_trains_one_method_again_and_keeps_the_others(small, tmp_path):
    small(algorithm=["erm", spread(1)], trials=2, out=tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*_erm_*/*")}
    edited, small = spread(1000), functools.partial(small, trials=2)
    with pytest.raises(UserError, match=r"pass redo=\['spread'\]"):
        small(algorithm=["erm", edited], out=tmp_path)
    with pytest.raises(UserError, match="holdout=0"):
        small(algorithm=edited, redo=edited, holdout=0, out=tmp_path)
    (tmp_path / "data_spread_test2_draw0_trial1" / "done").unlink()
    with (
        as_if_running(tmp_path / "data_spread_test2_draw0_trial1"),
        pytest.raises(UserError, match="Stop it"),
    ):
        small(algorithm=edited, redo="spread", out=tmp_path)
    assert Study(tmp_path).runs().status.tolist() == ["done"] * 3 + ["interrupted"]

    again = small(algorithm=["erm", edited], redo=edited, out=tmp_path)
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert len(list(tmp_path.glob("*_spread_*"))) == 2
    fresh = small(algorithm=edited)
    assert records(again.folder).items() >= records(fresh.folder).items()


def test_redo_in_a_shell_is_left_out_of_the_command_that_resumes(datjax, frame, tmp_path):
    frame.to_csv(tmp_path / "t.csv", index=False)
    command = "run", "--data", tmp_path / "t.csv", "--label", "ill", "--domain", "site"
    command += "--test-domain", "c", "--out", tmp_path / "study", *TINY
    datjax(*command)
    assert "pass --redo dat." in datjax(*command, "dat.eps=2", status=2).err
    assert "2 runs, 1 to do" in datjax(*command, "dat.eps=2", "--redo", "DAT", "--dry-run").out
    assert "1 of 2 runs" in datjax(*command, "dat.eps=2", "--redo", "dat").err
    assert list(_once(["run", "--redo", "a", "--redo=b", "-x"])) == ["run", "-x"]


@pytest.mark.slow
def test_studies_of_the_same_data_are_reported_together(datjax, small, frame, tmp_path):
    frame.to_csv(tmp_path / "t.csv", index=False)
    first = small(out=tmp_path / "first")
    second = small(
        tmp_path / "t.csv", seed=1, eps=2, algorithm=["erm", "dat", "irm"], out=tmp_path / "second"
    )
    found = Study(first.folder, second.folder).scores().query("test_domain == 'c'")
    alone = [
        one.scores().query("test_domain == 'c'").set_index("algorithm").by_trial
        for one in (first, second)
    ]
    assert dict(zip(found.algorithm, found.by_trial, strict=True)) == {
        "erm": alone[0]["erm"] | alone[1]["erm"],
        "dat (first)": alone[0]["dat"],
        "dat (second)": alone[1]["dat"],
        "irm": alone[1]["irm"],
    }
    assert "dat (second)" in datjax("report", first.folder, second.folder, "--baseline", "erm").out
    copy = shutil.copytree(first.folder, tmp_path / "copy")
    assert json.loads(Study(first.folder, copy).report("json")) == json.loads(first.report("json"))

    def change_copy(**changes):
        spec = stored_spec(first.folder)
        datasets = {name: one.model_copy(update=changes) for name, one in spec.datasets.items()}
        store_spec(copy, spec, datasets=datasets)

    change_copy(options={"keep_copies": True})
    assert {"erm (first)", "erm (copy)"} <= set(Study(first.folder, copy).scores().algorithm)
    change_copy(fine_fingerprint="of other digits")
    assert "differ in the content of" in datjax("report", first.folder, copy, status=2).err

    other = small(frame.assign(p=-frame.p), algorithm="erm")
    assert "differ in the content" in datjax("report", first.folder, other.folder, status=2).err
    assert "not of the same data" in datjax("report", second.folder, other.folder, status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"label": None},
            "with label=COLUMN, and the site or source of each row, with domain=COLUMN",
        ),
        ({"holdout": 0}, "Pass select='last'."),
        ({"ignore": "--label"}, "no column '--label' to ignore=…"),
        ({"workers": 0}, "workers=…: Input should be greater than or equal to 1"),
        ({"workers": 2}, "Leave out workers=… and launcher=…"),
        ({"draws": "many"}, "In the arguments: draws"),
        ({"stpes": 5}, "Did you mean 'steps'?"),
        ({"frozen": True}, "frozen=True needs a pretrained model"),
        ({"redo": "irm"}, "Choose from: erm, dat"),
    ],
)
def test_errors_name_arguments(small, arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        small(**arguments)


def test_warnings_name_arguments_in_python_and_flags_in_a_shell(
    datjax, small, frame, tmp_path, capsys
):
    frame.assign(id=range(180)).to_csv(tmp_path / "t.csv", index=False)
    flags = "--label", "ill", "--domain", "site", "--test-domain", "c", "--algorithm", "erm", *TINY
    printed = datjax("run", "--data", tmp_path / "t.csv", "--out", tmp_path / "study", *flags)
    assert "If it is a quantity, pass it to --numeric." in printed.err
    small(tmp_path / "t.csv", algorithm="erm", out=tmp_path / "study")
    assert "If it is a quantity, pass it to numeric=…." in capsys.readouterr().err


def test_each_flag_that_a_message_names_is_an_argument_in_python():
    arguments = set(KEYWORDS)
    for method in (Study.report, Study.explain, package.Model.adapt, package.Model.importance):
        arguments |= set(inspect.signature(method).parameters)
    for file in Path(package.__file__).parent.rglob("*.py"):
        if file.parent.name == "cli" or file.name in ("on_slurm.py", "messages.py"):
            continue
        nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        for text in (
            n.value for n in nodes if isinstance(n, ast.Constant) and type(n.value) is str
        ):
            with called_from("python"):
                named = set(re.findall(r"(\w+)=", flags_to_keywords(text))) - set(
                    re.findall(r"(\w+)=", text)
                )
            assert named <= arguments, (file.name, text)
