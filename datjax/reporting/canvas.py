"""What every figure shares: its style, its panels, a size that fits a page, and its file."""

import io
import logging
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D

from datjax.reporting.document import printable
from datjax.support.signatures import FIGURE_CREATOR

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
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}
# For names in Chinese, Japanese or Korean, which Matplotlib's own font lacks
FALLBACKS = (
    *("Noto Sans CJK JP", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Droid Sans Fallback"),
    *("Arial Unicode MS", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic"),
)
# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#6b7280"
PALETTE = (BLUE, ORANGE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#000000")
PAGE_WIDTH, PAGE_HEIGHT = 7.0, 9.0  # inches, within the margins of A4 or US Letter


@contextmanager
def styled() -> Iterator[None]:
    """Apply our style, and keep out the caller's own settings, such as text.usetex."""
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
    """Return the content of the figure's file. A PDF is undated, so that it repeats exactly."""
    metadata = {
        "png": {"Software": FIGURE_CREATOR},
        "pdf": {"Creator": FIGURE_CREATOR, "CreationDate": None},
        "svg": {"Creator": FIGURE_CREATOR},
    }[format]
    figure.savefig(file := io.BytesIO(), format=format, dpi=dpi, metadata=metadata)
    return file.getvalue()


def add_legend(
    place: Figure | Axes, marks: Iterable[Any], labels: Sequence[str], **options: Any
) -> None:
    """Add a legend that shows every label."""
    # Set afterwards, as a legend drops the labels that start with an underscore.
    legend = place.legend(list(marks), [" "] * len(labels), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


class ShownFigure(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        with styled():
            return as_bytes(self, "png", dpi=110)


def make_panels(
    count: int, most_across: int, size: tuple[float, float]
) -> tuple[Figure, list[Axes]]:
    """Return a grid of panels with one y axis. Each has `size`, in inches, if the page allows."""
    down = math.ceil(count / most_across)
    across = math.ceil(count / down)
    width = min(PAGE_WIDTH, max(5, 1 + across * size[0]))
    figure = ShownFigure((width, min(PAGE_HEIGHT, 1 + down * size[1])), layout="constrained")
    panels = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def add_heading(figure: Figure, heading: str, marks: Mapping[str, Line2D]) -> Figure:
    """Put the heading above the figure, with a legend of `marks` below it."""
    labels = [wrapped(label, 32) for label in marks]
    letters = max((len(line) for label in labels for line in label.splitlines()), default=0)
    inches_each = max(1.3, 0.6 + 0.065 * letters)
    add_legend(
        figure,
        marks.values(),
        labels,
        loc="outside upper center",
        ncols=max(1, min(len(marks), int(figure.get_figwidth() / inches_each))),
        title=wrapped(heading, 60),
        title_fontproperties={"weight": "bold", "size": 10},
    )
    return figure


def wrapped(text: str, width: int = 24) -> str:
    """Return a user's text in lines of at most `width` characters."""
    return textwrap.fill(printable(text), width)
