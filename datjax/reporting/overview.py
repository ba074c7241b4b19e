"""The table of each method's average on several data sets, like the paper's Table 1."""

from collections import defaultdict
from collections.abc import Sequence

from datjax.reporting.document import MISSING, Line, Table
from datjax.reporting.entries import (
    figure_entry,
    judged_entry,
    method_label,
    seen_note,
    title,
    trials_phrase,
)
from datjax.reporting.paper_rows import paper_averages
from datjax.reporting.report import Report, overall, rows_across
from datjax.reporting.scores import AVERAGE, Leaderboard
from datjax.support.messages import abbreviate_list, disambiguate


def overview_table(report: Report, group: Sequence[Leaderboard]) -> Table:
    """Return a column for each board. One that averages only some of its domains says so."""
    by_label, metric = rows_across(group), group[0].metric
    best = metric.best(map(overall, by_label.values())) if len(by_label) > 1 else None
    lines = []
    for label, rows in by_label.items():
        entries = [
            judged_entry(report, report.cells_of(row)[-1]) if row else MISSING for row in rows
        ]
        mean = figure_entry(metric.unit, overall(rows))
        is_best = best is not None and overall(rows) == best
        lines.append(Line(method_label(label), [*entries, mean._replace(best=is_best)]))
        if report.against_paper:
            lines += paper_averages(group, rows)

    by_rule = defaultdict(list)
    for board in group:
        by_rule[board.rule].append(board.name)
    rules = "; ".join(f"{rule} on {', '.join(names)}" for rule, names in by_rule.items())
    notes = [f"Rules: {rules}.", *map(_coverage, filter(_is_partial, group))]
    flagged = any(entry.flagged for line in lines for entry in line.entries)
    shifts = [board.dataset.shift or "" for board in group]
    caption = f"average {metric.heading}" + (" by kind of shift" if any(shifts) else "")
    return Table(
        "All data sets"
        + title(group[0]).removeprefix(group[0].name)
        + (f", rule {group[0].rule}" if report.has_several_rules else ""),
        f"{caption} · {trials_phrase(group)}",
        ["algorithm", *map(_heading, group), AVERAGE],
        lines,
        groups=[*shifts, ""] if any(shifts) else (),
        warnings=["See the warnings under that data set's table."] if flagged else [],
        notes=[*notes, seen_note([row for board in group for row in board.rows])]
        if group[0].adapted
        else notes,
    )


def _heading(board: Leaderboard) -> str:
    """Return a board's heading, which says if its average covers only some domains."""
    name = disambiguate(board.name, "data", ["algorithm", AVERAGE])
    if not _is_partial(board):
        return name
    if len(board.columns) == 1:
        return f"{name} ({next(iter(board.columns))} only)"
    return f"{name} ({len(board.columns)} of {_usual_count(board)} domains)"


def _coverage(board: Leaderboard) -> str:
    """Return a note that names the domains which a partial board averages."""
    role = board.protocol.column_role
    return (
        f"The figure for {board.name} covers {len(board.columns)} of its {_usual_count(board)} "
        f"{role} domains: {abbreviate_list(list(board.columns), 12)}."
    )


def _is_partial(board: Leaderboard) -> bool:
    return len(board.columns) < _usual_count(board)


def _usual_count(board: Leaderboard) -> int:
    """Return how many columns the board would have if every domain that can took its turn."""
    from datjax.data.sources import BENCHMARKS  # it loads the readers, which other reports spare

    source = BENCHMARKS.get(board.name) if board.dataset.benchmark else None
    fixed_tests = len(source.test_domains or ()) if source else 0
    validation = {env for run in board.columns.values() for env in run.val_envs}
    free = len(board.dataset.domains) - len(validation)
    if board.protocol.by_source:
        return free - fixed_tests
    return fixed_tests or free
