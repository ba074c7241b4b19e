"""A run that adapts a selected model to its test domain. It leaves one record."""

from typing import Any

import numpy as np

from datjax.errors import UserError
from datjax.inference.adapting_recipe import METHODS, Recipe
from datjax.study.execution.learners import engine
from datjax.study.execution.learners.few_labels import adapted_to_labels
from datjax.study.execution.learners.learner import Assigned, Learner, Learnt, as_derived
from datjax.study.execution.learners.rehearsal import adapted_scores
from datjax.study.execution.learners.sources import identity, ranked_draws, trained_model
from datjax.study.execution.resolved import ResolvedRun
from datjax.study.options import Machine
from datjax.support.messages import option
from datjax.support.timing import phase
from datjax.training.model_spec import ModelSpec


def check(resolved: ResolvedRun, model_spec: ModelSpec, machine: Machine) -> None:
    """Refuse an adaptation that would have no model, or whose method needs classes."""
    if machine.distributed:
        raise UserError(engine.ONLY_TRAINS)
    if machine.keep == "none":
        raise UserError(f"it needs the trained models. Leave out {option('keep', 'none')}.")
    if model_spec.quantities and not METHODS[str(resolved.method.derived)].for_quantities:
        raise UserError(engine.NEEDS_CLASSES)
    engine.check(resolved, model_spec, machine)


@phase("adapting")
def learn(assigned: Assigned) -> Learnt:
    """Adapt the model that the study's rule selects to each test domain, and score it there."""
    workspace, run = assigned.workspace, assigned.run
    method, dataset = workspace.spec.method(run), workspace.spec.datasets[run.dataset]
    if not (chosen := next(iter(ranked_draws(assigned.study, workspace.spec, run)), None)):
        raise RuntimeError(f"no run of {method.source} has finished, so there is nothing to adapt")
    model = trained_model(workspace, chosen.result)
    job, model_spec = workspace.job(chosen.result.run)
    model = model.with_spec(class_shares=model_spec.class_shares)  # which an old file lacks
    record, declined, curves = dict(chosen.record), {}, {}
    predictions: dict[int, np.ndarray] = {}
    for env in run.test_envs:
        domain = dataset.domains[env]
        recipe = Recipe(method.derived, source=domain)
        if method.reads_labels:
            data, wanted = (
                workspace.run_data(run).whole,
                workspace.resolve(run).settings.labelled_rows,
            )
            adapted, job, logits, curves[domain] = adapted_to_labels(
                model, job, data, env, recipe, wanted
            )
            scores = {} if logits is None else job.scores([logits], [env])
        else:
            adapted, scores, logits = adapted_scores(model, job, env, recipe)
        record |= scores
        if logits is None:
            declined[domain] = adapted.declined
        else:
            predictions[env] = logits
    outcome: dict[str, Any] = {
        "source": identity(chosen),
        "rule": dataset.rule,
        "declined": declined,
        "validation": chosen.validation,
        "baseline": job.trivial_scores(np.concatenate(job.sampler.rows)),
    }
    if curves:
        outcome["by_labels"] = curves
    if subgroups := chosen.result.outcome.get("subgroups"):
        outcome["subgroups"] = subgroups  # which stand for any domain where it has declined
    kept = adapted.model if len(run.test_envs) == 1 else None
    return Learnt([as_derived(record, run)], job, predictions, kept, outcome)


LEARNER = Learner("adapting", check, learn)
