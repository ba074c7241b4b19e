"""How many workers a study gets, and what one does when its device is full."""

import re
import time

import pytest

from datjax.study.execution.learners import engine
from datjax.study.execution.worker import Worker
from datjax.study.launch import capacity, on_this_machine
from datjax.support import timing
from tests.plans import jobs_of, plan
from tests.studies import (
    TINY,
    as_if_running,
    records,
    run_results,
    start,
    statuses,
    stored_study,
    write_blobs,
)


@pytest.mark.parametrize(
    ("cores", "gigabytes", "flags", "expected"),
    [
        (8, 64, {}, 8),
        (8, 2, {}, 3),
        (8, 0.1, {}, 1),
        (8, 64, {"steps": 20}, 1),
        (64, 64, {"draws": 1}, 3),
        (8, 8, {"model": "mnist-cnn", "set": {"batch_size": 8192}}, 1),
    ],
)
def test_a_worker_a_core_as_memory_and_work_allow(monkeypatch, cores, gigabytes, flags, expected):
    monkeypatch.setattr(capacity, "cores", lambda: cores)
    monkeypatch.setattr(capacity, "free_memory", lambda: gigabytes * 1e9)
    study = {"data": "tinted-digits", "algorithm": ["erm", "irm", "dat"], "draws": 4, "steps": 5000}
    spec = plan(**study | flags)
    assert capacity.cpu_workers(jobs_of(spec), spec.runs) == expected


def test_workers_share_the_cores_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.setattr(on_this_machine, "cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    found = on_this_machine.on_cores(4)
    assert [(added["PJRT_NPROC"], added["OMP_NUM_THREADS"]) for added in found] == [("2", "3")] * 4


@pytest.fixture
def failed(datjax, tmp_path, monkeypatch):
    """A study whose three runs have each run out of memory in a worker that was alone."""

    def full(*given):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.")

    monkeypatch.setattr(engine, "Training", full)
    data, out = write_blobs(tmp_path / "blobs.npz"), tmp_path / "study"
    datjax(
        "run", "--data", data, "--out", out, "--algorithm", "erm", *TINY, "--trials", 2, status=1
    )
    assert set(statuses(out).values()) == {"failed"}
    return stored_study(out)


def test_a_worker_with_a_full_device_retires_and_another_takes_its_runs(failed, monkeypatch):
    def worker():
        return Worker(failed.folder, jobs_of(failed.spec, devices=1), since=0)

    began = time.time()
    with as_if_running(failed.results[-1].folder):  # another worker is training
        worker().work(failed.spec.runs, wait=False)
    assert sum(r.outcome["time"] > began for r in run_results(failed.folder)) == 2
    monkeypatch.undo()
    worker().work(failed.spec.runs, wait=False)
    assert set(statuses(failed.folder).values()) == {"done"}


def test_each_second_counts_once_for_the_innermost_phase(monkeypatch):
    monkeypatch.setattr(timing.time, "time", iter([1, 3, 7, 15, 31]).__next__)
    with timing.timed(since=0) as seconds, timing.phase("steps"), timing.phase("compiling"):
        pass
    monkeypatch.undo()
    assert timing.summary(seconds) == (
        "Took 31 s: starting 17 s, compiling 4.0 s, steps 10 s, evaluation 0.0 s, saving 0.0 s."
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["random", "halving"])
def test_by_default_workers_give_the_serial_records_and_compile_each_program_once(
    tmp_path, strategy
):
    study = "--data", write_blobs(tmp_path / "blobs.npz"), "--algorithm", "dat", "--draws", 4
    study += "--strategy", strategy, "--steps", 1500, "--cache-dir", tmp_path / "cache"
    study += "--model", "mlp"
    logged = {"JAX_EXPLAIN_CACHE_MISSES": "1", "DATJAX_WORKERS": ""}
    err = start("run", *study, "--out", tmp_path / "workers", **logged).communicate()[1]
    if capacity.cores() > 1:
        assert re.search(r"12 runs to train with \d+ workers", err)
    misses = re.findall(r"COMPILATION CACHE MISS for '(\S+)' with key '(\S+)'", err)
    assert {name for name, _ in misses} == {"jit_start", "jit_advance", "jit_predict"}
    assert len(misses) == len(set(misses))
    assert (
        len(re.findall(r"^Took .*starting .*compiling .*steps .*evaluation .*saving", err, re.M))
        == 1
    )
    start("run", *study, "--out", tmp_path / "serial").communicate()
    assert records(tmp_path / "workers") == records(tmp_path / "serial")
    assert not list(tmp_path.glob("workers/.time*"))
