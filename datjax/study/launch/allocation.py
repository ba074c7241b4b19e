"""Which of this machine's devices a study uses, and how many workers share them.

Whole runs are spread over the devices. A run is split only if its network is large and there are
devices to spare. The constants here are reasoned, and were not measured on a GPU.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from datjax.errors import UserError
from datjax.study.execution.step_sizes import Sizes
from datjax.study.execution.workspace import Workspace
from datjax.study.launch import capacity, on_this_machine
from datjax.study.store.spec import Run

# Operations of a step that one GPU takes in less time than several need to exchange gradients
LARGEST_SMALL_STEP = 1e10
CORE_SPEED = 3e10  # operations in a second
CORE_STEP = 1e-4  # seconds that a step takes on a core, however small it is
GPU_STEP = 2.5e-4  # seconds of a small step, which waits for the launches of its kernels
GPU_START = 10  # further seconds in which a GPU's worker starts and compiles


class Allocation(NamedTuple):
    """Where the runs of one command train."""

    workers: Sequence[dict[str, str]] = ()  # what each adds to its environment; none to train here
    devices: int | None = None  # that a run is split over; None is all that its process sees
    spares_accelerators: bool = False  # the machine has some, and its cores train instead


def on_accelerators(workspace: Workspace, runs: Sequence[Run]) -> Allocation:
    """Share out this machine's accelerators, if it has any.

    A process keeps the devices that it has looked at, so this looks at none unless this process
    is sure to train.
    """
    machine, as_asked = workspace.machine, Allocation(devices=workspace.machine.devices)
    if machine.launcher == "slurm" or machine.distributed or not runs:
        return as_asked
    platform, number = on_this_machine.find_accelerators(here=machine.workers == 1)
    if platform == "cpu":
        return as_asked
    if platform == "tpu" and min(machine.workers or 1, len(runs)) > 1:
        raise UserError("One process holds all of a host's TPU chips. Leave out --workers.")
    if (machine.devices or 1) > number:
        raise UserError(f"Cannot use {machine.devices} devices: JAX finds {number}.")

    sizes = Sizes(workspace)
    is_small = not machine.devices and _are_small(sizes, runs)
    each = machine.devices or 1
    workers = min(len(runs), machine.workers or number // each) if platform == "gpu" else 1
    if is_small and not machine.workers and (on_cpu := _cores_if_faster(sizes, runs, workers)):
        return on_cpu
    if workers == 1:
        return Allocation(devices=1) if is_small else as_asked
    if not (is_small or machine.devices or machine.workers):
        each = 2 ** ((number // workers).bit_length() - 1)  # a power of two divides most batches
    return Allocation(on_this_machine.on_gpus(workers, each, number), machine.devices)


def on_cores(workspace: Workspace, runs: Sequence[Run]) -> Allocation:
    """Share out the cores, where this process would otherwise train on its CPU."""
    asked, workers = workspace.machine.workers, []
    if asked != 1 and len(runs) > 1 and not workspace.placement.accelerated:
        count = min(len(runs), asked or capacity.cpu_workers(workspace, runs))
        workers = on_this_machine.on_cores(count)
    return Allocation(workers, workspace.machine.devices)


def _are_small(sizes: Sizes, runs: Sequence[Run]) -> bool:
    """Return whether all the runs train networks that a second device would not speed up."""
    with suppress(Exception):  # the checks come next, and say what is wrong with data or code
        steps = map(sizes.step, runs)
        return all(step.network.is_dense and step.work < LARGEST_SMALL_STEP for step in steps)
    return False


def _cores_if_faster(sizes: Sizes, runs: Sequence[Run], gpu_workers: int) -> Allocation | None:
    """Return workers on the CPU if they would finish these runs of small networks first."""
    workspace = sizes.workspace
    draws = {run.draw_key: run for run in runs}.values()
    if any(_needs_accelerator(sizes, run) for run in draws):
        return None
    workers = capacity.cpu_workers(workspace, runs)
    if workers == 1 and not workspace.machine.dedicated:  # a caller's JAX keeps its default device
        return None
    steps = {run: sizes.values(run)["steps"] for run in runs}
    on_cpu = sum(steps[run] * (CORE_STEP + sizes.step(run).work / CORE_SPEED) for run in runs)
    if on_cpu / workers > GPU_START + sum(steps.values()) * GPU_STEP / gpu_workers:
        return None
    added = [threads | {"JAX_PLATFORMS": "cpu"} for threads in on_this_machine.on_cores(workers)]
    return Allocation(added, spares_accelerators=True)


def _needs_accelerator(sizes: Sizes, run: Run) -> bool:
    """Return whether the run has a backbone to compute, or bfloat16, which most CPUs emulate."""
    settings = sizes.workspace.resolve(run).settings
    return settings.frozen or settings.precision == "bfloat16"
