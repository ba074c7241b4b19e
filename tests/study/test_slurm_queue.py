"""Waiting for jobs and cancelling them, with scripts in place of Slurm's commands."""

import time
from types import SimpleNamespace

import pytest

from datjax.study.launch import on_slurm
from datjax.study.launch.assignment import Assignment
from datjax.study.store.spec import Run
from tests.plans import make_machine

RUNS = tuple(Run(dataset="d", method="erm", test_envs=(0,), draw=n, trial=0) for n in range(2))
# The job is 77 on the cluster far, for as long as the file `queued` exists.
SCRIPTS = {
    "srun": "",
    "sbatch": 'echo "Submitted batch job 77 on cluster far"',
    "scancel": 'echo "$*" >> cancelled; : > leaving',
    "squeue": """
        if [ -e down ]; then echo "Unable to contact slurm controller" >&2; exit 1; fi
        case "$*" in
          *--clusters=far*) echo "CLUSTER: far"; echo 771; if [ -e queued ]; then echo 77; fi ;;
          *--clusters=*) echo "CLUSTER: near"; echo 77 ;;
        esac""",
}


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Calls `pause` with the seconds so far, wherever the launcher would sleep."""
    for name, script in SCRIPTS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "queued").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def launching(pause, clusters="far", workers=2):
        pauses = []

        def sleep(_):
            pauses.append(100)
            assert len(pauses) < 100, "it waits for ever"
            pause(sum(pauses))

        clock = SimpleNamespace(sleep=sleep, monotonic=lambda: sum(pauses))
        monkeypatch.setattr(on_slurm, "time", clock)
        machine = make_machine(workers=workers)
        assignment = Assignment(
            study=tmp_path, machine=machine, runs=RUNS, code=(), since=time.time()
        )
        on_slurm.launch(assignment, {"clusters": clusters})
        return sum(pauses)

    return launching


def instructions(study):
    return len(list(study.glob("slurm/77*.pkl")))


@pytest.mark.parametrize(("clusters", "workers"), [("far", 1), ("near,far", 2), ("all", 2)])
def test_the_job_is_awaited_on_the_cluster_that_took_it(launch, tmp_path, clusters, workers):
    def pause(seconds):
        assert instructions(tmp_path) == workers
        if seconds == 300:
            (tmp_path / "queued").unlink()

    assert launch(pause, clusters, workers) == 300
    assert instructions(tmp_path) == 0


def test_ctrl_c_cancels_there_and_not_the_same_number_elsewhere(launch, tmp_path):
    def pause(seconds):
        if not (tmp_path / "leaving").exists():
            raise KeyboardInterrupt
        (tmp_path / "queued").unlink()

    with pytest.raises(KeyboardInterrupt):
        launch(pause, "near,far")
    assert (tmp_path / "cancelled").read_text().splitlines() == [
        "--clusters=far --quiet --state=RUNNING --signal=INT 77",
        "--clusters=far --quiet 77",
    ]
    assert instructions(tmp_path) == 0


def test_without_a_cluster_none_is_named(launch, tmp_path):
    (tmp_path / "sbatch").write_text('#!/bin/sh\necho "Submitted batch job 77"')
    (tmp_path / "squeue").write_text('#!/bin/sh\necho "$*" > asked')
    assert launch(None) == 0
    assert "--clusters" not in (tmp_path / "asked").read_text()


def test_outages_that_pass_are_sat_out(launch, tmp_path):
    def pause(seconds):
        (tmp_path / "down").touch()
        if seconds % 800 == 0:
            (tmp_path / "down").unlink()
        if seconds == 2400:
            (tmp_path / "queued").unlink()

    assert launch(pause) == 2400


def test_a_lasting_error_is_reported_and_leaves_the_jobs_their_files(launch, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(on_slurm.log, "warning", lambda text, *a: warnings.append(text % a))
    (tmp_path / "down").touch()
    with pytest.raises(ChildProcessError, match=r"Unable to contact slurm.*datjax status"):
        launch(lambda _: None)
    assert ["Unable to contact slurm" in warning for warning in warnings] == [True]
    assert instructions(tmp_path) == 2
    assert not (tmp_path / "cancelled").exists()
