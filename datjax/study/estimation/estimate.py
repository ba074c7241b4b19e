"""The time and the memory that the rest of a study will take on this machine.

1. `sittings` lists the stretches of training that are left.
2. `probes` chooses a run or two of each method, and `execution.probing` times those.
3. `pricing` gives every sitting its seconds, from the timings of its probes.
4. `schedule` shares the sittings among the workers.
"""

import dataclasses
import logging
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import jax

from datjax.errors import UserError
from datjax.study.estimation.pricing import Prices
from datjax.study.estimation.probes import choose_probes
from datjax.study.estimation.schedule import PricedTask, schedule
from datjax.study.estimation.sittings import Sitting, sittings_left
from datjax.study.execution import probing
from datjax.study.execution.precision import settle
from datjax.study.execution.probing import Timing
from datjax.study.execution.step_sizes import Sizes
from datjax.study.launch import capacity, on_this_machine
from datjax.study.launch.assignment import Assignment
from datjax.study.launch.preparation import Prepared, find_backlog, prepare
from datjax.study.options import SLURM_WORKERS, Machine
from datjax.study.planning import merging
from datjax.study.planning.plan import Plan
from datjax.study.store.spec import Run
from datjax.support.progress import counting
from datjax.training.compile_cache import keep_compilations
from datjax.training.signals import Interruptible

log = logging.getLogger(__name__)
Stage = list[list[Sitting]]  # brackets, for which workers are started once


class MethodCost(NamedTuple):
    """What is left of one method on one data set, in one worker's seconds."""

    dataset: str
    method: str
    runs: int
    # The mean seconds of a step and of an evaluation. A baseline or an adaptation has neither.
    step: float | None
    evaluation: float | None
    seconds: float  # of all its runs, without the programs and data that they share


@dataclasses.dataclass(frozen=True)
class StudyCost:
    """What the runs that a study has left will cost."""

    prepared: Prepared
    methods: Sequence[MethodCost] = ()
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)  # wall time, by phase
    programs: int = 0  # that are compiled, or loaded from the cache
    workers: int = 1
    devices: int = 1  # the accelerators that are in use, or else the cores
    device_kind: str = "cpu"
    host_bytes: float = 0  # at the peak, of all the processes on one machine
    device_bytes: float = 0  # at the peak, of one worker on one accelerator


@jax.enable_x64(False)  # as in training
def estimate_study(plan: Plan, folder: Path | None, machine: Machine, began: float) -> StudyCost:
    """Make the checks of a real run, time a few steps of each method, and work out the rest.

    The timed runs train in a temporary folder. Their programs stay out of the cache, since a
    second estimate would otherwise take all the study's programs to be there.
    """
    if machine.distributed:
        raise UserError("An estimate times this machine alone. Leave out --distributed.")
    with tempfile.TemporaryDirectory(prefix="datjax-") as scratch:
        if machine.dedicated:
            keep_compilations(machine.cache_dir, scratch=Path(scratch, "compiled"))
        prepared = prepare(find_backlog(plan, folder, machine), folder, machine)
        if not prepared.backlog.missing:
            return StudyCost(prepared)
        starting, sizes = time.time() - began, Sizes(prepared.workspace)
        stages = list(_stages(sizes, prepared))
        probes = choose_probes(sizes, [sitting for stage in stages for sitting in chain(*stage)])
        runs = list(dict.fromkeys(probe for chosen in probes.values() for probe in chosen))
        timings = _timed(prepared, runs, Path(scratch, "study"))
    return _added_up(prepared, Prices(sizes, probes, timings), stages, starting)


def _stages(sizes: Sizes, prepared: Prepared) -> Iterator[Stage]:
    """Yield the brackets that are trained, and then those of baselines and adaptations."""
    backlog, spec = prepared.backlog, prepared.workspace.spec
    for derived in (False, True):
        if runs := [run for run in backlog.missing if bool(spec.method(run).derived) == derived]:
            yield sittings_left(sizes, runs, backlog.begun)


