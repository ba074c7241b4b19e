import functools
import threading

import pytest

from datjax.study.execution import ahead, worker
from datjax.study.execution.jobs import JobBuilder
from datjax.study.execution.machine import Machine
from datjax.training import compiled
from tests.studies import plan, records, write_blobs


def test_runs_that_share_a_step_follow_each_other():
    search = {"search": {"batch_size": {"choice": [8, 16]}}, "default": {"batch_size": 8}}
    spec = plan(search, data="cmnist", algorithm=["erm", "dat"], draws=8, trials=2)
    groups = ahead.by_compiled_step(JobBuilder(spec, {}, Machine(devices=1)), spec.runs)
    kinds = [
        {(run.trial, run.method, spec.values(run)["batch_size"]) for run in group}
        for group in groups
    ]
    expected = [(t, name, size) for t in (0, 1) for size in (8, 16) for name in ("erm", "dat")]
    assert kinds == [{kind} for kind in expected]
    assert sorted(run.name for group in groups for run in group) == sorted(
        run.name for run in spec.runs
    )


@pytest.fixture
def search(datjax, tmp_path, monkeypatch):
    """Runs a search over batch sizes, and returns who compiled which step."""
    data, file = write_blobs(tmp_path / "blobs.npz"), tmp_path / "search.toml"
    file.write_text("grid.batch_size = [2, 3]\ngrid.lr = [0.01, 0.02]")
    real_compile, real_train, compilations = compiled._compile, worker._train, []
    began = threading.Event()

    def noting(program, resident, interval, steps_per_call, hp, *rest):
        in_background = threading.current_thread() is not threading.main_thread()
        compilations.append((hp.batch_size, in_background))
        if in_background:
            began.set()
        return real_compile(program, resident, interval, steps_per_call, hp, *rest)

    def lasting(study, builder, run):
        """A run as short as these could end before the thread has had its turn."""
        seconds = real_train(study, builder, run)
        assert not builder.machine.steps_per_call or began.wait(60)
        return seconds

    monkeypatch.setattr(compiled, "_compile", noting)
    monkeypatch.setattr(worker, "_train", lasting)

    def run(name, *flags):
        monkeypatch.setattr(compiled, "_slot", functools.cache(compiled._slot.__wrapped__))
        compilations.clear()
        flags += "--steps", 3, "--set", "depth=0", "eval_every=2", "precision=bfloat16"
        datjax("run", file, "--data", data, "--algorithm", "erm", "--out", tmp_path / name, *flags)
        return sorted(compilations)

    return run


def test_each_step_is_compiled_once_and_all_but_the_first_ahead(search, tmp_path):
    assert search("accelerator", "--steps-per-call", 2) == [(2, False), (3, True)]
    assert search("cpu") == [(2, False), (3, False)]
    assert len(records(tmp_path / "cpu")) == 12
    assert records(tmp_path / "accelerator") == records(tmp_path / "cpu")
