"""What a search would have scored with fewer draws."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from datjax.reporting.scores import Cell, Leaderboard, Row
from datjax.study.results.selection import best_checkpoints
from datjax.study.rules import mean_score
from datjax.study.store.records import StoredStudy


def expected_score(ranked: Sequence[float], draws: int) -> float:
    """Return the mean test score of the rule's choice, over every set of `draws` of the draws.

    `ranked` holds the test scores, from the draw that the rule likes least to its favourite. The
    one at index i wins just those sets whose other members all come before it.
    """
    sets = math.comb(len(ranked), draws)
    return sum(math.comb(index, draws - 1) / sets * score for index, score in enumerate(ranked))


def scores_by_draws(study: StoredStudy, board: Leaderboard, row: Row) -> list[float]:
    """Return the row's expected average after 1, 2, … draws, up to the fewest that any cell has.

    A search that halving pruned has none, since the draws that finished are its better ones.
    """
    if any(result.status == "pruned" for result in row.average.results):
        return []
    by_cell = [_ranked_scores(study, board, cell) for cell in row.cells]
    by_trial = [
        [ranked[trial] for ranked in by_cell if trial in ranked] for trial in row.average.scores
    ]
    fewest = min((len(ranked) for searches in by_trial for ranked in searches), default=0)
    return [
        statistics.fmean(
            statistics.fmean(expected_score(ranked, draws) for ranked in searches)
            for searches in by_trial
        )
        for draws in range(1, fewest + 1)
    ]


def _ranked_scores(study: StoredStudy, board: Leaderboard, cell: Cell) -> dict[int, list[float]]:
    """Return each trial's test scores in the rule's order. Ties go to the highest draw."""
    candidates = best_checkpoints(dataclasses.replace(study, results=[*cell.results]), board.rule)
    candidates.sort(
        key=lambda candidate: (board.metric.merit(candidate.validation), candidate.result.run.draw)
    )
    by_trial = defaultdict(list)
    for candidate in candidates:
        score = board.metric.shown(
            mean_score(candidate.record, cell.envs, "in", board.dataset.metric)
        )
        if score is not None:
            by_trial[candidate.result.run.trial].append(score)
    return dict(by_trial)
