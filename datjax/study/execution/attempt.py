"""One run in the hands of a worker: training it, and the files that this leaves."""

import logging
import shutil
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datjax.algorithms import record_name
from datjax.errors import UserError
from datjax.files import write_text
from datjax.inference import temperature
from datjax.metrics import METRICS
from datjax.progress import counting, duration
from datjax.study import records, selection
from datjax.study.calibration import LOSSES
from datjax.study.execution.deriving import derive
from datjax.study.execution.jobs import JobBuilder
from datjax.study.execution.keeping import discard_beaten, keep_model
from datjax.study.execution.outcomes import facts_of_tests
from datjax.study.heartbeat import Pulse, beating, read_heartbeat, remove_heartbeat
from datjax.study.records import CHECKPOINTS, DONE, RECORDS, STOPPED, Record, Result
from datjax.study.rules import RULES
from datjax.study.spec import Run, StudySpec
from datjax.terms import spoken
from datjax.timing import phase
from datjax.training import hosts
from datjax.training.loop import Diverged, Hooks, Job, Training

log = logging.getLogger(__name__)


class Failure(NamedTuple):
    cause: str
    out_of_memory: bool


def train(study: Path, builder: JobBuilder, run: Run, until: int | None) -> Failure | None:
    """A run's own failure is recorded and returned. One that would stop every run is raised."""
    folder, name = study / run.name, builder.spec.title(run)
    for leftover in (folder / DONE, folder / STOPPED, *folder.glob("**/.*.partial")):
        leftover.unlink(missing_ok=True)
    hosts.from_leader({"run": run.model_dump_json(), "until": until})
    try:
        with beating(folder) as pulse:
            if builder.spec.method(run).derived:
                derive(study, builder, run)
            else:
                _train(study, builder, run, until, pulse)
        return None
    except Diverged as error:
        log.warning("%s diverged: %s", name, error)
        _stop(folder, status="diverged", cause=str(error), step=error.step)
        return None
    except (OSError, UserError):
        raise
    except Exception as error:
        failure = _failure(error)
        write_text(folder / records.TRACEBACK, "".join(traceback.format_exception(error)))
    log.warning("%s failed: %s", name, spoken(failure.cause))
    _stop(folder, status="failed", time=time.time(), **failure._asdict())
    if hosts.several():
        raise ChildProcessError("After a failed run, the hosts are no longer in step")
    return failure


def prune(result: Result) -> None:
    """End a run that halving has cut, and keep the time that it took."""
    heartbeat = read_heartbeat(result.folder)
    _stop(result.folder, status="pruned", **({"seconds": heartbeat.seconds} if heartbeat else {}))


@phase("saving")
def _stop(folder: Path, **outcome: Any) -> None:
    records.write_ending(folder / STOPPED, outcome)
    remove_heartbeat(folder)
    if outcome["status"] != "failed":
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)


def _failure(error: Exception) -> Failure:
    first_line = str(error).strip().partition("\n")[0][:300]
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in first_line:
        remedy = "lower batch_size or image_size, or pass --stream"
        return Failure(f"out of memory; {remedy} ({first_line})", out_of_memory=True)
    return Failure(f"{type(error).__name__}: {first_line}", out_of_memory=False)


def _train(study: Path, builder: JobBuilder, run: Run, until: int | None, pulse: Pulse) -> None:
    folder, machine = study / run.name, builder.machine
    job, model_spec = builder.job(run)
    unrecorded = builder.spec.method(run).unrecorded
    hparams = {name: value for name, value in builder.values(run).items() if name not in unrecorded}
    constant = {"hparams": hparams, "args": _arguments(builder, run, job)}

    def on_records(found: list[Record], new: int) -> None:
        records.write_records(folder / RECORDS, (record | constant for record in found))
        if machine.tensorboard:
            _write_curves(folder, found[-new:])

    with counting(builder.spec.title(run), job.settings.steps) as on_step:
        rank = _ranking(study, builder.spec, run, until, constant)
        hooks = Hooks(
            rank=rank,
            on_step=on_step,
            on_records=on_records,
            checkpoints=folder / CHECKPOINTS,
            checkpoint_every=machine.checkpoint_every,
            on_call=pulse.note_call,
        )
        training = Training(job, hooks)
        pulse.start_training(training.progress.done, job.settings.interval)
        training.run(until)
    if until:
        training.save_pause()
        return
    if machine.keep == "all":
        training.save()

    with phase("saving"):
        keep_model(study, builder, run, model_spec, training)
        outcome = {
            "records": len(training.progress.records),
            "seconds": pulse.heartbeat().seconds,
            "devices": str(builder.placement),
            "keep": machine.keep,
            "baseline": job.trivial_scores(np.concatenate(job.sampler.rows)),
            LOSSES: _losses(builder.spec, run, training) if model_spec.classes else {},
        }
        has_groups = training.best and job.subgroups is not None
        outcome |= facts_of_tests(builder, run, job, training.best_logits() if has_groups else {})
        records.write_ending(folder / DONE, outcome)
        if machine.keep != "all":
            shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
        discard_beaten(study, builder.spec, run)
    log.info("%s: done in %s", builder.spec.title(run), duration(pulse.heartbeat().seconds))


def _losses(spec: StudySpec, run: Run, training: Training) -> dict[str, list[float]]:
    """Of the kept weights on each test domain, from which another model can get a temperature."""
    if not (training.best and run.is_estimate):
        return {}
    job, logits, names = training.job, training.best_logits(), spec.datasets[run.dataset].domains
    losses = {}
    for env in run.test_envs:
        y = job.loader.examples.y[job.splits[env].in_rows]
        # No temperature helps a row of a class that the model lacks.
        if (known := y < len(job.target.names)).any():
            losses[names[env]] = temperature.losses(y[known], logits[env][known])
    return losses


def _ranking(
    study: Path, spec: StudySpec, run: Run, until: int | None, constant: Record
) -> Callable[[Record], float | None]:
    """Makes the engine keep the checkpoint that the data set's rule will choose."""
    dataset = spec.datasets[run.dataset]
    if run.is_pair:
        return lambda record: None
    if RULES[dataset.rule].at_the_end:
        return lambda record: record["step"]
    results = [records.read_result(study, pair) for pair in run.chosen_by_runs(dataset)]
    for pair in results:
        if pair.status not in ("done", "diverged") and (pair.status == "failed" or not until):
            raise RuntimeError(f"its checkpoint is chosen by {pair.run.name}, which has not ended")
    validate = selection.validator(dataset.rule, dataset, run, results)
    merit = METRICS[dataset.metric].merit
    return lambda record: None if (score := validate(record | constant)) is None else merit(score)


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


def _write_curves(folder: Path, found: list[Record]) -> None:
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder), filename_suffix=f".{found[0]['step']}") as writer:
        for record in found:
            for name, value in record.items():
                if value is not None and name != "step":
                    writer.add_scalar(name, value, record["step"])
