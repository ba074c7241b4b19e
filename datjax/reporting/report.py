"""What a report is made from: a study's boards, and what they are to be compared with."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast, get_args

from datjax.errors import UserError, choose
from datjax.reporting import audits
from datjax.reporting.scores import Cell, Leaderboard, Row, boards
from datjax.study.records import Result, StoredStudy
from datjax.study.selection import Chosen
from datjax.study.spec import Rule
from datjax.terms import option


@dataclass(frozen=True, eq=False)
class Report:
    study: StoredStudy
    boards: list[Leaderboard]
    ddof: int = 0
    baseline: str | None = None  # a method's label
    against_paper: bool = False

    def baseline_row(self, board: Leaderboard) -> Row | None:
        """An adapted board's may be among the rows that were not adapted."""
        rows = [
            row
            for other in self.boards
            if (other.name, other.kind, *other.columns) == (board.name, board.kind, *board.columns)
            if board.kind != "final" and other.adapted <= board.adapted
            for row in other.rows
        ]
        return next((row for row in rows if row.label == self.baseline), None)

    def chosen(self) -> Iterator[tuple[Leaderboard, Chosen]]:
        for board in self.boards:
            for cell in (cell for row in board.rows for cell in row.cells):
                yield from ((board, chosen) for chosen in cell.chosen)

    def comparable_boards(self) -> list[list[Leaderboard]]:
        """Each group of several data sets that were run in one way, by their kind of shift."""
        by_kind = defaultdict(list)
        for board in sorted(self.boards, key=lambda board: board.dataset.shift or "~"):
            if board.kind != "final":
                by_kind[board.kind, board.dataset.metric, board.adapted].append(board)
        return [group for _, group in sorted(by_kind.items()) if len(group) > 1]


def make_report(
    study: StoredStudy,
    select: str | None = None,
    ddof: int = 0,
    baseline: str | None = None,
    against: str | None = None,
) -> Report:
    rule = cast(Rule, choose(select, get_args(Rule), "rule")) if select else None
    against_paper = bool(against and choose(against, ["paper"], "source of figures"))
    if ddof not in (0, 1):
        raise UserError(f"--ddof is 0 or 1, not {ddof!r}.")
    if rule:
        _check_rule(study, rule)
    if baseline is not None:
        labels = dict.fromkeys(run.method for run in study.spec.runs)
        baseline = choose(baseline, labels, "baseline")
    return Report(study, boards(study, rule), ddof, baseline, against_paper)


def _check_rule(study: StoredStudy, rule: Rule) -> None:
    """Refuses a rule that suits none of the data sets."""
    runs, reason = study.spec.runs, None
    if rule == "ood-validation" and not any(run.val_envs for run in runs):
        reason = "it has no validation domain"
    elif rule == "leave-one-out" and not any(run.kind == "pair" for run in runs):
        reason = f"no run holds out two domains (running with {option('select', rule)} adds them)"
    if reason and runs:
        name, dataset = next(iter(study.spec.datasets.items()))
        raise UserError(
            f"The rule {rule} cannot choose a model on {name}: {reason}. "
            f"The study's own rule is {dataset.rule}."
        )


def rows_across(group: Sequence[Leaderboard]) -> dict[str, list[Row | None]]:
    """For each method, its row on each of the boards."""
    by_label = [{row.label: row for row in board.rows} for board in group]
    return {label: [rows.get(label) for rows in by_label] for found in by_label for label in found}


def overall(rows: Sequence[Row | None]) -> float | None:
    """The mean of the data sets' averages, if none is missing."""
    means = [row.average.mean for row in rows if row and row.average.mean is not None]
    return statistics.fmean(means) if len(means) == len(rows) else None


def is_flagged(board: Leaderboard, cell: Cell) -> bool:
    return any(audits.findings(board, part) for part in cell.parts or [cell])


def searched(results: Sequence[Result]) -> dict[str, list[Any]]:
    """The settings that differ among these runs of one method, with their values."""
    values: dict[str, list[Any]] = defaultdict(list)
    for result in results:
        for name, value in result.hparams.items():
            if value not in values[name]:
                values[name].append(value)
    return {name: found for name, found in values.items() if len(found) > 1}
