"""The trained runs from which an adapted or a combined run is made."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datjax.errors import UserError
from datjax.inference.saved import SavedModel, read_model
from datjax.study.execution.workspace import Workspace
from datjax.study.results import selection
from datjax.study.results.saved_models import model_of_run
from datjax.study.results.selection import Chosen
from datjax.study.store import records
from datjax.study.store.discarding import discard_run
from datjax.study.store.records import MODEL, Result, StoredStudy
from datjax.study.store.spec import Run, StudySpec
from datjax.support.messages import option
from datjax.support.metrics import METRICS
from datjax.support.plugins.trust import Untrusted


def ranked_draws(study: Path, spec: StudySpec, run: Run) -> list[Chosen]:
    """Return the finished draws of `run`'s source: the selected one, then the rest, best first."""
    place = run.model_copy(update={"method": spec.method(run).source})
    results = [
        records.read_result(study, other)
        for other in spec.runs
        if (other.method, other.trial) == (place.method, place.trial)
        if other.is_pair or selection.search_of(other) == place
    ]
    search, merit = (
        StoredStudy(study, spec, results),
        METRICS[spec.datasets[run.dataset].metric].merit,
    )
    if not (selected := selection.select(search)):
        return []
    rest = (c for c in selection.best_checkpoints(search) if c.result is not selected[0].result)
    return [*selected, *sorted(rest, key=lambda chosen: -merit(chosen.validation))]


def identity(chosen: Chosen) -> list[Any]:
    """Return the chosen model's run and step, as a run that is made from it records them."""
    return [chosen.result.run.name, chosen.record["step"]]


def trained_model(workspace: Workspace, result: Result) -> SavedModel:
    """Open a run's model, which may hold no code but that of this command."""
    try:
        return read_model(model_of_run(result.folder), named=list(workspace.plugins.values()))
    except Untrusted:
        raise UserError(
            f"{result.folder / MODEL} holds code that this command does not name, so it is not "
            f"that run's model. Train it again with {option('redo', result.run.method)}."
        ) from None


def discard_outdated(study: Path, spec: StudySpec, asked: Sequence[Run]) -> list[Run]:
    """Delete and return the runs that were made from these methods before a draw that matters."""
    sources, outdated = {(run.dataset, run.method) for run in asked}, []
    for run in spec.runs:
        method = spec.method(run)
        if not (method.derived and (run.dataset, method.source) in sources):
            continue
        status, outcome = records.read_status(study / run.name)
        if not (draws := ranked_draws(study, spec, run) if status == "done" else []):
            continue
        current = sorted(map(identity, draws)) if method.is_combined else identity(draws[0])
        if outcome["source"] != current:
            discard_run(study / run.name)
            outdated.append(run)
    return outdated