def _timed(prepared: Prepared, runs: Sequence[Run], study: Path) -> dict[Run, Timing]:
    """Time these runs where the real ones would train: in this process, or in like workers."""
    workspace, plan = prepared.workspace, prepared.backlog.plan
    merging.open_study(study, plan)
    # One worker that sees all of this machine stands for a job of Slurm's.
    workers = prepared.allocation.workers if prepared.slurm is None else [{}]
    log.info("Timing a few steps of %d of the runs.", len(runs))
    if workers:
        work = Assignment(
            study=study,
            machine=workspace.machine,
            runs=tuple(runs),
            code=tuple(workspace.plugins),
            since=time.time(),
            title="Timing",
            probing=True,
        )
        with Interruptible():
            on_this_machine.launch(work, workers[: len(runs)])
    else:
        workspace.spec = settle(study, runs, workspace.placement.devices[0])
        with counting("Timing", len(runs)) as on_runs:
            probing.probe(study, workspace, runs, on_end=on_runs)
    return {run: probing.read_timing(study, run) for run in runs}


def _added_up(
    prepared: Prepared, prices: Prices, stages: Sequence[Stage], starting: float
) -> StudyCost:
    """Schedule each stage on the workers, and add what they do before their first runs."""
    machine, timings = prepared.workspace.machine, list(prices.timings.values())
    workers = len(prepared.allocation.workers) or 1
    if prepared.slurm is not None:
        workers = min(len(prepared.backlog.missing), machine.workers or SLURM_WORKERS)
    worker_start = statistics.fmean(timing.worker_start for timing in timings)
    seconds: dict[str, float] = defaultdict(float)
    seconds["starting"] = starting + len(stages) * worker_start + _loading(prices)
    seconds["features"] = _features(prices, workers)
    programs = 0
    tasks: dict[Sitting, PricedTask] = {}
    for stage in stages:
        brackets = [prices.tasks(bracket) for bracket in stage]
        tasks |= dict(zip(chain(*stage), chain(*brackets), strict=True))
        played = schedule(brackets, workers)
        programs += played.programs
        for phase, spent in played.seconds.items():
            seconds[phase] += spent

    is_cpu = timings[0].device_kind == "cpu"
    further = max(map(prices.further_bytes, prices.probes))
    host = max(timing.host_bytes for timing in timings) + (further if is_cpu else 0)
    if prepared.allocation.workers:
        host = workers * host + probing.peak_host_bytes()
    return StudyCost(
        prepared,
        methods=list(_methods(prices, tasks)),
        seconds=seconds,
        programs=programs,
        workers=workers,
        devices=_devices(prepared, timings[0], workers),
        device_kind=timings[0].device_kind,
        host_bytes=host,
        device_bytes=0 if is_cpu else max(timing.device_bytes for timing in timings) + further,
    )


def _loading(prices: Prices) -> float:
    """Return the seconds in which a worker loads each data set, and the baselines' libraries."""
    slowest: dict[Hashable, float] = defaultdict(float)  # later probes found them loaded
    for run, timing in prices.timings.items():
        key = run.dataset, prices.spec.method(run).derived
        slowest[key] = max(slowest[key], timing.loading)
    return sum(slowest.values())


def _features(prices: Prices, workers: int) -> float:
    """Return the seconds in which the workers compute the features of each frozen model."""
    slowest: dict[Hashable, float] = defaultdict(float)
    for run, timing in prices.timings.items():
        key = prices.backbone(run)
        slowest[key] = max(slowest[key], timing.features.seconds(workers))
    return sum(slowest.values())


def _devices(prepared: Prepared, timing: Timing, workers: int) -> int:
    """Return how many accelerators the study occupies, or else how many cores."""
    is_cpu = timing.device_kind == "cpu"
    of_a_machine = capacity.cores() if is_cpu else timing.devices
    if prepared.slurm is not None:
        return workers * of_a_machine
    places = {added.get("CUDA_VISIBLE_DEVICES") for added in prepared.allocation.workers}
    return of_a_machine * max(1, len(places))


def _methods(prices: Prices, tasks: Mapping[Sitting, PricedTask]) -> Iterator[MethodCost]:
    """Yield the cost of each method that has work left, in the study's order."""
    by_method = defaultdict(list)
    for sitting in tasks:
        by_method[sitting.run.dataset, sitting.run.method].append(sitting)
    for dataset, methods in prices.spec.methods.items():
        for label in (label for label in methods if (dataset, label) in by_method):
            sittings = by_method[dataset, label]
            runs = {sitting.run for sitting in sittings}
            seconds = sum(sum(tasks[sitting].seconds.values()) for sitting in sittings)
            step = evaluation = None
            if not methods[label].derived:
                step = statistics.fmean(map(prices.step, runs))
                evaluation = statistics.fmean(map(prices.evaluation, runs))
            yield MethodCost(dataset, label, len(runs), step, evaluation, seconds)
