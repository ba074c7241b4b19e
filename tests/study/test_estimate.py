"""An estimate's arithmetic, on made-up timings, and the command from end to end."""

from collections import Counter
from itertools import chain
from pathlib import Path

import pytest

from datjax.study.estimation import estimate
from datjax.study.estimation.pricing import Prices
from datjax.study.estimation.probes import choose_probes, seconds_at
from datjax.study.estimation.schedule import PricedTask, schedule
from datjax.study.estimation.sittings import Sitting, sittings_left
from datjax.study.execution.jobs_for_timing import FeatureTiming
from datjax.study.execution.probing import Compilation, Timing, evaluations, steps_in_whole_calls
from datjax.study.execution.step_sizes import Sizes
from datjax.study.store.records import Result
from datjax.training.frozen import PART
from datjax.training.settings import RunSettings
from tests.plans import jobs_of_call
from tests.reporting.studies import words
from tests.studies import TINY, write_blobs

PROGRAMS = {"start": Compilation(1), "step": Compilation(20), "evaluation": Compilation(3)}
TIMING = Timing(step=0.5, evaluation=4, overhead=2, new_split=7, programs=PROGRAMS)


@pytest.fixture
def sizes(tmp_path):
    """Plans a study of 901 steps a run, which are evaluated ten times."""
    data = write_blobs(tmp_path / "blobs.npz")

    def planned(**asked):
        fixed = {} if "grid" in asked else {"batch_size": 8}
        asked = {"algorithm": "erm", "test_domain": "c", "steps": 901, **fixed, **asked}
        return Sizes(jobs_of_call(**{"data": data, "eval_every": 100, **asked}))

    return planned


def sittings_of(sizes, begun={}):  # noqa: B006
    return list(chain(*sittings_left(sizes, sizes.workspace.spec.runs, begun)))


def priced(sizes, timing):
    """Return the tasks of a whole study, in which every probe has that timing."""
    sittings = sittings_of(sizes)
    probes = choose_probes(sizes, sittings)
    return Prices(sizes, probes, dict.fromkeys(chain(*probes.values()), timing)).tasks(sittings)


# The schedule


def test_workers_take_whole_tasks_and_wait_for_the_last():
    played = schedule([[PricedTask({"steps": 10})] * 5], workers=2)
    assert played.seconds == {"compiling": 0, "steps": 5 * 10 / 2, "waiting": 10 / 2}


def test_a_program_is_compiled_once_and_loaded_by_each_other_worker():
    shared = PricedTask({"steps": 100}, {"step": Compilation(first=30, cached=4)})
    alone = schedule([[shared] * 4], workers=1)
    assert (alone.seconds["compiling"], alone.programs) == (30, 1)
    # A second worker waits for the compiling if it comes at once, and loads it if it comes later.
    assert schedule([[shared] * 4], workers=2).seconds["compiling"] == 30
    late = schedule([[shared] * 2, [PricedTask({"steps": 50}), shared]], workers=2)
    assert late.seconds["compiling"] == (30 + 4) / 2
    assert sum(late.seconds.values()) == 30 + 2 * 100


def test_features_are_shared_in_whole_parts():
    timing = FeatureTiming(warm_up=5, rows=3 * PART, per_row=2)
    assert [timing.seconds(n) for n in (1, 2, 8)] == [5 + 2 * PART * n for n in (3, 2, 1)]


# Sittings


def test_halving_has_the_sittings_of_its_rungs(sizes):
    search = sizes(draws=9, strategy="halving", prefer_default=False)
    spans = Counter((one.start, one.stop) for one in sittings_of(search))
    assert spans == {(0, 101): 9, (101, 301): 3, (301, 901): 1}


def test_halving_finishes_a_preferred_default(sizes):
    sittings = sittings_of(sizes(draws=9, strategy="halving"))
    assert [one.stop for one in sittings if one.run.draw == 0] == [101, 301, 901]


def test_an_interrupted_run_goes_on_and_a_failed_one_starts_again(sizes):
    search = sizes(draws=3)
    paused, failed, new = search.workspace.spec.runs
    begun = {
        run: Result(run, Path(), status, [{"step": 400}])
        for run, status in ((paused, "interrupted"), (failed, "failed"))
    }
    expected = [Sitting(paused, 401, 901), Sitting(failed, 0, 901), Sitting(new, 0, 901)]
    assert sittings_of(search, begun) == expected


@pytest.mark.parametrize(("steps", "interval"), [(1, 1), (20, 1), (21, 10), (25, 10), (5, 100)])
def test_evaluations_are_counted_as_the_engine_makes_them(steps, interval):
    settings, done, count = RunSettings(steps=steps, eval_every=interval), 0, 0
    while done < steps:
        done, count = settings.next_evaluation(done), count + 1
        assert evaluations(done, steps, interval) == count


def test_a_probe_on_an_accelerator_fills_its_calls():
    assert [steps_in_whole_calls(n, call=38, interval=75) for n in (2, 38, 80)] == [39, 39, 151]
    assert steps_in_whole_calls(80, call=1, interval=75) == 81


# Prices


