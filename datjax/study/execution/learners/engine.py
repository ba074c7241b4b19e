"""A run that the engine trains."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from datjax.algorithms import record_name
from datjax.data.labelled_examples import roles_in
from datjax.errors import UserError
from datjax.inference import temperature
from datjax.inference.rule_fitting import HeldOut
from datjax.inference.saved import SavedModel, without_needless_code
from datjax.study.execution.learners.learner import Assigned, Learner, Learnt
from datjax.study.execution.learners.rehearsal import rehearse
from datjax.study.execution.resolved import ResolvedRun
from datjax.study.options import Machine
from datjax.study.results import selection
from datjax.study.results.calibration import LOSSES
from datjax.study.rules import mean_score
from datjax.study.store import records
from datjax.study.store.records import CHECKPOINTS, RECORDS, Record, by_column
from datjax.support.progress import counting
from datjax.support.timing import phase
from datjax.training.flatten import to_arrays
from datjax.training.loop import Hooks, Job, Training
from datjax.training.model_spec import ModelSpec

ONLY_TRAINS = (
    "--distributed only trains. Add --adapt, --combine and --baselines in a second command "
    "without it, and set rehearse=false."
)
NEEDS_CLASSES = "infomax and prior need classes. A regression can be adapted by centre or labels."


def check(resolved: ResolvedRun, model_spec: ModelSpec, machine: Machine) -> None:
    """Refuse a rehearsal or a centring that these data or this machine do not allow."""
    settings, inputs = resolved.settings, model_spec.preprocessing
    if settings.rehearse and machine.distributed:
        raise UserError(ONLY_TRAINS)
    if settings.rehearse and model_spec.quantities:
        raise UserError(NEEDS_CLASSES)
    if settings.centre and inputs.adapts_features and not settings.frozen:
        raise UserError("centre needs a table, arrays or frozen features, not pixels or tokens.")
    if settings.centre and inputs.numeric == 0:
        raise UserError("centre moves numbers, and the table has only categories.")


def learn(assigned: Assigned) -> Learnt | None:
    """Train the run from its last checkpoint, to its end or until it is to pause."""
    workspace, run, folder = assigned.workspace, assigned.run, assigned.folder
    resolved, machine = workspace.resolve(run), workspace.machine
    job, model_spec = workspace.job(run)
    constant = {"hparams": resolved.recorded_values, "args": _arguments(resolved, job, machine)}

    def on_records(so_far: list[Record], new: int) -> None:
        records.write_records(folder / RECORDS, (record | constant for record in so_far))
        if machine.tensorboard:
            _write_curves(folder, so_far[-new:])

    with counting(resolved.title, job.settings.steps, unit="steps") as on_step:
        hooks = Hooks(
            rank=_ranking(assigned, resolved, constant),
            on_step=on_step,
            on_records=on_records,
            checkpoints=folder / CHECKPOINTS,
            checkpoint_every=machine.checkpoint_every,
            on_call=assigned.pulse.note_call,
        )
        training = Training(job, hooks)
        assigned.pulse.start_training(training.progress.done, job.settings.interval)
        training.run(assigned.until)
    if assigned.until:
        training.save_pause()
        return None
    if machine.keep == "all":
        training.save()

    with phase("saving"):
        is_kept = machine.keep != "none" and training.best
        model = _kept_model(assigned, model_spec, training) if is_kept else None
        outputs = training.best_logits() if training.best and run.test_envs else {}
        predictions = {env: outputs[env] for env in run.test_envs if env in outputs}
        has_losses = model_spec.classes and run.is_estimate
        outcome = {
            "devices": str(workspace.placement),
            "keep": machine.keep,
            "trees": bool(job.forests),
            "penalty_start": int(max(resolved.algorithm.penalty_starts(resolved.hp), default=0)),
            "baseline": job.trivial_scores(np.concatenate(job.sampler.rows)),
            LOSSES: _losses(resolved, job, predictions) if has_losses else {},
        }
    finished = [record | constant for record in training.progress.records]
    return Learnt(finished, job, predictions, model, outcome, training.progress.best_step)


def _kept_model(assigned: Assigned, model_spec: ModelSpec, training: Training) -> SavedModel:
    """Return the weights that the data set's rule has chosen, with all that a model stores."""
    workspace, run, progress = assigned.workspace, assigned.run, training.progress
    resolved, run_data = workspace.resolve(run), workspace.run_data(run)
    dataset = resolved.dataset
    (kept,) = (record for record in progress.records if record["step"] == progress.best_step)
    skill = "r2" if model_spec.quantities else "accuracy"  # for the guards of adapting
    origin: dict[str, Any] = {
        "dataset": run.dataset,
        "method": run.method,
        "test_domains": [dataset.domains[env] for env in run.test_envs],
        "draw": run.draw,
        "trial": run.trial,
        "step": progress.best_step,
        "rule": dataset.rule,
        skill: mean_score(kept, resolved.train_envs, "out", skill),
    }
    if resolved.settings.rehearse:
        if workspace.machine.keep != "all":  # or else it has just been saved
            training.save_pause()  # so that a stop in the rehearsal loses none of the run
        origin["rehearsal"] = rehearse(workspace, run)
    frozen = {"backbone": model_spec.pretrained()} if model_spec.feature_scaling else {}
    arrays = training.best | to_arrays(frozen) | run_data.summary
    history, roles = by_column(progress.records, dataset.domains), roles_in(dataset.options)
    return without_needless_code(
        SavedModel(model_spec, arrays, origin, run_data.labels, history, roles)
    )


