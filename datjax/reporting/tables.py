"""A report's tables of scores, and of differences from a baseline."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from datjax.reporting import audits
from datjax.reporting.cells import ReportedCell
from datjax.reporting.differences import Difference
from datjax.reporting.document import MISSING, Entry, Line, Table
from datjax.reporting.entries import (
    estimate_entry,
    figure_entry,
    judged_entry,
    mean_entry,
    method_label,
    seen_note,
    title,
    trials_phrase,
)
from datjax.reporting.new_domain import tests_new_domains
from datjax.reporting.new_domain_tables import new_domain_tables
from datjax.reporting.overview import overview_table
from datjax.reporting.paper_rows import paper_lines, protocol_notes
from datjax.reporting.report import Report
from datjax.reporting.scores import WIDE, Leaderboard, Row, label_counts
from datjax.reporting.side_by_side import side_by_side
from datjax.reporting.status import troubles
from datjax.reporting.training_time import time_tables
from datjax.study.results.selection import Chosen
from datjax.support.messages import abbreviate_list, counted, disambiguate, flags_to_keywords
from datjax.support.metrics import PER_CENT, Unit

PLACES = 12  # that one warning names; the table flags them all


def summary_tables(report: Report) -> list[Table]:
    """Return the tables that every format shows. Several rules share a table, side by side."""
    tables = []
    for boards in report.boards_by_rule():
        caption = _caption(report, boards)
        tables.append(
            side_by_side({board.rule: _scores(report, board, caption) for board in boards})
        )
        tables += [table for board in boards for table in _subgroups(report, board)]
        differences = {
            str(board.rule): _differences(report, board, baseline)
            for board in boards
            if (baseline := report.baseline_row(board)) and board.rows != [baseline]
        }
        if differences:
            tables.append(side_by_side(differences))
        if len(boards) == 1:
            tables += new_domain_tables(report, boards[0])
    tables += [overview_table(report, group) for group in report.comparable_boards()]
    tables += time_tables(report)
    if gaps := troubles(report.study):
        tables.append(Table("Unfinished runs", "counted nowhere above", notes=gaps))
    return tables


def _caption(report: Report, boards: Sequence[Leaderboard]) -> str:
    """Describe the scores of one board under one or several rules."""
    board = boards[0]
    where = f" over {len(board.columns)} test domains" if board.is_wide else " by test domain"
    if board.protocol.by_source:
        where = " on the rest, by training domain"
    rules = " and ".join(board.rule for board in boards)
    parts = [
        f"{board.metric.heading}{where if board.protocol.is_tested else ''}",
        f"rules {rules}" if len(boards) > 1 else f"models {board.chosen_by.caption}",
        trials_phrase(boards),
    ]
    if board.metric.of_positive and board.dataset.positive_class:
        parts.append(f"positive class {board.dataset.positive_class!r}")
    if board.dataset.weighted:
        parts.append("weighted rows")
    if report.study.spec.strategy == "halving":
        parts.append("halving")
    return " · ".join(parts)


def _scores(report: Report, board: Leaderboard, caption: str) -> Table:
    """Return one board's table of scores, with its warnings and notes."""
    unit, columns = board.metric.unit, _shown(board)
    summaries: dict[str, Callable[[Row], Entry]] = {}
    if board.is_wide:
        percentile = f"{90 if board.metric.lower_is_better else 10}th percentile"
        summaries[percentile] = lambda row: figure_entry(unit, board.tenth_percentile(row))
    # Side by side there is no room to repeat a column's figure.
    if board.is_wide or (len(board.columns) > 1 and not report.has_several_rules):
        summaries["worst"] = lambda row: mean_entry(unit, board.worst(row))
    header = ["algorithm", *_headings(board), *summaries]

    def tail(row: Row) -> list[Entry]:
        return [summary(row) for summary in summaries.values()]

    def aside(line: Line) -> Line:
        return line._replace(entries=[*line.entries[columns], *(Entry() for _ in summaries)])

    lines = []
    for row in board.rows:
        entries = [judged_entry(report, cell) for cell in _cells(report, row)[columns]]
        lines.append(Line(method_label(row.label), [*entries, *tail(row)]))
        if board.adapted:
            lines.append(aside(_comparison(report, board, row)))
        if report.against_paper:
            lines += map(aside, paper_lines(board, row))
    if (trivial := board.trivial) and report.shows_trivial and not board.adapted:
        entries = [mean_entry(unit, cell) for cell in trivial.shown[columns]]
        lines.append(Line(trivial.label, [*entries, *tail(trivial)], aside=True))

    notes = list(_notes(report, board))
    if report.study.spec.strategy == "halving":
        notes += _halving_notes(board)
    if report.against_paper and not board.adapted:
        notes += protocol_notes(board)
    return Table(
        title(board), caption, header, lines, warnings=_warnings(report, board), notes=notes
    )


