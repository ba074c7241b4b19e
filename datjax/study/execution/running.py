"""The one path from a plan to a finished study."""

import dataclasses
import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from datjax.errors import UserError
from datjax.files import check_writable
from datjax.phrases import some
from datjax.progress import counting
from datjax.study.damage import to_train_again
from datjax.study.execution import deriving, launch_hosts, launch_local
from datjax.study.execution.assignment import Assignment
from datjax.study.execution.capacity import cpu_workers
from datjax.study.execution.checks import check_devices, checked
from datjax.study.execution.jobs import JobBuilder
from datjax.study.execution.machine import Machine
from datjax.study.execution.precision import settle
from datjax.study.execution.worker import Worker, unfinished
from datjax.study.planning import merging
from datjax.study.planning.plan import Plan
from datjax.study.records import DONE, FINAL, MODEL, read_status, read_study, run_lock
from datjax.study.spec import FILE_NAME, Run
from datjax.terms import option
from datjax.timing import summary, timed
from datjax.training import hosts
from datjax.training.compile_cache import keep_compilations
from datjax.training.signals import Interruptible

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Launcher:
    launch: Callable[[Assignment], None]
    where: str  # as in "12 runs to train …"


@jax.enable_x64(False)  # in this thread alone, so that a caller's x64 changes no result
def run_study(plan: Plan, folder: Path, machine: Machine, began: float | None = None) -> list[Run]:
    """Trains what is missing in `folder`, and returns the runs that failed.

    `began` is the time from which the closing line counts.
    """
    began, machine = began or time.time(), _within_reach(plan, machine)
    if machine.dedicated:
        keep_compilations(machine.cache_dir)
    if not hosts.leading():
        launch_hosts.follow(plan, machine)
        return []

    with timed(began) as seconds:
        launcher = _elsewhere(folder, plan, machine)
        if launcher and machine.dedicated:  # this process must leave the accelerators to them
            jax.config.update("jax_platforms", "cpu")
        builder, runs = _opened(plan, folder, machine, training=not launcher)
        _reopen(folder, runs, machine)
        missing = tuple(unfinished(folder, runs))
        launcher = launcher or _on_cores(builder, missing)
        where = launcher.where if launcher else f"on {builder.placement}"
        log.info("%d of %d runs to train %s, in %s", len(missing), len(runs), where, folder)
        trained = [run for run in runs if not builder.spec.method(run).derived]
        of_workers = Counter(_work(folder, builder, trained, launcher, began))
        if derived := deriving.due(folder, builder.spec, runs):
            of_workers.update(_work(folder, builder, derived, launcher, time.time()))
    if missing:
        log.info("%s", summary(of_workers if launcher else seconds))
    return [run for run in runs if read_status(folder / run.name)[0] == "failed"]


def _work(
    folder: Path, builder: JobBuilder, runs: Sequence[Run], launcher: Launcher | None, since: float
) -> dict[str, float]:
    """Ends these runs, and returns the mean seconds that any workers spent on each phase."""
    missing = tuple(unfinished(folder, runs))
    if not launcher:
        _train_here(folder, builder, runs, missing, since)
    if not (launcher and missing):
        return {}
    builder.forget()
    work = Assignment(study=folder.absolute(), machine=builder.machine, runs=missing, since=since)
    with Interruptible():
        launcher.launch(work)
    _check_ended(folder, missing)
    return work.mean_seconds(time.time())


def _within_reach(plan: Plan, machine: Machine) -> Machine:
    """What only this process holds cannot go to workers."""
    data = (source for source in plan.sources.values() if source.in_memory)
    held = [f"the object {code.name}" for code in plan.objects] + ["data in memory" for _ in data]
    if held and (machine.launcher == "slurm" or (machine.workers or 1) > 1):
        raise UserError(
            f"Workers are other processes, which cannot reach {' or '.join(held)}. Leave out "
            "--workers and --launcher, or name files: a path for data, and FILE.py:NAME for code."
        )
    return dataclasses.replace(machine, workers=1) if held else machine


def _train_here(
    folder: Path, builder: JobBuilder, runs: Sequence[Run], missing: Sequence[Run], since: float
) -> None:
    if missing:
        builder.spec = settle(folder, missing, builder.placement.devices[0])
    hosts.from_leader(builder.spec.model_dump_json())
    ended = set(runs) - set(missing)
    with counting("Runs", len(runs), done=len(ended)) as on_runs:

        def on_end(run: Run) -> None:
            ended.add(run)
            on_runs(len(ended))

        Worker(folder, builder, since, on_end).work(missing)
    hosts.from_leader(None)


def _elsewhere(folder: Path, plan: Plan, machine: Machine) -> Launcher | None:
    """Workers in Slurm or on this machine's GPUs. Decided before this process touches a device."""
    if machine.launcher == "slurm":
        from datjax.study.execution import launch_slurm

        options = launch_slurm.read_options(machine.slurm, folder)
        return Launcher(functools.partial(launch_slurm.launch, options=options), "through Slurm")
    again = [run for run in plan.spec.runs if run.method in plan.redo]
    return _local(
        launch_local.on_gpus(machine, lambda: len({*unfinished(folder, plan.spec.runs), *again}))
    )


def _on_cores(builder: JobBuilder, missing: Sequence[Run]) -> Launcher | None:
    asked = builder.machine.workers
    if asked == 1 or len(missing) < 2 or builder.placement.accelerated:
        return None
    return _local(launch_local.on_cores(min(len(missing), asked or cpu_workers(builder, missing))))


def _local(added: list[dict[str, str]]) -> Launcher | None:
    launch = functools.partial(launch_local.launch, added=added)
    return Launcher(launch, f"with {len(added)} workers") if added else None


def _opened(
    plan: Plan, folder: Path, machine: Machine, training: bool
) -> tuple[JobBuilder, Sequence[Run]]:
    """Checks the plan against the folder and the data, and then adds it to the folder."""
    try:
        plan = merging.continued(folder, plan)  # refuses a change before data are read
        check_writable(folder / FILE_NAME)
        builder = JobBuilder(plan.spec, plan.plugins, machine, plan.sources)
        asked = checked(plan, builder)
        if training:
            check_devices(builder, asked.runs)
        builder.spec = merging.open_study(folder, asked, plan)
    except (UserError, OSError):
        hosts.from_leader(None)
        raise
    return builder, asked.runs


def _reopen(folder: Path, runs: Sequence[Run], machine: Machine) -> None:
    """A run that lacks its `done` is trained again."""
    found = to_train_again(read_study(folder), machine.keep)
    asked = set(runs)
    if again := {result.folder: why for result, why in found.items() if result.run in asked}:
        files = some([f"{run / MODEL} is {why}" for run, why in again.items()])
        log.warning("%s. Such a run is trained again (%s).", files, option("keep", machine.keep))
    for run in again:
        (run / DONE).unlink(missing_ok=True)
        (run / MODEL).unlink(missing_ok=True)


def _check_ended(folder: Path, runs: Sequence[Run]) -> None:
    """A worker that is killed, for want of memory perhaps, leaves its run unfinished."""
    for run in runs:
        if read_status(folder / run.name)[0] == "running":
            log.info("Waiting for %s, which another process is training.", run.name)
            with run_lock(folder / run.name):
                pass
    statuses = [read_status(folder / run.name)[0] for run in runs]
    if left := sum(status not in (*FINAL, "failed") for status in statuses):
        raise ChildProcessError(
            f"The workers ended with {left} of {len(runs)} runs unfinished. Their output may say "
            "why, and the same command takes those runs up again"
        )