def _losses(
    resolved: ResolvedRun, job: Job, predictions: dict[int, np.ndarray]
) -> dict[str, list[float]]:
    """Return each test domain's losses, from which another model can get a temperature."""
    losses = {}
    for env, logits in predictions.items():
        rows = job.splits[env].in_rows
        y = job.loader.examples.y[rows]
        # No temperature helps a row of a class that the model lacks.
        if (known := y < len(job.target.names)).any():
            domain = HeldOut(y, logits, job.row_weights(rows)).where(known)
            curve = temperature.loss_curve(domain, temperature.RECORDED_EXPONENTS)
            losses[resolved.dataset.domains[env]] = list(curve.losses)
    return losses


def _ranking(
    assigned: Assigned, resolved: ResolvedRun, constant: Record
) -> Callable[[Record], float | None]:
    """Return the rank by which the engine keeps the checkpoint that the rule will choose."""
    run, dataset = resolved.run, resolved.dataset
    if run.is_pair:
        return lambda record: None
    pairs = [records.read_result(assigned.study, pair) for pair in run.chosen_by_runs(dataset)]
    for pair in pairs:
        has_ended = pair.status in ("done", "diverged")
        if pair.status == "failed" or not (has_ended or assigned.until):
            raise RuntimeError(f"its checkpoint is chosen by {pair.run.name}, which has not ended")
    rank = selection.ranker(dataset.rule, dataset, run, pairs)
    return lambda record: rank(record | constant)


def _arguments(resolved: ResolvedRun, job: Job, machine: Machine) -> dict[str, Any]:
    """Return the run's identity as DomainBed's scripts expect it."""
    run = resolved.run
    return {
        "algorithm": record_name(run.method),
        "checkpoint_freq": job.settings.interval,
        "data_dir": None,
        "dataset": resolved.dataset.record_name,
        "holdout_fraction": job.settings.holdout,
        "hparams": None,
        "hparams_seed": run.draw,
        "output_dir": run.name,
        "save_model_every_checkpoint": False,
        "seed": job.sampler.seed,
        "skip_model_save": machine.keep == "none",
        "steps": job.settings.steps,
        "task": "domain_generalization",
        "test_envs": list(run.test_envs),
        "trial_seed": run.trial,
        "uda_holdout_fraction": 0,
        "val_envs": list(run.val_envs),
    }


def _write_curves(folder: Path, new: list[Record]) -> None:
    """Add the new records' numbers to the run's TensorBoard files."""
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder), filename_suffix=f".{new[0]['step']}") as writer:
        for record in new:
            for name, value in record.items():
                if value is not None and name != "step":
                    writer.add_scalar(name, value, record["step"])


LEARNER = Learner("steps", check, learn)
