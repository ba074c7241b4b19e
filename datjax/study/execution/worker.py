"""Training a study's runs one after another. Any number of workers can share a study."""

import json
import logging
import math
import shutil
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from datjax.algorithms import record_name
from datjax.errors import UserError
from datjax.files import write_text
from datjax.inference.saved import SavedModel, without_needless_code, write_model
from datjax.progress import counting, duration
from datjax.study import records, selection
from datjax.study.execution.jobs import JobBuilder, pretrained
from datjax.study.records import CHECKPOINTS, DONE, MODEL, RECORDS, STOPPED, Record
from datjax.study.spec import Run, StudySpec
from datjax.training import hosts
from datjax.training.evaluation import majority_logits, score_splits
from datjax.training.flatten import to_arrays
from datjax.training.loop import Diverged, Hooks, Job, Training
from datjax.training.model_spec import ModelSpec

log = logging.getLogger(__name__)
GLANCE = 0.2  # seconds; whoever only asks for a run's status holds its lock for less


def unfinished(study: Path, runs: Sequence[Run]) -> list[Run]:
    """A run that failed is tried again. One that diverged would only diverge again."""
    return [run for run in runs if not _has_ended(study, run)]


def _has_ended(study: Path, run: Run) -> bool:
    """Does not ask for the lock, which the caller may hold."""
    folder = study / run.name
    if (folder / DONE).exists():
        return records.read_result(study, run).status == "done"
    return any(line.get("status") == "diverged" for line in records.json_lines(folder / STOPPED))


def work(
    study: Path,
    builder: JobBuilder,
    runs: Sequence[Run],
    since: float = math.inf,
    wait: bool = True,
) -> None:
    """With `wait`, returns when each of `runs` has ended, whether here or in another process.

    A run that another process has failed at, after the time `since`, is not tried again.
    """
    todo, taken = unfinished(study, runs), []
    with counting("Runs", len(runs), done=len(runs) - len(todo)) as on_runs:
        for number, run in enumerate(todo, start=len(runs) - len(todo) + 1):
            if not _claim(study, builder, run, since, timeout=GLANCE):
                taken.append(run)
            on_runs(number - len(taken))
    for run in taken if wait else ():
        log.info("Waiting for %s, which another process is training.", run.name)
        _claim(study, builder, run, since, timeout=-1)


def _claim(study: Path, builder: JobBuilder, run: Run, since: float, timeout: float) -> bool:
    folder = study / run.name
    folder.mkdir(exist_ok=True)
    try:
        lock = records.run_lock(folder).acquire(timeout)
    except filelock.Timeout:
        return False
    with lock:
        just_failed = (folder / STOPPED).exists() and (folder / STOPPED).stat().st_mtime > since
        if not _has_ended(study, run) and not just_failed:
            _attempt(study, builder, run)
    _prune(study, builder.spec, run)
    return True


def title(spec: StudySpec, run: Run) -> str:
    dataset = spec.datasets[run.dataset]
    envs = run.train_envs(dataset) if run.kind == "single-source" else run.test_envs
    names = " and ".join(dataset.domains[env] for env in envs)
    role = f"from {names}" if run.kind == "single-source" else f"without {names}" if names else ""
    numbers = [f"draw {run.draw}"] * bool(run.draw) + [f"trial {run.trial}"] * bool(run.trial)
    return ", ".join([f"{run.method} on {run.dataset} {role}".strip(), *numbers])


def _attempt(study: Path, builder: JobBuilder, run: Run) -> None:
    """A run's own failure is recorded. One that would stop every run is raised."""
    folder, name = study / run.name, title(builder.spec, run)
    for leftover in (folder / DONE, folder / STOPPED, *folder.glob(".*.partial")):
        leftover.unlink(missing_ok=True)
    hosts.from_leader(run.model_dump_json())
    stopped: dict[str, Any]
    try:
        log.info("%s: done in %s", name, duration(_train(study, builder, run)))
        return
    except Diverged as error:
        stopped = {"status": "diverged", "cause": str(error), "step": error.step}
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    except (OSError, UserError):
        raise
    except Exception as error:
        stopped = {"status": "failed", "cause": _cause(error)}
        write_text(folder / "err.txt", "".join(traceback.format_exception(error)))
    write_text(folder / STOPPED, json.dumps(stopped) + "\n")
    log.warning("%s %s: %s", name, stopped["status"], stopped["cause"])
    if stopped["status"] == "failed" and hosts.several():
        raise ChildProcessError("After a failed run, the hosts are no longer in step")


def _cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:300]
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in first_line:
        return f"out of memory; lower batch_size or image_size, or pass --stream ({first_line})"
    return f"{type(error).__name__}: {first_line}"


