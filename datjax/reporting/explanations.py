"""The figure of `datjax explain`: Grad-CAM maps, and each training domain's δ."""

import logging
import textwrap
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.preprocessing.tables import TablePreprocessing
from datjax.errors import UserError, choose
from datjax.inference.prediction import batch_caveat
from datjax.inference.saved import SavedModel
from datjax.reporting.document import printable
from datjax.reporting.figures import BLUE, ORANGE, as_bytes, styled
from datjax.reporting.gradcam import explainer

log = logging.getLogger(__name__)
PANEL = 1.7  # inches
MOST_IMAGES = MOST_DOMAINS = 32
MOST_BARS = 12


class Part(NamedTuple):
    """A titled grid of panels."""

    title: str
    rows: int
    columns: int
    draw: Callable[[Axes, int, int], None]  # the panel at a row and column


def explanation(
    models: Sequence[SavedModel],
    images: Sequence[str],
    label: str | None,
    deltas: bool,
    options: DataOptions,
    format: str,
) -> bytes:
    """A figure of the maps of any `images`, and below them the δs if they are asked for."""
    below = [delta_part(models)] if deltas else []
    above = [gradcam_part(models, images, label, options)] if images else []
    parts = above + below
    heights = [0.5 + (PANEL + 0.3) * part.rows for part in parts]
    width = max(5.5, 0.8 + PANEL * max(part.columns for part in parts))
    with styled():
        figure = Figure((width, sum(heights)), layout="constrained")
        areas = figure.subfigures(len(parts), squeeze=False, height_ratios=heights)
        for area, part in zip(areas.flat, parts, strict=True):
            _fill(area, part)
        return as_bytes(figure, format)


def _fill(area: SubFigure, part: Part) -> None:
    area.suptitle(part.title, fontsize=9, weight="bold")
    panels = area.subplots(part.rows, part.columns, squeeze=False)
    for (row, column), panel in np.ndenumerate(panels):
        part.draw(panel, row, column)


def gradcam_part(
    models: Sequence[SavedModel],
    paths: Sequence[str],
    label: str | None,
    options: DataOptions = DEFAULTS,
) -> Part:
    """A row for each image: the image, and then each model's map."""
    explainers, classes = list(map(explainer, models)), models[0].spec.classes
    target = None if label is None else classes.index(choose(label, classes, "class"))
    inputs = {
        form: form.read(paths, options, log.warning)
        for form in dict.fromkeys(model.spec.preprocessing for model in models)
    }
    names, originals = next(iter(inputs.values()))
    if not 1 <= len(names) <= MOST_IMAGES:
        raise UserError(f"A figure holds 1 to {MOST_IMAGES} images, not {len(names):,}.")
    for model in filter(batch_caveat, models):
        log.warning("%s sees each image alone here, not in a batch.", model.origin["method"])

    def draw(panel: Axes, row: int, column: int) -> None:
        if column == 0:
            _show(panel, originals[row] / 255)
            panel.set_title(_label("/".join(PurePath(names[row]).parts[-2:])))
            return
        model = models[column - 1]
        image = inputs[model.spec.preprocessing].raw[row]
        heat, found, shares = explainers[column - 1](image, target)
        _show(panel, image.mean(axis=-1, keepdims=True) / 255)
        panel.imshow(
            heat / (heat.max() or 1),
            cmap="inferno",
            vmin=0,
            vmax=1,
            alpha=0.65,
            interpolation="bilinear",
            extent=panel.images[0].get_extent(),
        )
        said = f"{classes[found]}, {shares[found]:.0%}"
        panel.set_title(f"{_label(model.origin['method'])}\n{_label(said)}")

    about = "the predicted class" if target is None else _label(classes[target])
    return Part(f"Grad-CAM for {about}: bright is evidence", len(names), 1 + len(models), draw)


def delta_part(models: Sequence[SavedModel]) -> Part:
    """A row for each model that has a δ, and a column for each training domain."""
    having = [model for model in models if "deltas" in model.arrays]
    if not having:
        methods = ", ".join(model.origin["method"] for model in models)
        raise UserError(f"--deltas needs a model of dat, uat, ensemble-uat or ldat, not {methods}.")
    domains = having[0].spec.training_domains
    if len(domains) > MOST_DOMAINS:
        log.warning("Only the first %d of %d domains are drawn.", MOST_DOMAINS, len(domains))

    def draw(panel: Axes, row: int, column: int) -> None:
        model = having[row]
        scale = (_picture if _perturbs_pixels(model) else _bars)(panel, model, column)
        panel.set_title(_label(domains[column]))
        if column == 0:
            panel.set_ylabel(f"{_label(model.origin['method'])}\n{scale}")

    return Part("Each training domain's δ", len(having), len(domains[:MOST_DOMAINS]), draw)


def _perturbs_pixels(model: SavedModel) -> bool:
    return model.spec.preprocessing.kind == "images" and not model.spec.feature_scaling


def _picture(panel: Axes, model: SavedModel, domain: int) -> str:
    """Grey is no change. A model's domains share one scale, which is returned."""
    assert model.spec.preprocessing.pixels
    deltas = model.arrays["deltas"] * model.spec.preprocessing.pixels.std
    largest = np.abs(deltas).max() or 1
    _show(panel, 0.5 + deltas[domain] / (2 * largest), blank=0.5)
    return f"grey ± {255 * largest:.3g} of 255"


def _bars(panel: Axes, model: SavedModel, domain: int) -> str:
    """The inputs that δ moves most, over all domains."""
    form, deltas = model.spec.preprocessing, model.arrays["deltas"]
    deltas = deltas.reshape(len(deltas), -1)
    noun = "feature" if form.kind == "text" else "input"
    noun = "channel" if model.spec.model == "conv1d" else noun
    names = [f"{noun} {i}" for i in range(form.numeric or deltas.shape[1])]
    if model.spec.feature_scaling and form.kind != "text":
        names = [f"feature {i}" for i in range(deltas.shape[1])]
    elif isinstance(table := getattr(form, "table", form), TablePreprocessing):
        names[len(names) - table.numeric :] = table.numeric_names
    shown = np.argsort(np.abs(deltas[:, : len(names)]).sum(axis=0))[-MOST_BARS:]
    values, limit = deltas[domain, shown], 1.05 * (np.abs(deltas).max() or 1)
    panel.barh(range(len(shown)), values, color=np.where(values < 0, BLUE, ORANGE))
    panel.set_yticks(range(len(shown)), [printable(names[i])[:24] for i in shown])
    panel.tick_params(labelleft=domain == 0, labelsize=8)
    panel.set_xlim(-limit, limit)
    return "as given" if model.spec.settings.get("scale") == "none" else "in standard deviations"


def _show(panel: Axes, image: np.ndarray, blank: float = 0.0) -> None:
    """Values from 0 to 1. One channel is grey, and two are red and green."""
    rgb = np.full((*image.shape[:2], 3), blank)
    rgb[..., : 2 if image.shape[-1] == 2 else 3] = image[..., :3]
    panel.imshow(rgb.clip(0, 1))
    panel.set(xticks=[], yticks=[], frame_on=False)


def _label(text: str) -> str:
    return textwrap.fill(printable(text), 24, max_lines=3, placeholder="…")
