"""A run that fits one of scikit-learn's models to the network's inputs. It leaves one record."""

import math
from typing import Any

import numpy as np

from datjax.data.sampling import sampling_correction
from datjax.errors import UserError
from datjax.study.baselines import MOST_INPUTS, check_task, fit_baseline, make_estimator
from datjax.study.execution.learners import engine
from datjax.study.execution.learners.learner import Assigned, Learner, Learnt, as_derived
from datjax.study.execution.resolved import ResolvedRun
from datjax.study.options import Machine
from datjax.study.rules import mean_score
from datjax.support.metrics import RowWeights, weights_of
from datjax.support.timing import phase
from datjax.training.evaluation import of_in_splits, scored_parts
from datjax.training.loop import Job
from datjax.training.model_spec import ModelSpec


def check(resolved: ResolvedRun, model_spec: ModelSpec, machine: Machine) -> None:
    """Refuse inputs that scikit-learn cannot learn from."""
    if machine.distributed:
        raise UserError(engine.ONLY_TRAINS)
    engine.check(resolved, model_spec, machine)
    if not isinstance(baseline := _baseline(resolved), str):
        check_task(baseline, model_spec.target.task)
    if resolved.settings.frozen:
        return
    inputs = model_spec.preprocessing
    if inputs.has_tokens:
        raise UserError("it cannot read token ids. Use --frozen.")
    if inputs.pixels and (size := math.prod(inputs.input_shape)) > MOST_INPUTS:
        raise UserError(f"an image has {size:,} numbers, above {MOST_INPUTS:,}. Use --frozen.")


@phase("baselines")
def learn(assigned: Assigned) -> Learnt:
    """Fit the baseline to the run's training rows, and score it on every split."""
    workspace, run = assigned.workspace, assigned.run
    resolved, (job, model_spec) = workspace.resolve(run), workspace.job(run)
    x, y = job.loader.examples.x, job.loader.examples.y

    def inputs(rows: np.ndarray) -> np.ndarray:
        prepared = model_spec.preprocessing.apply(x[rows], np) if job.program.pixels else x[rows]
        return np.reshape(prepared, (len(rows), x[0].size))

    rows = np.concatenate(workspace.run_data(run).training_rows)
    weights, correction = _training_weights(job, rows)
    estimator = make_estimator(_baseline(resolved), job.target.task, run.trial)
    predict = fit_baseline(estimator, job.target, inputs(rows), y[rows], weights, run.trial)
    outputs = [predict(inputs(part)) + correction for part in scored_parts(job.splits)]

    args = {
        "dataset": resolved.dataset.record_name,
        "test_envs": list(run.test_envs),
        "trial_seed": run.trial,
    }
    record = job.scores(outputs) | {"step": 0, "hparams": {}, "args": args}
    validation = mean_score(record, resolved.train_envs, "out", job.metric)
    outcome = {"validation": validation or 0.0, "baseline": job.trivial_scores(rows)}
    by_domain = of_in_splits(outputs, job.splits)
    predictions = {env: by_domain[env] for env in run.test_envs}
    return Learnt([as_derived(record, run)], job, predictions, None, outcome)


def _baseline(resolved: ResolvedRun) -> Any:
    """Return the user's own estimator, or else the name of a built-in one."""
    name = str(resolved.method.derived)
    return resolved.plugins[name].load() if name in resolved.plugins else name


def _training_weights(job: Job, rows: np.ndarray) -> tuple[RowWeights, np.ndarray | float]:
    """Return the rows' weights, balanced as the settings ask, and what corrects the outputs."""
    y = job.loader.examples.y
    if job.settings.balanced_by(y, job.subgroups) is None:
        return weights_of(job.weights, rows), 0
    plain, balanced = job.row_weights(rows), job.balanced_weights(rows)
    if not job.settings.corrects_balance:
        return balanced, 0
    classes = len(job.target.names)
    natural, drawn = (np.bincount(y[rows], own / own.sum(), classes) for own in (plain, balanced))
    return balanced, sampling_correction(natural, drawn)


LEARNER = Learner("baselines", check, learn)
