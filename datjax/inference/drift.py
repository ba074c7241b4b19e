"""Whether new inputs lie further from the training domains than those lie from each other.

Every measure is the mean over rows of one number for each row. So any mix of a training domain's
classes has its measures between those of the classes, and what chance adds to that is bounded by
Bernstein's and Hoeffding's inequalities, however few the rows are.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from datjax.data.domains import DomainData, strata
from datjax.data.kinds.base import Preprocessing
from datjax.errors import UserError
from datjax.inference.measures import Measures, Summary, Totals
from datjax.inference.saved import SavedModel
from datjax.support.messages import abbreviate_list, in_python
from datjax.training.flatten import Arrays, to_arrays

FALSE_ALARMS = 0.01  # the chance of one in any column, for rows drawn from a training domain
PRIOR_ROWS = 2  # of all domains, added to each class, so that no row's own values are stored
WILD = 3  # a value counts as at most this many ranges outside the range, so one is no drift


class ColumnDrift(NamedTuple):
    """A row of `Model.drift`."""

    column: str
    drifted: bool
    distance: float
    measure: str
    value: float
    low: float
    high: float


@np.errstate(invalid="ignore", divide="ignore")  # a column may be empty
def summarise(form: Preprocessing, data: DomainData, by_domain: Sequence[np.ndarray]) -> Arrays:
    """Return the arrays that a model stores, from the sorted rows of each training domain."""
    measures = Measures(form)
    centre = measures.centre(data.x, np.sort(np.concatenate(by_domain)))

    def by_class(rows: np.ndarray) -> Iterator[Totals]:
        for label in np.unique(y := strata(data.y[rows])):
            yield measures.totals(data.x, rows[y == label], centre)

    domains = [Totals(*map(np.array, zip(*by_class(rows), strict=True))) for rows in by_domain]
    cells = Totals(*map(np.concatenate, zip(*domains, strict=True)))
    count = cells.rows.sum(axis=0)
    pooled = cells.total.sum(axis=0) / count
    variance = cells.squares.sum(axis=0) / count - pooled**2

    def mean(total: np.ndarray, count: np.ndarray) -> np.ndarray:
        return (total + PRIOR_ROWS * pooled) / (count + PRIOR_ROWS)

    of_cells = mean(cells.total, cells.rows)
    of_domains = [mean(domain.total.sum(axis=0), domain.rows.sum(axis=0)) for domain in domains]
    within = cells.squares / cells.rows - (cells.total / cells.rows) ** 2
    summary = Summary(
        centre=centre,
        low=of_cells.min(axis=0),
        high=of_cells.max(axis=0),
        between=measures.between(np.ptp(of_domains, axis=0), variance),
        deviation=np.sqrt(np.fmax.reduce(within, initial=0)),
        least=np.fmin.reduce(cells.least),
        most=np.fmax.reduce(cells.most),
        cell_rows=np.array(count.max() / len(cells.rows)),
    )
    return to_arrays({"summary": summary._asdict()})


def findings(model: SavedModel, raw: np.ndarray) -> list[ColumnDrift]:
    """Return each column's measure that has drifted or comes nearest to it, the furthest first."""
    if (summary := model.summary) is None:
        raise UserError(
            "This model stores no summary of its training domains, because an earlier release "
            "trained it. Train it again to check for drift."
        )
    if not len(raw):
        raise UserError("There are no inputs to compare with the training domains.")
    measures = Measures(model.spec.preprocessing)
    values, distances = _distances(summary, measures, raw)
    shown = np.stack([values, summary.low, summary.high], axis=1) + measures.origins(summary.centre)
    by_column: dict[str, ColumnDrift] = {}
    for (column, measure), distance, numbers in zip(
        measures.names, distances.tolist(), shown.tolist(), strict=True
    ):
        # A mean that has moved takes the spread with it, and is the better account.
        earlier = by_column.get(column)
        if not earlier or (not earlier.drifted and distance > earlier.distance):
            by_column[column] = ColumnDrift(column, distance > 1, distance, measure, *numbers)
    return sorted(by_column.values(), key=lambda finding: -finding.distance)


def warning(model: SavedModel, raw: np.ndarray) -> str | None:
    """Return a warning if the inputs have drifted.

    In Python it holds no figure of the inputs, so that a loop over batches shows it once.
    """
    if not len(raw) or model.summary is None:
        return None
    if not (drifted := [finding for finding in findings(model, raw) if finding.drifted]):
        return None

    def account(finding: ColumnDrift) -> str:
        shown: Callable[[float], str] = _number
        if finding.measure.startswith("share"):
            shown = "{:.0%}".format
        elif finding.measure == "mean" and finding.column in model.spec.preprocessing.date_columns:
            shown = _date
        side = "too high" if finding.value > finding.high else "too low"
        value = side if in_python() else shown(finding.value)
        usual = " to ".join(dict.fromkeys(map(shown, (finding.low, finding.high))))
        return f"{finding.column!r} ({finding.measure} {value}, against {usual} in training)"

    text = (
        "These inputs lie further from the training domains than those lie from each other, so "
        f"the predictions may be wrong: {abbreviate_list(list(map(account, drifted)))}."
    )
    if model.adaptation:
        text += " Its adaptation may have made up for that."
    if in_python():
        text += " model.drift(x) has the details."
    return text


@np.errstate(invalid="ignore", divide="ignore")
def _distances(
    summary: Summary, measures: Measures, raw: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each measure of `raw`, and how far it lies outside training's. 1 is the limit."""
    rows, span = np.arange(len(raw)), summary.most - summary.least
    reach = WILD * np.fmax(span, summary.between)
    bounds = summary.least - reach, summary.most + reach
    plain = measures.totals(raw, rows, summary.centre)
    tamed = measures.totals(raw, rows, summary.centre, bounds)
    mean = tamed.total / tamed.rows
    above = mean > summary.high
    gap = np.where(above, mean - summary.high, summary.low - mean)

    surprise = math.log(2 * len(mean) / FALSE_ALARMS)
    noise = surprise * (1 / tamed.rows + 1 / summary.cell_rows)  # both means are estimates
    tail = surprise * span / (3 * tamed.rows)
    bernstein = tail + np.sqrt(tail**2 + 2 * noise * summary.deviation**2)
    chance = np.fmin(bernstein, span * np.sqrt(noise / 2))
    # For a handful of rows those bounds are loose: no mean lies far beyond all single rows.
    to_the_edge = np.where(above, summary.most - summary.high, summary.low - summary.least)
    limit = np.fmax(summary.between, np.fmin(chance, to_the_edge + span / 2))
    return plain.total / plain.rows, np.fmax(gap / limit, 0)


def _date(days: float) -> str:
    return str(np.datetime64(round(days), "D"))


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"
