"""Reading the data and trying each method on it, so that bad input stops a study at once."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

from datjax.algorithms.base import Algorithm, Batch, HParams, Task, take_step
from datjax.data.preprocessing import ArrayPreprocessing
from datjax.errors import UserError
from datjax.plugins import Plugin, failure
from datjax.settings import fill
from datjax.study.execution.jobs import Workshop, pretrained
from datjax.study.planning.plan import Plan
from datjax.study.spec import Dataset, Manifest, Run
from datjax.training.model_spec import Card, find_algorithm
from datjax.training.settings import RunSettings

log = logging.getLogger(__name__)

# The default rates that suit each of the ResNets' pretraining recipes.
SUITABLE_RATES = {".a1_in1k": (1e-4, 3e-3), ".tv_in1k": (3e-6, 2e-4)}
ANY_FEATURES = ArrayPreprocessing(raw_shape=(1,), mean=(0,), std=(1,))


def checked(plan: Plan, workshop: Workshop) -> Manifest:
    """The plan's manifest with the facts of its data, less optional methods that cannot work."""
    manifest, datasets = plan.manifest, {}
    warnings: list[str] = []
    methods = {name: dict(by_label) for name, by_label in manifest.methods.items()}
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in manifest.runs:
        groups.setdefault((run.dataset, run.method), []).append(run)
    for (name, label), runs in groups.items():
        if name not in datasets:
            datasets[name] = _described(workshop, runs[0])
            warnings += datasets[name].notes
        card = workshop.card(runs[0])
        pretrained(card)
        warnings += _settings_warnings(workshop, card, datasets[name])
        try:
            warnings += _algorithm_warnings(workshop, card, runs)
        except UserError as reason:
            if label not in plan.optional:
                raise UserError(f"Cannot train {label} on {name}: {reason}") from None
            warnings.append(f"{label} is left out on {name}: {reason}")
            del methods[name][label]
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)
    kept = tuple(run for run in manifest.runs if run.method in methods[run.dataset])
    return manifest.model_copy(update={"datasets": datasets, "methods": methods, "runs": kept})


def _described(workshop: Workshop, run: Run) -> Dataset:
    data = workshop.data(run)
    facts = {
        "classes": data.classes,
        "counts": tuple(np.bincount(data.domain).tolist()),
        "fingerprint": data.fingerprint,
        "notes": data.notes,
    }
    return workshop.manifest.datasets[run.dataset].model_copy(update=facts)


def _settings_warnings(workshop: Workshop, card: Card, dataset: Dataset) -> Iterator[str]:
    settings, inputs = fill(RunSettings, card.settings), card.preprocessing
    if settings.holdout == 0 and (
        dataset.rule in ("training-domain", "oracle") or settings.average == "swad"
    ):
        raise UserError("With holdout=0 nothing is left to choose by. Pass --select last.")
    colour_images = inputs.pixels and inputs.input_shape[-1] == 3
    if settings.augment != "none" and (settings.frozen or not colour_images):
        raise UserError("Augmentation needs RGB images, and a model that is not frozen.")
    if settings.frozen and card.settings["weights"] is None:
        raise UserError("--frozen needs pretrained weights.")
    for recipe, (low, high) in SUITABLE_RATES.items():
        weights, rate = str(card.settings.get("weights")), card.settings["lr"]
        if weights.endswith(recipe) and not settings.frozen and not low <= rate <= high:
            yield f"The weights {weights} want a rate from {low:g} to {high:g}, not {rate:g}."


def _algorithm_warnings(workshop: Workshop, card: Card, runs: Sequence[Run]) -> Iterator[str]:
    manifest, label = workshop.manifest, runs[0].method
    if card.settings["frozen"]:
        card = card.model_copy(update={"feature_scaling": ANY_FEATURES})
    algorithm, task, devices = find_algorithm(card.algorithm), card.task(), workshop.placement
    dataset = manifest.datasets[runs[0].dataset]
    for draw, trial, domains in {(r.draw, r.trial, len(r.train_envs(dataset))) for r in runs}:
        hp = fill(algorithm.hparams, manifest.method(runs[0]).values(draw, trial))
        if warning := algorithm.check(dataclasses.replace(task, num_domains=domains), hp):
            yield f"{label}: {warning}"
        if hp.batch_size % len(devices.devices):
            yield (
                f"A batch_size that {len(devices.devices)} devices do not divide is split over "
                "fewer of them."
            )
    for part in (card.algorithm, card.model):
        if isinstance(part, Plugin):
            try:
                _trace(algorithm, task, card.hparams())
            except Exception as error:  # a user's own code can fail in any way
                raise UserError(failure(part.file_name, error)) from error


def _trace(algorithm: Algorithm, task: Task, hp: HParams) -> None:
    def first_step(hp: HParams, key: jax.Array) -> None:
        y = jnp.zeros((task.num_domains, hp.batch_size), jnp.int32)
        batch = Batch(jnp.zeros((*y.shape, *task.input_shape)), y, key)
        state, draws = algorithm.init(task, hp, key), algorithm.draw(task, hp, key)
        after, metrics = take_step(algorithm, task, hp, state, batch, draws)
        if "loss" not in metrics or any(jnp.ndim(value) for value in metrics.values()):
            raise ValueError("a step's metrics must be scalars, and include the loss")
        chex.assert_trees_all_equal_shapes_and_dtypes(state, after)

    jax.eval_shape(first_step, hp, jax.random.key(0))
