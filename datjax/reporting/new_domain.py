"""What the held-out domains say of the next one. Here the sample is of domains, not of trials."""

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from datjax.reporting.scores import Cell, Leaderboard, Row, estimate, on_one_domain
from datjax.support.metrics import binomial_error

LEVEL = 0.9  # of the interval for a new domain
LEAST_DOMAINS = 3


class Interval(NamedTuple):
    """The range in which the score on a new domain is expected to lie."""

    low: float
    high: float
    level: float
    domains: int


class PairedDifference(NamedTuple):
    """A method's mean score minus another's, with Student's 95% interval over the domains."""

    mean: float
    low: float
    high: float
    better: int  # the domains on which it does better
    domains: int


def tests_new_domains(board: Leaderboard) -> bool:
    """Return whether the board's columns are domains, each of which a model has not seen."""
    is_random = board.dataset.has_random_folds
    return board.protocol.is_tested and not (board.protocol.by_source or is_random)


def domain_scores(board: Leaderboard, row: Row) -> dict[str, float]:
    """Return the method's mean score on each test domain, once it has been tested on all."""
    if not (tests_new_domains(board) and row.average.scores):
        return {}
    dataset = board.dataset
    means = {
        dataset.domains[env]: estimate(on_one_domain(cell, env, dataset.metric)).mean
        for cell in row.cells
        for env in cell.envs
    }
    return {name: mean for name, mean in means.items() if mean is not None}


def new_domain_interval(board: Leaderboard, row: Row) -> Interval | None:
    """Return Student's prediction interval for one more domain, within the metric's bounds."""
    scores = list(domain_scores(board, row).values())
    if (count := len(scores)) < LEAST_DOMAINS:
        return None
    reach = _student(count, LEVEL) * statistics.stdev(scores) * math.sqrt(1 + 1 / count)
    least, most = (board.metric.unit.scale * bound for bound in board.metric.bounds)
    mean = statistics.fmean(scores)
    return Interval(max(mean - reach, least), min(mean + reach, most), LEVEL, count)


def paired_difference(board: Leaderboard, row: Row, baseline: Row) -> PairedDifference | None:
    """Return the difference from `baseline`, domain by domain. One trial is enough."""
    ours, theirs = domain_scores(board, row), domain_scores(board, baseline)
    gaps = [ours[name] - theirs[name] for name in ours if name in theirs]
    if (count := len(gaps)) < LEAST_DOMAINS:
        return None
    reach = _student(count, 0.95) * statistics.stdev(gaps) / math.sqrt(count)
    mean, better = statistics.fmean(gaps), sum(board.metric.merit(gap) > 0 for gap in gaps)
    return PairedDifference(mean, mean - reach, mean + reach, better, count)


def sampling_error(board: Leaderboard, cell: Cell) -> float | None:
    """Return the standard error that the choice of the test rows gives a cell's score.

    Trials score the same rows, so more of them do not lessen it.
    """
    errors = [
        _error_on(board, part, env)
        for part in cell.parts or [cell]
        if part.scores
        for env in part.envs
    ]
    known = [error for error in errors if error is not None]
    return math.hypot(*known) / len(known) if known and len(known) == len(errors) else None


def _error_on(board: Leaderboard, cell: Cell, env: int) -> float | None:
    """Return the mean over trials of one domain's sampling error, in the unit of reports."""
    dataset, scale = board.dataset, board.metric.unit.scale
    if noted := facts_of(board, cell, env):
        errors = [facts["sampling_error"] for facts in noted]
        is_known = board.rule == dataset.rule and None not in errors  # it is of the kept weights
        if is_known:
            return scale * statistics.fmean(errors)
    is_plain = dataset.metric == "accuracy" and not (dataset.weighted or "group" in dataset.options)
    if (
        is_plain
        and len(cell.envs) == 1
        and (rows := board.rows_scored(cell))
        and cell.mean is not None
    ):
        return scale * binomial_error(cell.mean / scale, rows)
    return None


def facts_of(board: Leaderboard, cell: Cell, env: int) -> list[Mapping[str, Any]]:
    """Return what each of the cell's chosen runs has noted of this test domain."""
    name = board.dataset.domains[env]
    noted = (chosen.result.outcome.get("domains", {}).get(name) for chosen in cell.chosen)
    return list(filter(None, noted))


def description(board: Leaderboard, cell: Cell) -> dict[str, Any]:
    """Return the classes' shares or the targets' means of a cell's domain, and what has moved."""
    if len(cell.envs) != 1 or not (noted := facts_of(board, cell, cell.envs[0])):
        return {}
    dataset, facts = board.dataset, noted[0]
    labels = dict(zip(dataset.classes or dataset.targets, facts["labels"], strict=True))
    return {"class_shares" if dataset.classes else "target_means": labels, "moved": facts["moved"]}


def _student(count: int, level: float) -> float:
    """Return how many standard errors a two-sided interval from `count` values reaches."""
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, (1 + level) / 2))
