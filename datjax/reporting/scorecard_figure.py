"""A model's confusion matrix beside its reliability plot, or its predictions against targets."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from datjax.inference.scoring import Scored
from datjax.reporting.canvas import GREY, PALETTE, add_legend, as_bytes, styled
from datjax.reporting.document import printable
from datjax.reporting.scorecard import MOST_CLASSES, bins

COUNTED_CLASSES = 12  # with more, a cell is too small for its count
MOST_TARGETS, MOST_DOTS = 3, 1000  # panels; and rows of a domain in one
WIDTH = 18  # of a name, in characters


def picture(scored: Scored, format: str) -> bytes:
    """Return the content of the figure's file."""
    with styled():
        figure = Figure((10, 4.6), layout="constrained")
        if scored.model.spec.classes:
            left, right = figure.subplots(1, 2)
            _confusion(left, scored)
            _reliability(right, scored)
        else:
            (panels,) = figure.subplots(1, min(scored.y.shape[1], MOST_TARGETS), squeeze=False)
            drawn = [_against_target(panel, scored, index) for index, panel in enumerate(panels)]
            _legend(panels[-1], drawn[-1], ["exact", *(name for name, _, _ in _domains(scored))])
        figure.suptitle(textwrap.fill(printable(str(scored.model)), 110), fontsize=10)
        return as_bytes(figure, format)


def _confusion(panel: Axes, scored: Scored) -> None:
    counts, names = scored.confusion(), list(map(_short, scored.model.spec.classes))
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    panel.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    panel.set(title="Confusion, shaded by the share of the true class")
    panel.set(xlabel="predicted class", ylabel="true class")
    panel.grid(False)
    if len(names) <= MOST_CLASSES:
        slanted = {"rotation": 45, "ha": "right"} if sum(map(len, names)) > 30 else {}
        panel.set_xticks(range(len(names)), names, **slanted)  # type: ignore[arg-type]
        panel.set_yticks(range(len(names)), names)
    if len(names) <= COUNTED_CLASSES:
        for (true, guess), count in np.ndenumerate(counts):
            colour = "white" if shares[true, guess] > 0.6 else "black" if count else GREY
            panel.text(guess, true, f"{count:,}", color=colour, size=8, ha="center", va="center")


def _reliability(panel: Axes, scored: Scored) -> None:
    domains = _domains(scored)
    marks = panel.plot([0, 100], [0, 100], color=GREY, linestyle=":")
    for (_, y, logits), colour in zip(domains, PALETTE, strict=False):
        filled = bins(y, logits)
        stated, right = ([bin_[name] for bin_ in filled] for name in ("confidence", "accuracy"))
        marks += panel.plot(stated, right, color=colour, linewidth=1)
        areas = [6 + 250 * bin_["rows"] / len(y) for bin_ in filled]
        panel.scatter(stated, right, areas, color=colour, alpha=0.8, linewidths=0, clip_on=False)
    panel.set(title="Reliability; a larger dot holds more rows", xlim=(0, 100), ylim=(0, 100))
    panel.set(xlabel="confidence (%)", ylabel="accuracy (%)", aspect="equal")
    _legend(panel, marks, ["calibrated", *(name for name, _, _ in domains)])


def _against_target(panel: Axes, scored: Scored, index: int) -> list[Any]:
    """Plot one target's predictions against its true values, and return the marks."""
    ends = [f([scored.y[:, index], scored.logits[:, index]]) for f in (np.min, np.max)]
    marks: list[Any] = panel.plot(ends, ends, color=GREY, linestyle=":")
    for (_, y, outputs), colour in zip(_domains(scored), PALETTE, strict=False):
        rows = np.random.default_rng(0).permutation(len(y))[:MOST_DOTS]
        marks.append(
            panel.scatter(y[rows, index], outputs[rows, index], 8, colour, alpha=0.5, lw=0)
        )
    name = _short(scored.model.spec.target.names[index])
    panel.set(xlabel=f"true {name}", ylabel=f"predicted {name}", aspect="equal")
    return marks


def _domains(scored: Scored) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Return each domain's name, labels and logits, or all pooled if the colours would run out."""
    domains = list(scored.by_domain())
    pooled = [(f"all {len(domains)} domains", scored.y, scored.logits)]
    return pooled if len(domains) > len(PALETTE) else domains


def _legend(panel: Axes, marks: list[Any], names: list[str]) -> None:
    add_legend(panel, marks, list(map(_short, names)), loc="upper left", bbox_to_anchor=(1.03, 1))


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= WIDTH else f"{name[: WIDTH - 1]}…"
