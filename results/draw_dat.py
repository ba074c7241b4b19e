"""Draws the README's figure from the demo: python results/draw_dat.py runs/tinted-digits"""

import argparse
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure, SubFigure
from sklearn.datasets import load_digits

from datjax import Study
from datjax.data.benchmarks.digits import TINTED, TINTED_BACKGROUND
from datjax.data.options import DataOptions
from datjax.study.results.selection import select
from datjax.study.store.records import read_study
from datjax.support.metrics import record_key

HEADINGS = {
    "1. A cue that misleads": (
        "A faint tint usually gives the class away in training. In the test domain it is reversed."
    ),
    "2. DAT learns to drown it": (
        "Each training domain's δ moves to raise the loss, and so becomes a tint itself."
    ),
    "3. The model reads the shape": (
        "Its accuracy hardly depends on the tint. The labels are noisy, so shape allows 75%."
    ),
}
COLOURS = {"erm": "#777777", "dat": "#0072b2"}
NAMES = {"erm": "ordinary training (ERM)", "dat": "DAT"}
ROLES = "training", "training", "validation", "test"  # of the demo's domains, in order
TINTS = LinearSegmentedColormap.from_list("tints", ["#1b8a5a", "#f7f7f7", "#c9412b"])
EXAGGERATION = 8  # of the tint in the pictures, since the real one is too faint to see
DIGITS = {"0 to 4": [0, 3], "5 to 9": [6, 7]}  # the examples of each class
RED, GREEN = np.array([1, 0, 0]), np.array([0, 1, 0])
USUAL_TINTS = {"training": (GREEN, RED), "test": (RED, GREEN)}  # of each class


def draw_task(panel: SubFigure) -> None:
    """Show two digits of each class, with the tint that is usual in training and in testing."""
    ink = load_digits().images[:10, ..., None] / 16  # the first ten are the digits 0 to 9
    margins = {"left": 0.2, "right": 0.94, "top": 0.66, "bottom": 0.14}
    grid = panel.subplots(2, 2, gridspec_kw=margins | {"wspace": 0.14, "hspace": 0.1})
    for row, (role, tints) in zip(grid, USUAL_TINTS.items(), strict=True):
        for axes, (name, digits), tint in zip(row, DIGITS.items(), tints, strict=True):
            background = TINTED_BACKGROUND + EXAGGERATION * DataOptions().tint * tint
            first, second = ink[digits] + (1 - ink[digits]) * background
            axes.imshow(np.hstack([first, np.ones((8, 1, 3)), second]), interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False)
            if role == "training":
                axes.set_title(f"class {name}", size=10)
        row[0].set_ylabel(role, rotation=0, ha="right", va="center", size=10)
    remark = f"the tint is drawn {EXAGGERATION} times as strong"
    panel.text(0.57, 0.06, remark, ha="center", size=9, color="#555555")


def draw_deltas(panel: SubFigure, folder: Path) -> None:
    """Show how much redder or greener each training domain's δ makes each pixel."""
    deltas = Study(folder).model(algorithm="dat").deltas
    tints = [np.asarray(delta[..., 0] - delta[..., 1]) for delta in deltas.values()]
    limit = np.abs(tints).max()
    grid = panel.subplots(
        1,
        len(tints),
        gridspec_kw={"left": 0.08, "right": 0.92, "top": 0.68, "bottom": 0.24, "wspace": 0.12},
    )
    for number, (axes, tint) in enumerate(zip(grid, tints, strict=True), start=1):
        image = axes.imshow(tint, TINTS, vmin=-limit, vmax=limit, interpolation="nearest")
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_title(f"δ of domain {number}", size=10)
    scale = panel.colorbar(image, panel.add_axes((0.25, 0.16, 0.5, 0.03)), orientation="horizontal")
    scale.set_ticks([-limit, limit], labels=["adds green", "adds red"], size=9, color="#555555")
    scale.outline.set_visible(False)


def draw_scores(panel: SubFigure, folder: Path) -> None:
    """Show the chosen models' accuracy in each domain, against how often its tint is right."""
    axes = panel.subplots(gridspec_kw={"left": 0.15, "right": 0.96, "top": 0.74, "bottom": 0.24})
    agreement = [round(100 * (1 - wrong)) for wrong in TINTED.values()]
    records = {chosen.result.run.method: chosen.record for chosen in select(read_study(folder))}
    for method, colour in COLOURS.items():
        keys = (record_key(domain, "in", "accuracy") for domain in range(len(TINTED)))
        scores = [100 * records[method][key] for key in keys]
        axes.plot(
            agreement, scores, "o-", color=colour, linewidth=2.2, markersize=5, label=NAMES[method]
        )
        axes.annotate(
            f"{scores[-1]:.0f}%",
            (agreement[-1], scores[-1]),
            (7, -4),
            textcoords="offset points",
            color=colour,
            weight="bold",
        )
    axes.set(xlim=(96, -6), ylim=(0, 100), yticks=[0, 50, 100], ylabel="accuracy (%)")
    axes.set_xticks(agreement, list(map(str, agreement)), size=9)
    for role in dict.fromkeys(ROLES):
        middle = np.mean(
            [share for share, own in zip(agreement, ROLES, strict=True) if own == role]
        )
        axes.annotate(role, (middle, 0), (0, -27), textcoords="offset points", ha="center", size=9)
    axes.set_xlabel(
        "how often the domain's tint matches the class (%)", labelpad=17, size=9, color="#555555"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False, fontsize=9, reverse=True)


def draw(folder: Path) -> Figure:
    figure = Figure(figsize=(11, 3.5))
    panels = task, deltas, scores = figure.subfigures(1, 3, width_ratios=[1, 1, 1.2])
    for panel, (title, text) in zip(panels, HEADINGS.items(), strict=True):
        panel.text(0.04, 0.97, title, weight="bold", size=12, va="top")
        panel.text(0.04, 0.89, textwrap.fill(text, 44), size=10, va="top", color="#333333")
    draw_task(task)
    draw_deltas(deltas, folder)
    draw_scores(scores, folder)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="the folder that `datjax run` wrote")
    draw(parser.parse_args().study).savefig(Path(__file__).parent / "dat.png", dpi=150)
