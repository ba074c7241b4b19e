"""Makes each study twice: to its end in whole/, and up to a Ctrl-C in stopped/."""

import contextlib
import runpy
import signal
import sys

import pandas as pd

import datjax

TABLE = "--data visits.csv --label outcome --domain site --test-domain c"
SETTINGS = "--steps 21 --set width=4 depth=1 eval_every=10 batch_size=8 lr=0.03"
COMMANDS = {
    "plugin": f"run {TABLE} --algorithm erm,plugin.py:Spread {SETTINGS}",
    "search": "run search.toml --draws 3",
}
# The run within which each study is stopped.
STOPS = {"plugin": "_spread", "search": "_draw1_", "fit": "_dat_"}


def make(name, folder):
    if name in COMMANDS:
        sys.argv = ["datjax", *COMMANDS[name].split(), "--out", f"{folder}/{name}"]
        with contextlib.suppress(SystemExit):
            runpy.run_module("datjax", run_name="__main__")
    else:
        fit(f"{folder}/{name}")


def fit(out):
    visits = pd.read_csv("visits.csv")
    settings = {"steps": 21, "width": 4, "depth": 1, "eval_every": 10, "batch_size": 8, "lr": 0.03}
    return datjax.fit(visits[["age", "pain"]], visits.outcome, visits.site, out=out, **settings)


def press_ctrl_c(event, arguments):
    """As the run's first record is written, so that no clock decides where it stops."""
    if event == "os.rename" and (path := str(arguments[1])).endswith("results.jsonl"):
        for name, run in list(STOPS.items()):
            if f"stopped/{name}/" in path and run in path.lower():
                del STOPS[name]
                signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    sys.addaudithook(press_ctrl_c)
    for name in list(STOPS):
        make(name, "whole")
        with contextlib.suppress(KeyboardInterrupt):
            make(name, "stopped")
