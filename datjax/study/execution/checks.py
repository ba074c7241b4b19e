"""Trying each method on its data, so that bad input stops a study before it trains."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

from datjax.algorithms.base import Batch, HParams, Task, TrainState
from datjax.algorithms.optimiser import Optimiser
from datjax.algorithms.record import Algorithm, check_deltas, take_step
from datjax.algorithms.sampling import of_a_step
from datjax.errors import UserError
from datjax.study.execution.learners import learner_of
from datjax.study.execution.resolved import ResolvedRun
from datjax.study.execution.workspace import Workspace
from datjax.study.rules import RULES
from datjax.study.store.spec import Run
from datjax.support.messages import counted, option
from datjax.support.metrics import FAVOUR_RARE_CLASSES
from datjax.support.plugins import Code, failure
from datjax.training.class_bias import has_classifier
from datjax.training.ensembles import start_optimiser
from datjax.training.model_spec import ModelSpec
from datjax.training.optimising import check_fit
from datjax.training.settings import RunSettings

log = logging.getLogger(__name__)

# The default rates that suit each of the ResNets' pretraining recipes.
SUITABLE_RATES = {".a1_in1k": (1e-4, 3e-3), ".tv_in1k": (3e-6, 2e-4)}


def check_rows(workspace: Workspace, runs: Sequence[Run]) -> None:
    """Refuse runs of one data set that would have no rows to train on or to choose by."""
    rule = RULES[workspace.spec.datasets[runs[0].dataset].rule]
    run_data = workspace.run_data(runs[0])
    whole, counts = run_data.whole, np.bincount(run_data.whole.domain)
    may_lose_rows = any(part is not None for part in (whole.groups, whole.digests, whole.weights))
    for run in {(run.roles, run.trial): run for run in runs}.values():
        largest = counts[list(run.roles.train_envs(len(counts)))].max()
        if rule.needs_holdout and rule.reads == "training" and largest < 2:
            raise UserError(
                f"No training domain of {workspace.spec.title(run)} has a second row to choose a "
                f"model by. Pass {option('select', 'last')}, or choose other domains."
            )
        if may_lose_rows and not run_data.source.benchmark:
            workspace.run_data(run).splits  # noqa: B018 (refuses a domain that has none left)


def check_devices(workspace: Workspace, runs: Sequence[Run]) -> None:
    """Warn of batches that cannot be split over all the devices."""
    devices = len(workspace.placement.devices)
    if devices > 1 and any(workspace.spec.values(run)["batch_size"] % devices for run in runs):
        log.warning(
            "A batch_size that %d devices do not divide is split over fewer of them.", devices
        )


def check_settings(resolved: ResolvedRun, model_spec: ModelSpec) -> Iterator[str]:
    """Refuse settings that do not suit each other or the data, and yield any warnings."""
    settings, values, inputs = resolved.settings, resolved.other_values, model_spec.preprocessing
    model_spec.pretrained()
    if any(side % resolved.patch for side in inputs.input_shape[:2]):
        remedy = " or set resize_arrays=true" if "resize_arrays" in values else ""
        raise UserError(
            f"The model cuts an image into patches of {resolved.patch} pixels, and would drop the "
            f"edges of the shape {inputs.input_shape}. Pad them to a multiple of that{remedy}."
        )
    if (size := resolved.options.image_size) != values.get("image_size", size):
        log.info("The images get %d pixels, to fill whole patches of %d.", size, resolved.patch)
    needs_holdout = RULES[resolved.dataset.rule].needs_holdout or settings.average == "swad"
    if settings.holdout == 0 and needs_holdout:
        raise UserError(
            f"With holdout=0 nothing is left to choose by. Pass {option('select', 'last')}."
        )
    colour_images = inputs.pixels and inputs.input_shape[-1] == 3
    if settings.augment != "none" and (settings.frozen or not colour_images):
        raise UserError("Augmentation needs RGB images, and a model that is not frozen.")
    if settings.balance == "classes":
        model_spec.require_classes("--balance")
        if resolved.dataset.metric in FAVOUR_RARE_CLASSES and not settings.corrects_balance:
            yield (
                f"With {option('balance', 'classes')} and the metric {resolved.dataset.metric}, "
                "the probabilities are those of equally common classes, and overstate a rare one. "
                "For true risks, set correct_balance=true."
            )
    if settings.balance == "groups" and not resolved.options.subgroup:
        raise UserError(f"{option('balance', 'groups')} needs --subgroup COLUMN.")
    if values.get("lora_rank") and values["weights"] is None:
        raise UserError("lora_rank needs pretrained weights.")
    if settings.frozen:
        if doubt := resolved.network.doubt_about_freezing(values):
            yield doubt
        return
    weights, rate = str(values.get("weights")).partition("@")[0], resolved.hp.lr
    for recipe, (low, high) in SUITABLE_RATES.items():
        if weights.endswith(recipe) and not low <= rate <= high:
            yield f"The weights {weights} want a rate from {low:g} to {high:g}, not {rate:g}."


def check_method(workspace: Workspace, runs: Sequence[Run], model_spec: ModelSpec) -> Iterator[str]:
    """Refuse a method that cannot train in any of these runs, and yield its warnings."""
    first = workspace.resolve(runs[0])
    learner_of(first.method).check(first, model_spec, workspace.machine)
    algorithm, task = model_spec.trained_algorithm(), model_spec.task_without_features()
    own = [part for part in (model_spec.algorithm, model_spec.model) if isinstance(part, Code)]
    optimisers = {}
    unlike = {(run.draw, run.trial, len(run.train_envs(first.dataset))): run for run in runs}
    for (_, _, domains), run in unlike.items():
        resolved = workspace.resolve(run)
        settings, per_step = resolved.settings, resolved.settings.domains_per_step
        if workspace.spec.strategy == "halving" and settings.average == "swad":
            raise UserError("SWAD has one score, at its end, so halving cannot rank it.")
        sampled = per_step if per_step and per_step < domains else None
        tried = dataclasses.replace(task, num_domains=domains, domains_per_step=sampled)
        with _blamed_on(own):
            warning = algorithm.check(of_a_step(tried), resolved.hp)
            _check_sampling(algorithm, tried, resolved.hp, settings)
        if warning:
            yield f"{run.method}: {warning}"
        latest = max(algorithm.penalty_starts(resolved.hp), default=0)
        if run.draw == 0 and latest >= settings.steps:
            yield (
                f"{run.method}: its penalty starts in full at step {latest:,}, which a run of "
                f"{counted(settings.steps, 'step')} never reaches. Train for longer, or set an "
                "earlier start."
            )
        if resolved.optimiser:
            optimisers[settings.optimizer, settings.freeze] = resolved.optimiser

    if own and not optimisers:
        with _blamed_on(own):
            _trace(algorithm, task, first.hp)
    for (name, _), optimiser in optimisers.items():
        blamed = [workspace.plugins[name], *own] if name in workspace.plugins else own
        with _blamed_on(blamed):
            start = functools.partial(algorithm.init, task, first.hp)
            check_fit(optimiser, jax.eval_shape(start, jax.eval_shape(jax.random.key, 0)))
            if blamed:
                _trace(algorithm, task, first.hp, optimiser)


def _check_sampling(algorithm: Algorithm, task: Task, hp: HParams, settings: RunSettings) -> None:
    """Refuse a way of drawing batches that the algorithm cannot train on."""
    if settings.balance == "rows" and not algorithm.pools:
        raise UserError(
            f"it needs as many rows of each domain, apart, and {option('balance', 'rows')} pools "
            "them. Set that for ERM alone, as erm.balance."
        )

    def first_state() -> TrainState:
        start = functools.partial(algorithm.init, task, hp)
        return jax.eval_shape(start, jax.eval_shape(jax.random.key, 0))

    if settings.corrects_balance and not has_classifier(first_state().params):
        raise UserError(
            f"its probabilities cannot be corrected for {option('balance', 'classes')}, since its "
            "params have no classifier with a bias. Set correct_balance=false."
        )
    is_undeclared = task.domains_per_step and algorithm.by_domain is None
    if is_undeclared and jax.tree.leaves(first_state().extra):
        raise UserError(
            "domains_per_step must know which of its state.extra belongs to each domain. "
            "Declare that as the algorithm's by_domain."
        )


@contextlib.contextmanager
def _blamed_on(own: Sequence[Code]) -> Iterator[None]:
    """Report an error in the block as a fault of the user's `own` code, if there is any."""
    try:
        yield
    except Exception as error:  # a user's own code can fail in any way
        if isinstance(error, UserError) or not own:
            raise
        raise UserError(failure(own[0], error)) from error


