"""A run that makes one model of a search's finished draws. It leaves one record."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from datjax.errors import UserError
from datjax.inference import combined
from datjax.inference.saved import SavedModel
from datjax.study.execution.learners import engine
from datjax.study.execution.learners.learner import Assigned, Learner, Learnt, as_derived
from datjax.study.execution.learners.sources import identity, ranked_draws, trained_model
from datjax.study.execution.resolved import ResolvedRun
from datjax.study.execution.workspace import Workspace
from datjax.study.options import Machine
from datjax.study.results.selection import Chosen
from datjax.study.rules import mean_score
from datjax.support.messages import option
from datjax.support.metrics import weights_of
from datjax.support.settings import declared
from datjax.support.timing import phase
from datjax.training.evaluation import Evaluator, of_in_splits, scored_parts
from datjax.training.flatten import from_arrays
from datjax.training.loop import Job
from datjax.training.model_spec import ModelSpec
from datjax.training.settings import DataSettings, FrozenSettings
from datjax.training.step import Weights

# The members of one model read the same inputs, and are scored on the same rows. With one `balance`
# they also have the same trees, and only so can a soup average those.
SHARED = {*declared(DataSettings), *declared(FrozenSettings)}
SHARED |= {"holdout", "eval_limit", "weights", "balance"}


class Draw(NamedTuple):
    """A finished draw, with its model."""

    chosen: Chosen
    model: SavedModel


class Combination(NamedTuple):
    """A model, the draws that it is made of, and its outputs on each part that is scored."""

    model: SavedModel
    draws: Sequence[Draw]
    outputs: list[np.ndarray]


def check(resolved: ResolvedRun, model_spec: ModelSpec, machine: Machine) -> None:
    """Refuse a combination that would have no models, or models that do not fit together."""
    method = resolved.method
    source = resolved.spec.methods[resolved.run.dataset][str(method.source)]
    if machine.distributed:
        raise UserError(engine.ONLY_TRAINS)
    if machine.keep == "none":
        raise UserError(f"it needs the trained models. Leave out {option('keep', 'none')}.")
    if varied := source.varied & SHARED:
        raise UserError(f"its draws must agree in {min(varied)}. Make a variant for each value.")
    if method.derived == "soup" and not source.shares_start:
        raise UserError(
            "a soup needs draws that start from the same weights, and those of this study did not. "
            f"Train them again with {option('redo', str(method.source))}."
        )


@phase("combining")
def learn(assigned: Assigned) -> Learnt:
    """Combine the models of the search that this run stands for, and score the result."""
    workspace, run = assigned.workspace, assigned.run
    method, resolved = workspace.spec.method(run), workspace.resolve(run)
    if not (ranked := ranked_draws(assigned.study, workspace.spec, run)):
        raise RuntimeError(f"no run of {method.source} has finished, so there is none to combine")
    draws = [Draw(chosen, trained_model(workspace, chosen.result)) for chosen in ranked]
    job, _ = workspace.job(ranked[0].result.run)
    model, used, outputs = COMBINERS[str(method.derived)](workspace, job, draws)

    leading = ranked[0].record
    about: dict[str, Any] = {"step": leading["step"], "hparams": {}, "args": leading["args"]}
    record = job.scores(outputs) | about
    numbers = sorted(draw.chosen.result.run.draw for draw in used)
    skill = "r2" if model.spec.quantities else "accuracy"  # for the guards of adapting
    origin: dict[str, Any] = {"method": run.method, "draws": numbers}
    origin[skill] = mean_score(record, resolved.train_envs, "out", skill)
    outcome = {
        "source": sorted(map(identity, ranked)),
        "draws": numbers,
        "rule": resolved.dataset.rule,
        "validation": mean_score(record, job.swad_envs, "out", job.metric) or 0.0,
        "baseline": ranked[0].result.outcome["baseline"],
    }
    by_domain = of_in_splits(outputs, job.splits)
    predictions = {env: by_domain[env] for env in run.test_envs}
    model = dataclasses.replace(model, origin=model.origin | origin)
    return Learnt([as_derived(record, run)], job, predictions, model, outcome)


def _ensemble(workspace: Workspace, job: Job, draws: Sequence[Draw]) -> Combination:
    """Average the draws' outputs. Each is computed by the program that evaluated it in training."""
    used = [draw for draw in draws if combined.can_share_an_ensemble(draws[0].model, draw.model)]
    parts = scored_parts(job.splits)
    totals = [np.zeros((len(rows), job.program.task.num_classes)) for rows in parts]
    for chosen, model in used:
        own = dataclasses.replace(job, program=workspace.job(chosen.result.run)[0].program)
        for total, outputs in zip(totals, _predicting(own, model, parts)(model), strict=True):
            total += outputs
    means = [(total / len(used)).astype(np.float32) for total in totals]
    return Combination(combined.ensemble([draw.model for draw in used]), used, means)


def _soup(workspace: Workspace, job: Job, draws: Sequence[Draw]) -> Combination:
    """Average weights greedily: from the chosen draw on, each joins unless it raises the loss.

    That is the loss on the held-back rows. It keeps out a draw that has left the others' valley.
    """
    held_back = [rows for env in job.swad_envs if len(rows := job.splits[env].out_rows)]
    first, y = draws[0].model, job.loader.examples.y
    predict = _predicting(job, first, held_back)

    def loss(model: SavedModel) -> float:
        by_domain = zip(held_back, predict(model), strict=True)
        return sum(job.target.loss(y[r], out, weights_of(job.weights, r)) for r, out in by_domain)

    used, best, least = [draws[0]], first, loss(first)
    for draw in (draw for draw in draws[1:] if combined.can_share_a_soup(first, draw.model)):
        tried = combined.soup([member.model for member in (*used, draw)])
        if (own := loss(tried)) <= least:
            used, best, least = [*used, draw], tried, own
    return Combination(best, used, _predicting(job, first, scored_parts(job.splits))(best))


def _predicting(
    job: Job, like: SavedModel, parts: Sequence[np.ndarray]
) -> Callable[[SavedModel], list[np.ndarray]]:
    """Return the function from a model that is shaped `like` this one to its outputs on `parts`."""
    evaluator, placement = Evaluator(job.program, job.loader, parts), job.program.placement
    hp, shapes = placement.put(jax.tree.map(np.asarray, job.hp)), like.weights._asdict()

    def predict(model: SavedModel) -> list[np.ndarray]:
        weights = placement.put(Weights(**from_arrays(model.arrays, shapes)))
        return evaluator.logits(hp, weights, pause=lambda: None)

    return predict


COMBINERS = {"ensemble": _ensemble, "soup": _soup}
LEARNER = Learner("combining", check, learn)