def _headings(board: Leaderboard) -> list[str]:
    cells = board.rows[0].shown[_shown(board)]
    return [
        disambiguate(cell.domain, "domain", ["algorithm", "worst"], board.columns) for cell in cells
    ]


def _shown(board: Leaderboard) -> slice:
    """Return which of a row's cells are shown. A wide table has only their average."""
    return slice(-1, None) if board.is_wide else slice(None)


def _cells(report: Report, row: Row) -> list[ReportedCell]:
    """Return a row's domains, and their average if there are several."""
    return report.cells_of(row)[: len(row.shown)]


def _subgroups(report: Report, board: Leaderboard) -> Iterator[Table]:
    """Yield the table of accuracy by subgroup, if the runs noted any."""
    by_method = {row.label: report.cells_of(row)[-1].subgroups for row in board.rows}
    sizes = {name: rows for scores in by_method.values() for name, (_, rows) in scores.items()}
    if not sizes:
        return

    def lowest(name: str) -> float:
        return min(scores[name][0] for scores in by_method.values() if name in scores)

    shown = sorted(sorted(sizes, key=lowest)[:WIDE])
    lines = [
        Line(
            method_label(label),
            [figure_entry(PER_CENT, scores[n][0]) if n in scores else MISSING for n in shown],
        )
        for label, scores in by_method.items()
    ]
    counts = [Entry(f"{sizes[n]:,.0f}", flagged=sizes[n] < audits.FEW_ROWS) for n in shown]
    column = board.dataset.options["subgroup"]
    yield Table(
        f"{title(board)}, by subgroup",
        f"accuracy (%) by {column} and class, over all test rows"
        + (f" · the worst {WIDE} of {len(sizes)}" if len(sizes) > WIDE else ""),
        ["algorithm", *shown],
        [*lines, Line("rows", counts, aside=True)],
        warnings=[audits.OF_FEW_ROWS] if any(entry.flagged for entry in counts) else [],
    )


def _warnings(report: Report, board: Leaderboard) -> list[str]:
    """Return each claim once, with the places where it holds."""
    places = defaultdict(list)
    for row in board.rows:
        for reported in report.cells_of(row)[:-1]:
            place = f"{row.label} on {reported.cell.domain}" if len(row.cells) > 1 else row.label
            for finding in reported.findings:
                places[finding.claim].append(finding.after(place))
    placed = [
        f"{claim}: {abbreviate_list(where, PLACES, '; ')}." for claim, where in places.items()
    ]
    return [*audits.board_warnings(board), *placed]


def _notes(report: Report, board: Leaderboard) -> Iterator[str]:
    if not board.protocol.is_tested:
        yield "A final model holds no domain out for testing, so it has no test score."
    elif not (board.dataset.benchmark or board.adapted) and tests_new_domains(board):
        yield "Each domain is scored by a model that did not train on it."
    if board.trivial and report.shows_trivial and not board.adapted:
        yield f"The row {board.trivial.label} is the score of a guess that ignores the inputs."
    yield from audits.board_notes(board)
    if board.is_wide:
        yield "The formats csv and json have each domain's score."
    if board.adapted:
        yield from _adapted_notes(report, board)
    untrained = [
        f"{row.label} ({count} of {len(row.average.chosen)})"
        for row in board.rows
        if (count := sum(map(_is_untrained, row.average.chosen)))
    ]
    if untrained:
        yield f"Models chosen at step 0, before they could learn: {', '.join(untrained)}."
    if board.chosen_by.caveat:
        yield board.chosen_by.caveat


