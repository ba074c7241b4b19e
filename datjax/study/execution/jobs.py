"""From a resolved run and its data to a model's spec, and to the job that the engine trains."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from datjax.data.augment import AUGMENTATIONS
from datjax.data.domains import DomainData
from datjax.data.kinds.base import Preprocessing
from datjax.data.positive_class import positive_number, rarer_class
from datjax.data.sampling import Sampler, make_sampler, sampling_correction
from datjax.data.splits import Split
from datjax.data.targets import Classes, Target
from datjax.inference.adapting import movable
from datjax.study.execution.precision import DTYPES
from datjax.study.execution.radius import domain_distance
from datjax.study.execution.resolved import ResolvedRun
from datjax.study.execution.run_data import RunData
from datjax.study.rules import RULES
from datjax.training.centring import with_centred_copy
from datjax.training.loader import Examples, Loader
from datjax.training.loop import Job
from datjax.training.model_spec import ModelSpec
from datjax.training.placement import Placement
from datjax.training.precision import arithmetic_for
from datjax.training.step import Program


class Centring(NamedTuple):
    """What decides the centred copy of the training domains."""

    class_shares: tuple[float, ...] | None
    movable: tuple[bool, ...] | bool


class TrainedData(NamedTuple):
    """All that decides the examples on the devices. Splits of images share them."""

    data: DomainData  # a frozen model's features, in place of its inputs
    inputs: Preprocessing
    target: Target
    centring: Centring | None
    run_data: RunData | None  # whose rows the inputs were fitted to; images need no fitting

    def examples(self) -> Examples:
        """Apply what was fitted, so that it is no part of the compiled step."""
        data, x = self.data, self.data.x
        if self.run_data:
            x = self.inputs.for_training(data, np.sort(np.concatenate(self.run_data.training_rows)))
        aspect = np.ones(len(x), np.float32) if data.aspect is None else data.aspect
        examples = Examples(x, self.target.encode(data.y), aspect)
        if not (self.centring and self.run_data):
            return examples
        shares, moved = self.centring
        return with_centred_copy(examples, self.run_data.training_rows, shares, np.array(moved))


def describe_model(resolved: ResolvedRun, run_data: RunData) -> ModelSpec:
    """Return the run's model, as yet without its classes' shares or a frozen network's scaling."""
    return ModelSpec(
        algorithm=resolved.stored_algorithm,
        model=resolved.network.stored(run_data.preprocessing),
        settings=resolved.other_values,
        algorithm_settings=resolved.algorithm_values,
        preprocessing=run_data.preprocessing,
        classes=run_data.classes,
        positive=_positive(resolved, run_data),
        quantities=run_data.quantities,
        training_domains=tuple(run_data.whole.domains[env] for env in resolved.train_envs),
        domain_size=run_data.largest_domain,
    )


def _positive(resolved: ResolvedRun, run_data: RunData) -> str | None:
    """Return the model's positive class, as its own training rows spell it.

    It is the study's, unless that has none because other domains have further classes.
    """
    classes, whole, dataset = run_data.classes, run_data.whole, resolved.dataset
    if len(classes) != 2 or dataset.benchmark:
        return dataset.positive
    if len(whole.classes) == 2:
        return dataset.positive and classes[positive_number(classes, dataset.positive)]
    trained = whole.y[run_data.known_rows]
    y = Classes(names=classes).for_data(whole).encode(trained)
    return rarer_class(classes, y[y < 2])


