"""The images that `datjax explain` draws: a user's files, or a sample of a study's own data."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.sources import IN_MEMORY
from datjax.errors import UserError
from datjax.inference.saved import SavedModel
from datjax.study.execution.workspace import Workspace
from datjax.study.opening_models import OpenedModel, workspace_for
from datjax.study.store.spec import Run, StudySpec
from datjax.support.names import choose_several

log = logging.getLogger(__name__)
MOST_IMAGES = 32


class ExplainedImage(NamedTuple):
    """An image, and the models that are to be explained on it."""

    heading: Sequence[str]  # lines
    pixels: dict[SavedModel, np.ndarray]  # uint8, as each model reads it
    true_class: str | None = None


class Sample(NamedTuple):
    """Which of a study's images to draw."""

    per_domain: int
    domains: Sequence[str] = ()  # by default, each model's test domains
    seed: int = 0


def named_images(
    models: Sequence[SavedModel], paths: Sequence[str], options: DataOptions = DEFAULTS
) -> list[ExplainedImage]:
    """Read files, folders or arrays, at each model's own size."""
    _require_images(models)
    inputs = {
        form: form.read(paths, options, log.warning)
        for form in dict.fromkeys(model.spec.preprocessing for model in models)
    }
    names = next(iter(inputs.values())).names
    _check_count(len(names))
    return [
        ExplainedImage(
            ["/".join(PurePath(name).parts[-2:])],
            {model: inputs[model.spec.preprocessing].raw[index] for model in models},
        )
        for index, name in enumerate(names)
    ]


def sampled_images(
    spec: StudySpec, groups: Sequence[Sequence[OpenedModel]], sample: Sample, options: DataOptions
) -> list[ExplainedImage]:
    """Draw images at random for each group of models that were trained on the same domains.

    The choice depends on the data, the split and the seed, and never on what a model predicts.
    """
    runs = {run.name: run for run in spec.runs}
    run_of = {opened.model: runs[opened.file.parent.name] for group in groups for opened in group}
    _require_images(list(run_of))
    workspace = _workspace(spec, run_of, options)
    places = [
        (group, env)
        for group in groups
        for env in _domains(spec, run_of[group[0].model], sample.domains)
    ]
    _check_count(sample.per_domain * len(places))
    random, images = np.random.default_rng(sample.seed), []
    count = len(workspace.run_data(run_of[groups[0][0].model]).data.classes)
    classes = itertools.cycle(random.permutation(count).tolist())
    for group, env in places:
        run = run_of[group[0].model]
        data, split = workspace.run_data(run).data, workspace.run_data(run).splits[env]
        is_trained_on = env in run.train_envs(spec.datasets[run.dataset])
        candidates = random.permutation(split.out_rows if is_trained_on else split.in_rows)
        rows = _of_each_class(candidates, data.y, classes, sample.per_domain)
        if len(rows) < sample.per_domain:
            log.warning("%s has only %d images to draw from.", data.domains[env], len(rows))
        pixels = {
            opened.model: workspace.run_data(run_of[opened.model]).data.x[rows] for opened in group
        }
        for index, row in enumerate(rows):
            name = data.classes[data.y[row]]
            by_model = {model: np.asarray(batch[index]) for model, batch in pixels.items()}
            images.append(ExplainedImage([data.domains[env], name], by_model, name))
    _check_count(len(images))
    return images


def _of_each_class(
    candidates: np.ndarray, labels: np.ndarray, classes: Iterator[int], count: int
) -> list[int]:
    """Take the first candidate of each class in turn, until there are `count` or none is left."""
    rows: list[int] = []
    while len(rows) < count and len(candidates):
        if len(matching := candidates[labels[candidates] == next(classes)]):
            rows.append(int(matching[0]))
            candidates = candidates[candidates != matching[0]]
    return rows


def _domains(spec: StudySpec, run: Run, named: Sequence[str]) -> list[int]:
    """Return the domains to sample: those that are `named`, or else the run's test domains."""
    domains = spec.datasets[run.dataset].domains
    envs = [domains.index(name) for name in choose_several(list(named), domains, "domain")]
    if not (envs or run.test_envs):
        raise UserError("This model has no test domain to sample. Name one with --from-domain.")
    return envs or list(run.test_envs)


def _workspace(spec: StudySpec, run_of: dict[SavedModel, Run], options: DataOptions) -> Workspace:
    """Return a reader of the study's data, which uses only the code that the models brought."""
    if any(spec.datasets[run.dataset].location == IN_MEMORY for run in run_of.values()):
        raise UserError("This study's data were in memory, and were not kept. Name some images.")
    if options.data_dir:
        spec = spec.model_copy(update={"data_dir": str(options.data_dir)})
    return workspace_for(spec, run_of, options.cache_dir)


def _require_images(models: Sequence[SavedModel]) -> None:
    for model in models:
        model.spec.require_classes("Grad-CAM")
        if model.spec.preprocessing.kind != "images":
            raise UserError(
                f"Grad-CAM needs a model of images, and that of {model.origin['method']} is none. "
                "Name a table with labels, or pass --deltas alone."
            )


def _check_count(count: int) -> None:
    if not 1 <= count <= MOST_IMAGES:
        raise UserError(f"A figure holds 1 to {MOST_IMAGES} images, not {count:,}.")
