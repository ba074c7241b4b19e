"""A study as data frames."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from datjax.reporting.report import Report
from datjax.reporting.scores import names
from datjax.reporting.serialise import cells
from datjax.study.results.selection import best_checkpoints, select
from datjax.study.rules import RULES
from datjax.study.store.records import Result, StoredStudy, by_column
from datjax.support.messages import disambiguate
from datjax.support.metrics import METRICS

CELL = "dataset", "algorithm", "test_domain", "rule", "metric", "mean", "stderr", "trials"
RUN = "dataset", "algorithm", "test_domain", "train_domains", "draw", "trial", "folder"


def scores(report: Report) -> pd.DataFrame:
    """Return the frame of `Study.scores`."""
    return _frame(cells(report), CELL).astype({"mean": float, "stderr": float})


def runs(study: StoredStudy) -> pd.DataFrame:
    """Return the frame of `Study.runs`."""
    best = {chosen.result: chosen for chosen in best_checkpoints(study)}
    winners = {chosen.result for chosen in select(study)}

    def row(result: Result) -> dict[str, Any]:
        checkpoint, rule = best.get(result), study.dataset(result).rule
        shown = METRICS[study.dataset(result).metric].shown
        facts = {
            "status": result.status,
            "chosen": result in winners,
            "step": checkpoint and checkpoint.record["step"],
            "validation": shown(checkpoint.validation)
            if checkpoint and RULES[rule].chooses
            else None,
            "test": shown(checkpoint.score) if checkpoint else None,
            "seconds": result.outcome.get("seconds"),
            "cause": result.outcome.get("cause"),
        }
        return _beside(
            _identity(study, result) | facts, result.hparams or study.spec.values(result.run)
        )

    numbers = {"step": "Int64", "validation": float, "test": float, "seconds": float}
    return _frame(map(row, study.results), RUN).astype(numbers)


def records(study: StoredStudy) -> pd.DataFrame:
    """Return the frame of `Study.records`."""

    def rows(result: Result) -> Iterable[dict[str, Any]]:
        columns = by_column(result.records, study.dataset(result).domains)
        identity = _identity(study, result)
        for values in zip(*columns.values(), strict=True):
            yield _beside(identity, dict(zip(columns, values, strict=True)))

    return _frame((row for result in study.results for row in rows(result)), [*RUN, "step"])


def _identity(study: StoredStudy, result: Result) -> dict[str, Any]:
    """Return the columns that say which run a row belongs to."""
    run, dataset = result.run, study.dataset(result)
    tested = disambiguate(names(dataset, run.test_envs), "domain", ["none"], dataset.domains)
    roles = tested or "none", names(dataset, run.train_envs(dataset))
    values = run.dataset, run.method, *roles, run.draw, run.trial, run.name
    return dict(zip(RUN, values, strict=True))


def _beside(ours: dict[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Join a user's columns to ours. One that has the name of one of ours gets an underscore."""
    return ours | {f"{name}_" if name in ours else name: value for name, value in theirs.items()}


def _frame(rows: Iterable[dict[str, Any]], first: Iterable[str]) -> pd.DataFrame:
    """Return a frame that begins with the columns `first`, even if it has no rows."""
    frame = pd.DataFrame(rows)
    return frame.reindex(columns=list(dict.fromkeys([*first, *frame.columns])))
