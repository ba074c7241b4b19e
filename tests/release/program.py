"""A user's program, written for the first release. It prints a line of JSON for each result."""

import json
import runpy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import datjax
from datjax import identities, objectives
from datjax.data.options import DataOptions
from datjax.data.sources import find_source
from datjax.errors import UserError
from datjax.perturbations import ascend, ascent_step, init_deltas, project

SMALL = {"steps": 21, "eval_every": 10, "batch_size": 8, "lr": 0.03, "run_seed": 5}


def show(name, value):
    print(json.dumps({name: np.ravel(value).tolist()}))


def command(line):
    sys.argv = ["datjax", *line.split()]
    try:
        runpy.run_module("datjax", run_name="__main__")
    except SystemExit as stopped:
        return stopped.code


def pure_core():
    rng = np.random.default_rng(0)
    x, y = jnp.array(rng.normal(size=(2, 6, 3))), jnp.array(rng.integers(2, size=(2, 6)))
    weights = rng.normal(size=(3, 2))

    def f(rows):
        return jnp.tanh(rows @ weights)

    @jax.jit
    def results(x):
        start = init_deltas(jax.random.key(0), (2, 3), eps=0.5)
        deltas = ascend(lambda d: objectives.dat_loss(f, x, y, d), start, eps=0.5, alpha=0.1)
        return {
            "deltas": deltas,
            "step": ascent_step(start, deltas, eps=0.2, alpha=0.1, norm="linf"),
            "projected": project(deltas, 0.1),
            "risks": objectives.risks(f(x), y),
            "erm": objectives.erm_loss(f, x, y),
            "irm": objectives.irm_loss(f, x, y, 10.0),
            "at": objectives.at_loss(f, x, y, eps=0.3, alpha=0.1, steps=2),
            "uat": objectives.uat_loss(f, x, y, deltas[0]),
            "dat": objectives.dat_loss(f, x, y, deltas),
            "irm penalty": objectives.irm_penalty(f(x), y, reduce=False),
            "dat penalty": objectives.dat_penalty(f, x, y, norm="linf"),
        }

    for name, value in results(x).items():
        show(name, value)
    found = identities.check(f, x, y)
    show("residuals", [found.printed.irm, found.printed.dat, found.remainder])
    show("cause", found.cause)


def models():
    visits = pd.read_csv("visits.csv")
    x = visits[["age", "pain"]]
    model = datjax.fit(x, visits.outcome, visits.site, "plugin.py:Shares", width=4, **SMALL)
    model.save("table.safetensors")
    again = datjax.load("table.safetensors")
    show("classes", again.classes)
    show("table", again.predict_proba(x[:4]))
    show("predictions", again.predict(x[:4]))
    try:
        datjax.fit(x, visits.outcome, visits.site, "no-such-algorithm")
    except UserError as error:
        show("refused", isinstance(error, datjax.UserError))


def benchmark():
    data = find_source("tinted-digits").load(DataOptions(), 0)
    show("digits", [len(data.rows(0)), int(data.x.sum()), int(data.y.sum())])
    flags = "--algorithm plugin.py:Spread --model plugin.py:Pooled --steps 11 --out digits"
    flags += " --select last"  # the release would choose step 0 here, which a new study may not
    settings = "--set spread.weight=3 batch_size=8 eval_every=10 eval_limit=64"
    show("run", command(f"run --data tinted-digits {flags} {settings}"))
    show("images", datjax.load("digits", trust=True).predict_proba(data.x[:4]))
    show("report", command("report digits --format json --out report.json"))
    show("mistake", command("run --data no-such-data"))


if __name__ == "__main__":
    pure_core()
    models()
    benchmark()
