"""Scores by domain, learning curves, and scores against each searched setting."""

import dataclasses
import io
import logging
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from datjax.errors import UserError, choose
from datjax.metrics import PER_CENT
from datjax.reporting.document import printable
from datjax.reporting.report import Report, searched
from datjax.reporting.scores import Leaderboard, Row, estimate, scored_on
from datjax.reporting.tables import number, title
from datjax.study.records import Record, StoredStudy
from datjax.study.selection import Chosen, best_checkpoints, mean_score
from datjax.study.spec import slug
from datjax.terms import option

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name may hold a $
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
    "savefig.dpi": 160,
}
# For names in Chinese, Japanese or Korean, which Matplotlib's own font lacks
FALLBACKS = (
    *("Noto Sans CJK JP", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Droid Sans Fallback"),
    *("Arial Unicode MS", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic"),
)
# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#6b7280"
PALETTE = (BLUE, ORANGE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#000000")
ROLES = {"training domains": GREY, "validation domain": GREEN, "test": BLUE}
PANELS_ACROSS = 4
KINDS = {  # and what each needs
    "domains": "a finished run that held a domain out",
    "curves": "a finished run",
    "settings": "several finished draws",
}


class Picture(NamedTuple):
    name: str  # of a file
    about: str
    png: bytes


@contextmanager
def styled() -> Iterator[None]:
    """The caller's own settings, such as text.usetex, must not reach these figures."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        installed = [font.name for font in fontManager.ttflist]
        matplotlib.rcParams["font.family"] = ["sans-serif", *filter(installed.count, FALLBACKS)]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        fonts = logging.getLogger("matplotlib.font_manager")
        level = fonts.level
        fonts.setLevel(logging.ERROR)  # it warns of each fallback that has no bold
        try:
            yield
        finally:
            fonts.setLevel(level)


def as_bytes(figure: Figure, format: str, dpi: int | None = None) -> bytes:
    figure.savefig(file := io.BytesIO(), format=format, dpi=dpi)
    return file.getvalue()


def add_legend(
    place: Figure | Axes, marks: Iterable[Any], labels: Sequence[str], **options: Any
) -> None:
    # Set afterwards, as a legend drops the labels that start with an underscore.
    legend = place.legend(list(marks), [" "] * len(labels), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


class ShownFigure(Figure):
    """A notebook shows it without pyplot."""

    def _repr_png_(self) -> bytes:
        with styled():
            return as_bytes(self, "png", dpi=110)


class Drawing(NamedTuple):
    kind: str
    about: str
    draw: Callable[[], Figure | None]  # None where nothing was searched
    algorithm: str | None = None


def pictures(report: Report) -> list[Picture]:
    found = []
    with styled():
        for board in report.boards:
            for kind, about, draw, algorithm in _drawings(report, board):
                if figure := draw():
                    which = board.kind != "held-out" and board.kind, board.adapted and "adapted"
                    parts = board.name, *which, kind, algorithm
                    name = "_".join(slug(part) for part in parts if part)
                    found.append(Picture(f"{name}.png", about, as_bytes(figure, "png")))
    return found


def one_figure(report: Report, kind: str, algorithm: str | None, data: str | None) -> Figure:
    """Of the data set's first table: the held-out domains', if it has several."""
    kind, names = choose(kind, KINDS, "kind of figure"), list(report.study.spec.datasets)
    if data is None and len(names) > 1:
        raise UserError(f"This study has several data sets. Choose with {option('data', *names)}.")
    name = choose(data, names, "data set") if data else names[0]
    boards = [board for board in report.boards if board.name == name]
    board = boards[0]
    if algorithm:
        places = {row.label: one for one in reversed(boards) for row in one.rows}
        label = choose(algorithm, places, "algorithm")
        board = places[label]
        board = dataclasses.replace(board, rows=[row for row in board.rows if row.label == label])
    with styled():
        drawn = {one.algorithm: one.draw() for one in _drawings(report, board) if one.kind == kind}
    figures = {label: figure for label, figure in drawn.items() if figure}
    if not figures:
        raise UserError(f"There is no figure of {kind}: it needs {KINDS[kind]}.")
    if len(figures) > 1:
        raise UserError(f"Choose with {option('algorithm', *figures)}.")
    return next(iter(figures.values()))


def _drawings(report: Report, board: Leaderboard) -> Iterator[Drawing]:
    rows = [row for row in board.rows if any(cell.scores for cell in row.cells)]
    if rows and board.kind != "final":
        about = f"{title(board)}: the mean and its standard error, with a tick for each trial."
        plot = by_domain
        if board.kind == "forward" or board.is_wide:
            order = "in time" if board.kind == "forward" else "from its worst"
            plot, about = across_domains, f"{title(board)}: each method's domains, {order}."
        yield Drawing("domains", about, partial(plot, board, rows, report.ddof))
    rows = [row for row in rows if not (row.method and row.method.derived)]  # those have no steps
    if rows:
        about = f"{title(board)}: the chosen runs, a line for each trial; a dot is the chosen step."
        yield Drawing("curves", about, partial(curves, board, rows))
    for row in rows:
        about = f"{title(board)}, {row.label}: a dot for each run; the chosen ones are ringed."
        draw = partial(against_settings, report.study, board, row)
        yield Drawing("settings", about, draw, row.label)


def by_domain(board: Leaderboard, rows: Sequence[Row], ddof: int) -> Figure:
    columns = rows[0].shown
    figure, panels = _panels(len(columns), 5, (1.75, 0.7 + 0.24 * len(rows)), sharex=True)
    marks = {}
    for index, (panel, column) in enumerate(zip(panels, columns, strict=True)):
        for height, row in enumerate(rows):
            scores = row.shown[index].scores
            mean, stderr, trials = estimate(scores, ddof)
            if mean is not None:
                panel.errorbar(mean, height, xerr=stderr, fmt="o", color=BLUE, markersize=5)
            if trials > 1:
                panel.plot(list(scores.values()), [height] * trials, "|", color=BLUE, alpha=0.5)
        if board.trivial and (low := board.trivial.shown[index].mean):
            marks[board.trivial.label] = panel.axvline(low, color=GREY, linestyle=":")
        if board.dataset.ceiling and board.dataset.metric == "accuracy":
            line = panel.axvline(
                PER_CENT.scale * board.dataset.ceiling, color=ORANGE, linestyle="--", lw=1
            )
            marks["what the stable feature allows"] = line
        panel.set_yticks(range(len(rows)), [_label(row.label, 30) for row in rows])
        panel.set(title=_label(column.domain), ylim=(len(rows) - 0.4, -0.6))
        panel.margins(x=0.1)
    role = "training" if board.kind == "single-source" else "test"
    figure.supxlabel(f"test {board.metric.heading}, by {role} domain", fontsize=9)
    return _finish(figure, title(board), marks)


def across_domains(board: Leaderboard, rows: Sequence[Row], ddof: int) -> Figure:
    """A line for each method: over time, or else through its domains from the worst to the best."""
    figure, (panel,) = _panels(1, 1, (6.5, 3))
    in_time, marks = board.kind == "forward", {}
    for index, row in enumerate([*rows, *filter(None, [board.trivial])]):
        cells = row.cells if in_time else board.ranked(row)
        found = np.array([estimate(cell.scores, ddof)[:2] for cell in cells], float).reshape(-1, 2)
        style = {"color": PALETTE[index % len(PALETTE)], "marker": "" if board.is_wide else "o"}
        style = {"color": GREY, "linestyle": ":"} if row is board.trivial else style
        (marks[row.label],) = panel.plot(found[:, 0], markersize=4, **style)  # type: ignore[arg-type]
        low, high = found[:, 0] - found[:, 1], found.sum(axis=1)
        panel.fill_between(range(len(found)), low, high, color=style["color"], alpha=0.15, lw=0)
    if in_time:
        ticks = range(0, len(board.columns), -(-len(board.columns) // 8))
        panel.set_xticks(ticks, [_label(list(board.columns)[tick]) for tick in ticks])
    about = "after training on those before it" if in_time else "from each method's worst"
    panel.set(xlabel=f"test domain, {about}", ylabel=board.metric.heading)
    return _finish(figure, title(board), marks)


def curves(board: Leaderboard, rows: Sequence[Row]) -> Figure:
    """With one domain the methods fill the grid; with more, each method has a line of it."""
    cells = [cell for row in rows for cell in row.cells[: 6 if board.is_wide else None]]
    across = min(len(board.columns), 6) if len(board.columns) > 1 else 5
    figure, panels = _panels(len(cells), across, (1.9, 1.6))
    marks = {}
    for panel, cell in zip(panels, cells, strict=True):
        for chosen in cell.chosen:
            run, records = chosen.result.run, chosen.result.records
            splits = (run.train_envs(board.dataset), "out"), (run.val_envs, "out")
            for role, (envs, split) in zip(ROLES, (*splits, (cell.envs, "in")), strict=True):
                if not envs:
                    continue
                (marks[role],) = panel.plot(
                    [record["step"] for record in records],
                    [_height(board, r, envs, split) for r in records],
                    "-o",
                    markevery=[records.index(chosen.record)],
                    markersize=4,
                    linewidth=1,
                    color=ROLES[role],
                )
        panel.set_title(_label(f"{cell.method}, {cell.domain}"))
        panel.xaxis.set_major_locator(MaxNLocator(3, integer=True, min_n_ticks=1))
    figure.supxlabel("step", fontsize=9)
    figure.supylabel(board.metric.heading, fontsize=9)
    return _finish(figure, title(board), marks)


def against_settings(study: StoredStudy, board: Leaderboard, row: Row) -> Figure | None:
    """Each run at the checkpoint that the rule picks. None if nothing was searched."""
    # Domains that are held out together share their runs, so one cell stands for them.
    cells = {cell.results[0].run.test_envs: cell for cell in row.cells if cell.results}
    best = {
        cell: best_checkpoints(dataclasses.replace(study, results=list(cell.results)), board.rule)
        for cell in cells.values()
    }
    settings = searched([chosen.result for runs in best.values() for chosen in runs])
    if not settings:
        return None

    def score(chosen: Chosen) -> float:
        where = scored_on(chosen.result.run, board.dataset, board.rule)
        return _height(board, chosen.record, *where)

    figure, panels = _panels(len(settings), PANELS_ACROSS, (2.2, 1.9))
    marks, told_apart = {}, len(best) == len(row.cells) <= len(PALETTE)
    for panel, (name, values) in zip(panels, settings.items(), strict=True):
        place, points = _scale(panel, values), defaultdict(list)
        for index, (cell, runs) in enumerate(best.items()):
            winners = [chosen.result for chosen in cell.chosen]
            xs = [place(chosen.result.hparams.get(name)) for chosen in runs]
            colour, mark = (PALETTE[index], cell.domain) if told_apart else (BLUE, "a run")
            (marks[mark],) = panel.plot(
                xs, list(map(score, runs)), "o", markersize=3.5, alpha=0.8, color=colour
            )
            for x, chosen in zip(xs, runs, strict=True):
                points[chosen.result in winners].append((x, score(chosen)))
        (marks["chosen"],) = panel.plot(
            *zip(*points[True], strict=True), "o", color="black", fillstyle="none", mew=0.7, ms=7
        )
        panel.set_xlabel(_label(name))
        panel.margins(0.08)
    role = "validation" if board.kind == "final" else "test"
    figure.supylabel(f"{role} {board.metric.heading}", fontsize=9)
    return _finish(figure, f"{title(board)}, {row.label}", marks)


def _scale(panel: Axes, values: Sequence[Any]) -> Callable[[Any], float]:
    """Sets up the x axis for a setting's values, and returns where each goes."""
    if not all(type(value) in (int, float) for value in values):
        labels = sorted(map(number, values))
        panel.set_xticks(range(len(labels)), [_label(label, 10) for label in labels])
        panel.set_xlim(-0.5, len(labels) - 0.5)
        return lambda value: labels.index(number(value)) if value in values else math.nan
    positive = [value for value in values if value > 0]
    panel.xaxis.set_major_locator(MaxNLocator(4))
    if positive and min(values) >= 0 and max(positive) > 10 * min(positive):
        if len(positive) == len(values):
            panel.set_xscale("log")
        else:  # a default of 0 beside draws on a log scale
            panel.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(min(positive))))
        panel.xaxis.get_major_locator().set_params(numticks=4)  # type: ignore[call-arg]
        panel.xaxis.set_minor_formatter(NullFormatter())
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
    return lambda value: math.nan if value is None else value


def _panels(
    count: int, across: int, size: tuple[float, float], sharex: bool = False
) -> tuple[Figure, list[Axes]]:
    down = math.ceil(count / across)
    across = math.ceil(count / down)
    inches = max(5, 1 + across * size[0]), 1 + down * size[1]
    figure = ShownFigure(inches, layout="constrained")
    panels = list(figure.subplots(down, across, sharex=sharex, sharey=True, squeeze=False).flat)
    for panel in panels:
        panel.tick_params(labelbottom=True)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def _finish(figure: Figure, heading: str, marks: dict[str, Line2D]) -> Figure:
    add_legend(
        figure,
        marks.values(),
        [_label(label, 32) for label in marks],
        loc="outside upper center",
        ncols=max(1, min(len(marks), int(figure.get_figwidth() / 1.5))),
        title=_label(heading, 60),
        title_fontproperties={"weight": "bold", "size": 10},
    )
    return figure


def _label(text: str, width: int = 24) -> str:
    return textwrap.fill(printable(text), width)


def _height(board: Leaderboard, record: Record, envs: Sequence[int], split: str) -> float:
    score = board.metric.shown(mean_score(record, envs, split, board.dataset.metric))
    return math.nan if score is None else score
