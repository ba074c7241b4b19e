"""Processor time and peak memory of training and using a model, at two sizes of a table.

python benchmarks/scale.py TABLE --label y --domain site --test-domain A [--text review]

TABLE is a CSV file, which may be a manifest with absolute paths. Further flags go to `datjax run`.
The rows are repeated ten times, with as many steps. The model is then used on all the rows, as if
they came from a new domain. Each size begins with empty caches.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

STEPS = 400


def measured(arguments: list[str], folder: Path) -> str:
    """Run a command of datjax's, and return its seconds and megabytes."""
    command = [sys.executable, "-m", "datjax", *arguments]
    environment = os.environ | {"DATJAX_CACHE_DIR": str(folder / "cache")}
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The command {arguments[0]} failed.")
    return f"{used.ru_utime + used.ru_stime:.0f} s, {used.ru_maxrss / 1000:,.0f} MB"


def commands(given: argparse.Namespace, flags: list[str]) -> Iterator[list[str]]:
    roles = "--label", given.label, "--domain", given.domain
    training = f"--algorithm erm --steps {STEPS} --workers 1 --out study"
    yield ["run", "--data", "rows.csv", *roles, *training.split(), *flags]
    if given.only_train:
        return
    yield ["predict", "study", "new.csv", "--format", "csv"]
    yield ["score", "study", "new.csv"]
    yield ["calibrate", "study", "new.csv", "--coverage", "0.9", "--out", "sets.safetensors"]
    yield ["adapt", "study", "new.csv", "--label", given.label, "--out", "adapted.safetensors"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("table", type=Path)
    parser.add_argument("--label", required=True)
    parser.add_argument("--domain", required=True)
    parser.add_argument("--only-train", action="store_true")
    given, flags = parser.parse_known_args()
    rows = pd.read_csv(given.table, dtype=str, keep_default_na=False)
    for times in (1, 10):
        table = pd.concat([rows] * times)
        with tempfile.TemporaryDirectory() as name:
            table.to_csv(Path(name, "rows.csv"), index=False)
            table.assign(**{given.domain: "new"}).to_csv(Path(name, "new.csv"), index=False)
            for arguments in commands(given, flags):
                print(f"{arguments[0]}, {len(table):,} rows: {measured(arguments, Path(name))}")
