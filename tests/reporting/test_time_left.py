"""`status` shows the age of each run's progress, calls out stalls, and works out the time left."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from datjax.study.store import heartbeat
from datjax.study.store.heartbeat import FILE_NAME, Heartbeat, Pulse, beating, read_heartbeat
from datjax.support.settings import Range
from tests.reporting.studies import Builder, make_method, words
from tests.studies import as_if_running

NOW, STEPS = 1e9, 901
METHOD = make_method(algorithm="erm", space={"steps": Range(STEPS), "eval_every": Range(100)})


class Study:
    """A study whose runs have made-up records and heartbeats, at a fixed time."""

    def __init__(self, folder, datjax, locks):
        self.builder, self.datjax, self.locks, self.strategy = Builder(folder), datjax, locks, {}

    def add(self, status, steps=0, label="erm", method=METHOD, **others):
        """Add a run with records up to `steps`, which is 0, 1, 101, 201, …"""
        scores = [[1, 2, 3]] * -(-steps // 100)
        draw = sum(run.method == label for run in self.builder.runs)
        given = {"status": status, "draw": draw, "method": method, **others}
        return self.builder.folder / self.builder.add(label, (0,), *scores, **given).name

    def running(self, steps_done, silent=0, idle=0, label="erm", **facts):
        folder = self.add("interrupted", label=label)
        self.locks.enter_context(as_if_running(folder))
        times = {"written_at": NOW - silent, "progress_at": NOW - silent - idle}
        beat = Heartbeat(steps_done=steps_done, **times, **facts)
        (folder / FILE_NAME).write_text(beat.model_dump_json())
        return folder

    def status(self):
        folder = self.builder.write(**self.strategy)
        data = json.loads(self.datjax("status", folder, "--format", "json").out)
        return words(self.datjax("status", folder).out), data


@pytest.fixture
def study(tmp_path, datjax, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOW)
    with ExitStack() as locks:
        yield Study(tmp_path, datjax, locks)


def test_workers_share_the_steps_that_are_left(study):
    study.add("done", STEPS, seconds=0.5 * STEPS)
    study.running(300, idle=3, seconds_per_step=0.5)
    study.running(100, seconds_per_step=0.5)
    for status in ("waiting", "waiting", "failed", "diverged"):
        study.add(status)
    printed, data = study.status()
    seconds = 0.5 * (4 * STEPS - 300 - 100) / 2
    assert data["time_left"] == {"seconds": seconds, "workers": 2, "untimed": []}
    assert "Time left: about 13 min with 2 workers." in printed
    assert "draw 1, trial 0: running, 300 of 901 steps done; last progress 3 s ago" in printed
    assert "stalled" not in printed


def test_the_longest_run_bounds_the_time(study):
    study.running(1, seconds_per_step=2)
    study.running(900, seconds_per_step=2)
    assert study.status()[1]["time_left"]["seconds"] == 2 * 900


def test_a_method_that_has_not_been_timed_is_named_and_not_guessed(study):
    study.add("waiting", label="dat")
    study.running(0)
    printed, data = study.status()
    assert data["time_left"]["seconds"] is None and "Time left: not known" in printed

    study.running(891, seconds_per_step=0.1)
    printed, data = study.status()
    assert data["time_left"]["untimed"] == [{"dataset": "toy", "algorithm": "dat"}]
    assert "at least 90 s with 2 workers. Not timed yet, and so not counted: dat." in printed


def test_a_baseline_takes_as_long_as_its_earlier_runs(study):
    trees = {"label": "trees", "method": METHOD.model_copy(update={"derived": "trees"})}
    for status, seconds in (("done", 4), ("done", 8), ("waiting", 0), ("waiting", 0)):
        study.add(status, 1, seconds=seconds, **trees)
    assert "about 12 s for one worker, but no run is making progress" in study.status()[0]


def test_a_finished_study_has_no_time_left(study):
    study.add("done", STEPS)
    printed, data = study.status()
    assert "Time left" not in printed and data["time_left"]["seconds"] == 0


@pytest.mark.parametrize(
    ("others", "steps_left"),
    [
        # Of nine draws, all take 101 steps, three take 301, and one takes all 901.
        ([("waiting", 0)] * 8, 8 * 101 + 3 * 200 + 600),
        ([("interrupted", 101)] * 8, 3 * 200 + 600),
        ([("pruned", 101)] * 6 + [("interrupted", 301)] * 2, 200 + 600),
        ([("pruned", 101)] * 6 + [("pruned", 301), ("interrupted", 501)], 200 + 400),
    ],
)
def test_halving_counts_only_the_draws_that_will_go_on(study, others, steps_left):
    study.strategy = {"strategy": "halving"}
    study.running(101, seconds_per_step=1)
    for status, steps in others:
        study.add(status, steps)
    assert study.status()[1]["time_left"]["seconds"] == pytest.approx(steps_left)


@pytest.mark.parametrize(
    ("facts", "warning"),
    [
        ({"silent": 20, "longest_call": 0.1}, "No progress for 20 s, where a step took 2 ms. Its"),
        ({"silent": 20}, "gives no sign of life"),
        ({"idle": 90, "longest_call": 0.1}, "Its process is alive"),
        ({"idle": 90, "longest_call": 30}, None),  # its calls are slow
        ({"idle": 900}, None),  # it is compiling
        ({"idle": 900, "longest_call": 0.1, "steps_done": STEPS}, None),  # it is saving
    ],
)
def test_a_run_is_stalled_if_it_is_silent_or_far_behind_its_own_pace(study, facts, warning):
    folder = study.running(**{"steps_done": 50, "seconds_per_step": 0.002} | facts)
    printed, data = study.status()
    (activity,) = data["running"]
    assert activity["folder"] == folder.name
    assert activity["seconds_since_progress"] == facts.get("silent", 0) + facts.get("idle", 0)
    assert activity["is_stalled"] == bool(warning) == ("1 stalled" in printed)
    assert data["time_left"]["workers"] == (0 if warning else 1)
    assert (warning or "trial 0: running,") in printed


def test_an_old_or_damaged_heartbeat_is_no_stall(study):
    study.running(101, silent=600, paused=True)  # a worker has only just taken the run up again
    (study.running(0) / FILE_NAME).write_text('{"written_at": ')
    printed, data = study.status()
    assert data["running"] == [] and data["counts"]["running"] == 2 and "stalled" not in printed


def test_status_loads_no_jax(study):
    study.strategy = {"strategy": "halving"}
    study.running(101, seconds_per_step=1)
    command = ["-X", "importtime", "-m", "datjax", "status", study.builder.write(**study.strategy)]
    ended = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert "Time left" in ended.stdout
    assert "jax" not in ended.stderr.split()


def test_the_pace_counts_evaluations_and_leaves_out_compiling_and_suspensions(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOW)
    now = [0.0]
    pulse = Pulse(Heartbeat(written_at=0, progress_at=0, seconds=100), clock=lambda: now[0])
    pulse.start_training(steps_done=0, interval=10)
    # The first step and the first batch of the evaluation compile. A step takes 2 s, and in the
    # last one the process is suspended.
    for seconds, done in [(12, 1), (9, 1), (5, 1), (2, 2), (6, 5), (600, 6)]:
        assert (pulse.heartbeat().longest_call is None) == (done <= 2)
        now[0] += seconds
        pulse.note_call(done)
    now[0] += 1
    assert pulse.heartbeat() == Heartbeat(
        written_at=NOW,
        progress_at=NOW - 1,
        steps_done=6,
        seconds=100 + now[0],
        seconds_per_step=2 + 5 / 10,
        longest_call=6,
    )


@pytest.mark.parametrize("ending", ["done", "stopped.json"])
def test_the_file_is_kept_fresh_and_stays_until_the_run_ends(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(heartbeat, "WRITE_EVERY", 0.01)
    with beating(tmp_path) as pulse:
        assert read_heartbeat(tmp_path).steps_done == 0
        pulse.note_call(7)
        deadline = time.monotonic() + 60
        while read_heartbeat(tmp_path).steps_done != 7:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert read_heartbeat(tmp_path).paused
    with beating(tmp_path):
        assert (read_heartbeat(tmp_path).steps_done, read_heartbeat(tmp_path).paused) == (7, False)
        (tmp_path / ending).touch()
    assert [path.name for path in tmp_path.iterdir()] == [ending]
