"""The one path from a plan to a finished study, for the command line and for `datjax.fit`."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from datjax.errors import UserError
from datjax.study.execution import launch_hosts, launch_local
from datjax.study.execution.ahead import by_compiled_step, compiling_ahead
from datjax.study.execution.assignment import Assignment
from datjax.study.execution.checks import checked
from datjax.study.execution.jobs import JobBuilder
from datjax.study.execution.machine import Machine
from datjax.study.execution.worker import unfinished, work
from datjax.study.planning import merging
from datjax.study.planning.plan import Plan
from datjax.study.records import read_status, run_lock
from datjax.study.spec import Run
from datjax.training import hosts

log = logging.getLogger(__name__)
Launch = Callable[[Assignment], None]


def run_study(plan: Plan, folder: Path, machine: Machine) -> list[Run]:
    """Trains what is missing in `folder`, and returns the runs that failed."""
    since, own = time.time(), machine
    launch, where = _launcher(folder, plan.spec.runs, machine)
    if launch:  # this process only reads the data, and must leave the accelerators to the workers
        jax.config.update("jax_platforms", "cpu")
        own = dataclasses.replace(machine, devices=1)
    if not hosts.leading():
        launch_hosts.follow(plan, machine)
        return []

    builder, runs = _opened(plan, folder, own)
    missing = tuple(unfinished(folder, runs))
    where = where or f"on {builder.placement}"
    log.info("%d of %d runs to train %s, in %s", len(missing), len(runs), where, folder)
    if not launch:
        train(folder, builder, runs, since)
        hosts.from_leader(None)
    elif missing:
        del builder
        launch(Assignment(study=folder.absolute(), machine=machine, runs=missing, since=since))
        _check_ended(folder, missing)
    return [run for run in runs if read_status(folder / run.name)[0] == "failed"]


def train(
    folder: Path, builder: JobBuilder, runs: Sequence[Run], since: float, wait: bool = True
) -> None:
    """In this process. Without `wait`, it may return while others still train some of `runs`."""
    # A run's best checkpoint can depend on its pair runs, so those go first.
    for pairs in (True, False):
        if part := [run for run in runs if (run.kind == "pair") == pairs]:
            groups = by_compiled_step(builder, unfinished(folder, part))
            ordered = dict.fromkeys([*(run for group in groups for run in group), *part])
            with compiling_ahead(builder, groups):
                work(folder, builder, list(ordered), since, wait or pairs)


def _launcher(folder: Path, runs: Sequence[Run], machine: Machine) -> tuple[Launch | None, str]:
    """What starts the workers, if this process is not to train, and how to say so."""
    if machine.launcher == "slurm":
        from datjax.study.execution import launch_slurm

        options = launch_slurm.read_options(machine.slurm, folder)
        return functools.partial(launch_slurm.launch, options=options), "through Slurm"
    if machine.workers != 1 and (
        added := launch_local.environments(machine, len(unfinished(folder, runs)))
    ):
        return functools.partial(launch_local.launch, added=added), f"with {len(added)} workers"
    return None, ""


def _opened(plan: Plan, folder: Path, machine: Machine) -> tuple[JobBuilder, Sequence[Run]]:
    """Checks the plan against the folder and the data, and then adds it to the folder."""
    try:
        known = merging.merged(folder, plan.spec)  # refuses a change before data are read
        located = plan.spec.model_copy(update={"data_dir": known.data_dir})
        builder = JobBuilder(located, plan.plugins, machine, plan.sources)
        asked = checked(plan, builder)
        builder.spec = merging.open_study(folder, asked, plan.plugins)
    except (UserError, OSError):
        hosts.from_leader(None)
        raise
    hosts.from_leader(builder.spec.model_dump_json())
    return builder, asked.runs


def _check_ended(folder: Path, runs: Sequence[Run]) -> None:
    """A worker that is killed, for want of memory perhaps, leaves its run unfinished."""
    for run in runs:
        if read_status(folder / run.name)[0] == "running":
            log.info("Waiting for %s, which another process is training.", run.name)
            with run_lock(folder / run.name):
                pass
    statuses = [read_status(folder / run.name)[0] for run in runs]
    if left := sum(status not in ("done", "diverged", "failed") for status in statuses):
        raise ChildProcessError(
            f"The workers ended with {left} of {len(runs)} runs unfinished. Their output may say "
            "why, and the same command takes those runs up again"
        )
