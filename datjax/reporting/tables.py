"""A report's tables."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from datjax.metrics import PER_CENT, Unit
from datjax.phrases import apart, counted, some
from datjax.reporting import audits, published
from datjax.reporting.differences import Difference, budget_warning, difference
from datjax.reporting.document import Entry, Line, Table
from datjax.reporting.report import Report, is_flagged, overall, rows_across, searched
from datjax.reporting.scores import (
    AVERAGE,
    WIDE,
    Cell,
    Leaderboard,
    Row,
    by_subgroup,
    declined,
    estimate,
    on_one_domain,
    on_other_rows,
)
from datjax.reporting.status import troubles
from datjax.study.selection import Chosen
from datjax.terms import spoken

MISSING = Entry("–")
SEEN = "These models have seen the test domain's inputs, though not its labels."
PLACES = 12  # that one warning names; the table flags them all


def summary_tables(report: Report) -> list[Table]:
    tables = []
    for board in report.boards:
        tables += [_scores(report, board), *_subgroups(board)]
        if (baseline := report.baseline_row(board)) and board.rows != [baseline]:
            tables.append(_differences(board, baseline))
    tables += [_across(report, group) for group in report.comparable_boards()]
    if gaps := troubles(report.study):
        tables.append(Table("Unfinished runs", "counted nowhere above", notes=gaps))
    return tables


def detail_tables(report: Report) -> Iterator[Table]:
    """For a page, where there is room."""
    for board in report.boards:
        if board.kind == "single-source" and not board.is_wide:
            yield _by_test_domain(report, board)
        if not board.is_wide:
            yield _chosen(board)
    for name, dataset in report.study.spec.datasets.items():
        counts = zip(dataset.domains, dataset.counts, strict=False)
        lines = [Line(domain, [Entry(f"{count:,}")]) for domain, count in counts]
        outputs = {"Classes": dataset.classes, "Targets": dataset.targets}
        notes = [f"{kind}: {', '.join(found)}." for kind, found in outputs.items() if found]
        if lines or notes:
            notes += dataset.notes
            yield Table(f"{name}: the data", "", ["domain", "examples"], lines, notes=notes)


def title(board: Leaderboard) -> str:
    kinds = {"held-out": "", "single-source": ", single source", "final": ", final model"}
    kinds |= {"pooled": ", in sets", "forward": ", forward in time"}
    return board.name + kinds[board.kind] + ", adapted" * board.adapted


def number(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _scores(report: Report, board: Leaderboard) -> Table:
    several, unit, columns = len(board.columns) > 1, board.metric.unit, _shown(board)
    percentile = f"{90 if board.metric.lower_is_better else 10}th percentile"
    header = ["algorithm", *_headings(board), *[percentile] * board.is_wide, *["worst"] * several]
    rivals = list(zip(*(row.shown[columns] for row in board.rows), strict=True))

    def tail(row: Row) -> list[Entry]:
        tenth = [_figure(unit, board.tenth_percentile(row))] if board.is_wide else []
        return [*tenth, _mean(unit, board.worst(row))] if several else []

    def aside(line: Line) -> Line:
        blanks = [Entry()] * (board.is_wide + several)
        return line._replace(entries=[*line.entries[columns], *blanks])

    lines = []
    for row in board.rows:
        cells = zip(row.shown[columns], rivals, strict=True)
        entries = [_judged(board, cell, column, report.ddof) for cell, column in cells]
        lines.append(Line(_label(row.label), [*entries, *tail(row)]))
        if board.adapted:
            lines.append(aside(_other_rows(report, board, row)))
        if report.against_paper:
            lines += map(aside, _published_lines(board, row))
    if (trivial := board.trivial) and not board.adapted:
        entries = [_mean(unit, cell) for cell in trivial.shown[columns]]
        lines.append(Line(trivial.label, [*entries, *tail(trivial)], aside=True))

    where = {"final": "", "single-source": " on the rest, by training domain"}
    usual = f" over {len(board.columns)} test domains" if board.is_wide else " by test domain"
    what = f"{board.metric.heading}{where.get(board.kind, usual)}"
    caption = f"{what} · rule {board.rule} · {_trials([board])}"
    notes = list(_notes(board))
    if report.study.spec.strategy == "halving":
        caption += " · halving"
        notes += _halving_notes(board)
    if report.against_paper and not board.adapted:
        notes += _protocol_notes(board)
    return Table(title(board), caption, header, lines, warnings=_warnings(board), notes=notes)


def _headings(board: Leaderboard) -> list[str]:
    cells = board.rows[0].shown[_shown(board)]
    return [apart(cell.domain, "domain", ["algorithm", "worst"], board.columns) for cell in cells]


def _label(method: str) -> str:
    return apart(method, "method", ["majority", "mean", "chance", "paper", "rows", "other rows"])


def _shown(board: Leaderboard) -> slice:
    """Of a row's cells. A wide table has only their average."""
    return slice(-1, None) if board.is_wide else slice(None)


