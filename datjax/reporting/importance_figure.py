"""The importance of a table's columns as a figure: bars for the average, and dots for domains."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from datjax.data.labelled_examples import WHOLE
from datjax.inference.importance import Importance
from datjax.inference.scoring import AVERAGE
from datjax.reporting.canvas import GREY, PALETTE, add_heading, make_panels, styled, wrapped
from datjax.reporting.document import printable
from datjax.reporting.importances import measure
from datjax.support.messages import disambiguate

MOST_COLUMNS = 20
MOST_ACROSS = 3  # panels
BAR_COLOUR, BAR_HEIGHT = "#cbd5e1", 0.72
INCHES_PER_COLUMN = 0.27
LETTERS = 28  # of a line of a column's name


def importance_figure(importances: Sequence[Importance]) -> Figure:
    """Return a panel for each model. They share their scale and the order of the columns."""
    first = importances[0]
    totals = dict.fromkeys((name for each in importances for name in each.columns), 0.0)
    for each in importances:
        for name, value in zip(each.columns, np.nan_to_num(each.overall), strict=True):
            totals[name] += value
    shown = sorted(totals, key=lambda name: -totals[name])[:MOST_COLUMNS]
    with styled():
        size = (5.5 if len(importances) == 1 else 3, 0.6 + INCHES_PER_COLUMN * len(shown))
        figure, panels = make_panels(len(importances), MOST_ACROSS, size)
        marks: dict[str, Any] = {}
        for panel, importance in zip(panels, importances, strict=True):
            marks |= _draw(panel, importance, shown)
            panel.sharex(panels[0])
        panels[0].set_yticks(range(len(shown)), list(map(_label, shown)))
        panels[0].set_ylim(len(shown) - 0.5, -0.5)
        figure.supxlabel(f"{measure(first)} when the column is shuffled", fontsize=9)
        heading = "Importance of each column"
        if len(totals) > len(shown):
            heading = f"The {len(shown)} most important of {len(totals):,} columns"
        return add_heading(figure, heading, marks)


def _draw(panel: Axes, importance: Importance, shown: Sequence[str]) -> dict[str, Any]:
    """Draw one model's bars and dots, and return the marks for a legend."""
    rows = [importance.columns.index(name) for name in shown if name in importance.columns]
    heights = np.array([shown.index(importance.columns[row]) for row in rows])
    bars = panel.barh(heights, importance.overall[rows], BAR_HEIGHT, color=BAR_COLOUR)
    panel.axvline(0, color=GREY, linewidth=0.8)
    panel.grid(False, axis="y")
    panel.tick_params(axis="y", length=0)
    panel.use_sticky_edges = False  # or the dots at 0 would be cut in half
    panel.set_title(wrapped(importance.model.origin["method"]))
    domains, by_domain = importance.domains, importance.by_domain[rows]
    if len(domains) == 1:
        return {"all rows" if domains == [WHOLE] else domains[0]: bars}

    marks: dict[str, Any] = {AVERAGE: bars}
    is_named = len(domains) <= len(PALETTE)
    # Each domain has a level of its own within the bar, so that equal dots do not hide each other.
    levels = np.linspace(-0.3, 0.3, len(domains)) * BAR_HEIGHT
    for number, (name, level) in enumerate(zip(domains, levels, strict=True)):
        area, colour = (16, PALETTE[number]) if is_named else (5, GREY)
        dots = panel.scatter(by_domain[:, number], heights + level, area, colour, lw=0, zorder=3)
        label = disambiguate(name, "domain", [AVERAGE], domains)
        marks[label if is_named else f"each of {len(domains)} domains"] = dots
    return marks


def _label(name: str) -> str:
    """Return a column's name in at most two lines."""
    return textwrap.fill(printable(name), LETTERS, max_lines=2, placeholder="…")
