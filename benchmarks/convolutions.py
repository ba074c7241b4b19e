"""Times a step of ERM on a CPU, for the paper's two convolutional networks, beside PyTorch.

    python benchmarks/convolutions.py --torch ~/torch/bin/python

Each contestant has a process of its own, and they take turns, so that a machine whose speed drifts
treats them alike. A step is a gradient and an update by Adam, with frozen batch norm. datjax's
step also draws its batch from made-up images, which PyTorch's is given.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import workloads

# A network, the images in a step, and their side
CASES = [("resnet18", 24, 224), ("resnet18", 24, 128), ("mnist-cnn", 64, 28)]
CHANNELS = {"resnet18": 3, "mnist-cnn": 2}
# What datjax's own processes ask of glibc, for the contestant that asks the same of PyTorch's
KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1", "MALLOC_ARENA_MAX": "1"}
PEER = "PyTorch, float32"


def step_in_datjax(model: str, images: int, side: int, precision: str) -> Callable[[], None]:
    from datjax.support.allocator import claim_allocator, keep_freed_memory

    claim_allocator()

    import jax
    import numpy as np
    import programs

    from datjax.training.compiled import call
    from datjax.training.loader import Examples
    from datjax.training.placement import on_devices
    from datjax.training.step import Steps, advance, start

    jax.config.update("jax_platforms", "cpu")
    domains, shape = workloads.DOMAINS[model] - 1, (side, side, CHANNELS[model])
    network = programs.Network(model, shape, domains, images // domains, {"batch_norm": "frozen"})
    program, hp = programs.program_for("erm", network, precision, on_devices(1))
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(images, *shape), dtype=np.uint8)
    labels = random.integers(2, size=images, dtype=np.int32)
    table = program.placement.put(Examples(pixels, labels, np.ones(images, np.float32)))
    rows = np.arange(images, dtype=np.int32).reshape(1, -1, domains)
    steps = Steps(rows, np.ones(1, np.float32))
    keep_freed_memory()
    carry, keys = call(start, program, hp, np.uint32(0), None, None, once=True)

    def step() -> None:
        nonlocal carry
        given = hp, keys.step, table, carry, steps, np.int32(1)
        carry, _ = jax.block_until_ready(call(advance, program, *given, donate=(3,)))

    return step


def step_in_torch(model: str, images: int, side: int, precision: str) -> Callable[[], None]:
    import torch
    import torch_parts

    network = torch_parts.network(model).to(memory_format=torch.channels_last)
    adam = torch.optim.Adam(network.parameters(), workloads.RATES[model], fused=True)
    x = torch.randn(images, CHANNELS[model], side, side).to(memory_format=torch.channels_last)
    y = torch.randint(2, (images,))

    def step() -> None:
        adam.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(network(x).float(), y)
        loss.backward()
        adam.step()

    return step


def serve(library: str, model: str, images: str, side: str, precision: str) -> None:
    """Take a step for each line of standard input, and print its seconds."""
    make = {"datjax": step_in_datjax, "torch": step_in_torch}[library]
    step = make(model, int(images), int(side), precision)
    for _ in sys.stdin:
        began = time.perf_counter()
        step()
        print(time.perf_counter() - began, flush=True)


@contextlib.contextmanager
def contestant(
    python: str, request: list[object], environment: dict[str, str]
) -> Iterator[Callable[[], float]]:
    """Start a process, and yield a function that times one step in it."""
    command = [python, str(Path(__file__)), "--serve", *map(str, request)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environment, text=True, **pipes) as process:

        def time_step() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield time_step


def measure(
    case: tuple[str, int, int], precisions: list[str], torch: str | None, rounds: int
) -> dict[str, float]:
    """Return the seconds of each contestant's fastest step."""
    entries = {f"datjax, {name}": (sys.executable, "datjax", name, {}) for name in precisions}
    if torch:
        entries |= {f"PyTorch, {name}": (torch, "torch", name, {}) for name in precisions}
        entries[f"{PEER}, keeping memory"] = torch, "torch", "float32", KEEPING_MEMORY
    with contextlib.ExitStack() as stack:
        timers = {
            name: stack.enter_context(contestant(python, [library, *case, precision], environment))
            for name, (python, library, precision, environment) in entries.items()
        }
        for timer in timers.values():  # compiles, and warms up
            timer()
        seconds = dict.fromkeys(timers, float("inf"))
        for _, (name, timer) in itertools.product(range(rounds), timers.items()):
            seconds[name] = min(seconds[name], timer())
    return seconds


def cell(seconds: dict[str, float], name: str) -> str:
    ratio = f" ({seconds[name] / seconds[PEER]:.2f}×)" if PEER in seconds and name != PEER else ""
    return f"{1000 * seconds[name]:,.0f}{ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has PyTorch")
    parser.add_argument("--rounds", type=int, default=6, help="of which the fastest counts")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), metavar="INDEX")
    parser.add_argument("--serve", nargs=5, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(*arguments.serve)
        return

    from datjax.training.precision import cpu_is_quick_at_bfloat16

    # PyTorch's emulated bfloat16 takes minutes.
    precisions = ["float32", "bfloat16"] if cpu_is_quick_at_bfloat16() else ["float32"]
    cases = [CASES[index] for index in arguments.cases]
    columns = [measure(case, precisions, arguments.torch, arguments.rounds) for case in cases]
    titles = [f"{model}, {images} images of {side} px" for model, images, side in cases]
    print(f"Milliseconds a step, on {workloads.processor()}.\n")
    print("| |", " | ".join(titles), "|\n|---" + "|---" * len(cases) + "|")
    for name in columns[0]:
        print("|", name, "|", " | ".join(cell(seconds, name) for seconds in columns), "|")


if __name__ == "__main__":
    main()
