"""Which figures a report has, and what their files are called."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from datjax.errors import UserError
from datjax.reporting import plots
from datjax.reporting.canvas import as_bytes, styled
from datjax.reporting.entries import title
from datjax.reporting.penalty_curves import penalty_curves
from datjax.reporting.report import Report
from datjax.reporting.scores import Leaderboard, label_counts
from datjax.study.store.spec import slug
from datjax.support.messages import option
from datjax.support.names import choose

KINDS = {  # and what each needs
    "domains": "a finished run that held a domain out",
    "curves": "a finished run",
    "penalties": "a finished run with the setting watch_penalties",
    "draws": "several finished draws on each test domain, and no halving",
    "labels": "a finished run that was adapted with labels",
    "settings": "several finished draws",
}


class FigureFile(NamedTuple):
    """A figure as a file."""

    name: str
    about: str
    content: bytes


class Drawing(NamedTuple):
    """A figure that has yet to be drawn."""

    kind: str
    about: str
    draw: Callable[[], Figure | None]  # None where nothing was searched
    algorithm: str | None = None


def pictures(report: Report, format: str) -> list[FigureFile]:
    """Draw all of the report's figures, as files in `format`."""
    drawn = []
    with styled():
        for board in report.boards:
            rule = board.rule if report.has_several_rules else None
            which = board.protocol.title and board.kind, board.adapted and "adapted", rule
            for kind, about, draw, algorithm in _drawings(report, board):
                if figure := draw():
                    parts = board.name, *which, kind, algorithm
                    name = "_".join(slug(part) for part in parts if part)
                    about = f"{about} The rule is {rule}." if rule else about
                    drawn.append(FigureFile(f"{name}.{format}", about, as_bytes(figure, format)))
    return drawn


def one_figure(report: Report, kind: str, algorithm: str | None, data: str | None) -> Figure:
    """Draw one figure of the data set's first board, which is the held-out domains' if any."""
    kind, names = choose(kind, KINDS, "kind of figure"), list(report.study.spec.datasets)
    if report.has_several_rules:
        raise UserError("A figure shows one rule. Give only one to --select.")
    if data is None and len(names) > 1:
        raise UserError(f"This study has several data sets. Choose with {option('data', *names)}.")
    name = choose(data, names, "data set") if data else names[0]
    boards = [board for board in report.boards if board.name == name]
    if not boards:
        raise UserError(f"None of --rows was run on {name}.")
    board = next((own for own in boards if own.adapted == (kind == "labels")), boards[0])
    if algorithm:
        places = {row.label: board for board in reversed(boards) for row in board.rows}
        label = choose(algorithm, places, "algorithm")
        board = places[label]
        board = dataclasses.replace(board, rows=[row for row in board.rows if row.label == label])
    with styled():
        of_kind = (drawing for drawing in _drawings(report, board) if drawing.kind == kind)
        drawn = {drawing.algorithm: drawing.draw() for drawing in of_kind}
    figures = {label: figure for label, figure in drawn.items() if figure}
    if not figures:
        raise UserError(f"There is no figure of {kind}: it needs {KINDS[kind]}.")
    if len(figures) > 1:
        raise UserError(f"Choose with {option('algorithm', *figures)}.")
    return next(iter(figures.values()))


def _drawings(report: Report, board: Leaderboard) -> Iterator[Drawing]:
    """Yield each figure that the board could have."""
    rows = [row for row in board.rows if any(cell.scores for cell in row.cells)]
    if rows and board.protocol.is_tested:
        about = f"{title(board)}: the mean and its standard error, with a tick for each trial."
        if plots.has_one_trial(rows):
            about = f"{title(board)}: a bar is the standard error from having only these test rows."
        plot = plots.by_domain
        if board.protocol.in_time or board.is_wide:
            order = "in time" if board.protocol.in_time else "from its worst"
            plot, about = plots.across_domains, f"{title(board)}: each method's domains, {order}."
        yield Drawing("domains", about, partial(plot, board, rows, report.ddof))
    if labelled := [row for row in rows if label_counts(row.average, board.dataset)]:
        about = f"{title(board)}: the score with each number of labels, always on the same rows."
        yield Drawing("labels", about, partial(plots.against_labels, board, labelled, report.ddof))
    rows = [row for row in rows if not (row.method and row.method.derived)]  # those have no steps
    if rows:
        about = f"{title(board)}: the chosen runs, a line for each trial; a dot is the chosen step."
        yield Drawing("curves", about, partial(plots.curves, board, rows))
        about = f"{board.name}: the terms of Proposition 1, as the chosen runs' median and range."
        yield Drawing("penalties", about, partial(penalty_curves, board, rows))
    if rows and board.protocol.is_tested:
        about = f"{title(board)}: the average score that a search of fewer draws would expect."
        yield Drawing("draws", about, partial(plots.against_draws, report.study, board, rows))
    for row in rows:
        about = f"{title(board)}, {row.label}: a dot for each run; the chosen ones are ringed."
        draw = partial(plots.against_settings, report.study, board, row)
        yield Drawing("settings", about, draw, row.label)
