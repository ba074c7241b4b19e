"""Small real studies, and ways to look into and alter their folders."""

import json
import os
import subprocess
import sys

import numpy as np

from datjax.study.planning.final import best_settings
from datjax.study.planning.rerun import rerun_config
from datjax.study.results.selection import select
from datjax.study.store.records import read_study, run_lock, write_ending, write_records
from datjax.study.store.spec import read_spec, write_spec

TIMINGS = ("step_time", "mem_gb")
# Every test that can uses these, so that they share their compiled steps.
TINY = ("--steps", 21, "--set", "eval_every=10", "eval_limit=64", "width=16", "batch_size=8")


def stored_study(folder):
    return read_study(folder)


def run_results(folder):
    """Return each run's `run`, `folder`, `status`, `records`, `hparams` and `outcome`."""
    return read_study(folder).results


def chosen_runs(folder, rule=None):
    """Return each choice of the rule: its `result`, `record`, `validation` and test `score`."""
    return select(read_study(folder), rule)


def final_choice(folder):
    """Return what `--from` would train again: a result, its score, and how many competed."""
    return best_settings(read_study(folder))


def rerun_file(folder, number=0):
    """Return the table of the study file that repeats the study's run of that number."""
    study = read_study(folder)
    return rerun_config(study, study.results[number])


def stored_spec(folder):
    return read_spec(folder)


def store_spec(folder, spec, **changes):
    write_spec(folder, spec.model_copy(update=changes))


def store_records(run_folder, records):
    write_records(run_folder / "results.jsonl", records)


def store_ending(path, outcome):
    """Write a run's `done` or `stopped.json`, with the checksums of its present records."""
    write_ending(path, outcome)


def as_if_running(run_folder):
    """Return a context in which the run's lock is held, as a worker would hold it."""
    return run_lock(run_folder)


def records(folder):
    """By run, without what depends on the clock."""
    return {
        result.run.name: [
            {key: value for key, value in record.items() if key not in TIMINGS}
            for record in result.records
        ]
        for result in run_results(folder)
    }


def statuses(folder):
    return {result.run.name: result.status for result in run_results(folder)}


def cells(datjax, folder, *flags):
    return json.loads(datjax("report", folder, "--format", "json", *flags).out)["cells"]


def write_blobs(path, shuffle_domain=None, size=60):
    """Three domains of two noisy classes, as arrays."""
    random = np.random.default_rng(0)
    y, domains = random.integers(2, size=3 * size), np.repeat(["a", "b", "c"], size)
    x = (y[:, None] + 1.5 * random.normal(size=(len(y), 4))).astype(np.float32)
    y[domains == shuffle_domain] = random.permutation(y[domains == shuffle_domain])
    np.savez(path, x=x, y=y, domains=domains)
    return path


def start(*arguments, within=(), **environment):
    """`datjax` as a process of its own. `within` starts it."""
    return subprocess.Popen(
        [*within, sys.executable, "-m", "datjax", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
    )
