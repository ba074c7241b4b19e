"""Times whole searches on a CPU beside PyTorch, prints Markdown and writes JSON.

    python benchmarks/searches.py --torch ~/torch/bin/python --heart heart.csv

This process imports no JAX, because a child's peak memory begins at its parent's.
"""

import argparse
import functools
import importlib.metadata
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import summary
import workloads

Found = dict[str, Any]  # of one command: seconds, megabytes, and what it adds to those

HERE = Path(__file__).parent
DATJAX = sys.executable, "-m", "datjax"
AS_THE_PEER = (
    "model=mlp",
    "relative_eps=false",
    "select_by_loss=false",
    "prefer_default=false",
    "score_all_rows=false",
)
HEART = "--label", "num", "--negative", "0", "--domain", "dataset", "--ignore", "id"
HEART += "--set", "select_step0=true", *AS_THE_PEER
FROZEN = "--set", "depth=1", "width=256", "batch_size=32", "average=none", *AS_THE_PEER
IMPORTS = "import jax, flax.linen, optax, pandas"
PACS_DOMAINS = {"art": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929}

PARTS = ("heart", "halving", "features", "cmnist", "small", "memory")


class Size(NamedTuple):
    draws: int
    few_draws: int  # of the search that memory is compared with
    trials: int  # on the heart table; the other searches have one
    steps: dict[str, int]
    repeats: int  # of the small run, whose median counts


# The steps on cmnist-irm are those for which the peer needs about 90 seconds on two cores.
SIZES = {
    "full": Size(20, 2, 3, {"heart": 600, "features": 1000, "cmnist": 601}, 5),
    "smoke": Size(2, 1, 2, {"heart": 60, "features": 60, "cmnist": 21}, 1),
}


def write_features(path: Path) -> Path:
    """Made up, in the shape of PACS's: a class's centre, a domain's shift, and much noise."""
    random, domains = np.random.default_rng(0), len(PACS_DOMAINS)
    domain = np.repeat(np.arange(domains), list(PACS_DOMAINS.values()))
    y = random.integers(7, size=len(domain))
    centres, shifts, noise = (random.normal(size=(n, 384)) for n in (7, domains, len(y)))
    x = (0.15 * centres[y] + 0.3 * shifts[domain] + noise).astype(np.float32)
    np.savez(path, x=x, y=y, domains=np.array(list(PACS_DOMAINS))[domain])
    return path


