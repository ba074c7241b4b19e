"""Processor time and peak memory of one run, on some data and on ten times as much.

python benchmarks/scale.py TABLE -- --label y --domain site [--text review] --test-domain A

TABLE is a CSV file, which may be a manifest with absolute paths. Its rows are repeated, and the
steps stay as they are. Each size begins with empty caches.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

STEPS = 400


def measured(table: pd.DataFrame, flags: list[str]) -> tuple[float, float]:
    """Seconds and megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "rows.csv"), index=False)
        given = f"--data rows.csv --algorithm erm --steps {STEPS} --workers 1 --cache-dir cache"
        command = [sys.executable, "-m", "datjax", "run", *given.split(), *flags]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1000


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("flags", nargs="+", help="of datjax run")
    given = parser.parse_args()
    rows = pd.read_csv(given.table, dtype=str, keep_default_na=False)
    for times in (1, 10):
        seconds, megabytes = measured(pd.concat([rows] * times), given.flags)
        print(f"{times * len(rows):,} rows: {seconds:.0f} s, {megabytes:,.0f} MB")
