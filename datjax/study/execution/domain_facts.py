"""What a finished run notes of each test domain, so that a report can say why its score is so."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from datjax.data.domains import DomainData
from datjax.inference.measures import SHARE_SCALE, Measures
from datjax.study.execution.run_data import RunData
from datjax.study.store.predictions import DomainPredictions, RunPredictions
from datjax.support.metrics import WORST_GROUP, binomial_error, score, weights_of
from datjax.training.loop import Job

MOST_SCORED, MOST_MEASURED = 20_000, 2000  # rows of one domain, of which more are sampled
MOVED_COLUMNS = 3
LEAST_MOVE = 0.25  # standard deviations


def domain_facts(run_data: RunData, job: Job, predictions: RunPredictions) -> dict[str, Any]:
    """Return each test domain's sampling error, its labels' shares or means, and what has moved."""
    data, facts = run_data.whole, {}
    moved_columns = _mover(run_data)
    for env, part in predictions.by_domain.items():
        if data.classes:
            totals = np.bincount(part.y, part.weights, len(data.classes))
            labels = totals / totals.sum()
        else:
            labels = np.average(part.y, 0, part.weights)
        facts[data.domains[env]] = {
            "sampling_error": _sampling_error(data, job, part),
            "labels": [float(f"{value:.6g}") for value in labels],
            "moved": moved_columns(part.data_rows),
        }
    return facts


def _sampling_error(data: DomainData, job: Job, part: DomainPredictions) -> float | None:
    """Return the standard error that the choice of this domain's rows gives its score."""
    truth = np.asarray(data.subgroups)[part.data_rows] if job.metric == WORST_GROUP else part.y

    def score_of(rows: np.ndarray) -> float | None:
        weights = weights_of(part.weights, rows)
        return score(job.metric, truth[rows], part.outputs[rows], weights, job.positive)

    if job.metric == "accuracy" and part.weights is None and data.groups is None:
        return binomial_error(float(np.mean(part.outputs.argmax(axis=1) == truth)), len(truth))
    return jackknife_error(
        score_of, part.data_rows if data.groups is None else data.groups[part.data_rows]
    )


def jackknife_error(
    score_of: Callable[[np.ndarray], float | None], groups: np.ndarray
) -> float | None:
    """Return a score's standard error, from leaving out one block of whole groups at a time.

    `score_of` takes the numbers of rows, and `groups` has each row's group.
    """
    names, numbers = np.unique(groups, return_inverse=True)
    if len(names) < 2:
        return None
    places = np.random.default_rng(0).permutation(len(names))[numbers]
    blocks = min(len(names), 100 if len(groups) <= MOST_MEASURED else 40)
    sampled = max(blocks, min(len(names), len(names) * MOST_SCORED // len(groups)))
    rows = np.flatnonzero(places < sampled)
    block = places[rows] % blocks
    scores = [score_of(rows[block != left_out]) for left_out in range(blocks)]
    if None in scores:
        return None
    return math.sqrt((blocks - 1) * np.var(np.array(scores)) * sampled / len(names))


def _mover(run_data: RunData) -> Callable[[np.ndarray], list[dict[str, Any]]]:
    """Return a function that lists the columns in which some rows differ most from training."""
    measures, x = Measures(run_data.preprocessing), run_data.data.x
    if not (names := measures.names):
        return lambda rows: []
    trained = _sample(np.concatenate(run_data.training_rows))
    centre = measures.centre(x, trained)
    origins, totals = measures.origins(centre)[:, 0], measures.totals(x, trained, centre)
    is_share = np.array([measure.startswith("share") for _, measure in names])
    with np.errstate(invalid="ignore", divide="ignore"):  # a column may be empty or constant
        before = totals.total / totals.rows
        spread = np.where(is_share, SHARE_SCALE, np.sqrt(totals.squares / totals.rows - before**2))
    spread = np.where(spread > 0, spread, 1)

    @np.errstate(invalid="ignore", divide="ignore")
    def moved_columns(rows: np.ndarray) -> list[dict[str, Any]]:
        own = measures.totals(x, _sample(rows), centre)
        after = own.total / own.rows
        distances = np.nan_to_num(np.abs(after - before) / spread)
        # Less than three standard errors could be chance.
        least = np.maximum(LEAST_MOVE, 3 * np.sqrt(1 / own.rows + 1 / totals.rows))
        by_column: dict[str, dict[str, Any]] = {}
        for index in np.argsort(-distances, stable=True):
            column, measure = names[index]
            if distances[index] >= least[index] and measure != "spread" and column not in by_column:
                decimals = 3 - math.floor(math.log10(spread[index]))
                values = (
                    round(float(v[index] + origins[index]), decimals) + 0 for v in (before, after)
                )
                by_column[column] = {"column": column, "measure": measure}
                by_column[column] |= dict(zip(("training", "value"), values, strict=True))
            if len(by_column) == MOVED_COLUMNS:
                break
        return list(by_column.values())

    return moved_columns


def _sample(rows: np.ndarray) -> np.ndarray:
    """Return the rows in order, or a sample of them if they are many."""
    return np.sort(np.random.default_rng(0).permutation(np.sort(rows))[:MOST_MEASURED])