def _train(study: Path, builder: JobBuilder, run: Run) -> float:
    began, folder, machine = time.monotonic(), study / run.name, builder.machine
    job, model_spec = builder.job(run)
    constant = {"hparams": model_spec.settings, "args": _arguments(builder, run, job)}

    def on_records(found: list[Record]) -> None:
        records.write_records(folder / RECORDS, (record | constant for record in found))
        if machine.tensorboard:
            write_curves(folder, found[-1])

    with counting(title(builder.spec, run), job.settings.steps) as on_step:
        rank = _ranking(study, builder.spec, run)
        hooks = Hooks(rank, on_step, on_records, folder / CHECKPOINTS, machine.checkpoint_every)
        training = Training(job, hooks)
        training.run()

    found = training.progress.records
    records.write_records(folder / RECORDS, (record | constant for record in found))
    if machine.keep != "none" and training.best:
        write_model(folder / MODEL, _model(builder.spec, run, model_spec, training))
    if machine.keep == "all":
        training.save()
    y = job.loader.examples.y
    majority = majority_logits(y[np.concatenate(job.sampler.rows)], len(model_spec.classes))
    outcome = {
        "records": len(found),
        "seconds": round(time.monotonic() - began, 2),
        "devices": str(builder.placement),
        "keep": machine.keep,
        "baseline": score_splits(majority, y, job.splits, job.metric),
    }
    write_text(folder / DONE, json.dumps(outcome, sort_keys=True) + "\n")
    if machine.keep != "all":
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    return time.monotonic() - began


def _ranking(study: Path, spec: StudySpec, run: Run) -> Callable[[Record], float | None]:
    """Makes the engine keep the checkpoint that the data set's rule will choose."""
    dataset = spec.datasets[run.dataset]
    if run.kind == "pair":
        return lambda record: None
    if dataset.rule in selection.AT_THE_END:
        return lambda record: record["step"]
    pairs = selection.pair_runs(dataset, run).values() if dataset.rule == "leave-one-out" else ()
    results = [records.read_result(study, pair) for pair in pairs]
    for pair in results:
        if pair.status not in ("done", "diverged"):
            raise RuntimeError(f"its checkpoint is chosen by {pair.run.name}, which has not ended")
    return selection.validator(dataset.rule, dataset, run, results)


def _arguments(builder: JobBuilder, run: Run, job: Job) -> dict[str, Any]:
    """As DomainBed's scripts expect them."""
    return {
        "algorithm": record_name(run.method),
        "checkpoint_freq": job.settings.interval,
        "data_dir": None,
        "dataset": builder.spec.datasets[run.dataset].record_name,
        "holdout_fraction": job.settings.holdout,
        "hparams": None,
        "hparams_seed": run.draw,
        "output_dir": run.name,
        "save_model_every_checkpoint": False,
        "seed": job.sampler.seed,
        "skip_model_save": builder.machine.keep == "none",
        "steps": job.settings.steps,
        "task": "domain_generalization",
        "test_envs": list(run.test_envs),
        "trial_seed": run.trial,
        "uda_holdout_fraction": 0,
        "val_envs": list(run.val_envs),
    }


def _model(spec: StudySpec, run: Run, model_spec: ModelSpec, training: Training) -> SavedModel:
    dataset = spec.datasets[run.dataset]
    origin = {
        "dataset": run.dataset,
        "method": run.method,
        "test_domains": [dataset.domains[env] for env in run.test_envs],
        "draw": run.draw,
        "trial": run.trial,
        "step": training.progress.best_step,
        "rule": dataset.rule,
    }
    backbone = to_arrays({"backbone": pretrained(model_spec)}) if model_spec.feature_scaling else {}
    return without_needless_code(SavedModel(model_spec, training.best | backbone, origin))


def _prune(study: Path, spec: StudySpec, run: Run) -> None:
    """Deletes the models of the draws that have lost, unless they were trained to be kept."""
    if run.kind == "pair":
        return
    dataset, place = spec.datasets[run.dataset], selection.search_of(run)
    candidates = [
        other for other in spec.runs if other.trial == run.trial and other.method == run.method
    ]
    candidates = [other for other in candidates if selection.search_of(other) == place]
    kept = [candidate for candidate in candidates if (study / candidate.name / MODEL).exists()]
    if len(kept) < 2:
        return
    pairs = [
        pair for candidate in kept for pair in selection.pair_runs(dataset, candidate).values()
    ]
    results = [records.read_result(study, other) for other in kept + pairs]
    winners = [
        chosen.result for chosen in selection.select(records.StoredStudy(study, spec, results))
    ]
    for result in results:
        if winners and result not in winners and result.outcome.get("keep") == "best":
            (result.folder / MODEL).unlink(missing_ok=True)


def write_curves(folder: Path, record: Record) -> None:
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder), filename_suffix=f".{record['step']}") as writer:
        for name, value in record.items():
            if value is not None and name != "step":
                writer.add_scalar(name, value, record["step"])
