"""The lines and notes that `--against paper` adds to a report's tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from datjax.reporting.departures import departures
from datjax.reporting.document import Entry, Line
from datjax.reporting.entries import figure_entry
from datjax.reporting.published import Figure, comparable, protocol_of, published
from datjax.reporting.scores import AVERAGE, Leaderboard, Row
from datjax.support.metrics import PER_CENT


def paper_lines(board: Leaderboard, row: Row) -> Iterator[Line]:
    """Yield a line for each of the paper's rows that has a figure for one of `row`'s cells."""
    for paper_row in published(board, row):
        figures = comparable(board, paper_row)
        entries = [_entry(figures.get(cell.domain)) for cell in row.shown]
        if any(entry.value for entry in entries):
            yield Line(paper_row.source, entries, aside=True, indented=True)


def paper_averages(group: Sequence[Leaderboard], rows: Sequence[Row | None]) -> Iterator[Line]:
    """Yield the paper's line below one method's averages on several data sets, if it has one."""
    figures: list[Figure | None] = []
    is_whole = True
    for board, row in zip(group, rows, strict=True):
        sources = [comparable(board, source) for source in published(board, row)] if row else []
        # The average of one domain is that domain's figure.
        column = next(iter(board.columns)) if len(board.columns) == 1 else AVERAGE
        # Where the paper has two figures for one cell, the last is that of its main table.
        figures.append(next((source[column] for source in sources[::-1] if column in source), None))
        is_whole = is_whole and any(AVERAGE in source for source in sources)
    if means := [figure.mean for figure in figures if figure]:
        mean = figure_entry(PER_CENT, statistics.fmean(means)) if is_whole else Entry()
        yield Line("paper", [*map(_entry, figures), mean], aside=True, indented=True)


def protocol_notes(board: Leaderboard) -> list[str]:
    """Name each departure once, with the methods that make it. Those of all methods come first."""
    rows = {
        row: sources[0]
        for row in board.rows
        if row.average.chosen and (sources := published(board, row))
    }
    if not rows:
        has_figures = any(published(board, row) for row in board.rows)
        is_said = board.protocol.is_tested and not has_figures
        return ["The paper has no figure to set beside these."] if is_said else []
    makers = defaultdict(list)
    for row, source in rows.items():
        for phrase in departures(board, row, source):
            makers[phrase].append(row.label)
    by_makers = defaultdict(list)
    for phrase, labels in sorted(makers.items(), key=lambda item: -len(item[1])):
        by_makers[_subject(labels, [row.label for row in rows])].append(phrase)
    notes = [f"The protocol differs{who}: {'; '.join(how)}." for who, how in by_makers.items()]
    notes = notes or ["The protocol is the same, as far as the records tell."]
    if not all(row.method and row.method.space for row in rows):
        notes.append("DomainBed's records hold no ranges, so no setting but steps is compared.")
    caveats = filter(None, [protocol_of(board).get("caveat")])
    return ["Indented rows are the paper's, with its own ±.", *notes, *caveats]


def _subject(labels: Sequence[str], everyone: Sequence[str]) -> str:
    """Return the shortest way to say which of `everyone` a departure is about."""
    others = [label for label in everyone if label not in labels]
    if not others:
        return ""
    if len(others) + 1 < len(labels):
        return f" for all but {', '.join(others)}"
    return f" for {', '.join(labels)}"


def _entry(figure: Figure | None) -> Entry:
    return figure_entry(PER_CENT, *figure) if figure else Entry()
