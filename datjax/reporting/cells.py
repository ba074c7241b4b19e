"""What a report says of each method on each domain. Every format reads these, and only lays out."""

from dataclasses import dataclass
from functools import cached_property

from datjax.reporting import audits
from datjax.reporting.differences import Difference, budget_warning, difference
from datjax.reporting.scores import (
    Cell,
    Estimate,
    Leaderboard,
    Row,
    by_subgroup,
    declined,
    estimate,
    label_counts,
    on_other_rows,
    with_labels,
)


@dataclass(frozen=True, eq=False)
class ReportedCell:
    """A row's score in one column of its board, where the column after the last is the average."""

    board: Leaderboard
    row: Row
    column: int
    ddof: int
    baseline: Row | None  # the row to subtract, unless it is this one

    @property
    def cell(self) -> Cell:
        return self._of(self.row)

    @cached_property
    def estimate(self) -> Estimate:
        return estimate(self.cell.scores, self.ddof)

    @property
    def majority(self) -> float | None:
        """The score of a model that reads no input."""
        return self._of(self.board.trivial).mean if self.board.trivial else None

    @cached_property
    def findings(self) -> list[audits.Finding]:
        """The reasons to doubt this score, or that of any domain that it averages."""
        parts = self.cell.parts or [self.cell]
        return [finding for part in parts for finding in audits.findings(self.board, part)]

    @property
    def warnings(self) -> list[str]:
        """Each doubt as a sentence, with those that hold for the whole board."""
        budget = [self.budget_warning] if self.budget_warning else []
        return [*audits.warnings(self.board, self.cell), *budget]

    @cached_property
    def difference(self) -> Difference | None:
        return difference(self.cell, self._of(self.baseline)) if self.baseline else None

    @cached_property
    def budget_warning(self) -> str | None:
        return budget_warning(self.cell, self._of(self.baseline)) if self.baseline else None

    @property
    def other_rows(self) -> Estimate:
        """An adapted model's score on the rows of its domain that it was not adapted to."""
        return estimate(on_other_rows(self.cell, self.board.dataset), self.ddof)

    @property
    def by_labels(self) -> dict[int, Estimate]:
        """The score with each number of labels, from none up, if the model has read any."""
        cell, dataset = self.cell, self.board.dataset
        return {
            count: estimate(with_labels(cell, dataset, count), self.ddof)
            for count in label_counts(cell, dataset)
        }

    @property
    def declined(self) -> list[str]:
        """The guard's reason, each time that it left an adapted model unchanged."""
        return declined(self.cell, self.board.dataset)

    @property
    def subgroups(self) -> dict[str, tuple[float, float]]:
        """Each subgroup's accuracy, and its rows in one trial."""
        return by_subgroup(self.board, self.cell)

    def _of(self, row: Row) -> Cell:
        return row.cells[self.column] if self.column < len(row.cells) else row.average