def timed(command: Sequence[object], cache: Path) -> tuple[Found, str]:
    """A whole command, and what it printed. The memory is that of its largest process."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"DATJAX_CACHE_DIR": str(cache), "JAX_PLATFORMS": "cpu"}
    words = list(map(str, command))
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began = time.perf_counter()
        process = subprocess.Popen(words, stdout=out, stderr=err, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        for file in (out, err):
            file.seek(0)
        if process.returncode:
            raise ChildProcessError(f"{shlex.join(words)} failed:\n{err.read()[-2000:]}")
        megabytes = workloads.peak_bytes(usage) / 1e6
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return {"seconds": seconds, "cpu_seconds": cpu_seconds, "megabytes": megabytes}, out.read()


class Measurements:
    """Each of `PARTS` is a method, which gives our side and the one it is compared with."""

    def __init__(self, scratch: Path, size: Size, torch: str, heart: Path) -> None:
        self.scratch, self.size, self.torch = scratch, size, torch
        self.table = "--data", heart, *HEART

    def search(self, name: str, *flags: object) -> Found:
        """With empty caches."""
        study, cache = self.scratch / name, self.scratch / f"{name}-cache"
        found, _ = timed([*DATJAX, "run", "--algorithm", "dat", *flags, "--out", study], cache)
        spec = json.loads((study / "study.json").read_text())
        (domains,) = (dataset["domains"] for dataset in spec["datasets"].values())
        cells = json.loads(timed([*DATJAX, "report", study, "--format", "json"], cache)[1])["cells"]
        by_domain = [cell["by_trial"] for cell in cells if cell["test_domain"] in domains]
        by_trial = [statistics.fmean(cell[trial] for cell in by_domain) for trial in by_domain[0]]
        scores = {"score": statistics.fmean(by_trial), "by_trial": by_trial}
        return found | scores | {"runs": len(spec["runs"])}

    def peer(self, name: str) -> Found:
        """The runs of the finished search `name`. Preparing its arrays is not timed."""
        arrays, cache = self.scratch / f"{name}-arrays", self.scratch / f"{name}-cache"
        timed([sys.executable, HERE / "searches_export.py", self.scratch / name, arrays], cache)
        found, printed = timed([self.torch, HERE / "searches_torch.py", arrays], cache)
        return found | json.loads(printed)

    def on_heart(self, name: str, draws: int, *flags: object) -> Found:
        size = "--draws", draws, "--trials", self.size.trials, "--steps", self.size.steps["heart"]
        return self.search(name, *self.table, *size, *flags)

    def one_trial(self, name: str, *flags: object) -> dict[str, Found]:
        size = "--draws", self.size.draws, "--trials", 1, "--steps", self.size.steps[name]
        return {
            "ours": self.search(name, *size, *flags),  # these widths get bfloat16 on some CPUs
            "float32": self.search(f"{name}-float32", *size, *flags, "--set", "precision=float32"),
            "peer": self.peer(name),
        }

    @functools.cached_property
    def full_search(self) -> Found:
        return self.on_heart("heart", self.size.draws)

    @functools.cached_property
    def full_peer(self) -> Found:
        return self.peer("heart")

    def heart(self) -> dict[str, Found]:
        return {"ours": self.full_search, "peer": self.full_peer}

    def halving(self) -> dict[str, Found]:
        ours = self.on_heart("halving", self.size.draws, "--strategy", "halving")
        return {"ours": ours, "full": self.full_search, "peer": self.full_peer}

    def features(self) -> dict[str, Found]:
        data = write_features(self.scratch / "features.npz")
        return self.one_trial("features", "--data", data, "--test-domain", "sketch", *FROZEN)

    def cmnist(self) -> dict[str, Found]:
        # A download, if MNIST is missing, must not be timed.
        timed([*DATJAX, "data", "download", "cmnist-irm"], self.scratch / "download-cache")
        return self.one_trial("cmnist", "--data", "cmnist-irm", "--select", "training-domain")

    def small(self) -> dict[str, Found]:
        run = *DATJAX, "run", *self.table, "--algorithm", "dat", "--test-domain", "Cleveland"
        cache, times = self.scratch / "small-cache", {"ours": [], "peer": []}
        for repeat in range(1 + self.size.repeats):  # the first warms the cache
            times["ours"].append(timed([*run, "--out", self.scratch / f"small{repeat}"], cache)[0])
            times["peer"].append(timed([sys.executable, "-c", IMPORTS], cache)[0])
        return {
            side: {"seconds": statistics.median(one["seconds"] for one in found[1:])}
            for side, found in times.items()
        }

    def memory(self) -> dict[str, Found]:
        return {"ours": self.full_search, "peer": self.on_heart("few", self.size.few_draws)}


def rows(measured: dict[str, dict[str, Found]], size: Size) -> Iterator[Sequence[str]]:
    names = {
        "heart": "DAT on the heart table",
        "halving": "The same with halving",
        "features": "DAT on 384 frozen features",
        "cmnist": "DAT on `cmnist-irm`",
        "small": "One small run with a warm cache, against the imports",
    }
    for part, found in measured.items():
        ours, peer = found["ours"], found["peer"]
        if part == "memory":
            many, few = ours["megabytes"], peer["megabytes"]
            yield (
                f"Peak memory of a process at {ours['runs']} runs, against ours at {peer['runs']}",
                *(f"{many:.0f} MB", f"{few:.0f} MB", f"{many / few:.2f}×"),
                "",
            )
            continue
        name, ratio = names[part], ours["seconds"] / peer["seconds"]
        scores = ""
        if part in size.steps:
            name += f": {ours['runs']} runs of {size.steps[part]:,} steps"
            scores = f"{ours['score']:.1f}; PyTorch {peer['score']:.1f}"
        if full := found.get("full"):
            deviation = statistics.stdev(full["by_trial"])
            scores = f"{ours['score']:.1f}; the full search {full['score']:.1f} ± {deviation:.1f}"
        times = f"{ours['seconds']:.1f} s", f"{peer['seconds']:.1f} s", f"{ratio:.2f}×"
        yield name, *times, scores
        if plain := found.get("float32"):
            ratio = plain["seconds"] / peer["seconds"]
            times = f"{plain['seconds']:.1f} s", f"{peer['seconds']:.1f} s", f"{ratio:.2f}×"
            yield "The same with `precision=float32`", *times, f"{plain['score']:.1f}"


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--torch", metavar="PYTHON", required=True, help="has torch, numpy and pillow")
    add("--heart", metavar="CSV", type=Path, help="UCI Heart Disease, with its four hospitals")
    add("--only", nargs="+", default=PARTS, choices=PARTS)
    add("--size", choices=SIZES, default="full", help="smoke only checks that it runs")
    add("--out", type=Path, default=Path("benchmark.json"), help="default: benchmark.json")
    arguments = parser.parse_args()
    if not os.access(arguments.torch, os.X_OK):
        parser.error(f"--torch takes the path of a Python interpreter, not {arguments.torch}")
    needs_table = set(arguments.only) - {"features", "cmnist"}
    if needs_table and not (arguments.heart and arguments.heart.is_file()):
        parser.error("--heart takes the heart table's file. Only features and cmnist do without.")
    return arguments


def main() -> None:
    arguments = read_arguments()
    size, measured, failed = SIZES[arguments.size], {}, []
    about = f"{workloads.processor()}, with JAX {importlib.metadata.version('jax')}"
    results = {"on": about, "size": size._asdict(), "measured": measured, "failed": failed}
    arguments.out.touch()  # a path that cannot be written fails now, and not after the work
    with tempfile.TemporaryDirectory() as scratch:
        measurements = Measurements(Path(scratch), size, arguments.torch, arguments.heart)
        for part in (part for part in PARTS if part in arguments.only):
            print(f"Measuring {part}", file=sys.stderr)
            try:
                measured[part] = getattr(measurements, part)()
            except ChildProcessError as error:
                print(error, file=sys.stderr)
                failed.append(part)
            arguments.out.write_text(json.dumps(results, indent=1) + "\n")

    versions = {found["peer"].get("version") for found in measured.values()} - {None}
    print(f"On {' and PyTorch '.join([about, *versions])}, at the size `{arguments.size}`.\n")
    header = "Work", "datjax", "Peer", "Ratio", "Mean test accuracy"
    print(summary.table(header, rows(measured, size)))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
