"""Every check and decision that comes before training. Nothing is written to the study here.

A real run, a dry run and an estimate all begin with `prepare`.
"""

import dataclasses
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

from datjax.errors import UserError
from datjax.study.execution.checks import check_devices
from datjax.study.execution.completing_plans import completed_spec
from datjax.study.execution.workspace import Workspace
from datjax.study.launch import allocation
from datjax.study.options import Machine
from datjax.study.planning import continuing
from datjax.study.planning.plan import Plan
from datjax.study.results.damage import to_train_again
from datjax.study.store.records import FINAL, Result, read_study
from datjax.study.store.spec import FILE_NAME, Run
from datjax.support.files import Lock, NoLocks, check_writable


@dataclasses.dataclass(frozen=True)
class Backlog:
    """What a plan has to do in its folder."""

    plan: Plan  # in the terms of the study there
    begun: Mapping[Run, Result]  # the study's runs, less those that are to start afresh
    lost_models: Mapping[Result, str]  # finished runs whose model is "damaged" or "missing"
    discarded: Sequence[Result]  # by --redo

    @property
    def missing(self) -> list[Run]:
        """Return the plan's runs that have not ended."""
        ended = {run for run, result in self.begun.items() if result.status in FINAL}
        return [run for run in self.plan.spec.runs if run not in ended]


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A plan that has passed every check, and where it is to train."""

    backlog: Backlog  # whose plan has the facts of its data, and only methods that can work
    workspace: Workspace
    allocation: allocation.Allocation
    slurm: Mapping[str, str | bool] | None  # the options of sbatch, if Slurm starts the workers

    @property
    def where(self) -> str:
        """Return the end of a phrase such as "12 runs to train …"."""
        workers = len(self.allocation.workers)
        if self.slurm is not None:
            return "through Slurm"
        if self.workspace.machine.distributed and jax.process_count() == 1:
            return "on all hosts"
        place = f"with {workers} workers" if workers else f"on {self.workspace.placement}"
        if self.allocation.spares_accelerators:
            return f"{place} (for networks so small, the CPU is faster than a GPU)"
        return place


def find_backlog(plan: Plan, folder: Path | None, machine: Machine) -> Backlog:
    """Compare the plan with any study in `folder`, without reading the data."""
    plan = continuing.continued(folder, plan)
    if not (folder and (folder / FILE_NAME).exists()):
        return Backlog(plan, {}, {}, ())
    study, asked = read_study(folder), set(plan.spec.runs)
    discarded = set(plan.discarded(study.spec.runs))
    redone = [result for result in study.results if result.run in discarded]
    lost = {
        result: why
        for result, why in to_train_again(study, machine.keep, plan.spec).items()
        if result.run in asked and result.run not in discarded
    }
    busy = [result.run.name for result in study.results if result.status == "running"]
    if redone and busy:
        raise UserError(f"Another process is training {busy[0]}. Stop it before you use --redo.")
    afresh = {*redone, *lost}
    begun = {result.run: result for result in study.results if result not in afresh}
    return Backlog(plan, begun, lost, [result for result in redone if result.status != "waiting"])


def prepare(backlog: Backlog, folder: Path | None, machine: Machine) -> Prepared:
    """Check the folder, the launcher, the data and every method, and share out the devices."""
    plan, machine, slurm = backlog.plan, _within_reach(backlog.plan, machine), None
    if machine.launcher == "slurm":
        from datjax.study.launch import on_slurm

        slurm = on_slurm.read_options(machine.slurm, folder or Path())
    if folder:
        _check_folder(folder)

    workspace = Workspace(plan.spec, plan.plugins, machine, plan.sources)
    shared = allocation.on_accelerators(workspace, backlog.missing)
    workspace.machine = dataclasses.replace(machine, devices=shared.devices)
    has_workers = bool(shared.workers) or slurm is not None
    if machine.dedicated and (has_workers or shared.spares_accelerators):
        jax.config.update("jax_platforms", "cpu")  # this process must leave the accelerators alone

    workspace.spec = completed_spec(plan, workspace)
    plan = dataclasses.replace(plan, spec=workspace.spec)
    continuing.continued(folder, plan)  # which now compares the data too
    backlog = dataclasses.replace(backlog, plan=plan)
    if not has_workers:
        check_devices(workspace, plan.spec.runs)
    if not (has_workers or shared.spares_accelerators or shared.devices != machine.devices):
        shared = allocation.on_cores(workspace, backlog.missing)
    return Prepared(backlog, workspace, shared, slurm)


def _within_reach(plan: Plan, machine: Machine) -> Machine:
    """Keep the study in this process if only this process holds its data or its code."""
    held = [f"the object {code.name}" for code in plan.objects]
    held += ["data in memory" for source in plan.sources.values() if source.in_memory]
    if held and (machine.launcher == "slurm" or (machine.workers or 1) > 1):
        raise UserError(
            f"Workers are other processes, which cannot reach {' or '.join(held)}. Leave out "
            "--workers and --launcher, or name files: a path for data, and FILE.py:NAME for code."
        )
    return dataclasses.replace(machine, workers=1) if held else machine


def _check_folder(folder: Path) -> None:
    """Check that a study can be written and locked in `folder`, which need not exist yet."""
    check_writable(folder / FILE_NAME)
    nearest = next(filter(os.path.lexists, (folder, *folder.absolute().parents)))
    trial = nearest / f".{uuid.uuid4().hex}.partial"
    try:
        with Lock(trial):
            pass
    except NoLocks as error:
        raise NoLocks(str(error).replace(f"of {nearest} ", f"of {folder} ", 1)) from None
    finally:
        trial.unlink(missing_ok=True)
