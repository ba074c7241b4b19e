"""Plots of a board's scores: by domain, step, number of draws or of labels, and setting."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from datjax.reporting.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    add_heading,
    make_panels,
    wrapped,
)
from datjax.reporting.draws import scores_by_draws
from datjax.reporting.entries import number, title
from datjax.reporting.new_domain import sampling_error
from datjax.reporting.report import searched
from datjax.reporting.scores import (
    Cell,
    Leaderboard,
    Row,
    estimate,
    label_counts,
    scored_on,
    with_labels,
)
from datjax.study.results.selection import Chosen, best_checkpoints
from datjax.study.rules import mean_score
from datjax.study.store.records import Record, StoredStudy
from datjax.support.metrics import PER_CENT

ROLES = {"training domains": GREY, "validation domain": GREEN, "test": BLUE}
ROUND = [1, 2, 5, 10]  # the spacings of ticks
MOST_CURVE_PANELS = 20
LEAST_SHARE = 0.25  # of an axis that the scores must fill for a reference line to be drawn on it


def by_domain(board: Leaderboard, rows: Sequence[Row], ddof: int) -> Figure:
    """Draw a panel for each domain, whose axis spans the methods' scores on it."""
    columns = rows[0].shown
    across = 5 if len(columns) <= 10 else 7
    figure, panels = make_panels(len(columns), across, (1.75, 0.7 + 0.2 * len(rows)))
    marks, shows_sampling_error = {}, has_one_trial(rows)
    for index, (panel, column) in enumerate(zip(panels, columns, strict=True)):
        for height, row in enumerate(rows):
            scores = row.shown[index].scores
            mean, stderr, trials = estimate(scores, ddof)
            if shows_sampling_error:
                stderr = sampling_error(board, row.shown[index])
            if mean is not None:
                panel.errorbar(mean, height, xerr=stderr, fmt="o", color=BLUE, markersize=5)
            if trials > 1:
                panel.plot(list(scores.values()), [height] * trials, "|", color=BLUE, alpha=0.5)
        every_score = [score for row in rows for score in row.shown[index].scores.values()]
        letters, off_axis = _letters(figure, min(across, len(columns))), []
        for name, (value, style) in _references(board, index).items():
            if _is_near(value, every_score):
                marks[name] = panel.axvline(value, **style)
            else:
                off_axis.append(wrapped(f"{name} {board.metric.unit.text(value)}", letters + 4))
        panel.set_xlabel("\n".join(off_axis), color=GREY, fontsize=7.5)
        panel.set_yticks(range(len(rows)), [wrapped(row.label, 30) for row in rows])
        panel.set(title=wrapped(column.domain, letters), ylim=(len(rows) - 0.4, -0.6))
        panel.xaxis.set_major_locator(MaxNLocator(3 if len(columns) > 2 else 6, steps=ROUND))
        panel.ticklabel_format(axis="x", useOffset=False)
        panel.margins(x=0.12)
    role = board.protocol.column_role
    figure.supxlabel(f"test {board.metric.heading}, by {role} domain", fontsize=9)
    return add_heading(figure, _heading(board), marks)


def _heading(board: Leaderboard) -> str:
    """Return the board's title, with its rule if that flatters the scores or is not the study's."""
    is_usual = board.rule == board.dataset.rule and not board.chosen_by.caveat
    return title(board) if is_usual else f"{title(board)}, by the rule {board.rule}"


def has_one_trial(rows: Sequence[Row]) -> bool:
    """Return whether no score has a spread over trials, so that bars show its sampling error."""
    return all(len(cell.scores) < 2 for row in rows for cell in row.cells)


def _references(board: Leaderboard, column: int) -> dict[str, tuple[float, dict[str, Any]]]:
    """Return the trivial score and the ceiling of a column, with the styles of their lines."""
    references: dict[str, tuple[float, dict[str, Any]]] = {}
    if board.trivial and (trivial := board.trivial.shown[column].mean):
        references[board.trivial.label] = trivial, {"color": GREY, "linestyle": ":"}
    if board.dataset.ceiling and board.dataset.metric == "accuracy":
        style = {"color": ORANGE, "linestyle": "--", "linewidth": 1}
        references["stable feature's limit"] = PER_CENT.scale * board.dataset.ceiling, style
    return references


def _is_near(reference: float, scores: Sequence[float]) -> bool:
    """Tell whether an axis can reach `reference` and still show how the scores differ."""
    if len(set(scores)) < 2:
        return True
    reach = max(reference, *scores) - min(reference, *scores)
    return max(scores) - min(scores) >= LEAST_SHARE * reach


def _letters(figure: Figure, across: int) -> int:
    """Return how many letters of a title fit above one of `across` panels."""
    return int(14 * (figure.get_figwidth() - 1) / across)


