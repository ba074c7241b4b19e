"""How many workers a machine's processor and memory can use for a study."""

from collections.abc import Sequence
from contextlib import suppress

from datjax.data.memory_limit import CONTAINER_LIMIT
from datjax.study.execution.step_sizes import Sizes
from datjax.study.execution.workspace import Workspace
from datjax.study.store.spec import Run

PROCESS = 500e6  # bytes of a worker with its libraries
BACKBONE = 1e9  # further bytes while it computes frozen features
# The bytes that steps pass through in about the time that a worker takes to start
WORTH_A_WORKER = 4e9


def cores() -> int:
    """Return the number of physical cores, within the limits of a container or a Slurm job."""
    import joblib

    return int(min(joblib.cpu_count(), joblib.cpu_count(only_physical_cores=True)))


def free_memory() -> float:
    """Return the bytes that are available, within the limit of any container."""
    import psutil

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        return float(min(free, int(CONTAINER_LIMIT.read_text()) - PROCESS))
    return float(free)


def cpu_workers(workspace: Workspace, runs: Sequence[Run]) -> int:
    """Return one for each core, but no more than fit in memory and have enough to do."""
    sizes, work, memory = Sizes(workspace), 0, 0.0
    data_bytes: dict[str, int] = {}
    for run in runs:
        if run.dataset not in data_bytes:
            data = workspace.run_data(run).data  # held as read, split, scaled and on the device
            data_bytes[run.dataset] = 0 if data.files else 4 * data.x.nbytes
        values, step = sizes.values(run), sizes.step(run)
        work += values["steps"] * step.bytes
        backbone = BACKBONE if values["frozen"] else 0
        memory = max(memory, PROCESS + backbone + step.bytes + data_bytes[run.dataset])
    busy = min(len(runs), work // WORTH_A_WORKER)
    return max(1, int(min(busy, cores(), free_memory() // memory))) if busy > 1 else 1