def _comparison(report: Report, board: Leaderboard, row: Row) -> Line:
    """Return the line below an adapted method: without its labels, or else on unseen rows."""
    cells = _cells(report, row)
    name, estimates = "other rows", [cell.other_rows for cell in cells]
    if row.reads_labels:
        name, estimates = "unadapted", [cell.by_labels.get(0, cell.estimate) for cell in cells]
    entries = [estimate_entry(board.metric.unit, one) for one in estimates]
    return Line(name, entries, aside=True, indented=True)


def _adapted_notes(report: Report, board: Leaderboard) -> Iterator[str]:
    yield seen_note(board.rows)
    if not all(row.reads_labels for row in board.rows):
        yield '"other rows" are those rows of the domain that the model was not adapted to.'
    for row in board.rows:
        most = {cell.domain: label_counts(cell, board.dataset)[-1:] for cell in row.cells}
        if counts := {domain: last[0] for domain, last in most.items() if last}:
            usual = max(counts.values())
            fewer = [f"{count:,} on {domain}" for domain, count in counts.items() if count < usual]
            exceptions = f" ({abbreviate_list(fewer, PLACES)})" if fewer else ""
            yield (
                f"{row.label} had {counted(usual, 'label')}{exceptions}. It is scored without "
                'those rows and their groups, as is "unadapted" below it.'
            )
    if board.rule != board.dataset.rule:
        yield f"Only the models of the study's own rule, {board.dataset.rule}, were adapted."
    for row in board.rows:
        places = defaultdict(list)
        for cell, reported in zip(row.cells, report.cells_of(row), strict=False):
            for reason, count in Counter(reported.declined).items():
                times = f" ({count} of {len(cell.chosen)})" if count < len(cell.chosen) else ""
                places[reason].append(cell.domain + times)
        for reason, domains in places.items():
            yield f"{row.label} declined on {abbreviate_list(domains, PLACES)}: {reason}."


def _halving_notes(board: Leaderboard) -> Iterator[str]:
    results = [result for row in board.rows for result in row.average.results]
    if pruned := sum(result.status == "pruned" for result in results):
        yield (
            f"Successive halving stopped {pruned:,} of {counted(len(results), 'run')} early, "
            f"by the rule {board.dataset.rule}. The choice is among the others."
        )


def _is_untrained(chosen: Chosen) -> bool:
    return chosen.record["step"] == 0 and len(chosen.result.records) > 1


def _differences(report: Report, board: Leaderboard, baseline: Row) -> Table:
    """Return the table of each method's paired difference from `baseline`."""
    rows = [row for row in board.rows if row is not baseline]
    gaps_by_row = [
        [cell.difference for cell in _cells(report, row)[_shown(board)] if cell.difference]
        for row in rows
    ]
    lines = [
        Line(row.label, [_gap(board.metric.unit, gap) for gap in gaps])
        for row, gaps in zip(rows, gaps_by_row, strict=True)
    ]
    budgets = [report.cells_of(row)[-1].budget_warning for row in rows]
    if any(gap.low is not None for gaps in gaps_by_row for gap in gaps):
        note = "* marks an interval that excludes 0. Among many, 1 in 20 does so by chance."
    else:
        note = flags_to_keywords("One trial gives no interval: run more with --trials.")
    return Table(
        f"{title(board)}, against {baseline.label}",
        f"paired difference ± Student's 95% interval · {trials_phrase([board], spread='')}"
        + (" · below 0 is better" if board.metric.lower_is_better else ""),
        ["algorithm", *_headings(board)],
        lines,
        warnings=list(filter(None, budgets)),
        notes=[note],
    )


def _gap(unit: Unit, gap: Difference) -> Entry:
    """Return a difference with its interval, starred if that excludes 0."""
    if gap.mean is None:
        return MISSING
    if gap.low is None or gap.high is None:
        return Entry(unit.text(gap.mean, "+z"))
    clear = gap.low > 0 or gap.high < 0
    star = "*" if clear else ""
    return Entry(star + unit.text(gap.mean, "+z"), unit.text(gap.high - gap.mean), clear)