def _subgroups(board: Leaderboard) -> Iterator[Table]:
    found = {row.label: by_subgroup(board, row.average) for row in board.rows}
    sizes = {name: rows for scores in found.values() for name, (_, rows) in scores.items()}
    if not sizes:
        return

    def lowest(name: str) -> float:
        return min(scores[name][0] for scores in found.values() if name in scores)

    shown = sorted(sorted(sizes, key=lowest)[:WIDE])
    lines = [
        Line(
            _label(label),
            [_figure(PER_CENT, scores[n][0]) if n in scores else MISSING for n in shown],
        )
        for label, scores in found.items()
    ]
    counts = [Entry(f"{sizes[n]:,.0f}", flagged=sizes[n] < audits.FEW_ROWS) for n in shown]
    few = f"A score on fewer than {audits.FEW_ROWS} rows says little."
    column = board.dataset.options["subgroup"]
    yield Table(
        f"{title(board)}, by subgroup",
        f"accuracy (%) by {column} and class, over all test rows"
        + f" · the worst {WIDE} of {len(sizes)}" * (len(sizes) > WIDE),
        ["algorithm", *shown],
        [*lines, Line("rows", counts, aside=True)],
        warnings=[few] * any(entry.flagged for entry in counts),
    )


def _entry(unit: Unit, scores: Mapping[int, float], ddof: int) -> Entry:
    mean, stderr, _ = estimate(scores, ddof)
    return _figure(unit, mean, stderr)


def _figure(unit: Unit, mean: float | None, stderr: float | None = None) -> Entry:
    if mean is None:
        return MISSING
    return Entry(unit.text(mean), "" if stderr is None else unit.text(stderr))


def _mean(unit: Unit, cell: Cell | None) -> Entry:
    return _figure(unit, cell.mean) if cell else MISSING


def _judged(board: Leaderboard, cell: Cell, rivals: Sequence[Cell], ddof: int) -> Entry:
    """With its flag, and marked if it is the best of `rivals` as they are printed."""
    unit = board.metric.unit
    means = {rival: float(_mean(unit, rival).value) for rival in rivals if rival.scores}
    best = len(set(means.values())) > 1 and means.get(cell) == board.metric.best(means.values())
    return _entry(unit, cell.scores, ddof)._replace(best=best, flagged=is_flagged(board, cell))


def _trials(boards: Sequence[Leaderboard], spread: str = "mean ± standard error over ") -> str:
    cells = (cell for board in boards for row in board.rows for cell in row.shown)
    counts = sorted({len(cell.scores) for cell in cells} - {0}) or [0]
    least = f"{counts[0]} to " * (len(counts) > 1)
    return spread * (counts[-1] > 1) + least + counted(counts[-1], "trial")


def _warnings(board: Leaderboard) -> list[str]:
    """Each claim once, with the places where it holds."""
    places = defaultdict(list)
    for row in board.rows:
        for cell in row.cells:
            place = f"{row.label} on {cell.domain}" if len(row.cells) > 1 else row.label
            for finding in audits.findings(board, cell):
                places[finding.claim].append(finding.after(place))
    placed = [f"{claim}: {some(found, PLACES, '; ')}." for claim, found in places.items()]
    return [*audits.board_warnings(board), *placed]


