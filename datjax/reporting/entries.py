"""Scores and names as a report's tables show them."""

from collections.abc import Mapping, Sequence

from datjax.reporting.cells import ReportedCell
from datjax.reporting.document import MISSING, Entry
from datjax.reporting.report import Report
from datjax.reporting.scores import Cell, Estimate, Leaderboard, Row, estimate
from datjax.support.messages import counted, disambiguate
from datjax.support.metrics import Unit


def seen_note(rows: Sequence[Row]) -> str:
    """Return the sentence that says what these adapted rows have seen of the test domain."""
    if not (labelled := dict.fromkeys(row.label for row in rows if row.reads_labels)):
        return "These models have seen the test domain's inputs, though not its labels."
    return (
        f"These models have seen the test domain's inputs, and {' and '.join(labelled)} also some "
        "of its labels."
    )


def title(board: Leaderboard) -> str:
    """Return the data set's name, and the way in which it was run if that is not the usual one."""
    return board.name + board.protocol.title + (", adapted" if board.adapted else "")


def number(value: object) -> str:
    """Return a setting's value, with three digits if it is a float."""
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def method_label(method: str) -> str:
    """Return a method's label, marked if a table uses the same word for a row of its own."""
    return disambiguate(
        method, "method", ["majority", "mean", "chance", "paper", "rows", "other rows"]
    )


def figure_entry(unit: Unit, mean: float | None, stderr: float | None = None) -> Entry:
    """Return a figure with its standard error, if it has one."""
    if mean is None:
        return MISSING
    return Entry(unit.text(mean), "" if stderr is None else unit.text(stderr))


def trials_entry(unit: Unit, scores: Mapping[int, float], ddof: int) -> Entry:
    """Return the mean of the trials' scores with its standard error."""
    return estimate_entry(unit, estimate(scores, ddof))


def mean_entry(unit: Unit, cell: Cell | None) -> Entry:
    """Return a cell's mean alone."""
    return figure_entry(unit, cell.mean) if cell else MISSING


def estimate_entry(unit: Unit, score: Estimate) -> Entry:
    """Return a mean with its standard error."""
    return figure_entry(unit, score.mean, score.stderr)


def judged_entry(report: Report, cell: ReportedCell) -> Entry:
    """Return a cell with its flag, marked if it is the best of its column as that is printed."""
    metric = cell.board.metric
    rivals = (report.cells_of(row)[cell.column] for row in cell.board.rows)
    means = {
        rival: float(metric.unit.text(rival.estimate.mean))
        for rival in rivals
        if rival.estimate.mean is not None
    }
    is_best = len(set(means.values())) > 1 and means.get(cell) == metric.best(means.values())
    entry = estimate_entry(metric.unit, cell.estimate)
    return entry._replace(best=is_best, flagged=bool(cell.findings))


def trials_phrase(
    boards: Sequence[Leaderboard], spread: str = "mean ± standard error over "
) -> str:
    """Say how many trials the boards' cells have, and what their ± is if they have several."""
    cells = (cell for board in boards for row in board.rows for cell in row.shown)
    counts = sorted({len(cell.scores) for cell in cells} - {0}) or [0]
    least = f"{counts[0]} to " if len(counts) > 1 else ""
    return (spread if counts[-1] > 1 else "") + least + counted(counts[-1], "trial")
