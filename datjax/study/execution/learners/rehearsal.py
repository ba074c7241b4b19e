"""Adapting a model to a domain of its job, and finding out beforehand whether that helps."""

import dataclasses
from typing import Any

import numpy as np

from datjax.data.splits import Split
from datjax.inference import adapting
from datjax.inference.adapting_recipe import Recipe
from datjax.inference.saved import SavedModel
from datjax.study.execution.workspace import Workspace
from datjax.study.rules import mean_score
from datjax.study.store.spec import Run
from datjax.support.metrics import METRICS
from datjax.support.timing import phase
from datjax.training.evaluation import Scores, scored_parts
from datjax.training.loop import Hooks, Job, Training

MOST_DOMAINS = 4  # each costs a training of ERM


def inputs_at_cut(model: SavedModel, job: Job, rows: np.ndarray) -> np.ndarray:
    """Return what an adaptation acts on, for these rows of the job's data."""
    x = job.loader.examples.x[rows]
    is_prepared = not job.program.pixels  # as the loader holds them
    return adapting.at_cut(model, x, is_prepared) if model.spec.adapts_features else x


def adapted_scores(
    model: SavedModel, job: Job, env: int, request: Recipe
) -> tuple[adapting.Attempt, Scores, np.ndarray | None]:
    """Adapt to the inputs of a domain's `in` split, and score both of its splits.

    Return the outcome, the scores and the logits of the `in` split. An adaptation that declines
    has no scores and no logits, since the model's own stand.
    """
    parts = [inputs_at_cut(model, job, rows) for rows in scored_parts({env: job.splits[env]})]
    # Where `in` is the whole domain, its `out` rows stay unseen, to show how the gain carries over.
    is_spared = np.isin(*job.splits[env])
    seen = parts[0] if is_spared.all() else parts[0][~is_spared]
    outcome = adapting.adapt_at_cut(model, seen[adapting.sample(model, len(seen))], request)
    if outcome.declined:
        return outcome, {}, None
    logits = [adapting.logits_from_cut(outcome.model, part) for part in parts]
    return outcome, job.scores(logits, [env]), logits[0]


def rehearse(workspace: Workspace, run: Run) -> dict[str, Any] | None:
    """Hold some training domains out in turn, and return what infomax gains on each."""
    resolved = workspace.resolve(run)
    dataset, envs = resolved.dataset, resolved.train_envs
    if len(envs) < 2:
        return None
    spread = dict.fromkeys(envs[i * len(envs) // MOST_DOMAINS] for i in range(MOST_DOMAINS))
    tried = {dataset.domains[env]: _gain(workspace, run, env) for env in spread}
    gains = {name: gain for name, gain in tried.items() if gain is not None}
    return {"metric": dataset.metric, "gains": gains} if gains else None


def _gain(workspace: Workspace, run: Run, env: int) -> float | None:
    """Train ERM without `env`, and return how much better it does there once it is adapted."""
    inner = run.model_copy(update={"test_envs": (*run.test_envs, env)})
    known = workspace.run_data(run).known_rows  # which lack the groups and copies of a test domain
    job, model_spec = workspace.job(inner)
    held_out = Split(*(rows[np.isin(rows, known)] for rows in job.splits[env]))
    model_spec = model_spec.model_copy(update={"algorithm": "erm"})
    job = dataclasses.replace(
        job,
        program=dataclasses.replace(job.program, algorithm=model_spec.trained_algorithm()),
        hp=model_spec.hparams(),
        splits={**job.splits, env: held_out},
        settings=dataclasses.replace(job.settings, eval_every=job.settings.steps),
    )
    training = Training(job, Hooks(rank=lambda record: record["step"]))
    training.run()
    before = training.progress.records[-1]
    with phase("adapting"):
        accuracy = mean_score(before, workspace.resolve(inner).train_envs, "out", "accuracy")
        model = SavedModel(model_spec, training.best, {"accuracy": accuracy})
        after = before | adapted_scores(model, job, env, Recipe("infomax"))[1]
    old, new = (mean_score(record, [env], "in", job.metric) for record in (before, after))
    return None if old is None or new is None else METRICS[job.metric].merit(new - old)