def _notes(board: Leaderboard) -> Iterator[str]:
    if board.kind == "final":
        yield "A final model holds no domain out for testing, so it has no test score."
    if board.is_wide:
        yield "The formats csv and json have each domain's score."
    if board.adapted:
        yield from _adapted_notes(board)
    untrained = [
        f"{row.label} ({count} of {len(row.average.chosen)})"
        for row in board.rows
        if (count := sum(map(_is_untrained, row.average.chosen)))
    ]
    if untrained:
        yield f"Models chosen at step 0, before they could learn: {', '.join(untrained)}."
    if board.rule == "oracle":
        yield "The oracle chooses on the test domain, so its scores are optimistic."


def _other_rows(report: Report, board: Leaderboard, row: Row) -> Line:
    scores = (on_other_rows(cell, board.dataset) for cell in row.shown)
    entries = [_entry(board.metric.unit, found, report.ddof) for found in scores]
    return Line("other rows", entries, aside=True, indented=True)


def _adapted_notes(board: Leaderboard) -> Iterator[str]:
    yield (
        f"{SEEN} Each is scored on the rows that it was adapted to, and below that on the "
        "domain's other rows."
    )
    if board.rule != board.dataset.rule:
        yield f"Only the models of the study's own rule, {board.dataset.rule}, were adapted."
    for row in board.rows:
        places = defaultdict(list)
        for cell in row.cells:
            for reason, count in Counter(declined(cell, board.dataset)).items():
                times = f" ({count} of {len(cell.chosen)})" * (count < len(cell.chosen))
                places[reason].append(cell.domain + times)
        for reason, found in places.items():
            yield f"{row.label} declined on {some(found, PLACES)}: {reason}."


def _halving_notes(board: Leaderboard) -> Iterator[str]:
    results = [result for row in board.rows for result in row.average.results]
    if pruned := sum(result.status == "pruned" for result in results):
        yield (
            f"Successive halving stopped {pruned:,} of {counted(len(results), 'run')} early, "
            f"by the rule {board.dataset.rule}. The choice is among the others."
        )


def _is_untrained(chosen: Chosen) -> bool:
    return chosen.record["step"] == 0 and len(chosen.result.records) > 1


def _published_lines(board: Leaderboard, row: Row) -> Iterator[Line]:
    for one in published.published(board, row):
        figures = published.comparable(board, one)
        entries = [
            _figure(PER_CENT, *figures[cell.domain]) if cell.domain in figures else Entry()
            for cell in row.shown
        ]
        if any(entry.value for entry in entries):
            yield Line(one.source, entries, aside=True, indented=True)


def _protocol_notes(board: Leaderboard) -> list[str]:
    """Departures that all the methods share come first, and once."""
    by_label = {
        row.label: published.departures(board, row, found[0])
        for row in board.rows
        if row.average.chosen and (found := published.published(board, row))
    }
    if not by_label:
        return ["The paper has no figure to set beside these."] if board.kind != "final" else []
    first = next(iter(by_label.values()))
    shared = [text for text in first if all(text in texts for texts in by_label.values())]
    others = defaultdict(list)
    for label, texts in by_label.items():
        if own := [text for text in texts if text not in shared]:
            others["; ".join(own)].append(label)
    notes = [f"The protocol differs: {'; '.join(shared)}."] if shared else []
    notes += [f"The protocol differs for {', '.join(who)}: {text}." for text, who in others.items()]
    notes = notes or ["The protocol is the same, as far as the records tell."]
    return [
        "Indented rows are the paper's, with its own ±.",
        *notes,
        *filter(None, [published.caveat(board)]),
    ]


def _differences(board: Leaderboard, baseline: Row) -> Table:
    rows = [row for row in board.rows if row is not baseline]
    found = [list(map(difference, row.shown, baseline.shown))[_shown(board)] for row in rows]
    lines = [
        Line(row.label, [_gap(board.metric.unit, gap) for gap in gaps])
        for row, gaps in zip(rows, found, strict=True)
    ]
    budgets = [budget_warning(row.average, baseline.average) for row in rows]
    if any(gap.low is not None for gaps in found for gap in gaps):
        note = "* marks an interval that excludes 0. Among many, 1 in 20 does so by chance."
    else:
        note = spoken("One trial gives no interval: run more with --trials.")
    return Table(
        f"{title(board)}, against {baseline.label}",
        f"paired difference ± Student's 95% interval · {_trials([board], spread='')}"
        + " · below 0 is better" * board.metric.lower_is_better,
        ["algorithm", *_headings(board)],
        lines,
        warnings=list(filter(None, budgets)),
        notes=[note],
    )


