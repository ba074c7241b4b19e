"""The figure of IRM's penalty, DAT's penalty and the remainder of Proposition 1, step by step."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from datjax.reporting.canvas import PAGE_WIDTH, PALETTE, ShownFigure, add_heading
from datjax.reporting.scores import Leaderboard, Row
from datjax.support.metrics import record_key

TITLES = {
    "irm_penalty": "IRM's penalty",
    "dat_penalty": "DAT's penalty",
    "remainder": "Remainder / f(x)",
}
DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))  # for when the colours run out


def penalty_curves(board: Leaderboard, rows: Sequence[Row]) -> Figure | None:
    """Draw a panel for each term, with a line for each method. Return None if none was recorded."""
    figure = ShownFigure((PAGE_WIDTH, 2.9 + 0.2 * (len(rows) // 5)), layout="constrained")
    marks = {}
    for panel, (term, name) in zip(figure.subplots(1, len(TITLES)), TITLES.items(), strict=True):
        for index, row in enumerate(rows):
            if not (by_step := values_by_step(board, row, term)):
                continue
            steps, turn = list(by_step), index // len(PALETTE)
            low, median, high = np.transpose(
                [np.quantile(values, (0, 0.5, 1)) for values in by_step.values()]
            )
            colour = PALETTE[index % len(PALETTE)]
            (marks[row.label],) = panel.plot(
                steps,
                median,
                color=colour,
                linestyle=DASHES[turn % len(DASHES)],
                linewidth=1.2,
                marker="o" if len(steps) == 1 else "",
            )
            panel.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
        if any(np.max(line.get_ydata()) > 0 for line in panel.lines):
            _use_log_scale(panel)
        panel.set_title(name)
        panel.xaxis.set_major_locator(MaxNLocator(3, integer=True, min_n_ticks=1))
    if not marks:
        return None
    figure.supxlabel("step", fontsize=9)
    return add_heading(figure, f"{board.name}: Proposition 1 on the training domains", marks)


def _use_log_scale(panel: Axes) -> None:
    """Give the panel a logarithmic axis, with plain numbers at its ticks."""
    panel.set_yscale("log")
    low, high = panel.get_ylim()
    panel.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    panel.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    panel.yaxis.set_minor_formatter(NullFormatter())


def values_by_step(board: Leaderboard, row: Row, term: str) -> dict[int, list[float]]:
    """Return, for each step, every chosen run's mean of `term` over its training domains."""
    by_step = defaultdict(list)
    # Domains that are held out together share their runs, which count once.
    for result in dict.fromkeys(chosen.result for cell in row.cells for chosen in cell.chosen):
        keys = [record_key(env, "in", term) for env in result.run.train_envs(board.dataset)]
        for record in result.records:
            if values := [record[key] for key in keys if record.get(key) is not None]:
                by_step[record["step"]].append(float(np.mean(values)))
    return dict(sorted(by_step.items()))
