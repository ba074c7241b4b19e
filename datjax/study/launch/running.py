"""The one path from a plan to a finished study."""

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax

from datjax.errors import UserError
from datjax.study.execution.learners.sources import discard_outdated
from datjax.study.execution.precision import settle
from datjax.study.execution.worker import Worker, unfinished
from datjax.study.execution.workspace import Workspace
from datjax.study.launch import on_several_hosts, on_this_machine
from datjax.study.launch.assignment import Assignment
from datjax.study.launch.preparation import Prepared, find_backlog, prepare
from datjax.study.options import Machine
from datjax.study.planning import merging
from datjax.study.planning.plan import Plan
from datjax.study.store.records import DONE, FINAL, MODEL, Result, read_status, run_lock
from datjax.study.store.spec import Run
from datjax.support.messages import abbreviate_list, counted, option
from datjax.support.progress import counting
from datjax.support.timing import summary, timed
from datjax.training import hosts
from datjax.training.compile_cache import keep_compilations
from datjax.training.signals import Interruptible

log = logging.getLogger(__name__)

Launcher = Callable[[Assignment], None]  # starts workers, and returns when they have ended


@jax.enable_x64(False)  # in this thread alone, so that a caller's x64 changes no result
def run_study(plan: Plan, folder: Path, machine: Machine, began: float | None = None) -> list[Run]:
    """Train what is missing in `folder`, and return the runs that failed.

    `began` is the time from which the closing line counts.
    """
    began = began or time.time()
    if machine.dedicated:
        keep_compilations(machine.cache_dir)
    if machine.distributed and not hosts.leading():  # to ask JAX is to take the devices
        on_several_hosts.follow(plan, machine)
        return []

    with timed(began) as seconds:
        prepared = _opened(plan, folder, machine)
        workspace, runs = prepared.workspace, prepared.backlog.plan.spec.runs
        _reopen(prepared.backlog.lost_models, machine)
        missing, launcher, where = unfinished(folder, runs), _launcher(prepared), prepared.where
        log.info("%d of %d runs to train %s, in %s", len(missing), len(runs), where, folder)
        trained = [run for run in runs if not workspace.spec.method(run).derived]
        asked = [run for run in runs if workspace.spec.method(run).derived]
        if asked and missing:
            log.info(
                "Networks to train: %d. Adapted, combined and baseline runs: %d.",
                len(trained),
                len(asked),
            )
        title = "Trained runs" if asked else "Runs"
        of_workers = Counter(_work(folder, workspace, trained, launcher, began, title))
        outdated = discard_outdated(folder, workspace.spec, runs)
        if derived := list(dict.fromkeys(asked + outdated)):
            of_workers.update(
                _work(folder, workspace, derived, launcher, time.time(), "Runs made from them")
            )
    if missing:
        log.info("%s", summary(of_workers if launcher else seconds))
    return [run for run in runs if read_status(folder / run.name)[0] == "failed"]


def _opened(plan: Plan, folder: Path, machine: Machine) -> Prepared:
    """Check the plan against the folder and the data, and then add it to the folder."""
    try:
        prepared = prepare(find_backlog(plan, folder, machine), folder, machine)
        if discarded := prepared.backlog.discarded:
            log.info("Deleting %s, to be trained again.", counted(len(discarded), "run"))
        prepared.workspace.spec = merging.open_study(folder, prepared.backlog.plan)
    except (UserError, OSError):
        hosts.from_leader(None)
        raise
    return prepared


def _launcher(prepared: Prepared) -> Launcher | None:
    """Return what starts the workers, or None if this process trains."""
    if prepared.slurm is not None:
        from datjax.study.launch import on_slurm

        return functools.partial(on_slurm.launch, options=prepared.slurm)
    workers = prepared.allocation.workers
    return functools.partial(on_this_machine.launch, added=workers) if workers else None


def _work(
    folder: Path,
    workspace: Workspace,
    runs: Sequence[Run],
    launcher: Launcher | None,
    since: float,
    title: str,
) -> dict[str, float]:
    """Bring these runs to their end, and return any workers' mean seconds by phase."""
    missing = tuple(unfinished(folder, runs))
    if not launcher:
        _train_here(folder, workspace, runs, missing, since, title)
    if not (launcher and missing):
        return {}
    workspace.forget()
    work = Assignment(
        study=folder.absolute(),
        machine=workspace.machine,
        runs=missing,
        code=tuple(workspace.plugins),
        since=since,
        title=title,
    )
    with Interruptible():
        launcher(work)
    _check_ended(folder, missing)
    return work.mean_seconds(time.time())


def _train_here(
    folder: Path,
    workspace: Workspace,
    runs: Sequence[Run],
    missing: Sequence[Run],
    since: float,
    title: str,
) -> None:
    """Train the `missing` runs in this process, and count them among all `runs`."""
    if missing:
        workspace.spec = settle(folder, missing, workspace.placement.devices[0])
    hosts.from_leader(workspace.spec.model_dump_json())
    ended = set(runs) - set(missing)
    with counting(title, len(runs), done=len(ended)) as on_runs:

        def on_end(run: Run) -> None:
            ended.add(run)
            on_runs(len(ended))

        Worker(folder, workspace, since, on_end).work(missing)
    hosts.from_leader(None)


def _reopen(lost_models: Mapping[Result, str], machine: Machine) -> None:
    """Have these finished runs trained again, as any run is that lacks its `done`."""
    if lost_models:
        files = abbreviate_list(
            [f"{result.folder / MODEL} is {why}" for result, why in lost_models.items()]
        )
        log.warning("%s. Such a run is trained again (%s).", files, option("keep", machine.keep))
    for result in lost_models:
        (result.folder / DONE).unlink(missing_ok=True)
        (result.folder / MODEL).unlink(missing_ok=True)


def _check_ended(folder: Path, runs: Sequence[Run]) -> None:
    """Raise if a run is unfinished, as when its worker was killed for want of memory."""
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
