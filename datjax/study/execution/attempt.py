"""One run in the hands of a worker: training it, and the files that this leaves."""

import logging
import shutil
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datjax.data.domains import DomainData
from datjax.errors import UserError
from datjax.inference.saved import write_model
from datjax.study.execution.domain_facts import domain_facts
from datjax.study.execution.held_out import run_predictions
from datjax.study.execution.learners import learner_of
from datjax.study.execution.learners.learner import Assigned, Learnt
from datjax.study.execution.workspace import Workspace
from datjax.study.results import selection
from datjax.study.store import records
from datjax.study.store.heartbeat import beating, read_heartbeat, remove_heartbeat
from datjax.study.store.predictions import write_predictions
from datjax.study.store.records import (
    CHECKPOINTS,
    DONE,
    FINAL,
    MODEL,
    RECORDS,
    STOPPED,
    Result,
    StoredStudy,
)
from datjax.study.store.spec import Run
from datjax.support.files import remove_leftovers, write_text
from datjax.support.messages import flags_to_keywords
from datjax.support.metrics import by_subgroup, score, weights_of
from datjax.support.progress import duration
from datjax.support.timing import phase
from datjax.training import hosts
from datjax.training.loop import Diverged

log = logging.getLogger(__name__)


class Failure(NamedTuple):
    """Why a run failed."""

    cause: str
    out_of_memory: bool


def train(study: Path, workspace: Workspace, run: Run, until: int | None) -> Failure | None:
    """Carry out a run. Record and return its own failure, and raise one that would stop all."""
    folder, name = study / run.name, workspace.spec.title(run)
    for ending in (DONE, STOPPED):
        (folder / ending).unlink(missing_ok=True)
    remove_leftovers(folder)
    hosts.from_leader({"run": run.model_dump_json(), "until": until})
    try:
        with beating(folder) as pulse:
            assigned = Assigned(study, workspace, run, until, pulse)
            if learnt := learner_of(workspace.spec.method(run)).learn(assigned):
                _finish(assigned, learnt)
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
    log.warning("%s failed: %s", name, flags_to_keywords(failure.cause))
    _stop(folder, status="failed", time=time.time(), **failure._asdict())
    if hosts.several():
        raise ChildProcessError("After a failed run, the hosts are no longer in step")
    return failure


def prune(result: Result) -> None:
    """End a run that halving has cut, and keep the time that it took."""
    remove_leftovers(result.folder)
    heartbeat = read_heartbeat(result.folder)
    _stop(result.folder, status="pruned", **({"seconds": heartbeat.seconds} if heartbeat else {}))


@phase("saving")
def _stop(folder: Path, **outcome: Any) -> None:
    """Record that a run has ended unfinished. Only a failed run keeps its checkpoints."""
    records.write_ending(folder / STOPPED, outcome)
    remove_heartbeat(folder)
    if outcome["status"] != "failed":
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)


def _failure(error: Exception) -> Failure:
    """Describe an error in one line, with a remedy if memory ran out."""
    first_line = str(error).strip().partition("\n")[0][:300]
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in first_line:
        remedy = "lower batch_size or image_size, or pass --stream"
        return Failure(f"out of memory; {remedy} ({first_line})", out_of_memory=True)
    return Failure(f"{type(error).__name__}: {first_line}", out_of_memory=False)


@phase("saving")
def _finish(assigned: Assigned, learnt: Learnt) -> None:
    """Write what a finished run leaves, last of all its `done`, and delete what it replaces."""
    workspace, run, folder = assigned.workspace, assigned.run, assigned.folder
    records.write_records(folder / RECORDS, learnt.records)
    if learnt.model:
        write_model(folder / MODEL, learnt.model)
    seconds, whole = assigned.pulse.heartbeat().seconds, workspace.run_data(run).whole
    if not run.is_pair and (predictions := run_predictions(assigned.study, whole, learnt)):
        write_predictions(folder, predictions)
        if run.is_estimate and not workspace.spec.datasets[run.dataset].benchmark:
            learnt.outcome["domains"] = domain_facts(
                workspace.run_data(run), learnt.job, predictions
            )
    rows = {whole.domains[env]: len(learnt.job.splits[env].in_rows) for env in run.test_envs}
    outcome = learnt.outcome | {"records": len(learnt.records), "seconds": seconds, "rows": rows}
    if whole.subgroups is not None:
        outcome["subgroups"] = learnt.outcome.get("subgroups", {}) | _subgroup_counts(whole, learnt)
    if whole.classes and not workspace.spec.datasets[run.dataset].benchmark:
        outcome["ranking"] = _ranking_scores(whole, learnt)
    records.write_ending(folder / DONE, outcome)
    if workspace.machine.keep != "all":
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    _discard_beaten(assigned.study, workspace, run)
    if not workspace.spec.method(run).derived:
        log.info("%s: done in %s", workspace.spec.title(run), duration(seconds))


def _subgroup_counts(data: DomainData, learnt: Learnt) -> dict[str, dict[str, tuple[float, int]]]:
    """Return each subgroup's hits and rows, by test domain."""
    counts, job = {}, learnt.job
    for env, outputs in learnt.predictions.items():
        rows = job.splits[env].in_rows
        groups, weights = np.asarray(data.subgroups)[rows], weights_of(job.weights, rows)
        hits, totals = by_subgroup(groups, job.target.decode(outputs), weights)
        named = zip(data.subgroup_names, hits, totals, np.bincount(groups), strict=False)
        # With weights, the hits are those that would give the weighted accuracy.
        counts[data.domains[env]] = {
            name: (float(hit * size / total), int(size)) for name, hit, total, size in named if size
        }
    return counts


def _ranking_scores(data: DomainData, learnt: Learnt) -> dict[str, dict[str, Any]]:
    """Return, by test domain, what accuracy can hide: the AUROC, and the rarest class's hits."""
    scores, job = {}, learnt.job
    for env, outputs in learnt.predictions.items():
        rows = job.splits[env].in_rows
        y, logits = data.y[rows], job.target.decode(outputs)
        present, sizes = np.unique(y, return_counts=True)
        rarest = present[sizes.argmin()]
        scores[data.domains[env]] = {
            "auroc": score("auroc", y, logits, weights_of(job.weights, rows)),
            "rarest": data.classes[rarest],
            "hits": int(np.count_nonzero(logits[y == rarest].argmax(axis=-1) == rarest)),
            "rows": int(sizes.min()),
        }
    return scores


def _discard_beaten(study: Path, workspace: Workspace, run: Run) -> None:
    """Delete the models of the draws that have lost, unless they are to be kept or combined."""
    spec = workspace.spec
    numbers = {other.draw for other in spec.runs if other.method == run.method}
    draws = (run.model_copy(update={"draw": number}) for number in numbers)
    kept = [draw for draw in draws if (study / draw.name / MODEL).exists()]
    if len(kept) < 2 or spec.is_combined_from(run):
        return
    if selection.prefers_default(spec, run, workspace.resolve(run).values):
        # Which of the others compete is known only from the default.
        default = selection.search_of(run)
        if records.read_status(study / default.name)[0] not in FINAL:
            return
        kept = list(dict.fromkeys([default, *kept]))
    dataset = spec.datasets[run.dataset]
    needed = kept + [pair for draw in kept for pair in draw.chosen_by_runs(dataset)]
    results = [records.read_result(study, other) for other in needed]
    winners = [chosen.result for chosen in selection.select(StoredStudy(study, spec, results))]
    for result in results:
        if winners and result not in winners and result.outcome.get("keep") == "best":
            (result.folder / MODEL).unlink(missing_ok=True)
