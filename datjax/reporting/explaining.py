"""The work of `datjax explain`: checking the request, drawing the figure and writing it."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from datjax.data.options import LABELLING, DataOptions
from datjax.errors import UserError
from datjax.inference.importance import Importance, Shuffling, importance
from datjax.inference.saved import SavedModel
from datjax.inference.scoring import reader
from datjax.reporting.canvas import as_bytes, styled
from datjax.reporting.document import printable
from datjax.reporting.explained_images import Sample, named_images, sampled_images
from datjax.reporting.explanations import delta_part, explanation, gradcam_part
from datjax.reporting.formats import FIGURE_FORMATS
from datjax.reporting.importance_figure import importance_figure
from datjax.reporting.outputs import output_file, write_file
from datjax.study.opening_models import open_models
from datjax.study.options import Wanted
from datjax.study.store.spec import FILE_NAME, read_spec
from datjax.support.files import user_path
from datjax.support.messages import option, warn
from datjax.support.names import choose, normalise_name
from datjax.support.plugins import Object

log = logging.getLogger(__name__)


class Explained(NamedTuple):
    """The figure, and for models of a table the numbers that it shows."""

    figure: Figure
    importances: Sequence[Importance] = ()


def explain_models(
    location: Path,
    wanted: Wanted,
    *,
    inputs: Sequence[str],
    sample: Sample | None,
    shuffling: Mapping[str, Any],
    class_name: str | None,
    deltas: bool,
    options: DataOptions,
    out: Path | None,
    trust: bool,
    objects: Sequence[Object] = (),
) -> Explained:
    """Draw the importance of a table's columns; or the maps of images, and below them any δs.

    `shuffling` holds those fields of `Shuffling` that the user gave. The figure goes to `out`.
    """
    if not (inputs or sample or deltas):
        raise UserError(
            "There is nothing to draw. Name a table or an image, or pass --sample or --deltas."
        )
    if inputs and sample:
        raise UserError("Name images or pass --sample, but not both.")
    if out:
        out = output_file(out, "figure")
        suffix = choose(out.suffix, [f".{name}" for name in FIGURE_FORMATS], "suffix of --out")
    location = user_path(location)
    choices = _choices(location, wanted, each_by_default=bool(sample and not sample.domains))
    if len(choices) > 1 and (inputs or (sample and sample.domains)):
        raise UserError(
            f"With {option('test_domain', 'each')}, --sample shows each model its own test "
            "domain. For other inputs, name one test domain."
        )
    groups = [
        open_models(location, choice, trust, several=True, objects=objects) for choice in choices
    ]
    for model, file in (opened for group in groups for opened in group):
        log.info("%s", printable(f"Using {model}: {file}"))
    models = [opened.model for group in groups for opened in group]

    if inputs and models[0].spec.preprocessing.column_places:
        if deltas or class_name:
            flag = "--deltas" if deltas else "--class"
            raise UserError(f"{flag} has no part in the importance of columns. Leave one out.")
        importances = _importances(models, inputs, Shuffling(**shuffling), options)
        explained = Explained(importance_figure(importances), importances)
    else:
        _refuse_shuffling(shuffling, options)
        parts = [delta_part(models)] if deltas else []
        if inputs:
            parts.insert(0, gradcam_part(named_images(models, inputs, options), class_name))
        elif sample:
            if not (location / FILE_NAME).exists():
                raise UserError(f"--sample draws from a study's data, and {location} is no study.")
            drawn = sampled_images(read_spec(location), groups, sample, options)
            parts.insert(0, gradcam_part(drawn, class_name))
        explained = Explained(explanation(parts))
    if out:
        with styled():
            content = as_bytes(explained.figure, suffix.removeprefix("."), dpi=200)
        write_file(out, content, "figure")
    return explained


def _importances(
    models: Sequence[SavedModel], inputs: Sequence[str], shuffling: Shuffling, options: DataOptions
) -> list[Importance]:
    """Measure each model on one file of labelled rows."""
    if len(inputs) > 1:
        raise UserError(f"Name one table with labels, and not {len(inputs)} files.")
    warn_once = functools.cache(warn)  # each model reads the file for itself
    return [
        importance(
            model, reader(model, warn_once).from_file(inputs[0], options), shuffling, warn_once
        )
        for model in models
    ]


def _refuse_shuffling(shuffling: Mapping[str, Any], options: DataOptions) -> None:
    """Refuse the options of a table's importance, where another figure is drawn."""
    if "seed" in shuffling:
        raise UserError("--seed chooses the images of --sample. Add that.")
    if stray := [*shuffling, *(name for name in LABELLING if getattr(options, name))]:
        raise UserError(
            f"--{stray[0].replace('_', '-')} applies only to the importance of columns."
        )


def make_sample(count: int | None, domains: Sequence[str], seed: int | None) -> Sample | None:
    """Check `--sample`, `--from-domain` and `--seed`."""
    if count is None:
        if domains:
            raise UserError("--from-domain chooses the images of --sample. Add that.")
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
