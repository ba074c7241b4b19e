"""Studies are planned as `run` plans them, and their records are made up."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from datjax.reporting.departures import departures
from datjax.reporting.paper_rows import protocol_notes
from datjax.reporting.published import published
from datjax.reporting.scores import boards
from datjax.study.store.records import Result, StoredStudy
from datjax.support.settings import LogUniform, Range
from tests.plans import plan
from tests.reporting.studies import Builder, dataset, make_method, record, words

ROOT = Path(__file__).parents[2]
SMALL = ["draws 1 (paper: 20)", "trials 1 (paper: 3)"]
JOINT = "order joint (paper: sequential)"


def planned(**table):
    usual = {"preset": "paper", "data": "pacs", "algorithm": "erm", "draws": 1, "trials": 1}
    return plan(usual | table)


def boards_of(spec, statuses=()):
    """Every run has finished, but for the first few, which have `statuses`."""
    status = dict(zip(spec.runs, statuses, strict=False))
    results = [
        Result(run, Path(), status.get(run, "done"), [record(9, [70] * 4) | about])
        for run in spec.runs
        for about in [record(9, [70] * 4, "macro_f1") | {"hparams": spec.values(run)}]
    ]
    return boards(StoredStudy(Path(), spec, results))


def named(spec, statuses=()):
    """Return the departures of the study's one method, apart from the usual two."""
    (board,) = boards_of(spec, statuses)
    (row,) = board.rows
    phrases = departures(board, row, published(board, row)[0])
    return [phrase for phrase in phrases if phrase not in SMALL]


def with_space(spec, space):
    ((name, methods),) = spec.methods.items()
    changed = {label: one.model_copy(update={"space": space}) for label, one in methods.items()}
    return spec.model_copy(update={"methods": {name: changed}})


def with_dataset(spec, **facts):
    datasets = {name: one.model_copy(update=facts) for name, one in spec.datasets.items()}
    return spec.model_copy(update={"datasets": datasets})


@pytest.mark.parametrize(
    "name", ["table1", "table2-3", "table7-9", "table11-12", "table13", "imagenet9", "figure2-4"]
)
def test_each_experiment_departs_only_in_the_order_of_dats_updates(name):
    """With one training domain, as in Tables 11 and 12 and on imagenet9, there is no order."""
    spec = plan(ROOT / f"experiments/{name}.toml", draws=1, trials=1)
    rows = [(board, row) for board in boards_of(spec) for row in board.rows]
    assert rows
    for board, row in rows:
        has_order = row.method.algorithm == "dat" and name not in ("table11-12", "imagenet9")
        expected = [*SMALL, JOINT] if has_order else SMALL
        assert departures(board, row, published(board, row)[0]) == expected


def test_the_papers_own_protocol_does_not_differ():
    spec = planned(data="nico", algorithm="dat", draws=20, trials=3, set={"order": "sequential"})
    (board,) = boards_of(with_dataset(spec, counts=(1640, 1640, 400, 400)))
    assert "The protocol is the same, as far as the records tell." in protocol_notes(board)


def test_a_cut_down_study_names_all_that_was_cut():
    cuts = {"image_size": 64, "batch_size": 8, "eval_limit": 64, "steps": 30}
    spec = with_dataset(planned(algorithm="dat", set=cuts), counts=(70, 70, 70, 70))
    assert sorted(named(spec)) == [
        "batch_size fixed at 8 (paper: log2 [3, 5.5])",
        "eval_limit 64 (paper: none)",
        "examples 280 (paper: 9,991)",
        "image_size 64 (paper: 224)",
        JOINT,
        "steps 30 (paper: 10000)",
    ]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"default": {"lr": 1e-4}}, "lr 0.0001 in draw 0 (preset: 5e-05)"),
        ({"search": {"lr": {"log10": [-6, -4]}}}, "lr log10 [-6, -4] (paper: log10 [-5, -3.5])"),
        ({"search": {"warmup": {"choice": [0, 9]}}}, "warmup choice [0, 9] (paper: 0)"),
        ({"select": "oracle", "algorithm": "irm"}, "rule oracle (paper: training-domain)"),
        ({"metric": "macro-f1"}, "metric macro-f1 (paper: accuracy)"),
        (
            {"test_domain": "sketch"},
            "test domains sketch (paper: art_painting, cartoon, photo, sketch)",
        ),
    ],
)
def test_one_change_is_one_departure(table, expected):
    assert named(planned(**table)) == [expected]