def across_domains(board: Leaderboard, rows: Sequence[Row], ddof: int) -> Figure:
    """Draw a line for each method: over time, or else from its worst domain to its best."""
    figure, (panel,) = make_panels(1, 1, (6.5, 3))
    in_time, marks = board.protocol.in_time, {}
    for index, row in enumerate([*rows, *filter(None, [board.trivial])]):
        cells = row.cells if in_time else board.ranked(row)
        pairs = [estimate(cell.scores, ddof)[:2] for cell in cells]
        means, errors = np.array(pairs, float).reshape(-1, 2).T
        style = {"color": PALETTE[index % len(PALETTE)], "marker": "" if board.is_wide else "o"}
        style = {"color": GREY, "linestyle": ":"} if row is board.trivial else style
        (marks[row.label],) = panel.plot(means, markersize=4, **style)  # type: ignore[arg-type]
        low, high = means - errors, means + errors
        panel.fill_between(range(len(means)), low, high, color=style["color"], alpha=0.15, lw=0)
    if in_time:
        ticks = range(0, len(board.columns), math.ceil(len(board.columns) / 8))
        panel.set_xticks(ticks, [wrapped(list(board.columns)[tick]) for tick in ticks])
    about = "after training on those before it" if in_time else "from each method's worst"
    panel.set(xlabel=f"test domain, {about}", ylabel=board.metric.heading)
    return add_heading(figure, _heading(board), marks)


def curves(board: Leaderboard, rows: Sequence[Row]) -> Figure:
    """Draw a panel for each method and domain, or if those are too many, one for each method."""
    is_averaged = len(board.columns) > 1 and (
        len(board.columns) > 5 or len(rows) * len(board.columns) > MOST_CURVE_PANELS
    )
    cells = [cell for row in rows for cell in ([row.average] if is_averaged else row.cells)]
    across = 5 if is_averaged or len(board.columns) == 1 else len(board.columns)
    figure, panels = make_panels(len(cells), across, (1.9, 1.5))
    marks, heights = {}, []
    for panel, cell in zip(panels, cells, strict=True):
        for trial in sorted({chosen.result.run.trial for chosen in cell.chosen}):
            runs = [
                (part, chosen)
                for part in cell.parts or [cell]
                for chosen in part.chosen
                if chosen.result.run.trial == trial
            ]
            if len(runs) < len(cell.parts):  # a trial that lacks a domain has no average
                continue
            chosen_step = None if is_averaged else runs[0][1].record["step"]
            for role, colour in ROLES.items():
                if not (curve := _mean_curve(board, runs, role)):
                    continue
                dots = [index for index, step in enumerate(curve) if step == chosen_step]
                style = {"markevery": dots, "markersize": 4, "linewidth": 1, "color": colour}
                (marks[role],) = panel.plot(list(curve), list(curve.values()), "-o", **style)  # type: ignore[arg-type]
                # The first step's scores would squeeze all the others against one edge.
                is_long = len(curve) > 2 and chosen_step != 0
                heights += [score for step, score in curve.items() if step or not is_long]
        is_named = is_averaged or len(board.columns) == 1
        name = cell.method if is_named else f"{cell.method}, {cell.domain}"
        panel.set_title(wrapped(name, _letters(figure, across)))
        panel.xaxis.set_major_locator(MaxNLocator(2, integer=True, steps=ROUND))
    if (finite := list(filter(math.isfinite, heights))) and (span := max(finite) - min(finite)):
        panels[0].set_ylim(min(finite) - 0.08 * span, max(finite) + 0.08 * span)
    figure.supxlabel("step", fontsize=9)
    over = f", mean over {len(board.columns)} domains" if is_averaged else ""
    figure.supylabel(board.metric.heading + over, fontsize=9)
    return add_heading(figure, _heading(board), marks)


def _mean_curve(
    board: Leaderboard, runs: Sequence[tuple[Cell, Chosen]], role: str
) -> dict[int, float]:
    """Return the runs' mean score on the domains in `role`, at each step that all of them have."""
    by_step = defaultdict(list)
    for cell, chosen in runs:
        run = chosen.result.run
        splits = (run.train_envs(board.dataset), "out"), (run.val_envs, "out"), (cell.envs, "in")
        envs, split = dict(zip(ROLES, splits, strict=True))[role]
        for record in chosen.result.records if envs else ():
            by_step[record["step"]].append(_height(board, record, envs, split))
    defined = {
        step: list(filter(math.isfinite, scores))
        for step, scores in by_step.items()
        if len(scores) == len(runs)
    }
    return {step: statistics.fmean(scores or [math.nan]) for step, scores in defined.items()}


