"""The figure of `datjax explain`: Grad-CAM maps, and each training domain's δ."""

import logging
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from datjax.data.kinds.table import TablePreprocessing
from datjax.data.tabular.cells import key
from datjax.errors import UserError
from datjax.inference.prediction import batch_caveat
from datjax.inference.saved import SavedModel
from datjax.reporting.canvas import BLUE, ORANGE, PAGE_WIDTH, ShownFigure, styled
from datjax.reporting.document import printable
from datjax.reporting.explained_images import ExplainedImage
from datjax.reporting.gradcam import explainer
from datjax.support.names import choose

log = logging.getLogger(__name__)
LARGEST_PANEL, SMALLEST_PANEL = 1.5, 0.8  # inches
MOST_COLUMNS = 8  # that several images may fill side by side
MOST_DOMAINS = 32
MOST_BARS = 12
TITLE_SIZE = 7.5


class Part(NamedTuple):
    """A titled grid of panels."""

    title: str
    rows: int
    columns: int
    draw: Callable[[Axes, int, int], None]  # the panel at a row and column
    title_lines: int = 1  # above each panel


def explanation(parts: Sequence[Part]) -> Figure:
    """Return a figure of the parts, one below another. It is no wider than a page if it can be."""
    columns = max(part.columns for part in parts)
    width = max(min(PAGE_WIDTH, 0.8 + LARGEST_PANEL * columns), SMALLEST_PANEL * columns, 4.5)
    heights = [
        0.35 + part.rows * (min(LARGEST_PANEL, width / part.columns) + 0.13 * part.title_lines)
        for part in parts
    ]
    with styled():
        figure = ShownFigure((width, sum(heights)), layout="constrained")
        areas = figure.subfigures(len(parts), squeeze=False, height_ratios=heights)
        for area, part in zip(areas.flat, parts, strict=True):
            area.suptitle(part.title, fontsize=9, weight="bold")
            _fill(area, part)
    return figure


def _fill(area: SubFigure, part: Part) -> None:
    panels = area.subplots(part.rows, part.columns, squeeze=False)
    for (row, column), panel in np.ndenumerate(panels):
        part.draw(panel, row, column)


