import json

import pytest

from datjax.study.execution import attempt
from datjax.study.execution.strategies import END, PRUNE, STRATEGIES, by_compiled_step
from datjax.study.store.records import Result
from datjax.support.files import remove_leftovers, replacing
from datjax.support.metrics import record_key
from tests.plans import jobs_of, plan
from tests.studies import TINY, cells, chosen_runs, records, run_results, statuses, write_blobs


def simulate(score, **flags):
    """How many steps each run is given, if `score(run, step)` is its validation score."""
    flags = {"data": "cmnist", "algorithm": "erm", "test_domain": "-90%", "steps": 901} | flags
    spec = plan(strategy="halving", **flags)
    workspace, strategy = jobs_of(spec), STRATEGIES["halving"]
    (bracket,) = strategy.brackets(workspace, spec.runs)
    results = {run: Result(run, None, "waiting", []) for run in bracket}
    while goals := strategy.next_goals(workspace, results):
        for run, goal in goals.items():
            metric = flags.get("metric", "accuracy")
            keys = [record_key(env, side, metric) for env in range(3) for side in ("in", "out")]
            found = [
                {"step": s} | dict.fromkeys(keys, score(run, s)) for s in range(0, goal or 901, 100)
            ]
            status = {END: "done", PRUNE: "pruned"}.get(goal, "interrupted")
            results[run] = Result(
                run, None, status, results[run].records if goal == PRUNE else found
            )
    assert {result.status for result in results.values()} <= {"done", "pruned"}
    return spec, {run: result.records[-1]["step"] for run, result in results.items()}


def test_a_pruned_run_keeps_nothing_of_a_write_that_was_killed(tmp_path):
    with replacing(tmp_path / "results.jsonl") as temporary:
        temporary.touch()
    temporary.write_text("half")
    attempt.prune(Result(None, tmp_path, "interrupted", []))
    assert not list(tmp_path.glob(".*"))
    temporary.write_text("half")
    remove_leftovers(tmp_path, "study.json")
    assert temporary.exists()
    remove_leftovers(tmp_path, "results.jsonl")
    assert not temporary.exists()


def test_a_third_goes_on_at_each_rung():
    _, steps = simulate(lambda run, step: 1 - run.draw / 20, draws=20)
    assert list(steps.values()) == [900] * 3 + [300] * 4 + [100] * 13


@pytest.mark.parametrize(("prefer_default", "of_default"), [(False, 100), (True, 900)])
def test_the_least_losses_go_on_and_so_does_a_preferred_default(prefer_default, of_default):
    asked = {"draws": 20, "metric": "log-loss", "set": {"prefer_default": prefer_default}}
    _, steps = simulate(lambda run, step: 1 - run.draw / 20, **asked)
    assert list(steps.values()) == [of_default] + [100] * 12 + [300] * 4 + [900] * 3


@pytest.mark.parametrize(("rule", "winner"), [("training-domain", 0), ("oracle", 1)])
def test_draws_are_ranked_by_the_studys_rule(rule, winner):
    """Draw 0 has the best checkpoint so far, and draw 1 the best latest one."""
    scores = {(0, 100): 0.9, (1, 300): 0.8}
    _, steps = simulate(lambda run, step: scores.get((run.draw, step), 0.5), draws=3, select=rule)
    assert [run.draw for run in steps if steps[run] == 900] == [winner]


def test_no_draw_is_cut_before_a_penalty_that_starts_within_the_run():
    spec, steps = simulate(lambda run, step: run.draw / 100, algorithm="irm", draws=27)
    starts = {run: spec.values(run)["irm_penalty_anneal_iters"] for run in steps}
    within = [run for run in steps if starts[run] < 901]
    assert any(starts[run] > 300 for run in within)
    assert all(steps[run] >= starts[run] for run in within)
    assert any(steps[run] < 900 for run in steps if run not in within)


def test_pair_runs_go_as_far_as_the_draws_that_they_serve():
    _, steps = simulate(
        lambda run, step: run.draw * (run.kind == "pair"), draws=3, select="leave-one-out"
    )
    assert {(run.draw, last) for run, last in steps.items()} == {(0, 300), (1, 300), (2, 900)}


