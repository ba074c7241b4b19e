"""The work of `datjax explain`: checking the request, drawing the figure and writing it."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from datjax.data.options import DataOptions
from datjax.errors import UserError
from datjax.reporting.canvas import as_bytes, styled
from datjax.reporting.document import printable
from datjax.reporting.explained_images import Sample, named_images, sampled_images
from datjax.reporting.explanations import delta_part, explanation, gradcam_part
from datjax.reporting.formats import FIGURE_FORMATS
from datjax.reporting.outputs import output_file, write_file
from datjax.study.opening_models import open_models
from datjax.study.options import Wanted
from datjax.study.store.spec import FILE_NAME, read_spec
from datjax.support.files import user_path
from datjax.support.messages import option
from datjax.support.names import choose, normalise_name
from datjax.support.plugins import Object

log = logging.getLogger(__name__)


def explain_models(
    location: Path,
    wanted: Wanted,
    *,
    images: Sequence[str],
    sample: Sample | None,
    class_name: str | None,
    deltas: bool,
    options: DataOptions,
    out: Path | None,
    trust: bool,
    objects: Sequence[Object] = (),
) -> Figure:
    """Draw the maps of `images` or of a sample, and below them any δs. Write them to `out`."""
    if not (images or sample or deltas):
        raise UserError("There is nothing to draw. Name an image, or pass --sample or --deltas.")
    if images and sample:
        raise UserError("Name images or pass --sample, but not both.")
    if out:
        out = output_file(out, "figure")
        suffix = choose(out.suffix, [f".{name}" for name in FIGURE_FORMATS], "suffix of --out")
    location = user_path(location)
    choices = _choices(location, wanted, each_by_default=bool(sample and not sample.domains))
    if len(choices) > 1 and (images or (sample and sample.domains)):
        raise UserError(
            f"With {option('test_domain', 'each')}, --sample shows each model its own test "
            "domain. For other images, name one test domain."
        )
    groups = [
        open_models(location, choice, trust, several=True, objects=objects) for choice in choices
    ]
    for model, file in (opened for group in groups for opened in group):
        log.info("%s", printable(f"Using {model}: {file}"))
    models = [opened.model for group in groups for opened in group]

    parts = [delta_part(models)] if deltas else []
    if images:
        parts.insert(0, gradcam_part(named_images(models, images, options), class_name))
    elif sample:
        if not (location / FILE_NAME).exists():
            raise UserError(f"--sample draws from a study's data, and {location} is no study.")
        drawn = sampled_images(read_spec(location), groups, sample, options)
        parts.insert(0, gradcam_part(drawn, class_name))
    figure = explanation(parts)
    if out:
        with styled():
            write_file(out, as_bytes(figure, suffix.removeprefix("."), dpi=200), "figure")
    return figure


def make_sample(count: int | None, domains: Sequence[str], seed: int | None) -> Sample | None:
    """Check `--sample`, `--from-domain` and `--seed`."""
    if count is None:
        if domains or seed is not None:
            raise UserError("--from-domain and --seed choose the images of --sample. Add that.")
        return None
    for flag, value, least in [("--sample", count, 1), ("--seed", seed or 0, 0)]:
        if type(value) is not int or value < least:
            raise UserError(f"{flag} must be a whole number from {least}, not {value!r}.")
    return Sample(count, domains, seed or 0)


def _choices(location: Path, wanted: Wanted, each_by_default: bool) -> list[Wanted]:
    """Return a choice of models for each test domain if `wanted` means each, or else `wanted`."""
    is_each = (
        normalise_name(wanted.test_domain) == "each" if wanted.test_domain else each_by_default
    )
    if not (is_each and (location / FILE_NAME).exists()):
        return [wanted]
    spec = read_spec(location)
    if len(spec.datasets) > 1 and not wanted.data:
        choices = option("data", *spec.datasets)
        raise UserError(f"{location} holds several data sets. Choose with {choices}.")
    name = choose(wanted.data or next(iter(spec.datasets)), spec.datasets, "data")
    domains = spec.datasets[name].domains
    held_out = {run.test_envs for run in spec.runs if run.dataset == name and run.is_estimate}
    tested = [",".join(domains[env] for env in envs) for envs in sorted(held_out)]
    if wanted.test_domain in domains or wanted.train_domain:
        return [wanted]
    return [dataclasses.replace(wanted, test_domain=domain) for domain in tested] or [wanted]
