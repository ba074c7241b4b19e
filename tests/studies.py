"""Small real studies, and ways to look into them."""

import json
import os
import subprocess
import sys

import numpy as np

from datjax.study.planning.config import Config, parse
from datjax.study.planning.plan import plan_study
from datjax.study.records import read_study

TIMINGS = ("step_time", "mem_gb")
# Every test that can uses these, so that they share their compiled steps.
TINY = ("--steps", 21, "--set", "eval_every=10", "eval_limit=64", "width=16", "batch_size=8")


def plan(file=None, **flags):
    return plan_study(parse(Config, file or {}, "file"), parse(Config, flags, "flags")).spec


def records(folder):
    """By run, without what depends on the clock."""
    return {
        result.run.name: [
            {key: value for key, value in record.items() if key not in TIMINGS}
            for record in result.records
        ]
        for result in read_study(folder).results
    }


def statuses(folder):
    return {result.run.name: result.status for result in read_study(folder).results}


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