def _trace(
    algorithm: Algorithm, task: Task, hp: HParams, optimiser: Optimiser | None = None
) -> None:
    """Trace one step and one prediction, and check their shapes. Nothing is compiled."""

    def first_step(hp: HParams, key: jax.Array) -> None:
        shape = of_a_step(task).num_domains, hp.batch_size
        domains = jnp.arange(shape[0]) if task.domains_per_step else None
        batch = Batch(jnp.zeros((*shape, *task.input_shape)), task.blank_targets(*shape), key)
        state, draws = algorithm.init(task, hp, key), algorithm.draw(of_a_step(task), hp, key)
        if optimiser:
            state = start_optimiser(task, state, jax.tree.map(jnp.asarray, optimiser))
        after, metrics = take_step(algorithm, task, hp, state, batch, draws, domains)
        if "loss" not in metrics or any(jnp.ndim(value) for value in metrics.values()):
            raise ValueError("a step's metrics must be scalars, and include the loss")
        chex.assert_trees_all_equal_shapes_and_dtypes(state, after)
        logits = algorithm.predict(task, hp, state.params, state.stats, batch.x[0])
        if jnp.shape(logits) != (hp.batch_size, task.num_classes):
            raise ValueError("predict must return logits, as [example, class]")
        check_deltas(algorithm, task, hp, state.extra)

    hash(algorithm)  # it is the key of its compiled step
    jax.eval_shape(first_step, hp, jax.eval_shape(jax.random.key, 0))