def gradcam_part(images: Sequence[ExplainedImage], label: str | None) -> Part:
    """Show each image, and then each of its models' maps. Many images share a row."""
    models = dict.fromkeys(model for image in images for model in image.pixels)
    explainers = {model: explainer(model) for model in models}
    # Models that trained on other domains may have other classes, and so other numbers for one.
    names = {model: choose(label, model.spec.classes, "class") for model in models if label}
    for method in dict.fromkeys(model.origin["method"] for model in filter(batch_caveat, models)):
        log.warning("%s sees each image alone here, not in a batch.", method)
    panels_each = 1 + max(len(image.pixels) for image in images)
    per_row = max(1, MOST_COLUMNS // panels_each) if len(images) > 3 else 1
    letters = 24 if panels_each * per_row <= 4 else 16

    def draw(panel: Axes, row: int, column: int) -> None:
        number, place = divmod(row * per_row * panels_each + column, panels_each)
        if number >= len(images) or place > len(images[number].pixels):
            panel.set_axis_off()
            return
        image = images[number]
        model, pixels = list(image.pixels.items())[max(0, place - 1)]
        if place == 0:
            _show(panel, pixels / 255)
            _set_title(panel, image.heading, letters)
            return
        classes = model.spec.classes
        target = classes.index(names[model]) if names else None
        heat, explained, shares = explainers[model](pixels, target)
        _show(panel, pixels.mean(axis=-1, keepdims=True) / 255)
        panel.imshow(
            heat / (heat.max() or 1),
            cmap="inferno",
            vmin=0,
            vmax=1,
            alpha=0.65,
            interpolation="bilinear",
            extent=panel.images[0].get_extent(),
        )
        verdict = f"{classes[explained]}, {shares[explained]:.0%}"
        _set_title(panel, [model.origin["method"], verdict], letters)
        if not names and image.true_class and key(image.true_class) != key(classes[explained]):
            panel.title.set_color(ORANGE)

    about = _label(next(iter(names.values()))) if names else "the predicted class"
    title = f"Grad-CAM for {about}: bright is evidence"
    if not names and any(image.true_class for image in images):
        title += "; a mistake is named in orange"
    return Part(title, math.ceil(len(images) / per_row), per_row * panels_each, draw, 2)


def delta_part(models: Sequence[SavedModel]) -> Part:
    """Show a row for each model that has a δ, and a column for each training domain."""
    with_deltas = [model for model in models if "deltas" in model.arrays]
    if not with_deltas:
        methods = ", ".join(dict.fromkeys(model.origin["method"] for model in models))
        raise UserError(f"--deltas needs a model of dat, uat, ensemble-uat or ldat, not {methods}.")
    trained_on = {model.spec.training_domains for model in with_deltas}
    domains = sorted(set().union(*trained_on)) if len(trained_on) > 1 else [*min(trained_on)]
    if len(domains) > MOST_DOMAINS:
        log.warning("Only the first %d of %d domains are drawn.", MOST_DOMAINS, len(domains))

    def draw(panel: Axes, row: int, column: int) -> None:
        model, domain = with_deltas[row], domains[column]
        own = model.spec.training_domains
        if domain not in own:
            _show(panel, np.ones((1, 1, 3)))
            panel.text(0, 0, "held out", ha="center", va="center", fontsize=TITLE_SIZE)
        elif _perturbs_pixels(model):
            _picture(panel, model, own.index(domain))
        else:
            _bars(panel, model, own.index(domain), is_first=domain == min(own, key=domains.index))
        _set_title(panel, [domain])
        if column == 0:
            name = f"{_label(model.origin['method'])}\n{_scale(model)}"
            panel.set_ylabel(name, fontsize=TITLE_SIZE)

    return Part("Each training domain's δ", len(with_deltas), len(domains[:MOST_DOMAINS]), draw)


def _perturbs_pixels(model: SavedModel) -> bool:
    return model.spec.preprocessing.kind == "images" and not model.spec.feature_scaling


def _in_pixels(model: SavedModel) -> np.ndarray:
    """Return the model's δs in units of the span from black to white."""
    assert model.spec.preprocessing.pixels
    return model.arrays["deltas"] * model.spec.preprocessing.pixels.std


def _scale(model: SavedModel) -> str:
    """Say in which unit the model's δs are drawn."""
    if _perturbs_pixels(model):
        return f"grey ± {255 * np.abs(_in_pixels(model)).max():.3g} of 255"
    return "as given" if model.spec.settings.get("scale") == "none" else "in standard deviations"


def _picture(panel: Axes, model: SavedModel, domain: int) -> None:
    """Draw a δ around grey, which is no change. A model's domains share one scale."""
    deltas = _in_pixels(model)
    _show(panel, 0.5 + deltas[domain] / (2 * (np.abs(deltas).max() or 1)), blank=0.5)


def _bars(panel: Axes, model: SavedModel, domain: int, is_first: bool) -> None:
    """Draw the inputs that δ moves most, over all domains. The first panel names them."""
    form, deltas = model.spec.preprocessing, model.arrays["deltas"]
    deltas = deltas.reshape(len(deltas), -1)
    noun = "feature" if form.has_tokens else "input"
    noun = "channel" if model.spec.network.reads == "signals" else noun
    names = [f"{noun} {i}" for i in range(model.spec.trained_inputs.numeric or deltas.shape[1])]
    if model.spec.feature_scaling and not form.has_tokens:
        names = [f"feature {i}" for i in range(deltas.shape[1])]
    elif isinstance(table := getattr(form, "table", form), TablePreprocessing):
        names[len(names) - table.numeric :] = table.numeric_names
    shown = np.argsort(np.abs(deltas[:, : len(names)]).sum(axis=0))[-MOST_BARS:]
    values, limit = deltas[domain, shown], 1.05 * (np.abs(deltas).max() or 1)
    panel.barh(range(len(shown)), values, color=np.where(values < 0, BLUE, ORANGE))
    panel.set_yticks(range(len(shown)), [printable(names[i])[:24] for i in shown])
    panel.tick_params(labelleft=is_first, labelsize=8)
    panel.set_xlim(-limit, limit)


def _show(panel: Axes, image: np.ndarray, blank: float = 0.0) -> None:
    """Draw an image of values from 0 to 1. One channel is grey, and two are red and green."""
    rgb = np.full((*image.shape[:2], 3), blank)
    rgb[..., : 2 if image.shape[-1] == 2 else 3] = image[..., :3]
    panel.imshow(rgb.clip(0, 1))
    panel.set(xticks=[], yticks=[], frame_on=False)


def _set_title(panel: Axes, lines: Sequence[str], letters: int = 24) -> None:
    text = "\n".join(_label(line, letters) for line in lines)
    panel.set_title(text, fontsize=TITLE_SIZE, pad=3)


def _label(text: str, letters: int = 24) -> str:
    """Return a user's text in at most three short lines."""
    return textwrap.fill(printable(text), letters, max_lines=3, placeholder="…")
