"""A run that adapts a selected model to its test domain. It leaves one record."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from datjax.errors import UserError
from datjax.inference import adapting
from datjax.inference.saved import SavedModel, read_model
from datjax.study.execution.learners import engine
from datjax.study.execution.learners.learner import Assigned, Learner, Learnt, as_derived
from datjax.study.execution.learners.rehearsal import adapted_scores
from datjax.study.execution.resolved import ResolvedRun
from datjax.study.execution.workspace import Workspace
from datjax.study.options import Machine
from datjax.study.results import selection
from datjax.study.results.saved_models import model_of_run
from datjax.study.results.selection import Chosen
from datjax.study.store import records
from datjax.study.store.discarding import discard_run
from datjax.study.store.records import MODEL, Result, StoredStudy
from datjax.study.store.spec import Run, StudySpec
from datjax.support.messages import option
from datjax.support.plugins.trust import Untrusted
from datjax.support.timing import phase
from datjax.training.model_spec import ModelSpec


def check(resolved: ResolvedRun, model_spec: ModelSpec, machine: Machine) -> None:
    """Refuse an adaptation that would have no model, or whose method needs classes."""
    if machine.distributed:
        raise UserError(engine.ONLY_TRAINS)
    if machine.keep == "none":
        raise UserError(f"it needs the trained models. Leave out {option('keep', 'none')}.")
    if model_spec.quantities and resolved.method.derived != "centre":
        raise UserError(engine.NEEDS_CLASSES)
    engine.check(resolved, model_spec, machine)


@phase("adapting")
def learn(assigned: Assigned) -> Learnt:
    """Adapt the model that the study's rule selects to each test domain, and score it there."""
    workspace, run = assigned.workspace, assigned.run
    method, dataset = workspace.spec.method(run), workspace.spec.datasets[run.dataset]
    if not (chosen := _source(assigned.study, workspace.spec, run)):
        raise RuntimeError(f"no run of {method.source} has finished, so there is nothing to adapt")
    model = _trained_model(workspace, chosen.result)
    job, model_spec = workspace.job(chosen.result.run)
    model = model.with_spec(class_shares=model_spec.class_shares)  # which an old file lacks
    record, declined = dict(chosen.record), {}
    predictions: dict[int, np.ndarray] = {}
    for env in run.test_envs:
        request = adapting.Recipe(method.derived, source=dataset.domains[env])
        adapted, scores, logits = adapted_scores(model, job, env, request)
        record |= scores
        if logits is None:
            declined[dataset.domains[env]] = adapted.declined
        else:
            predictions[env] = logits
    outcome: dict[str, Any] = {
        "source": _identity(chosen),
        "rule": dataset.rule,
        "declined": declined,
        "validation": chosen.validation,
        "baseline": chosen.result.outcome["baseline"],
    }
    if subgroups := chosen.result.outcome.get("subgroups"):
        outcome["subgroups"] = subgroups  # which stand for any domain where it has declined
    kept = adapted.model if len(run.test_envs) == 1 else None
    return Learnt([as_derived(record, run)], job, predictions, kept, outcome)


def discard_outdated(study: Path, spec: StudySpec, asked: Sequence[Run]) -> list[Run]:
    """Delete and return the adapted runs of these methods whose source a later draw has beaten."""
    sources, outdated = {(run.dataset, run.method) for run in asked}, []
    for run in spec.runs:
        method = spec.method(run)
        if not (method.is_adapted and (run.dataset, method.source) in sources):
            continue
        status, outcome = records.read_status(study / run.name)
        chosen = _source(study, spec, run) if status == "done" else None
        if chosen and outcome["source"] != _identity(chosen):
            discard_run(study / run.name)
            outdated.append(run)
    return outdated


def _trained_model(workspace: Workspace, result: Result) -> SavedModel:
    """Open a run's model, which may hold no code but that of this command."""
    try:
        return read_model(model_of_run(result.folder), named=list(workspace.plugins.values()))
    except Untrusted:
        raise UserError(
            f"{result.folder / MODEL} holds code that this command does not name, so it is not "
            f"that run's model. Train it again with {option('redo', result.run.method)}."
        ) from None


def _source(study: Path, spec: StudySpec, run: Run) -> Chosen | None:
    """Return the model that the study's rule selects, of which `run` is the adapted form."""
    place = run.model_copy(update={"method": spec.method(run).source})
    results = [
        records.read_result(study, other)
        for other in spec.runs
        if (other.method, other.trial) == (place.method, place.trial)
        if other.is_pair or selection.search_of(other) == place
    ]
    return next(iter(selection.select(StoredStudy(study, spec, results))), None)


def _identity(chosen: Chosen) -> list[Any]:
    """Return the chosen model's run and step, as an adapted run records its source."""
    return [chosen.result.run.name, chosen.record["step"]]


LEARNER = Learner("adapting", check, learn)