def test_runs_that_share_a_step_follow_each_other():
    search = {"search": {"batch_size": {"choice": [8, 16]}}, "default": {"batch_size": 8}}
    spec = plan(search, data="cmnist", algorithm=["erm", "dat"], draws=8, trials=2)
    groups = by_compiled_step(jobs_of(spec), spec.runs)
    kinds = [{(r.trial, r.method, spec.values(r)["batch_size"]) for r in group} for group in groups]
    expected = [(t, name, size) for t in (0, 1) for size in (8, 16) for name in ("erm", "dat")]
    assert kinds == [{kind} for kind in expected]
    assert sorted(r.name for group in groups for r in group) == sorted(r.name for r in spec.runs)


@pytest.fixture
def search(datjax, tmp_path):
    data = write_blobs(tmp_path / "blobs.npz")

    def run(name, *flags, strategy="halving", draws=6, status=0):
        study = "--algorithm", "erm", "--test-domain", "c", "--draws", draws, "--strategy", strategy
        return datjax(
            "run",
            "--data",
            data,
            "--out",
            tmp_path / name,
            *study,
            *TINY,
            "prefer_default=false",
            *flags,
            status=status,
        )

    return run


def test_halving_trains_the_start_of_the_full_search_and_is_named(datjax, search, tmp_path):
    printed = " ".join(search("halving").out.split())
    search("full", strategy="random")
    halved, full = records(tmp_path / "halving"), records(tmp_path / "full")
    assert all(found == full[name][: len(found)] for name, found in halved.items())
    early = {
        name: (max((r["env0_out_acc"] + r["env1_out_acc"]) / 2 for r in found[:2]), name)
        for name, found in full.items()
    }
    expected = dict.fromkeys(full, "pruned") | dict.fromkeys(
        sorted(full, key=early.get)[-2:], "done"
    )
    assert statuses(tmp_path / "halving") == expected
    assert "· halving" in printed and "Successive halving stopped 4 of 6 runs" in printed
    assert "nfinished" not in printed
    report = json.loads(datjax("report", tmp_path / "halving", "--format", "json").out)
    assert (report["strategy"], report["unfinished"]) == ("halving", [])
    (chosen,) = chosen_runs(tmp_path / "halving")
    assert [path.parent for path in tmp_path.glob("halving/*/model.safetensors")] == [
        chosen.result.folder
    ]
    assert not list(tmp_path.glob("halving/*/checkpoints"))
    assert not list(tmp_path.glob("halving/*/progress.json"))
    assert all("seconds" in result.outcome for result in run_results(tmp_path / "halving"))
    assert "0 of 6 runs" in search("halving").err
    assert "strategy was halving" in search("halving", strategy="random", status=2).err


@pytest.mark.parametrize("rule", ["training-domain", "leave-one-out"])
def test_a_stopped_search_resumes_to_the_same_records(datjax, search, tmp_path, monkeypatch, rule):
    search("unbroken", "--select", rule, draws=3)
    real_stop = attempt._stop

    def stop_after_one(*given, **outcome):
        real_stop(*given, **outcome)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(attempt, "_stop", stop_after_one)
        search("broken", "--select", rule, draws=3, status=130)
    assert "interrupted" in statuses(tmp_path / "broken").values()
    search("broken", "--select", rule, draws=3)
    assert records(tmp_path / "broken") == records(tmp_path / "unbroken")
    assert cells(datjax, tmp_path / "broken") == cells(datjax, tmp_path / "unbroken")


def test_more_draws_finish_at_least_those_that_a_new_search_would(search, tmp_path):
    search("grown", draws=3)
    search("grown", draws=8)
    search("at once", draws=8)
    grown, at_once = statuses(tmp_path / "grown"), statuses(tmp_path / "at once")
    assert set(grown.values()) == {"done", "pruned"}
    assert {grown[name] for name, status in at_once.items() if status == "done"} == {"done"}


def test_swad_cannot_be_halved(search, tmp_path):
    assert "cannot rank it" in search("swad", "--average", "swad", status=2).err
    assert not (tmp_path / "swad").exists()
