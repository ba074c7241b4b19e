"""The runs that follow training: a selected model adapted to its test domain, or a baseline.

Each leaves one record, so the rest of a study treats it as any other run.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datjax.algorithms import record_name
from datjax.errors import UserError
from datjax.inference import adapting
from datjax.inference.saved import SavedModel, read_model, write_model
from datjax.plugins.trust import Untrusted
from datjax.study import records, selection
from datjax.study.baselines import fit_baseline
from datjax.study.discarding import discard_run
from datjax.study.execution.jobs import JobBuilder
from datjax.study.execution.outcomes import facts_of_tests
from datjax.study.finding import model_of_run
from datjax.study.records import DONE, MODEL, RECORDS, Record, Result, StoredStudy
from datjax.study.rules import mean_score
from datjax.study.selection import Chosen
from datjax.study.spec import Run, StudySpec
from datjax.terms import option
from datjax.timing import phase
from datjax.training.evaluation import Scores, of_in_splits, scored_parts
from datjax.training.loop import Job


class Derived(NamedTuple):
    record: Record
    outcome: dict[str, Any]
    model: SavedModel | None = None


def due(study: Path, spec: StudySpec, asked: Sequence[Run]) -> list[Run]:
    """Derived runs of `asked`, and any whose source a later draw has beaten: those it clears."""
    sources = {(run.dataset, run.method) for run in asked}
    stale = []
    for run in (run for run in spec.runs if spec.method(run).is_adapted):
        if (run.dataset, spec.method(run).source) not in sources:
            continue
        status, outcome = records.read_status(study / run.name)
        chosen = _chosen(study, spec, run) if status == "done" else None
        if chosen and outcome["source"] != _identity(chosen):
            discard_run(study / run.name)
            stale.append(run)
    return list(dict.fromkeys([*(run for run in asked if spec.method(run).derived), *stale]))


def derive(study: Path, builder: JobBuilder, run: Run) -> None:
    began, folder = time.monotonic(), study / run.name
    is_adapted = builder.spec.method(run).is_adapted
    with phase("adapting" if is_adapted else "baselines"):
        record, outcome, model = (_adapted if is_adapted else _baseline)(study, builder, run)
    args = {"algorithm": record_name(run.method), "hparams_seed": 0, "output_dir": run.name}
    with phase("saving"):
        records.write_records(folder / RECORDS, [record | {"args": record["args"] | args}])
        if model:
            write_model(folder / MODEL, model)
        outcome |= {"records": 1, "seconds": round(time.monotonic() - began, 2)}
        records.write_ending(folder / DONE, outcome)


def adapted_scores(
    model: SavedModel, job: Job, env: int, request: adapting.Request
) -> tuple[adapting.Outcome, Scores, np.ndarray | None]:
    """Adapts to the inputs of a domain's `in` split, and scores both of its splits.

    Last come the logits of that split. If it declines there are none, since the model's own stand.
    """
    x, splits = job.loader.examples.x, {env: job.splits[env]}
    prepared = not job.program.pixels  # as the loader holds them
    parts = [
        adapting.at_cut(model, x[rows], prepared) if model.spec.adapts_features else x[rows]
        for rows in scored_parts(splits)
    ]
    outcome = adapting.adapt_at_cut(model, parts[0][adapting.sample(model, len(parts[0]))], request)
    if outcome.declined:
        return outcome, {}, None
    logits = [adapting.logits_from_cut(outcome.model, part) for part in parts]
    return outcome, job.scores(logits, [env]), logits[0]


def _adapted(study: Path, builder: JobBuilder, run: Run) -> Derived:
    method, dataset = builder.spec.method(run), builder.spec.datasets[run.dataset]
    if not (chosen := _chosen(study, builder.spec, run)):
        raise RuntimeError(f"no run of {method.source} has finished, so there is nothing to adapt")
    model = _trained_model(builder, chosen.result)
    job, today = builder.job(chosen.result.run)
    model = model.with_spec(class_shares=today.class_shares)  # which an old file lacks
    record = dict(chosen.record)
    declined: dict[str, str] = {}
    logits: dict[int, np.ndarray] = {}
    for env in run.test_envs:
        request = adapting.Request(method.derived, source=dataset.domains[env])
        outcome, scores, found = adapted_scores(model, job, env, request)
        logits |= {} if found is None else {env: found}
        record |= scores
        declined |= {dataset.domains[env]: outcome.declined} if outcome.declined else {}
    facts: dict[str, Any] = {
        "source": _identity(chosen),
        "rule": dataset.rule,
        "declined": declined,
    }
    facts |= {"validation": chosen.validation, "baseline": chosen.result.outcome["baseline"]}
    facts |= facts_of_tests(builder, run, job, logits)
    if before := chosen.result.outcome.get("subgroups"):
        facts["subgroups"] = before | facts["subgroups"]
    return Derived(record, facts, outcome.model if len(run.test_envs) == 1 else None)


def _trained_model(builder: JobBuilder, result: Result) -> SavedModel:
    """Open a run's model, which may hold no code but that of this command."""
    try:
        return read_model(model_of_run(result.folder), named=list(builder.plugins.values()))
    except Untrusted:
        raise UserError(
            f"{result.folder / MODEL} holds code that this command does not name, so it is not "
            f"that run's model. Train it again with {option('redo', result.run.method)}."
        ) from None


def _baseline(study: Path, builder: JobBuilder, run: Run) -> Derived:
    from sklearn.utils.class_weight import compute_sample_weight

    (job, model_spec), dataset = builder.job(run), builder.spec.datasets[run.dataset]
    x, y = job.loader.examples.x, job.loader.examples.y

    def inputs(rows: np.ndarray) -> np.ndarray:
        found = model_spec.preprocessing.apply(x[rows], np) if job.program.pixels else x[rows]
        return np.reshape(found, (len(rows), x[0].size))

    rows, name = np.concatenate(builder.training_rows(run)), builder.spec.method(run).derived
    by = {"classes": y, "groups": job.subgroups}.get(job.settings.balance)
    weights = None if by is None else compute_sample_weight("balanced", by[rows])
    outputs = fit_baseline(str(name), job.target, inputs(rows), y[rows], weights, run.trial)
    said = [outputs(inputs(part)) for part in scored_parts(job.splits)]
    scores, facts = (
        job.scores(said),
        facts_of_tests(builder, run, job, of_in_splits(said, job.splits)),
    )
    args = {"dataset": dataset.record_name, "test_envs": list(run.test_envs)}
    record = scores | {"step": 0, "hparams": {}, "args": args | {"trial_seed": run.trial}}
    validation = mean_score(record, run.train_envs(dataset), "out", job.metric)
    return Derived(
        record, facts | {"validation": validation or 0.0, "baseline": job.trivial_scores(rows)}
    )


def _chosen(study: Path, spec: StudySpec, run: Run) -> Chosen | None:
    """The model that the study's rule selects, of which `run` is the adapted form."""
    place = run.model_copy(update={"method": spec.method(run).source})
    alike = (one for one in spec.runs if (one.method, one.trial) == (place.method, place.trial))
    needed = [one for one in alike if one.is_pair or selection.search_of(one) == place]
    results = [records.read_result(study, one) for one in needed]
    return next(iter(selection.select(StoredStudy(study, spec, results))), None)


def _identity(chosen: Chosen) -> list[Any]:
    return [chosen.result.run.name, chosen.record["step"]]
