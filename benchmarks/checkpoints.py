"""Time a save with Orbax against one as a single file, in a temporary folder."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from datjax.training import checkpoints

CASES = {"1 MiB in 30 arrays": (30, 2**13), "100 MiB in 200 arrays": (200, 2**17)}
WRITERS = {"Orbax": checkpoints.save, "one file": checkpoints.save_pause}
REPEATS = 7


def main() -> None:
    random = np.random.default_rng(0)
    for case, (count, size) in CASES.items():
        arrays = {f"layer{n}/kernel": random.random(size, np.float32) for n in range(count)}
        for name, save in WRITERS.items():
            seconds = []
            with tempfile.TemporaryDirectory() as folder:
                for _ in range(REPEATS):
                    began = time.perf_counter()
                    save(Path(folder), checkpoints.Snapshot(arrays, {}))
                    seconds.append(time.perf_counter() - began)
            print(f"{case}, {name}: {1000 * statistics.median(seconds):.0f} ms")


if __name__ == "__main__":
    main()