@pytest.mark.parametrize(
    ("timed", "expected"),
    [
        ([(10, 2)], 8),
        ([(10, 3), (30, 5)], 6),  # 2 + size / 10
        ([(10, 5), (30, 3)], 4),  # noise cannot make more work quicker
        ([(10, 1), (30, 7)], 8),  # nor dearer than in proportion
    ],
)
def test_time_is_a_line_through_the_probes(timed, expected):
    assert seconds_at(40, timed) == pytest.approx(expected)


def test_the_probes_lie_around_the_mean_batch_and_price_the_others(sizes):
    grid = sizes(grid={"batch_size": [8, 16, 64, 128]})
    sittings = sittings_of(grid)
    probes = choose_probes(grid, sittings)
    batch = {run: grid.values(run)["batch_size"] for run in probes}
    assert {batch[probe] for probe in chain(*probes.values())} == {64}  # the mean is 54

    sittings = [one for one in sittings if batch[one.run] != 64]
    probes = choose_probes(grid, sittings)
    timings = {p: Timing(step=3 + batch[p] / 8) for p in chain(*probes.values())}
    assert {batch[probe] for probe in timings} == {16, 128}
    prices = Prices(grid, probes, timings)
    assert {batch[run]: prices.step(run) for run in probes} == pytest.approx({8: 4, 16: 5, 128: 19})


@pytest.mark.parametrize(("by_split", "step_programs"), [(False, 1), (True, 3)])
def test_a_study_costs_its_runs_and_each_program_once(sizes, by_split, step_programs):
    programs = PROGRAMS | {"step": Compilation(20, by_split=by_split)}
    tasks = priced(
        sizes(test_domain="each", draws=2), TIMING.model_copy(update={"programs": programs})
    )
    played = schedule([tasks], workers=1)
    assert played.programs == 2 + step_programs
    assert played.seconds == pytest.approx(
        {
            "compiling": 1 + 20 * step_programs + 3,
            "steps": 6 * 901 * 0.5,
            "evaluation": 6 * 10 * 4,
            "saving": 6 * 2,
            "starting": 6 * 7,
            "waiting": 0,
        }
    )


def test_draws_on_one_split_prepare_it_once_and_a_pause_adds_no_evaluation(sizes):
    search = sizes(draws=3, strategy="halving", prefer_default=False)
    seconds = schedule([priced(search, TIMING)], workers=1).seconds
    assert seconds["starting"] == 7 and seconds["saving"] == 4 * 2
    assert seconds["evaluation"] == 4 * (2 * 4 + 10)  # two draws stop after 301 steps


def test_work_between_steps_is_priced_by_its_calls(sizes):
    study = sizes(algorithm="ada")
    (task,) = priced(study, TIMING.model_copy(update={"refresh": 1000}))
    (run,) = study.workspace.spec.runs
    job, _ = study.workspace.job(run)
    refresh, examples = job.program.algorithm.refresh, sum(map(len, job.sampler.rows))
    rounds = {done for done in refresh.after(job.hp) if done <= 901}
    calls = len(rounds) * refresh.batches(job.program.task, job.hp, examples)
    assert calls > 0 and task.seconds["steps"] == pytest.approx(901 * 0.5 + 1000 * calls)


# The command


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "run", "--data", write_blobs(tmp_path / "blobs.npz"), "--algorithm", "erm", *TINY


def test_a_resumed_study_counts_only_what_is_left(datjax, command, tmp_path, monkeypatch):
    timing = Timing(
        step=3600,
        programs=dict.fromkeys(PROGRAMS, Compilation()),
        host_bytes=2e9,
        device_bytes=5e9,
        devices=4,
        device_kind="H100",
    )
    monkeypatch.setattr(estimate, "_timed", lambda _, runs, study: dict.fromkeys(runs, timing))
    assert "Wall time: about 63 h" in words(datjax(*command, "--estimate").out)  # 3 × 21 steps

    datjax(*command, "--test-domain", "a,b")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("runs/blobs/**/*")}
    printed = words(datjax(*command, "--estimate").out)
    assert "3 runs, 1 to do" in printed and "Wall time: about 21 h" in printed
    assert "Device-hours: 84, on 4 × H100." in printed
    assert "Peak memory: 2.0 GB of the host's, and 5.0 GB of a device" in printed
    finished = datjax(*command, "--test-domain", "a,b", "--estimate").out
    assert "2 runs, 0 to do" in finished and "Wall time" not in finished
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("runs/blobs/**/*")}


@pytest.mark.slow
def test_it_times_every_kind_of_method_and_writes_no_study(datjax, command, tmp_path):
    kinds = "--algorithm", "ada", "--baselines", "linear", "--adapt", "none,centre"
    printed = datjax(*command, *kinds, "--draws", 3, "--strategy", "halving", "--estimate").out
    labels = {line.split()[0] for line in printed.splitlines() if line}
    assert {"erm", "ada", "linear"} <= labels and "centre" in printed
    for total in ("Wall time: about", "Device-hours:", "Peak memory:"):
        assert total in words(printed)
    assert [path.name for path in tmp_path.iterdir()] == ["blobs.npz"]


def test_several_hosts_are_refused(datjax, command, monkeypatch):
    monkeypatch.delenv("DATJAX_DEVICES")
    assert "this machine alone" in datjax(*command, "--distributed", "--estimate", status=2).err
