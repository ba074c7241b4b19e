"""The importance of a table's columns to one or several models, as text."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from datjax.inference.importance import Importance, defined, mean_over_domains
from datjax.inference.scoring import AVERAGE
from datjax.reporting import terminal
from datjax.reporting.document import MISSING, Entry, Line, Table, csv_line
from datjax.support.messages import abbreviate_list, counted, disambiguate
from datjax.support.metrics import PER_CENT

MOST_COLUMNS = 40  # in a terminal
MOST_DOMAINS = 8  # with more, their extremes stand for them


def as_table(importances: Sequence[Importance]) -> str:
    return terminal.as_text(map(_table, importances), styled=True)


def as_csv(importances: Sequence[Importance]) -> str:
    rows = [
        [each.model.origin["method"], *row.values()] for each in importances for row in each.rows()
    ]
    return "".join(map(csv_line, [["algorithm", *importances[0].rows()[0]], *rows]))


def as_json(importances: Sequence[Importance]) -> str:
    content = [
        {
            "model": each.model.origin,
            "metric": each.metric,
            "scores": dict(zip(each.domains, map(defined, each.scores), strict=True)),
            "columns": each.rows(),
        }
        for each in importances
    ]
    return json.dumps(content, indent=2) + "\n"


def measure(importance: Importance) -> str:
    """Say what the figures are, as in "rise in log loss (nats)"."""
    metric = importance.scale
    unit = "points" if metric.unit == PER_CENT else metric.unit.name
    change = f"{'rise' if metric.lower_is_better else 'fall'} in {metric.title}"
    return f"{change} ({unit})" if unit else change


def _table(importance: Importance) -> Table:
    unit, domains, by_domain = importance.scale.unit, importance.domains, importance.by_domain
    average = mean_over_domains(importance.scores)
    # In the user's own unit, the largest figure sets the decimals, so that no trifle is spelt out.
    largest = np.fmax.reduce(np.abs(by_domain), axis=None) or average
    decimals = len(unit.text(float(largest)).partition(".")[2])

    def entry(value: float, spread: float | None = None) -> Entry:
        if np.isnan(value):
            return MISSING
        return Entry(f"{value:z.{decimals}f}", "" if spread is None else f"{spread:.{decimals}f}")

    figures = np.vstack([by_domain, importance.scores])
    if len(domains) > MOST_DOMAINS:
        domains = ["lowest domain", "highest domain"]
        figures = np.column_stack([f.reduce(figures, axis=1) for f in (np.fmin, np.fmax)])
    elif len(domains) == 1:
        domains, figures = [], figures[:, :0]
    lines = [
        Line(row["column"], [entry(overall, row["spread"]), *map(entry, parts)])
        for row, overall, parts in zip(
            importance.rows()[:MOST_COLUMNS], importance.overall, figures, strict=False
        )
    ]
    intact = [entry(float(average)), *map(entry, figures[-1])]
    headings = [disambiguate(name, "domain", ["column", AVERAGE], domains) for name in domains]
    shuffling = importance.shuffling
    where = "across domains" if shuffling.across_domains else "within each domain"
    return Table(
        f"Importance to {importance.model.origin['method']}",
        f"{measure(importance)} when a column is shuffled{f' {where}' if domains else ''}",
        ["column", AVERAGE if domains else "importance", *headings],
        [*lines, Line(f"{importance.scale.title}, unshuffled", intact, aside=True)],
        warnings=list(_warnings(importance)),
        notes=list(_notes(importance)),
    )


def _warnings(importance: Importance) -> Iterator[str]:
    if importance.trained_on:
        yield (
            f"The model trained on {abbreviate_list(list(map(repr, importance.trained_on)))}, "
            "where a column also counts for what the model has learnt by heart."
        )


def _notes(importance: Importance) -> Iterator[str]:
    if (repeats := importance.shuffling.repeats) > 1:
        yield f"± is the standard deviation over {repeats} shuffles of these same rows."
    yield "This is what the model relies on, and not what causes the outcome."
    if (more := len(importance.columns) - MOST_COLUMNS) > 0:
        yield f"The formats csv and json have {counted(more, 'more column')}."
    if len(importance.domains) > MOST_DOMAINS:
        yield "The formats csv and json have each domain's figure."
