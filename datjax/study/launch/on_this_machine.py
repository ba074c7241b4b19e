"""Several workers on this machine, each with GPUs or cores of its own."""

import contextlib
import importlib.util
import math
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from datjax.errors import UserError
from datjax.study.launch.assignment import Assignment
from datjax.study.launch.capacity import cores
from datjax.support.progress import counting

GPU_MEMORY_SHARE = 0.75  # what JAX takes unless told otherwise
# The variable that sets that share, and its old name
MEMORY_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
THREAD_VARIABLES = ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Accelerators(NamedTuple):
    platform: str = "cpu"
    number: int = 0


def find_accelerators(here: bool = False) -> Accelerators:
    """Ask JAX, in another process unless `here`: a process keeps the devices that it has seen."""
    if here:
        return Accelerators(jax.default_backend(), jax.local_device_count())
    if not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu"))):
        return Accelerators()
    question = "import jax; print(jax.default_backend(), jax.local_device_count())"
    answer = subprocess.run([sys.executable, "-P", "-c", question], capture_output=True, text=True)
    if answer.returncode:
        raise UserError(f"JAX cannot start:\n{answer.stderr.strip()}")
    platform, number = answer.stdout.split()[-2:]
    return Accelerators(platform, int(number))


def on_gpus(workers: int, each: int, gpus: int) -> list[dict[str, str]]:
    """Return the variables that give every worker `each` of the GPUs, and its share of memory."""
    places = gpus // each
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(gpus)))
    sharing, memory = math.ceil(workers / places), {}
    if sharing > 1 and not any(map(os.environ.get, MEMORY_VARIABLES)):
        memory[MEMORY_VARIABLES[0]] = f"{GPU_MEMORY_SHARE / sharing:.3f}"
    firsts = (worker % places * each for worker in range(workers))
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[i : i + each])} | memory for i in firsts]


def on_cores(workers: int) -> list[dict[str, str]]:
    """Return each CPU worker's thread limits, since a second thread slows a small step."""
    if workers < 2:
        return []
    threads = str(max(1, cores() // workers))
    return [{name: os.environ.get(name, threads) for name in THREAD_VARIABLES}] * workers


def launch(assignment: Assignment, added: Sequence[Mapping[str, str]]) -> None:
    """Start a worker for each of the `added` environments, and wait until all have ended.

    On an interruption, they save and stop first.
    """
    workers: list[subprocess.Popen[bytes]] = []
    message = assignment.model_dump_json().encode() + b"\n"
    try:
        workers.extend(map(_start, added))
        for worker in workers:
            assert worker.stdin
            with contextlib.suppress(BrokenPipeError):  # its exit status tells
                worker.stdin.write(message)
                worker.stdin.flush()
        statuses = _wait(workers, assignment)
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.communicate()
    if 2 in statuses:
        raise UserError("A worker stopped for the reason above.")


def _wait(workers: list[subprocess.Popen[bytes]], assignment: Assignment) -> list[int]:
    """Show progress until the workers have ended, and return their exit statuses."""
    with counting(assignment.title, len(assignment.runs), bar=False) as on_runs:
        for worker in workers:
            while worker.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.wait(timeout=5)
                on_runs(assignment.ended())
    return [worker.returncode for worker in workers]


def _start(added: Mapping[str, str]) -> subprocess.Popen[bytes]:
    # Workers share the terminal, so they print lines in place of bars.
    environment = {**os.environ, **added, "TTY_COMPATIBLE": "0"}
    command = [sys.executable, "-P", "-m", "datjax.study.launch.local_worker"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
