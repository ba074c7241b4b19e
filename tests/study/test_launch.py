import contextlib
import signal
import sys

import jax
import pytest

from datjax.study.execution.learners import engine
from datjax.study.launch import on_slurm
from datjax.study.launch.assignment import Assignment, carry_out
from tests.plans import make_machine
from tests.shipping import train
from tests.studies import cells, records, start, statuses, stored_spec, write_blobs
from tests.study.launching import Study, saved, under_way, wait_for
from tests.study.slurm import ask, free_port, running_slurm


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def serial(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serial")
    train(*study.command[1:], "--out", folder)
    return folder


@pytest.fixture
def brake(study, serial):
    study.brake.touch()
    yield study.brake
    study.brake.unlink(missing_ok=True)


@pytest.fixture
def begin(study, tmp_path):
    """Starts the study as a process, which does not outlast the test."""
    with contextlib.ExitStack() as stack:

        def process(*flags, out=tmp_path, **environment):
            started = stack.enter_context(
                start(*study.command, "--out", out, *flags, **environment)
            )
            stack.callback(started.kill)
            return started

        yield process


def ended(process, status=0):
    out, err = process.communicate(timeout=400)
    assert process.returncode == status, err
    return out, err


# Workers on one machine


@pytest.fixture
def assigned(datjax, tmp_path, monkeypatch):
    """A study whose runs have all failed, and a list that notes each later attempt."""
    attempts = []

    def fail(assigned):
        assigned.workspace.run_data(assigned.run)
        attempts.append(assigned.run)
        raise RuntimeError("on purpose")

    monkeypatch.setattr(engine, "LEARNER", engine.LEARNER._replace(learn=fail))
    folder = tmp_path / "study"
    with contextlib.suppress(AssertionError):  # whatever a report of no finished run exits with
        datjax("run", "--data", write_blobs(tmp_path / "blobs.npz"), "--out", folder, status=1)
    assert set(statuses(folder).values()) == {"failed"}
    attempts.clear()
    runs, machine = stored_spec(folder).runs, make_machine(checkpoint_every=float("inf"))
    return Assignment(study=folder, machine=machine, runs=runs, code=(), since=2**40), attempts


def test_a_worker_tries_only_the_failures_of_an_earlier_command_again(assigned):
    assignment, attempts = assigned
    carry_out(assignment.model_copy(update={"since": 0}).model_dump_json())
    assert attempts == []
    carry_out(assignment.model_dump_json())
    assert tuple(attempts) == assignment.runs


def test_a_worker_refuses_other_data(assigned, tmp_path, capsys):
    write_blobs(tmp_path / "blobs.npz", shuffle_domain="b")
    with pytest.raises(SystemExit, match="2"):
        carry_out(assigned[0].model_dump_json())
    assert "not those that the study began with" in capsys.readouterr().err


def test_workers_that_die_are_noticed(datjax, study, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    printed = datjax(*study.command, "--out", tmp_path, "--workers", 2, status=1)
    assert "3 of 3 runs unfinished" in printed.err


@pytest.mark.slow
def test_two_workers_stop_with_their_parent_and_give_the_serial_table(
    datjax, serial, brake, begin, tmp_path
):
    parent = begin("--workers", 2)
    wait_for(lambda: under_way(tmp_path) == 2)
    assert sorted(statuses(tmp_path).values()) == ["running", "running", "waiting"]
    parent.terminate()
    parent.wait()
    assert sorted(statuses(tmp_path).values()) == ["interrupted", "interrupted", "waiting"]
    assert saved(tmp_path) == 2
    assert "Traceback" not in ended(parent, 128 + signal.SIGTERM)[1]

    brake.unlink()
    ended(begin("--workers", 2))
    assert records(tmp_path) == records(serial)
    assert cells(datjax, tmp_path) == cells(datjax, serial)


@pytest.mark.slow
def test_workers_save_and_leave_when_their_parent_is_killed(brake, begin, tmp_path):
    parent = begin("--workers", 2)
    wait_for(lambda: under_way(tmp_path) == 2)
    parent.kill()
    ended(parent, -signal.SIGKILL)  # reads its output until the workers have closed it too
    assert sorted(statuses(tmp_path).values()) == ["interrupted", "interrupted", "waiting"]
    assert saved(tmp_path) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--launcher", "slrum"], "Did you mean 'slurm'"),
        (["--slurm", "time=5"], "needs --launcher slurm"),
        (["--launcher", "slurm", "--slurm", "time=5\nreboot"], "takes an option of sbatch"),
        (["--launcher", "slurm", "--slurm", "nodes=2"], "sets Slurm's nodes itself"),
        (["--launcher", "slurm", "--out", "50%j"], "Slurm misreads"),
        (["--launcher", "slurm"], "Slurm's commands on PATH"),
        (["--distributed", "--workers", 2], "Leave out"),
        (["--coordinator", "127.0.0.1"], "HOST:PORT"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(datjax, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("DATJAX_DEVICES")
    monkeypatch.setattr(jax.distributed, "initialize", None)
    assert message in datjax("run", *flags, status=2).err
    assert not any(tmp_path.iterdir())


# Slurm


@pytest.fixture(scope="module")
def slurm():
    with running_slurm():
        yield


def test_options_are_sbatchs_own(tmp_path, monkeypatch):
    monkeypatch.setattr(on_slurm.shutil, "which", lambda name: name)
    words = ["--cpus-per-task=4", "gres=gpu:a100:1", "exclusive", "comment=a=b c"]
    expected = {"cpus_per_task": "4", "gres": "gpu:a100:1", "exclusive": True, "comment": "a=b c"}
    assert on_slurm.read_options(words, tmp_path) == expected


@pytest.mark.slow
def test_slurm_requeues_a_job_and_gives_the_serial_table(
    datjax, slurm, serial, brake, begin, tmp_path
):
    folder = tmp_path / "with space"
    flags = "--launcher", "slurm", "--workers", 2, "--slurm", "time=0:20:00"
    parent = begin(*flags, "--slurm", "partition=main", out=folder)
    wait_for(lambda: under_way(folder) == 2 or parent.poll() is not None)
    jobs = dict(map(str.split, ask("squeue", "--noheader", "--format=%i %l").splitlines()))
    assert list(jobs.values()) == ["20:00", "20:00"]
    warned = min(jobs)
    ask("scancel", "--signal=USR2", warned)  # as Slurm does shortly before the time limit
    wait_for(lambda: "Restarts=1" in ask("scontrol", "show", "job", warned))
    assert saved(folder) == 1

    brake.unlink()
    ended(parent)
    assert (folder / "slurm" / f"{warned}_0_log.out").read_text().count("Starting with") == 2
    assert records(folder) == records(serial)
    assert cells(datjax, folder) == cells(datjax, serial)
    assert not list(folder.rglob("*.pkl"))


@pytest.mark.slow
def test_stopping_the_command_saves_and_cancels_its_jobs(slurm, brake, begin, tmp_path):
    parent = begin("--launcher", "slurm", "--workers", 1)
    wait_for(lambda: under_way(tmp_path) == 1 or parent.poll() is not None)
    parent.terminate()
    ended(parent, 128 + signal.SIGTERM)
    assert ask("squeue", "--noheader") == ""
    assert saved(tmp_path) == 1


@pytest.mark.slow
def test_slurms_refusal_is_passed_on(datjax, slurm, study, tmp_path):
    flags = "--out", tmp_path, "--launcher", "slurm", "--slurm", "partition=missing"
    assert "invalid partition" in datjax(*study.command, *flags, status=2).err


# Several hosts


@pytest.mark.slow
def test_two_processes_stop_together_resume_and_equal_one(serial, brake, begin, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"

    def both():
        address = f"127.0.0.1:{free_port()}"
        flags = "--test-domain", "a,b", "--coordinator", address, "--processes", 2
        environment = {
            "DATJAX_DEVICES": "",
            "DATJAX_CACHE_DIR": str(tmp_path / "cache"),
            "JAX_NUM_CPU_DEVICES": "2",
        }
        # Each has a folder of its own, as hosts without a shared disk do.
        outs = enumerate((first, second))
        return [begin(*flags, "--rank", rank, out=out, **environment) for rank, out in outs]

    leader, follower = both()
    wait_for(lambda: under_way(first) == 1 or leader.poll() is not None)
    follower.terminate()
    assert "4 × cpu" in ended(leader, 128 + signal.SIGTERM)[1]
    ended(follower, 128 + signal.SIGTERM)
    assert saved(first) == 1

    brake.unlink()
    leader, follower = both()
    assert "Held" in ended(leader)[0]
    assert "blobs" not in "".join(ended(follower))
    assert not second.exists() and not (tmp_path / "cache/compiled").exists()
    found, expected = records(first), records(serial)
    assert len(found) == 2
    for name, lines in found.items():
        for line, alone in zip(lines, expected[name], strict=True):
            numbers = {key: value for key, value in alone.items() if isinstance(value, float)}
            assert {key: line[key] for key in numbers} == pytest.approx(numbers, rel=1e-4)
