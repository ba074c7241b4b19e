"""Compares `datjax run --estimate` with the real time and memory of three unlike studies.

    python benchmarks/estimates.py --heart heart.csv --data-dir data --images pacs_sample

`--data-dir` holds MNIST, and `--images` is a folder of DOMAIN/CLASS/IMAGE with a few hundred
images. The estimate and the study each begin with an empty cache. Run it on an idle machine.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

SAMPLE_EVERY = 0.2  # seconds between looks at the memory
UNITS = {"s": 1, "min": 60, "h": 3600, "GB": 1e9}
STUDIES = {
    "table": "--data {heart} --label num --negative 0 --domain dataset --ignore id "
    "--algorithm erm,dat --draws 20 --trials 2 --strategy halving --baselines trees --model mlp",
    "digits": "--data cmnist-irm --data-dir {data_dir} --algorithm erm,irm,groupdro,coral,at,dat "
    "--steps 1001",
    "images": "--data {images} --model resnet18 --weights none --no-frozen --image-size 64 "
    "--algorithm erm,dat --test-domain photo,sketch --steps 41 --set batch_size=8 eval_every=20",
}


class Cost(NamedTuple):
    """The wall time of a command, and the peak of its processes' resident memory together."""

    seconds: float
    bytes: float


def run_datjax(flags: list[str]) -> tuple[Cost, str]:
    """Run `datjax run` in an empty folder, and return its cost and all that it printed."""
    command = [sys.executable, "-m", "datjax", "run", *flags, "--cache-dir", "cache"]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(command, cwd=folder, stdout=output, stderr=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):  # a worker has just ended
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in family))
            time.sleep(SAMPLE_EVERY)
        seconds = time.perf_counter() - began
        output.seek(0)
        printed = output.read()
    if process.returncode:
        raise subprocess.SubprocessError(f"{' '.join(command)} failed:\n{printed}")
    return Cost(seconds, peak), printed


def read_estimate(printed: str) -> Cost:
    """Return the totals that `--estimate` has printed."""

    def amount(after: str) -> float:
        match = re.search(rf"{after} ([\d,.]+) (\w+)", " ".join(printed.split()))
        if not match:
            raise ValueError(f"The estimate lacks {after!r}:\n{printed}")
        return float(match[1].replace(",", "")) * UNITS[match[2]]

    return Cost(amount("Wall time: about"), amount("Peak memory:"))


def compare(name: str, flags: list[str]) -> str:
    """Estimate a study, run it, and return its row. Both accounts of the time go to stderr."""
    estimating, printed = run_datjax([*flags, "--estimate"])
    print(printed, file=sys.stderr)
    estimate = read_estimate(printed)
    real, printed = run_datjax(flags)
    print(*re.findall(r"^Took .*", printed, re.MULTILINE), end="\n\n", file=sys.stderr)
    cells = [
        name,
        f"{estimating.seconds:.0f} s",
        f"{estimate.seconds:.0f} s",
        f"{real.seconds:.0f} s",
        f"{estimate.seconds / real.seconds:.2f}",
        f"{estimate.bytes / 1e9:.1f} GB",
        f"{real.bytes / 1e9:.1f} GB",
        f"{estimate.bytes / real.bytes:.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    """Print a Markdown table with a row for each study."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for flag in ("--heart", "--data-dir", "--images"):
        parser.add_argument(flag, type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--only", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    given = parser.parse_args()
    rows = [
        compare(name, [word.format(**vars(given)) for word in STUDIES[name].split()])
        for name in given.only
    ]
    print("| Study | Estimating | Estimated time | Real | Ratio | Estimated peak | Real | Ratio |")
    print("|---" * 8 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
