"""How many workers a machine's processor and memory can use for a study."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import jax

from datjax.algorithms.in_turn import of_a_step
from datjax.data.room import CONTAINER_LIMIT
from datjax.study.execution.checks import trained_part
from datjax.study.execution.jobs import JobBuilder
from datjax.study.spec import Run
from datjax.training.networks import variable_shapes

PROCESS = 500e6  # bytes of a worker with its libraries
BACKBONE = 1e9  # further bytes while it computes frozen features
COPIES = 8  # of the parameters: Adam's moments, gradients, the average, the best and a checkpoint
# The bytes that steps pass through in about the time that a worker takes to start
WORTH_A_WORKER = 4e9


class Demand(NamedTuple):
    memory: float  # bytes of one worker
    work: float  # bytes that the steps of all the runs pass through


def cores() -> int:
    """Within the limits of a container or a Slurm job."""
    import joblib

    return int(min(joblib.cpu_count(), joblib.cpu_count(only_physical_cores=True)))


def free_memory() -> float:
    import psutil

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        return float(min(free, int(CONTAINER_LIMIT.read_text()) - PROCESS))
    return float(free)


def cpu_workers(builder: JobBuilder, runs: Sequence[Run]) -> int:
    """One for each core, but no more than fit in memory and have enough to do."""
    by_method: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        by_method.setdefault((run.dataset, run.method), []).append(run)
    demands = [_demand(builder, alike) for alike in by_method.values()]
    busy = min(len(runs), sum(demand.work for demand in demands) // WORTH_A_WORKER)
    if busy < 2:
        return 1
    return max(1, int(min(busy, cores(), free_memory() // max(d.memory for d in demands))))


def _demand(builder: JobBuilder, runs: Sequence[Run]) -> Demand:
    """An upper estimate, from the arrays of the network's forward pass. Nothing is compiled."""
    model_spec, data = builder.model_spec(runs[0]), builder.data(runs[0])
    task = trained_part(model_spec)
    variables = variable_shapes(task.featurizer, task.input_shape)
    example = jax.ShapeDtypeStruct((1, *task.input_shape), "float32")
    forward = jax.make_jaxpr(lambda *given: task.featurizer.apply(*given, train=False))
    steps = forward(variables, example).eqns
    shapes = [getattr(out.aval, "shape", ()) for step in steps for out in step.outvars]
    # Arrays without the example's axis are the parameters', in another form.
    activations = sum(math.prod(shape) for shape in shapes if shape[:1] == (1,))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(variables))

    def of_step(batch_size: int) -> float:
        return 4 * (COPIES * parameters + activations * batch_size * of_a_step(task).num_domains)

    draws = [builder.spec.values(run) for run in {(r.draw, r.trial): r for r in runs}.values()]
    work = sum(values["steps"] * of_step(values["batch_size"]) for values in draws)
    memory = PROCESS + max(of_step(values["batch_size"]) for values in draws)
    memory += BACKBONE * model_spec.settings["frozen"]
    memory += 0 if data.files else 4 * data.x.nbytes  # read, split, scaled and on the device
    return Demand(memory, work * len(runs) / len(draws))
