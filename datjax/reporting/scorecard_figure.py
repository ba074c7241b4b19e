"""A model's confusion matrix beside its reliability or its risks, or its predicted quantities."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from datjax.inference.decision_scores import decision_scores, interval_ends
from datjax.inference.scoring import Scored
from datjax.reporting.canvas import GREY, PALETTE, add_legend, as_bytes, styled
from datjax.reporting.document import printable
from datjax.reporting.risk_curves import risk_bins, roc_curve
from datjax.reporting.scorecard import MOST_CLASSES, RISKS, bins

COUNTED_CLASSES = 12  # with more, a cell is too small for its count
MOST_TARGETS, MOST_DOTS = 3, 1000  # panels; and rows of a domain in one
WIDTH = 18  # of a name, in characters


def picture(scored: Scored, format: str) -> bytes:
    """Return the content of the figure's file."""
    with styled():
        return as_bytes(drawn(scored), format)


def drawn(scored: Scored) -> Figure:
    """Return the figure, with the panels that suit the model's target."""
    is_binary = len(scored.model.spec.classes) == 2
    size = (6.5, 4.6) if scored.logits.shape[1] == 1 else (10, 4.6)
    figure = Figure((12.5, 4.2) if is_binary else size, layout="constrained")
    if is_binary:
        left, middle, right = figure.subplots(1, 3)
        _confusion(left, scored)
        _roc(middle, scored)
        _risk(right, scored)
    elif scored.model.spec.classes:
        left, right = figure.subplots(1, 2)
        _confusion(left, scored)
        _reliability(right, scored)
    else:
        (panels,) = figure.subplots(1, min(scored.y.shape[1], MOST_TARGETS), squeeze=False)
        marks = [_against_target(panel, scored, index) for index, panel in enumerate(panels)]
        _legend(panels[-1], marks[-1], ["exact", *_domains(scored)])
    figure.suptitle(textwrap.fill(printable(str(scored.model)), int(11 * size[0])), fontsize=10)
    return figure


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
    for part, colour in zip(domains.values(), PALETTE, strict=False):
        filled = bins(part)
        stated, right = ([bin_[name] for bin_ in filled] for name in ("confidence", "accuracy"))
        marks += panel.plot(stated, right, color=colour, linewidth=1)
        areas = [6 + 250 * bin_["rows"] / len(part.y) for bin_ in filled]
        panel.scatter(stated, right, areas, color=colour, alpha=0.8, linewidths=0, clip_on=False)
    panel.set(title="Reliability; a larger dot holds more rows", xlim=(0, 100), ylim=(0, 100))
    panel.set(xlabel="confidence (%)", ylabel="accuracy (%)", aspect="equal")
    _legend(panel, marks, ["calibrated", *domains])


def _roc(panel: Axes, scored: Scored) -> None:
    """Plot each domain's ROC curve, with a dot where the model's own predictions lie."""
    panel.plot([0, 100], [0, 100], color=GREY, linestyle=":")
    for part, colour in zip(_domains(scored).values(), PALETTE, strict=False):
        if not (curve := roc_curve(part)):
            continue
        panel.plot(100 - np.array(curve["specificity"]), curve["sensitivity"], color=colour, lw=1.2)
        own: Any = decision_scores(part.model.spec, part.y, part.logits, part.weights)
        panel.scatter(
            100 - own["specificity"], own["sensitivity"], 36, colour, zorder=3, clip_on=False
        )
    panel.set(title="ROC curve; a dot marks the threshold", xlim=(-1, 100), ylim=(0, 101))
    panel.set(xlabel="100 − specificity (%)", ylabel="sensitivity (%)", aspect="equal")


def _risk(panel: Axes, scored: Scored) -> None:
    """Plot the observed rate of the positive class against its predicted probability."""
    domains, highest = _domains(scored), 1.0
    marks = panel.plot([0, 100], [0, 100], color=GREY, linestyle=":")
    for part, colour in zip(domains.values(), PALETTE, strict=False):
        filled = risk_bins(part)
        predicted, observed = ([bin_[name] for bin_ in filled] for name in RISKS)
        marks += panel.plot(predicted, observed, "o-", color=colour, lw=1, ms=4, clip_on=False)
        highest = max(highest, *predicted, *observed)
    limits = 0, min(100, 1.1 * highest)  # so that a rare outcome fills the panel too
    panel.set(title=f"Risk of {_short(str(scored.model.spec.positive_class))}", aspect="equal")
    panel.set(xlabel="predicted (%)", ylabel="observed (%)", xlim=limits, ylim=limits)
    _legend(panel, marks, ["calibrated", *domains])


def _against_target(panel: Axes, scored: Scored, index: int) -> list[Any]:
    """Plot one target's predictions against its true values, and return the marks."""
    ends = [f([scored.y[:, index], scored.logits[:, index]]) for f in (np.min, np.max)]
    marks: list[Any] = panel.plot(ends, ends, color=GREY, linestyle=":")
    for part, colour in zip(_domains(scored).values(), PALETTE, strict=False):
        y, outputs = part.y, part.logits
        rows = np.random.default_rng(0).permutation(len(y))[:MOST_DOTS]
        marks.append(
            panel.scatter(y[rows, index], outputs[rows, index], 8, colour, alpha=0.5, lw=0)
        )
    if scored.model.spec.decisions.intervals:
        rising = np.linspace(scored.logits.min(axis=0), scored.logits.max(axis=0), 200)
        low, high = (end[:, index] for end in interval_ends(scored.model.spec, rising))
        panel.fill_betweenx(rising[:, index], low, high, color=GREY, alpha=0.2, lw=0, zorder=0)
        panel.set(title="The band shows the intervals")
    name = _short(scored.model.spec.target.names[index])
    panel.set(xlabel=f"true {name}", ylabel=f"predicted {name}", aspect="equal")
    return marks


def _domains(scored: Scored) -> dict[str, Scored]:
    """Return each domain's rows by its name, or all pooled if the colours would run out."""
    count = len(scored.domain.names)
    return {f"all {count} domains": scored} if count > len(PALETTE) else dict(scored.by_domain())


def _legend(panel: Axes, marks: list[Any], names: list[str]) -> None:
    add_legend(panel, marks, list(map(_short, names)), loc="upper left", bbox_to_anchor=(1.03, 1))


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= WIDTH else f"{name[: WIDTH - 1]}…"
