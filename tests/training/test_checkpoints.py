import logging
import subprocess
import sys
import threading

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from datjax.training import checkpoints
from datjax.training.checkpoints import Snapshot
from datjax.training.flatten import from_arrays, to_arrays
from datjax.training.loop import Hooks, Training
from datjax.training.placement import Placement
from tests.studies import write_blobs
from tests.training.jobs import job, stop_at, train, untimed

each_writer = pytest.mark.parametrize("save", [checkpoints.save, checkpoints.save_pause])


def numbered(number):
    return Snapshot({"a/b": np.random.default_rng(number).random(500)}, {"number": number})


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@each_writer
def test_a_checkpoint_holds_whatever_an_algorithm_may_keep(tmp_path, save):
    state = {
        "keys": jax.random.split(jax.random.key(3)),
        "mean": jax.numpy.ones(2, "bfloat16"),
        "empty": np.zeros((0, 3), np.int16),
        "list": [np.bool_(True), np.int32(7)],
        "layer": np.ones(1),
        "layer/bias": np.full(2, np.nan),
    }
    save(tmp_path, Snapshot(to_arrays(state), {"loss": 0.1 + 0.2}))
    arrays, facts = checkpoints.restore(tmp_path)
    chex.assert_trees_all_equal(arrays, to_arrays(state), strict=True)
    assert (from_arrays(arrays, state)["keys"] == state["keys"]).all()
    assert facts == {"loss": 0.1 + 0.2}


def test_folders_and_files_share_their_numbers_and_the_newest_two_stay(tmp_path):
    writers = checkpoints.save, checkpoints.save_pause, checkpoints.save_pause, checkpoints.save
    for number, save in enumerate(writers, start=1):
        save(tmp_path, numbered(number))
        assert checkpoints.restore(tmp_path).facts == {"number": number}
    assert names(tmp_path) == ["3", "4"]
    with ocp.CheckpointManager(tmp_path) as manager:
        stored = manager.restore(manager.latest_step())
    np.testing.assert_array_equal(stored["arrays"]["a"]["b"], numbered(4).arrays["a/b"])


@each_writer
@pytest.mark.parametrize("damage", ["emptied", "flipped"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, save, damage):
    checkpoints.save_pause(tmp_path, numbered(1))
    save(tmp_path, numbered(2))
    newest = tmp_path / "2"
    for file in newest.glob("arrays/**/d/*") if newest.is_dir() else [newest]:
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(b"" if damage == "emptied" else content)
    assert checkpoints.restore(tmp_path).facts == {"number": 1}


def test_orbax_leaves_the_callers_logging_unconfigured(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    checkpoints.save(tmp_path, numbered(1))
    assert logging.root.handlers == []


KILLED_IN_A_SAVE = """
import os, sys
from pathlib import Path
import numpy as np
import orbax.checkpoint as ocp
from datjax.training import checkpoints

ocp.CompositeCheckpointHandler.finalize = lambda *_: os._exit(9)
checkpoints.save(Path(sys.argv[1]), checkpoints.Snapshot({"a": np.ones(3)}, {}))
"""


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_last_whole_checkpoints(tmp_path):
    for number in (1, 2):
        checkpoints.save(tmp_path, numbered(number))
    assert subprocess.run([sys.executable, "-c", KILLED_IN_A_SAVE, tmp_path]).returncode == 9
    assert names(tmp_path) == ["1", "2", "3.orbax-checkpoint-tmp"]
    assert checkpoints.restore(tmp_path).facts == {"number": 2}
    checkpoints.save_pause(tmp_path, numbered(3))
    assert names(tmp_path) == ["2", "3"]


def test_orbax_alone_opens_the_weights_the_optimisers_state_and_the_deltas(tmp_path):
    training = train(job(), checkpoints=tmp_path)
    training.save()
    with ocp.CheckpointManager(tmp_path) as manager:
        stored = manager.restore(manager.latest_step())["arrays"]["carry"]["state"]
    state = jax.device_get(training.carry.state)
    chex.assert_trees_all_equal(stored["params"], state.params)
    chex.assert_trees_all_equal(stored["opt_state"]["mu"], state.opt_state.mu)
    np.testing.assert_array_equal(stored["extra"], state.extra)


@pytest.fixture
def accelerated_job(monkeypatch):
    """A job whose steps are compiled for the CPU, and which saves as on an accelerator."""
    made = job()
    train(made)
    monkeypatch.setattr(Placement, "accelerated", True)
    return made


def test_a_background_save_holds_the_state_of_its_moment(tmp_path, monkeypatch, accelerated_job):
    """The save is held back until the run has donated its state and made new records."""
    went_on, threads = threading.Event(), []

    def save(folder, snapshot):
        threads.append(threading.current_thread())
        assert went_on.wait(60)
        checkpoints.save_pause(folder, snapshot)

    def on_step(done):
        if done == 1:
            training._saved_at = -np.inf  # so that one checkpoint falls due
        if done == 9:
            went_on.set()

    monkeypatch.setattr(checkpoints, "save", save)
    training = Training(
        accelerated_job, Hooks(on_step=on_step, checkpoints=tmp_path, checkpoint_every=1e6)
    )
    training.run()
    assert len(threads) == 1 and threads != [threading.main_thread()]
    assert checkpoints.restore(tmp_path).facts["progress"]["records"] == []
    steps = []
    resumed = train(accelerated_job, on_step=steps.append, checkpoints=tmp_path)
    assert steps == [5, 9]
    assert untimed(resumed) == untimed(training)


def test_a_signal_waits_for_the_background_save_and_then_for_its_own(tmp_path, accelerated_job):
    with pytest.raises(KeyboardInterrupt):
        train(accelerated_job, on_step=stop_at(5), checkpoints=tmp_path, checkpoint_every=0)
    assert all(name.isdecimal() for name in names(tmp_path))
    assert checkpoints.restore(tmp_path).facts["progress"]["done"] == 5


def test_a_background_save_that_fails_stops_the_run(tmp_path, accelerated_job):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        train(accelerated_job, checkpoints=tmp_path / "file", checkpoint_every=0)


SHORT_STUDY = """
import sys
import datjax

study = datjax.run(
    sys.argv[1], out=sys.argv[2], algorithm="erm", test_domain="a", steps=40, draws=4,
    strategy="halving", workers=1, set={"width": 8, "batch_size": 4, "eval_every": 5},
)
print(sorted(set(study.runs()["status"])), "orbax" in sys.modules)
"""


@pytest.mark.slow
def test_a_short_study_does_not_import_orbax_even_to_pause(tmp_path):
    arguments = write_blobs(tmp_path / "blobs.npz"), tmp_path / "study"
    ran = subprocess.run([sys.executable, "-c", SHORT_STUDY, *arguments], capture_output=True)
    assert ran.stdout.decode().strip() == "['done', 'pruned'] False", ran.stderr.decode()