def _gap(unit: Unit, gap: Difference) -> Entry:
    if gap.mean is None:
        return MISSING
    if gap.low is None or gap.high is None:
        return Entry(unit.text(gap.mean, "+z"))
    clear = gap.low > 0 or gap.high < 0
    return Entry("*" * clear + unit.text(gap.mean, "+z"), unit.text(gap.high - gap.mean), clear)


def _across(report: Report, group: Sequence[Leaderboard]) -> Table:
    """Like the paper's Table 1."""
    by_label, metric = rows_across(group), group[0].metric
    best = metric.best(map(overall, by_label.values())) if len(by_label) > 1 else None
    lines = []
    for label, rows in by_label.items():
        entries = [
            _judged(board, row.average, [rival.average for rival in board.rows], report.ddof)
            if row
            else MISSING
            for board, row in zip(group, rows, strict=True)
        ]
        mean = _figure(metric.unit, overall(rows))
        is_best = best is not None and overall(rows) == best
        lines.append(Line(_label(label), [*entries, mean._replace(best=is_best)]))
        if report.against_paper:
            lines += _published_averages(group, rows)

    by_rule = defaultdict(list)
    for board in group:
        by_rule[board.rule].append(board.name)
    rules = "; ".join(f"{rule} on {', '.join(names)}" for rule, names in by_rule.items())
    flagged = any(entry.flagged for line in lines for entry in line.entries)
    shifts = [board.dataset.shift or "" for board in group]
    return Table(
        "All data sets" + title(group[0]).removeprefix(group[0].name),
        f"average {metric.heading}{' by kind of shift' * any(shifts)} · {_trials(group)}",
        ["algorithm", *(apart(b.name, "data", ["algorithm", AVERAGE]) for b in group), AVERAGE],
        lines,
        groups=[*shifts, ""] if any(shifts) else (),
        warnings=["See the warnings under that data set's table."] if flagged else [],
        notes=[f"Rules: {rules}.", *[SEEN] * group[0].adapted],
    )


def _published_averages(group: Sequence[Leaderboard], rows: Sequence[Row | None]) -> Iterator[Line]:
    """Where the paper has two figures for one cell, the last is that of its main table."""
    figures = [
        published.comparable(board, found[-1]).get(row.average.domain)
        if row and (found := published.published(board, row))
        else None
        for board, row in zip(group, rows, strict=True)
    ]
    if known := [figure.mean for figure in figures if figure]:
        mean = _figure(PER_CENT, statistics.fmean(known)) if all(figures) else Entry()
        entries = [_figure(PER_CENT, *figure) if figure else Entry() for figure in figures]
        yield Line("paper", [*entries, mean], aside=True, indented=True)


def _by_test_domain(report: Report, board: Leaderboard) -> Table:
    envs = sorted({env for run in board.columns.values() for env in run.test_envs})

    def entry(cell: Cell, env: int) -> Entry:
        if env not in board.columns[cell.domain].test_envs:
            return Entry()
        scores = on_one_domain(cell, env, board.dataset.metric)
        return _entry(board.metric.unit, scores, report.ddof)

    lines = [
        Line(f"{row.label} from {cell.domain}", [entry(cell, env) for env in envs])
        for row in board.rows
        for cell in row.cells
    ]
    header = ["algorithm", *(board.dataset.domains[env] for env in envs)]
    caption = f"{board.metric.heading} by test domain · {_trials([board])}"
    return Table(title(board), caption, header, lines)


def _chosen(board: Leaderboard) -> Table:
    lines = []
    for row in board.rows:
        names = searched(row.average.results)
        for cell, chosen in ((each, one) for each in row.cells for one in each.chosen):
            run, hparams = chosen.result.run, chosen.result.hparams
            settings = ", ".join(f"{name} {number(hparams.get(name))}" for name in names)
            texts = [cell.domain, run.trial, run.draw, chosen.record["step"]]
            score = _figure(board.metric.unit, cell.scores.get(run.trial))
            lines.append(Line(row.label, [*(Entry(str(t)) for t in texts), score, Entry(settings)]))
    header = ["algorithm", "domain", "trial", "draw", "step", "score", "searched settings"]
    return Table(
        f"{title(board)}: the chosen models", f"rule {board.rule}", header, lines, prose=True
    )