def make_job(
    resolved: ResolvedRun,
    run_data: RunData,
    model_spec: ModelSpec,
    data: DomainData,
    placement: Placement,
    loader_of: Callable[[TrainedData], Loader],
) -> tuple[Job, ModelSpec]:
    """Return the job that trains on `data`, and the spec with its classes' shares."""
    settings, target = resolved.settings, model_spec.target.for_data(data)
    sampler = _sampler(resolved, run_data, model_spec)
    class_bias = None
    if data.classes:
        y, classes = target.encode(data.y), len(target.names)
        shares = sampler.class_shares(y, classes)
        if settings.corrects_balance:
            plain = make_sampler(sampler.rows, 1, 0, weights=run_data.whole.weights)
            drawn, shares = shares, plain.class_shares(y, classes)
            class_bias = sampling_correction(shares, drawn)
        model_spec = model_spec.model_copy(update={"class_shares": tuple(shares.tolist())})
    program, centring = _program(resolved, run_data, model_spec, placement), None
    if settings.centre:
        moved = movable(program.task)
        centring = Centring(model_spec.class_shares, tuple(moved) if moved.ndim else True)
    inputs = model_spec.trained_inputs
    loader = loader_of(
        TrainedData(data, inputs, target, centring, None if inputs.pixels else run_data)
    )
    if settings.relative_eps:
        model_spec = _with_measured_radius(model_spec, loader.examples, run_data)
    job = Job(
        program=program,
        hp=model_spec.hparams(),
        settings=settings,
        loader=loader,
        sampler=sampler.with_copy(len(data.y)) if centring else sampler,
        splits=_scored_splits(resolved, run_data),
        swad_envs=resolved.run.val_envs or resolved.train_envs,
        target=target,
        subgroups=data.subgroups,
        weights=run_data.whole.weights,
        class_bias=class_bias,
        start_seed=resolved.start_seed,
        optimiser=resolved.optimiser,
        metric=resolved.dataset.metric,
        positive=positive_number(data.classes, resolved.dataset.positive),
        pretrained=None if settings.frozen else model_spec.pretrained(),
    )
    return job, model_spec


def _with_measured_radius(
    model_spec: ModelSpec, examples: Examples, run_data: RunData
) -> ModelSpec:
    """Return the spec with ε and α in the inputs' own units."""
    own, inputs = model_spec.algorithm_settings, model_spec.trained_inputs
    if "eps" not in own or inputs.pixels or inputs.has_tokens:
        return model_spec
    numbers = examples.x.reshape(len(examples.x), -1)[:, : inputs.numeric]
    distance = domain_distance(numbers, examples.y, run_data.training_rows)
    lengths = {name: own[name] * distance for name in ("eps", "alpha") if name in own}
    settings = model_spec.settings | {"relative_eps": False}
    asked = {name: own[name] for name in lengths} | {"relative_eps": True}
    changed = {"algorithm_settings": own | lengths, "settings": settings, "as_asked": asked}
    return model_spec.model_copy(update=changed)


def _sampler(resolved: ResolvedRun, run_data: RunData, model_spec: ModelSpec) -> Sampler:
    """Return what draws each step's rows, balanced or pooled as the settings ask."""
    settings, whole = resolved.settings, run_data.whole
    by = settings.balanced_by(whole.y, whole.subgroups)
    rows, batch_size = run_data.training_rows, resolved.hp.batch_size
    sampler = make_sampler(rows, batch_size, resolved.seed, by, whole.weights)
    per_step = model_spec.domains_per_step
    return dataclasses.replace(sampler, per_step=per_step, pooled=settings.balance == "rows")


def _program(
    resolved: ResolvedRun, run_data: RunData, model_spec: ModelSpec, placement: Placement
) -> Program:
    """Return all that decides the run's compiled step."""
    settings, inputs = resolved.settings, model_spec.trained_inputs
    # Only a study with the former rule precision-by-device still says auto.
    by_device = "bfloat16" if placement.accelerated else "float32"
    dtype = DTYPES.get(settings.precision, DTYPES[by_device])
    task = model_spec.task(dtype)
    if not settings.frozen:
        rows = np.concatenate(run_data.training_rows)
        featurizer = resolved.network.for_rows(task.featurizer, inputs, run_data.data.x, rows)
        task = dataclasses.replace(task, featurizer=featurizer)
    return Program(
        algorithm=model_spec.trained_algorithm(),
        task=task,
        placement=placement.for_batch(resolved.hp.batch_size),
        pixels=inputs.pixels,
        work_shape=inputs.work_shape,
        augmentation=AUGMENTATIONS[settings.augment],
        averaging=settings.average != "none",
        arithmetic=arithmetic_for(placement.devices[0], float32=dtype is None, tf32=settings.tf32),
    )


def _scored_splits(resolved: ResolvedRun, run_data: RunData) -> dict[int, Split]:
    """Return the rows of each domain that an evaluation scores."""
    settings, scored = resolved.settings, {}
    scores_all = settings.score_all_rows and RULES[resolved.dataset.rule].reads != "test"
    for env, (in_rows, out_rows) in run_data.splits.items():
        if scores_all and env in resolved.run.test_envs:
            in_rows = np.concatenate([in_rows, out_rows[~np.isin(out_rows, in_rows)]])
        if env in resolved.train_envs:
            in_rows = in_rows[: settings.eval_train_limit]
        scored[env] = Split(in_rows[: settings.eval_limit], out_rows[: settings.eval_limit])
    return scored
