"""Measures datjax beside two PyTorch baselines, prints Markdown and writes JSON.

    python benchmarks/run.py --torch /path/to/another/venv/bin/python

Each measurement has a process of its own, so that none sees another's memory or compilations.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import summary
import workloads
from workloads import Size

HERE = Path(__file__).parent
SIZES = tomllib.loads((HERE / "sizes.toml").read_text())
PARTS = ("steps", "runs", "search", "precision")


def overlaid(base: Size, changes: Size) -> Size:
    if unknown := changes.keys() - base.keys():
        raise ValueError(f"there is no {min(unknown)}; choose from {', '.join(base)}")
    return base | {
        key: overlaid(base[key], value) if isinstance(value, dict) else value
        for key, value in changes.items()
    }


def requests(size: Size, parts: list[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each measurement's name, which begins with its side, and what its process is asked."""
    for model in size["models"]:
        for algorithm in size[model]["algorithms"] if "steps" in parts else ():
            case = {"model": model, "algorithm": algorithm}
            yield f"datjax/{model}/{algorithm}", {"what": "step"} | case
            if algorithm != "simultaneous":
                yield f"eager/{model}/{algorithm}", {"what": "eager"} | case
            if algorithm in size[model]["tuned"]:
                yield f"tuned/{model}/{algorithm}", {"what": "tuned"} | case
        for side in ("datjax", "eager") if "runs" in parts else ():
            yield f"{side}/{model}/run", {"what": "run", "model": model}
    yield from ((f"datjax/{part}", {"what": part}) for part in PARTS[2:] if part in parts)


def measure(python: str, script: str, request: dict[str, Any]) -> dict[str, Any] | None:
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [python, str(HERE / script), json.dumps(request)]
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
    return None if ended.returncode else json.loads(ended.stdout.splitlines()[-1])


def read_arguments() -> tuple[argparse.Namespace, Size]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--torch", metavar="PYTHON", help="has torch, numpy and pillow; without it, no baselines")
    add("--size", choices=SIZES, default="full", help="a table of sizes.toml (default: full)")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="TOML, as in search.draws=5")
    add("--only", nargs="+", default=list(PARTS), choices=PARTS)
    add("--peak-tflops", type=float, help="the device's, in dense bfloat16")
    add("--out", type=Path, default=Path("benchmark.json"), help="default: benchmark.json")
    arguments = parser.parse_args()
    try:
        size = overlaid(SIZES["full"], SIZES[arguments.size])
        size = overlaid(size, tomllib.loads("\n".join(arguments.set)))
    except ValueError as error:
        parser.error(f"--set: {error}")
    if arguments.torch and not os.access(arguments.torch, os.X_OK):
        parser.error(f"--torch takes the path of a Python interpreter, not {arguments.torch}")
    return arguments, size


def main() -> None:
    arguments, size = read_arguments()
    shown = ["PYTHON" if word == arguments.torch else word for word in sys.argv[1:]]
    measured: dict[str, Any] = {}
    command = shlex.join(["python", "benchmarks/run.py", *shown])
    results: summary.Results = {
        "command": command,
        "size": size,
        "measured": measured,
        "failed": [],
    }
    arguments.out.touch()  # a path that cannot be written fails now, and not after the work

    with tempfile.TemporaryDirectory() as folder:
        if "resnet18" in size["models"]:
            workloads.write_photos(Path(folder) / "photos", size["resnet18"]["examples"])
        for name, request in requests(size, arguments.only):
            ours, began = name.startswith("datjax/"), time.monotonic()
            python, script = (
                (sys.executable, "with_datjax.py") if ours else (arguments.torch, "with_torch.py")
            )
            if not python:
                continue
            if found := measure(python, script, request | {"folder": folder, "size": size}):
                measured[name] = found
            else:
                results["failed"].append(name)
            outcome = "took" if found else "failed after"
            print(f"{name} {outcome} {time.monotonic() - began:.0f} s", file=sys.stderr)
            arguments.out.write_text(json.dumps(results, indent=1) + "\n")

    # Were one side to fall back to the CPU, the ratios would mean nothing.
    devices = sorted({found["device"] for found in measured.values() if "device" in found})
    if len(devices) > 1:
        sys.exit(f"The two sides ran on different devices: {' and '.join(devices)}.")
    known = (peak for name, peak in workloads.PEAK_TFLOPS.items() if name in "".join(devices))
    results["peak_tflops"] = arguments.peak_tflops or next(known, None)
    results["hardware"] = " and ".join([*(d for d in devices if d != "cpu"), workloads.processor()])
    arguments.out.write_text(json.dumps(results, indent=1) + "\n")
    print(summary.markdown(results))
    if results["failed"]:
        sys.exit(f"Failed: {', '.join(results['failed'])}")


if __name__ == "__main__":
    main()
