"""A study keeps what it began with, whatever later releases add or change."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import datjax as package
from datjax.study.execution import precision
from datjax.study.planning import keys, spaces
from datjax.study.planning import plan as planning
from datjax.support.settings import hparam, seed_hash
from datjax.training import model_spec
from datjax.training.settings import RunSettings
from tests.plans import jobs_of, plan
from tests.shipping import saved_of
from tests.stored.archives import VISITS
from tests.studies import TINY, records, stored_spec, write_blobs


@pytest.fixture
def run(datjax, tmp_path):
    blobs = write_blobs(tmp_path / "blobs.npz")

    def command(*flags, algorithm="erm", data=blobs, out="study", status=0):
        study = "--data", data, "--test-domain", "c", "--algorithm", algorithm
        return datjax("run", *study, "--out", tmp_path / out, *TINY, *flags, status=status)

    return command


@pytest.fixture
def later_release(tmp_path, monkeypatch):
    """Has the run setting `patience`, which is 5 in new studies, and another rate and range."""

    @dataclasses.dataclass(frozen=True)
    class Later(RunSettings):
        patience: int = hparam(0)

    def install():
        own = "[on.own]\nset.patience = 5\ndefault.lr = 0.02\nsearch.lr = { log10 = [-2, -1] }\n"
        changed = planning.DEFAULTS.read_text("utf-8").replace("[on.own]\n", own)
        (tmp_path / "defaults.toml").write_text(changed, "utf-8")
        monkeypatch.setattr(planning, "DEFAULTS", tmp_path / "defaults.toml")
        for module in (spaces, keys, model_spec):
            monkeypatch.setattr(module, "RunSettings", Later)

    return install


def settings(folder):
    return {name: found[0]["hparams"] for name, found in records(folder).items()}


def test_a_study_keeps_its_defaults_and_ranges_and_lacks_later_settings(
    run, later_release, tmp_path
):
    run("--draws", 2, algorithm="erm,dat", out="at once")
    run()
    later_release()
    assert "keeps what it began with" in run("--draws", 2, algorithm="erm,dat").err
    found = records(tmp_path / "study")
    for lines in found.values():
        assert lines[0]["hparams"].pop("patience", 0) == 0
    assert found == records(tmp_path / "at once")
    run(out="new")
    (new,) = settings(tmp_path / "new").values()
    assert (new["patience"], new["lr"]) == (5, 0.02)


@pytest.mark.slow
def test_a_presets_study_keeps_the_precision_that_it_began_with(run, tmp_path, monkeypatch):
    flags = "--preset", "domainbed", "--draws", 1
    before = planning.DEFAULTS.read_text("utf-8").replace(
        'precision = "float32"\ntf32 = true\n', ""
    )
    (tmp_path / "defaults.toml").write_text(before, "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(planning, "DEFAULTS", tmp_path / "defaults.toml")
        patch.setattr(precision, "fastest_precision", lambda *given, training: "bfloat16")
        run(*flags, "--trials", 1)
    run(*flags, "--trials", 2)
    found = [(one["precision"], one["tf32"]) for one in settings(tmp_path / "study").values()]
    assert found == [("bfloat16", False)] * 2


@pytest.mark.slow
def test_only_what_the_user_changes_is_a_change(run, later_release):
    run("--set", "dropout=0.1")
    later_release()
    assert "0 of 1 runs" in run("--set", "dropout=0.1", "patience=0").err
    assert "patience was 0, and is now 5" in run("--set", "dropout=0.1", "patience=5", status=2).err
    refused = run(status=2).err
    assert "dropout was 0.1, and is now 0.0" in refused and "lr" not in refused.partition("\n")[2]


PLUGIN = """
from datjax.algorithms import HParams, from_penalty, hparam

class Params(HParams):
    {name}: float = hparam(0.25)

Mine = from_penalty(Params, lambda hp, output, y: output.logits.var(), weight="{name}")
"""


@pytest.mark.slow
def test_a_plugin_may_own_a_name_that_runs_gain_later(run, later_release, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN.format(name="patience"))
    mine = f"{tmp_path / 'mine.py'}:Mine"
    run(algorithm=mine)
    later_release()
    run("--trials", 2, algorithm=mine)
    assert {found["patience"] for found in settings(tmp_path / "study").values()} == {0.25}
    assert "patience" not in saved_of(package.load(tmp_path / "study", trial=1)).spec.settings

    (tmp_path / "mine.py").write_text(PLUGIN.format(name="holdout"))
    assert "every run has that one" in run(algorithm=mine, out="other", status=2).err


@pytest.mark.slow
def test_auto_stays_what_it_first_resolved_to(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(precision, "fastest_precision", lambda *given, training: "bfloat16")
        run()
    run("--trials", 2)
    assert stored_spec(tmp_path / "study").auto_precision == {"mlp": "bfloat16"}
    assert [found["precision"] for found in settings(tmp_path / "study").values()] == [
        "bfloat16"
    ] * 2


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ({}, {"precision": "float32", "backbone_precision": "bfloat16"}),
        ({"precision": "float32"}, {"backbone_precision": "float32"}),
        ({"backbone_precision": "float32"}, {"precision": "float32"}),
    ],
)
def test_a_backbone_follows_the_precision_that_the_user_gives(said, expected):
    spec = plan(data="pacs", model="dinov2-small", frozen=True, set=said)
    auto = {"wide mlp": "float32", "dinov2-small (frozen)": "bfloat16"}
    assert precision.settled_precisions(spec.values(spec.runs[0]), auto) == expected


@pytest.mark.slow
def test_a_study_of_format_1_keeps_its_meanings_as_it_grows(datjax, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VISITS[1], tmp_path / "copy"))
    monkeypatch.setattr(precision, "fastest_precision", lambda *given, training: "bfloat16")
    datjax("run", "study.toml", "--out", "study", "--algorithm", "irm")
    spec = stored_spec(Path("study"))
    assert spec.auto_precision == {}
    workspace, added = jobs_of(spec, devices=1), spec.runs[-1]
    assert workspace.job(added)[0].program.task.featurizer.dtype is None
    assert workspace.resolve(added).seed == seed_hash("visits", "IRM", [2], 0, 0)
    assert json.loads(Path("study/study.json").read_text())["methods"]["visits"].keys() == {
        "erm",
        "dat",
        "irm",
    }


def test_a_files_name_changes_no_result(run, tmp_path):
    run()
    run(data=shutil.copy(tmp_path / "blobs.npz", tmp_path / "other.npz"), out="other")
    first, second = (
        [r["loss"] for r in found]
        for name in ("study", "other")
        for found in records(tmp_path / name).values()
    )
    assert first == second


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ({"data": "cmnist"}, "batch_size", {16, 64, 256}),
        ({"data": "pacs"}, "batch_size", {8, 16, 32}),
        ({"data": "cmnist", "algorithm": "dann"}, "mlp_width", {128, 256, 512}),
        (
            {"data": "tinted-digits", "search": {"width": {"uniform": [100, 160]}}},
            "width",
            {110, 128, 130, 150},
        ),
    ],
)
def test_static_settings_are_drawn_from_a_few_values(flags, name, expected):
    spec = plan(**{"algorithm": "erm", "draws": 30} | flags)
    assert {spec.values(run)[name] for run in spec.runs} == expected
    assert len({spec.values(run)["lr"] for run in spec.runs}) == 30


def test_a_preset_keeps_domainbeds_draws():
    spec = plan(data="cmnist", algorithm="erm", preset="domainbed", trials=1)
    assert len({spec.values(run)["batch_size"] for run in spec.runs}) > 12
