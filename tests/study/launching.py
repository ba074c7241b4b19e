"""One small study, to be run in every way there is, and a way to catch it in mid-run."""

import time

from tests.studies import write_blobs

# The host callback lets a test hold a run back for as long as a file exists.
PLUGIN = """
import os, time
import jax
from datjax.algorithms import ALGORITHMS

def linger(step):
    if step > 10 and os.path.exists({brake!r}):
        time.sleep(0.5)

def step(task, hp, state, batch, draws):
    jax.debug.callback(linger, state.step)
    return ALGORITHMS["dat"].step(task, hp, state, batch, draws)

Held = ALGORITHMS["dat"]._replace(step=step)
"""


class Study:
    def __init__(self, folder):
        self.brake = folder / "brake"
        (folder / "held.py").write_text(PLUGIN.format(brake=str(self.brake)))
        self.data = write_blobs(folder / "blobs.npz")
        self.command = (
            *("run", "--data", self.data, "--algorithm", f"{folder / 'held.py'}:Held"),
            *("--steps", 301, "--steps-per-call", 2),
            *("--set", "eval_every=100", "width=16", "batch_size=8"),
        )


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def under_way(folder):
    """How many runs have had their first evaluation."""
    return len(list(folder.glob("*/results.jsonl")))


def saved(folder):
    return len(list(folder.glob("*/checkpoints/1")))