def against_draws(study: StoredStudy, board: Leaderboard, rows: Sequence[Row]) -> Figure | None:
    """Draw each method's expected score after n draws. Return None if none had several."""
    by_label = {row.label: scores_by_draws(study, board, row) for row in rows}
    by_label = {label: scores for label, scores in by_label.items() if len(scores) > 1}
    if not by_label:
        return None
    has_colours = len(by_label) <= len(PALETTE)  # or else each method gets a panel
    if has_colours:
        figure, panels = make_panels(1, 1, (4.5, 2.6))
    else:
        figure, panels = make_panels(len(by_label), 5, (1.9, 1.5))
    marks = {}
    for index, (label, scores) in enumerate(by_label.items()):
        panel, draws = panels[0 if has_colours else index], range(1, len(scores) + 1)
        colour = PALETTE[index] if has_colours else BLUE
        (line,) = panel.plot(draws, scores, "-o", markersize=2.5, color=colour)
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=ROUND))
        if has_colours:
            marks[label] = line
        else:
            panel.set_title(wrapped(label, _letters(figure, 5)))
    figure.supxlabel(f"draws that the rule {board.rule} chooses from", fontsize=9)
    figure.supylabel(f"expected test {board.metric.heading}", fontsize=9)
    return add_heading(figure, _heading(board), marks)


def against_labels(board: Leaderboard, rows: Sequence[Row], ddof: int) -> Figure:
    """Draw a panel for each method, with a line for each domain and one for their average."""
    figure, panels = make_panels(len(rows), 3, (4.5 if len(rows) == 1 else 2.2, 2.6))
    marks, dataset = {}, board.dataset
    for panel, row in zip(panels, rows, strict=True):
        most = label_counts(row.average, dataset)[-1]
        has_colours = len(row.cells) < len(PALETTE)  # whose last is the average's
        for index, cell in enumerate(row.shown):
            counts = label_counts(cell, dataset)
            pairs = [estimate(with_labels(cell, dataset, n), ddof)[:2] for n in counts]
            means, errors = np.array(pairs, float).reshape(-1, 2).T
            name, colour = (cell.domain, PALETTE[index]) if has_colours else ("a domain", GREY)
            if cell.parts:
                name, colour = cell.domain, "black"
                panel.fill_between(counts, means - errors, means + errors, color=colour, alpha=0.1)
            width = 2 if cell.parts else 0.8
            (marks[name],) = panel.plot(counts, means, "-o", color=colour, lw=width, ms=2 * width)
        panel.set_xscale("symlog", linthresh=3, linscale=0.45)
        ticks = [0, *(n for n in (3, 10, 30, 100, 300, 1000, 3000) if 1.5 * n < most), most]
        panel.set_xticks(ticks, map(str, ticks))
        panel.minorticks_off()
        panel.set(title=wrapped(row.label), xlim=(-0.3, 1.15 * most))
    figure.supxlabel("labelled rows of the test domain", fontsize=9)
    figure.supylabel(f"{board.metric.heading} on its other rows", fontsize=9)
    return add_heading(figure, _heading(board), marks)


def against_settings(study: StoredStudy, board: Leaderboard, row: Row) -> Figure | None:
    """Draw each run at the checkpoint that the rule picks. Return None if nothing was searched."""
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

    figure, panels = make_panels(len(settings), 3, (2.2, 1.7))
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
        panel.set_xlabel(wrapped(name))
        panel.margins(0.08)
    role = "test" if board.protocol.is_tested else "validation"
    figure.supylabel(f"{role} {board.metric.heading}", fontsize=9)
    return add_heading(figure, f"{_heading(board)}, {row.label}", marks)


def _scale(panel: Axes, values: Sequence[Any]) -> Callable[[Any], float]:
    """Set up the x axis for a setting's values, and return a function that places each."""
    if not all(type(value) in (int, float) for value in values):
        labels = sorted(map(number, values))
        panel.set_xticks(range(len(labels)), [wrapped(label, 10) for label in labels])
        panel.set_xlim(-0.5, len(labels) - 0.5)
        return lambda value: labels.index(number(value)) if value in values else math.nan
    positive = [value for value in values if value > 0]
    panel.xaxis.set_major_locator(MaxNLocator(3))
    if positive and min(values) >= 0 and max(positive) > 10 * min(positive):
        if len(positive) == len(values):
            panel.set_xscale("log")
        else:  # a default of 0 beside draws on a log scale
            panel.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(min(positive))))
        panel.xaxis.get_major_locator().set_params(numticks=3)  # type: ignore[call-arg]
        panel.xaxis.set_minor_formatter(NullFormatter())
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
    return lambda value: math.nan if value is None else value


def _height(board: Leaderboard, record: Record, envs: Sequence[int], split: str) -> float:
    """Return a record's score as it is plotted, or NaN if it has none."""
    score = board.metric.shown(mean_score(record, envs, split, board.dataset.metric))
    return math.nan if score is None else score