def test_a_grid_is_named_with_its_draws():
    assert named(planned(grid={"lr": [5e-5, 1e-3]})) == [
        "draws 2 (paper: 20)",
        "lr grid [5e-05, 0.001] (paper: log10 [-5, -3.5])",
    ]


def test_counts_are_of_what_has_ended():
    spec = planned(draws=2, trials=2)
    assert named(spec, ["waiting"]) == ["draws 1 to 2 (paper: 20)", "trials 2 (paper: 3)"]
    assert "strategy halving (paper: random)" in named(spec, ["pruned"])
    assert "trials 1 to 2 (paper: 3)" in named(planned(trials=2), ["diverged"])


def test_the_data_are_compared_domain_by_domain():
    assert named(with_dataset(planned(), counts=(2048, 2344, 1670, 3929))) == []
    assert named(with_dataset(planned(), counts=(2049, 2344, 1670, 3928), classes=("a", "b"))) == [
        "examples by domain 2049, 2344, 1670, 3928 (paper: 2048, 2344, 1670, 3929)",
        "classes 2 (paper: 7)",
    ]
    released = with_dataset(planned(data="imagenet9"), counts=(4050, 4050))
    assert "examples 8,100 (paper: 8,370)" in named(released)
    assert "validation domain photo (paper: none)" in named(planned(val_domain="photo"))


@pytest.mark.parametrize("data", ["cmnist", "pacs"])
@pytest.mark.parametrize("algorithm", ["dat", "ada", "dann"])
def test_no_setting_can_change_unnamed(data, algorithm):
    """The settings come from the planner, so one that is added later is tried here too."""
    spec = planned(data=data, algorithm=algorithm)
    space, before = spec.methods[data][algorithm].space, set(named(spec))
    for name, values in space.items():
        for changed in ({"default": 0.123}, {"search": LogUniform(-9, -8)}):
            other = with_space(spec, space | {name: dataclasses.replace(values, **changed)})
            (phrase,) = set(named(other)) - before
            assert phrase.startswith(f"{name} ")


def test_a_setting_that_the_paper_lacks_is_named():
    spec = planned()
    space = spec.methods["pacs"]["erm"].space | {"invented": Range(3)}
    assert named(with_space(spec, space)) == ["invented 3 (paper: no such setting)"]


def test_a_study_that_is_older_than_a_setting_has_its_declared_default():
    spec = planned()
    space = dict(spec.methods["pacs"]["erm"].space)
    del space["warmup"], space["holdout"]
    assert named(with_space(spec, space)) == ["holdout 0.2 (paper: 0.1)"]


def test_an_automatic_precision_is_named_as_it_was_run(datjax, tmp_path):
    spec = planned(set={"precision": "auto"})
    study = Builder(tmp_path, **spec.datasets)
    about = {"hparams": {"precision": "bfloat16"}, "method": spec.methods["pacs"]["erm"]}
    study.fill("erm", [[70] * 4], **about).write()
    assert "precision bfloat16" in words(datjax("report", tmp_path, "--against", "paper").out)


def test_each_departure_is_said_once_with_those_who_make_it():
    settings = {"image_size": 64, "steps": 30, "dat.steps": 10_000}
    (board,) = boards_of(planned(algorithm=["erm", "irm", "mmd", "dat"], set=settings))
    assert protocol_notes(board)[1:] == [
        "The protocol differs: draws 1 (paper: 20); trials 1 (paper: 3); "
        "image_size 64 (paper: 224).",
        "The protocol differs for all but dat: steps 30 (paper: 5000).",
        f"The protocol differs for dat: {JOINT}.",
    ]


def test_a_sweep_of_domainbeds_says_what_is_not_compared(datjax, tmp_path):
    study = Builder(tmp_path, pacs=dataset(planned().datasets["pacs"].domains, benchmark=True))
    study.fill("erm", [[70] * 4], method=make_method(algorithm="erm")).write()
    printed = words(datjax("report", tmp_path, "--against", "paper").out)
    assert "steps 1 (paper: 5000)" in printed and "no setting but steps is compared" in printed


@pytest.mark.slow
def test_jax_is_imported_only_for_the_comparison_and_takes_no_device():
    script = f"""
import sys, datjax
study = datjax.Study({str(ROOT / "results/pacs-frozen.tar.xz")!r})
study.report(select="training-domain,oracle")
assert "jax" not in sys.modules
study.report(against="paper")
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
