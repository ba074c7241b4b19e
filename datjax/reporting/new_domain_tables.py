"""The tables that say what to expect in a new domain, and how each held-out one differs."""

from collections.abc import Iterator, Mapping
from typing import Any

from datjax.reporting import new_domain
from datjax.reporting.document import MISSING, Entry, Line, Table
from datjax.reporting.entries import method_label, title
from datjax.reporting.report import Report
from datjax.reporting.scores import WIDE, Leaderboard, Row
from datjax.support.messages import counted
from datjax.support.metrics import OF_TARGET

MOST_METHODS = 4  # that each have a column of sampling errors
MOST_LABELS = 3
SHOWN_COLUMNS = 2  # of those that moved; JSON has more


def new_domain_tables(report: Report, board: Leaderboard) -> Iterator[Table]:
    """Yield both tables, for a user's own data. A benchmark's domains are all that matter of it."""
    if board.dataset.benchmark or not new_domain.tests_new_domains(board):
        return
    if any(new_domain.new_domain_interval(board, row) for row in board.rows):
        yield _expectations(report, board)
    if not board.adapted and (table := _domains(board)):
        yield table


def _expectations(report: Report, board: Leaderboard) -> Table:
    unit, reference = board.metric.unit, report.reference_row(board)
    is_compared = board.rows != [reference]

    def line(row: Row) -> Line:
        expected = new_domain.new_domain_interval(board, row)
        ends = expected and f"{unit.text(expected.low)} to {unit.text(expected.high)}"
        entries = [Entry(ends) if ends else MISSING]
        if is_compared and row is reference:
            entries += [Entry(), Entry()]
        elif is_compared and (gap := new_domain.paired_difference(board, row, reference)):
            is_clear = gap.low > 0 or gap.high < 0
            mean = ("*" if is_clear else "") + unit.text(gap.mean, "+z")
            entries.append(Entry(mean, unit.text(gap.high - gap.mean), is_clear))
            entries.append(Entry(f"{gap.better} of {gap.domains}"))
        elif is_compared:
            entries += [MISSING, MISSING]
        return Line(method_label(row.label), entries)

    count = max(len(new_domain.domain_scores(board, row)) for row in board.rows)
    notes = [
        f"Nine in ten new domains should score in the range, if they are like these {count:,}."
    ]
    if is_compared:
        notes.append(
            "A difference is the mean over these domains, ± a 95% interval. * marks one that is "
            "unlikely to be chance."
        )
    compared = [f"against {reference.label}", "better in"] if is_compared else []
    return Table(
        f"{title(board)}, in a new domain",
        f"{board.metric.heading} to expect",
        ["algorithm", f"{100 * new_domain.LEVEL:g}% range", *compared],
        list(map(line, board.rows)),
        notes=notes,
    )


def _domains(board: Leaderboard) -> Table | None:
    """Return a line for each held-out domain, or for the worst of many."""
    first, unit = board.rows[0], board.metric.unit
    shown = board.ranked(first)[:WIDE] if board.is_wide else first.cells
    is_by_method = len(board.rows) <= MOST_METHODS
    lines, moves, has_labels = [], [], False
    for cell in shown:
        column = [row.cells[first.cells.index(cell)] for row in board.rows]
        errors = [new_domain.sampling_error(board, each) for each in column]
        if not is_by_method:
            errors = [max((error for error in errors if error is not None), default=None)]
        about = next(filter(None, (new_domain.description(board, each) for each in column)), {})
        rows = next(filter(None, map(board.rows_scored, column)), None)
        if rows and (about or any(error is not None for error in errors)):
            entries = [
                MISSING if error is None else Entry(f"±{unit.text(error)}") for error in errors
            ]
            lines.append(Line(cell.domain, [Entry(f"{rows:,}"), *entries, _labels(board, about)]))
            has_labels |= bool(about)
        if moved := about.get("moved"):
            listed = "; ".join(map(_move, moved[:SHOWN_COLUMNS]))
            moves.append(f"In the domain {cell.domain}, {listed}.")
    if not lines:
        return None
    methods = [method_label(row.label) for row in board.rows] if is_by_method else ["at most"]
    header = [
        "domain",
        "rows",
        *methods,
        "share of rows" if board.dataset.classes else "mean target",
    ]
    if not has_labels:  # which an earlier release did not note
        header, lines = header[:-1], [line._replace(entries=line.entries[:-1]) for line in lines]
    caption = "± is a score's standard error, from having only these rows"
    if board.is_wide:
        caption += f" · the worst {len(lines)} of {counted(len(board.columns), 'domain')}"
    return Table(f"{title(board)}, held-out domains", caption, header, lines, notes=moves)


def _labels(board: Leaderboard, about: Mapping[str, Any]) -> Entry:
    """Return the share of the positive class or of the commonest classes, or the targets' means."""
    if means := about.get("target_means"):
        return Entry(", ".join(map(OF_TARGET.text, list(means.values())[:MOST_LABELS])))
    if not (shares := about.get("class_shares")):
        return MISSING
    commonest = sorted(shares, key=shares.__getitem__, reverse=True)[:MOST_LABELS]
    named = [positive] if (positive := board.dataset.positive_class) else commonest
    return Entry(", ".join(f"{name} {shares[name]:.0%}" for name in named))


def _move(moved: Mapping[str, Any]) -> str:
    """Return a phrase such as "age averages 61.2, against 52.0 in training"."""
    column, measure, values = moved["column"], moved["measure"], (moved["value"], moved["training"])
    if measure == "mean":
        return "{} averages {}, against {} in training".format(column, *map(OF_TARGET.text, values))
    state = measure.removeprefix("share ").removeprefix("of ")
    return "{} is {} in {:.0%} of rows, against {:.0%} in training".format(column, state, *values)
