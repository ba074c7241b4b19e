"""What a report is made from: a study's boards, and what they are to be compared with."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from datjax.errors import UserError
from datjax.reporting.cells import ReportedCell
from datjax.reporting.row_choice import Renaming, RowChoice, choose_rows
from datjax.reporting.scores import Leaderboard, Row, boards
from datjax.study.results.selection import Chosen
from datjax.study.rules import RULES
from datjax.study.store.records import Result, StoredStudy
from datjax.study.store.spec import Roles
from datjax.support.messages import option
from datjax.support.names import choose, choose_several


@dataclass(frozen=True, eq=False)
class Report:
    """A study's boards under each of the rules that were asked for."""

    study: StoredStudy
    boards: list[Leaderboard]
    ddof: int = 0
    baseline: str | None = None  # a row's label
    against_paper: bool = False
    has_several_rules: bool = False
    shows_trivial: bool = True  # whether the tables have the row of the majority class or the mean

    @functools.cached_property
    def cells(self) -> list[ReportedCell]:
        """Each method on each domain of each board, followed by its average."""
        return [cell for row in self._cells_by_row.values() for cell in row]

    def cells_of(self, row: Row) -> list[ReportedCell]:
        """Return the cells of one row, of which the last is its average."""
        return self._cells_by_row[row]

    @functools.cached_property
    def _cells_by_row(self) -> dict[Row, list[ReportedCell]]:
        by_row = {}
        for board in self.boards:
            baseline, columns = self.baseline_row(board), range(len(board.columns) + 1)
            for row in board.rows:
                other = None if baseline is row else baseline
                by_row[row] = [ReportedCell(board, row, n, self.ddof, other) for n in columns]
        return by_row

    def baseline_row(self, board: Leaderboard) -> Row | None:
        """Return the row to subtract, if the user has named one."""
        return next((row for row in self._rivals(board) if row.label == self.baseline), None)

    def reference_row(self, board: Leaderboard) -> Row:
        """Return the row to compare with over domains, which is the baseline or else the first."""
        return self.baseline_row(board) or next(iter(self._rivals(board)), board.rows[0])

    def _rivals(self, board: Leaderboard) -> list[Row]:
        """Return the rows to compare with. An adapted board's include the unadapted ones."""

        def place(board: Leaderboard) -> tuple[str, ...]:
            return board.name, board.kind, board.rule, *board.columns

        return [
            row
            for other in self.boards
            if place(other) == place(board)
            if board.protocol.is_tested and other.adapted <= board.adapted
            for row in other.rows
        ]

    def chosen(self) -> Iterator[tuple[Leaderboard, Row, Chosen]]:
        """Yield each chosen model, with the board and the row that it counts in."""
        for board in self.boards:
            for row in board.rows:
                yield from ((board, row, chosen) for cell in row.cells for chosen in cell.chosen)

    def boards_by_rule(self) -> list[list[Leaderboard]]:
        """Return each group of boards that differ only in their rule."""
        groups = defaultdict(list)
        for board in self.boards:
            groups[board.name, board.kind, board.adapted].append(board)
        return list(groups.values())

    def comparable_boards(self) -> list[list[Leaderboard]]:
        """Return each group of several data sets that were run in one way, by kind of shift."""
        by_kind: dict[tuple[str, str, bool, int], list[Leaderboard]] = defaultdict(list)
        for same in sorted(self.boards_by_rule(), key=lambda same: same[0].dataset.shift or "~"):
            for rule_number, board in enumerate(same):
                if board.protocol.is_tested:
                    by_kind[board.kind, board.dataset.metric, board.adapted, rule_number] += [board]
        return [group for _, group in sorted(by_kind.items()) if len(group) > 1]


def make_report(
    study: StoredStudy,
    select: str | Sequence[str] | None = None,
    ddof: int | None = None,
    baseline: str | None = None,
    against: str | None = None,
    rows: str | Sequence[str] | None = None,
    rename: Renaming | None = None,
) -> Report:
    """Check the arguments of `Study.report`, and choose the models under each rule."""
    rules = _rules(study, select)
    against_paper = bool(against and choose(against, ["paper"], "source of figures"))
    ddof = study.spec.ddof if ddof is None else ddof
    if ddof not in (0, 1):
        raise UserError(f"--ddof is 0 or 1, not {ddof!r}.")
    asked: Sequence[str | None] = [*rules] or [None]
    # Final models fall back on another rule, so two rules can give them the same board.
    every_board = {
        (board.name, board.kind, board.adapted, board.rule): board
        for rule in asked
        for board in boards(study, rule)
    }.values()
    choice = choose_rows(every_board, rows, rename)
    shown = [board for board in map(choice.applied, every_board) if board.rows]
    baseline = None if baseline is None else _baseline(study, baseline, choice)
    return Report(study, shown, ddof, baseline, against_paper, len(rules) > 1, choice.has_trivial)


def _rules(study: StoredStudy, select: str | Sequence[str] | None) -> list[str]:
    """Return the rules in `select`, which may have commas between them."""
    rules = choose_several(select or [], RULES, "rule")
    for rule in rules:
        _check_rule(study, rule)
    return rules


def _check_rule(study: StoredStudy, rule: str) -> None:
    """Refuse a rule that suits none of the data sets."""
    runs, reason = study.spec.runs, None
    if RULES[rule].reads == "validation" and not any(run.val_envs for run in runs):
        reason = "it has no validation domain"
    elif RULES[rule].uses_pairs and not any(run.is_pair for run in runs):
        reason = f"no run holds out two domains (running with {option('select', rule)} adds them)"
    if reason and runs:
        name, dataset = next(iter(study.spec.datasets.items()))
        raise UserError(
            f"The rule {rule} cannot choose a model on {name}: {reason}. "
            f"The study's own rule is {dataset.rule}."
        )


def _baseline(study: StoredStudy, typed: str, choice: RowChoice) -> str:
    """Return the name under which the baseline's row is shown."""
    label = choose(typed, dict.fromkeys(run.method for run in study.spec.runs), "baseline")
    if choice.order is not None and label not in choice.order:
        raise UserError(f"The baseline {label!r} is not among --rows. Add it there.")
    return choice.name(label)


def rows_across(group: Sequence[Leaderboard]) -> dict[str, list[Row | None]]:
    """Return each method's row on each of the boards."""
    by_label = [{row.label: row for row in board.rows} for board in group]
    labels = dict.fromkeys(label for rows in by_label for label in rows)
    return {label: [rows.get(label) for rows in by_label] for label in labels}


def overall(rows: Sequence[Row | None]) -> float | None:
    """Return the mean of the data sets' averages, if none is missing."""
    means = [row.average.mean for row in rows if row and row.average.mean is not None]
    return statistics.fmean(means) if len(means) == len(rows) else None


def searched(results: Sequence[Result]) -> dict[str, list[Any]]:
    """Return the settings that differ among these runs of one method, with their values."""
    values: dict[str, list[Any]] = defaultdict(list)
    first_of_split: dict[tuple[str, Roles], Any] = {}
    varied = set()  # a default that only follows the size of the training domains is no search
    for result in results:
        for name, value in result.hparams.items():
            if value not in values[name]:
                values[name].append(value)
            if first_of_split.setdefault((name, result.run.roles), value) != value:
                varied.add(name)
    return {name: distinct for name, distinct in values.items() if name in varied}
