"""The compiled part of training. One step function serves every algorithm and every device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from datjax.algorithms.base import Batch, HParams, Metrics, PyTree, Task, TrainState
from datjax.algorithms.optimiser import Optimiser
from datjax.algorithms.record import Algorithm, take_step
from datjax.algorithms.sampling import of_a_step
from datjax.core.loops import member
from datjax.data.augment import Augmentation, augment, normalise
from datjax.data.domains import Pixels
from datjax.models.weights import with_channels
from datjax.training.ensembles import start_optimiser, with_fitted
from datjax.training.loader import Examples, receive
from datjax.training.placement import Placement
from datjax.training.precision import Arithmetic


@dataclass(frozen=True)
class Program:
    """A program shapes the compiled step. Runs with equal ones and static settings share it."""

    algorithm: Algorithm
    task: Task
    placement: Placement
    pixels: Pixels | None = None  # None where the data are already the network's inputs
    augmentation: Augmentation | None = None
    averaging: bool = False
    learning: bool = True  # if not, a step changes only the batch-norm statistics
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    work_shape: tuple[int, ...] | None = None  # what a row costs, where its shape does not say


class Weights(NamedTuple):
    """These are all that a network needs to predict: parameters and batch-norm statistics."""

    params: PyTree
    stats: PyTree


class Carry(NamedTuple):
    """This is what one step hands to the next: the state, and any average of its weights."""

    state: TrainState
    average: Weights | None

    @property
    def weights(self) -> Weights:
        return Weights(self.state.params, self.state.stats)


class Steps(NamedTuple):
    """This is what the host supplies for one call, with a leading axis of steps."""

    examples: Any  # from `Loader.send`, as [step, example, domain]
    share: Any  # of each step's weights in the running average
    domains: Any = None  # of each step, if they are sampled


class Keys(NamedTuple):
    """These are the random keys of a run's steps, and of its algorithm's work between them."""

    step: Array
    refresh: Array


def start(
    program: Program,
    hp: HParams,
    seed: Array,
    pretrained: Mapping[str, Any] | None,
    optimiser: Optimiser | None = None,
    start_seed: Array | None = None,
    fitted: Mapping[int, PyTree] | None = None,
) -> tuple[Carry, Keys]:
    """Return a run's first state and its keys, with any pretrained or fitted weights in place."""
    key, *later = jax.random.split(jax.random.key(seed), 3)
    if start_seed is not None:  # the weights are those of a run with that seed
        key = jax.random.split(jax.random.key(start_seed), 3)[0]
    state = program.algorithm.init(program.task, hp, key)
    if pretrained is not None:
        state = state.replace(
            params=_with_pretrained(state.params, pretrained["params"]),
            stats=_with_pretrained(state.stats, pretrained.get("batch_stats", {})),
        )
    state = with_fitted(state, fitted) if fitted else state
    state = start_optimiser(program.task, state, optimiser) if optimiser else state
    average = Weights(state.params, state.stats) if program.averaging else None
    return program.placement.constrain((Carry(state, average), Keys(*later)))


def _with_pretrained(tree: PyTree, pretrained: PyTree) -> PyTree:
    """Return `tree` with `pretrained` in place of each featurizer in it."""

    def fitted(fresh: Array, trained: Array | None) -> Array:
        """Fit weights to an algorithm that adds channels to the images, or stacks networks."""
        if trained is None:
            return fresh
        if trained.ndim == 4 and trained.shape[-2] != fresh.shape[-2]:
            trained = with_channels(trained, fresh.shape[-2])
        return jnp.broadcast_to(trained, fresh.shape)

    if not isinstance(tree, dict):
        return tree
    grafted = {name: _with_pretrained(part, pretrained) for name, part in tree.items()}
    if "featurizer" in tree:
        grafted["featurizer"] = jax.tree.map(fitted, tree["featurizer"], pretrained)
    return grafted


def network_inputs(
    examples: Examples,
    pixels: Pixels | None,
    augmentation: Augmentation | None = None,
    key: Any = None,
) -> Array:
    """Augment and normalise images. Any other inputs are ready as they are."""
    if pixels is None:
        return examples.x
    return normalise(augment(key, examples.x, examples.aspect, augmentation), pixels)


def make_batch(program: Program, examples: Examples, key: Array) -> Batch:
    """Make an algorithm's batch, `[domain, example]`, from examples as `[example, domain]`.

    In the latter order, flattening keeps each device's rows its own.
    """
    augment_key, dropout_key = jax.random.split(key)
    rows = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), examples)
    x = network_inputs(rows, program.pixels, program.augmentation, augment_key)
    x = x.reshape(*examples.y.shape[:2], *x.shape[1:]).swapaxes(0, 1)
    x, y = program.placement.constrain((x, examples.y.swapaxes(0, 1)), axis=1)
    return Batch(x, y, dropout_key)


def advance(
    program: Program,
    hp: HParams,
    key: Array,
    table: Examples | None,
    carry: Carry,
    steps: Steps,
    count: Array,
) -> tuple[Carry, Metrics]:
    """Take the first `count` steps, and return each one's metrics. Its number gives its keys."""
    algorithm, task, length = program.algorithm, program.task, len(steps.share)

    @jax.jit  # so that finding the metrics' names does not trace it a second time
    def one_step(carry: Carry, index: Array) -> tuple[Carry, Metrics]:
        step = member(steps, index)
        batch_key, draw_key = jax.random.split(jax.random.fold_in(key, carry.state.step))
        batch = make_batch(program, receive(table, step.examples), batch_key)
        draws = algorithm.draw(of_a_step(task), hp, draw_key)
        state, metrics = take_step(algorithm, task, hp, carry.state, batch, draws, step.domains)
        if not program.learning:
            state = carry.state.replace(step=state.step, stats=state.stats)
        moved = Carry(state, carry.average)
        if carry.average is not None:
            moved = Carry(state, optax.incremental_update(moved.weights, carry.average, step.share))
        return moved, metrics

    def noted_step(index: Array, so_far: tuple[Carry, Metrics]) -> tuple[Carry, Metrics]:
        carry, noted = so_far
        carry, metrics = one_step(carry, index)
        return carry, {name: noted[name].at[index].set(metrics[name]) for name in metrics}

    def step_if_asked(index: Array, so_far: tuple[Carry, Metrics]) -> tuple[Carry, Metrics]:
        return optax.tree.where(index < count, noted_step(index, so_far), so_far)

    with program.arithmetic.applied():
        first = jnp.zeros_like(count)
        names = one_step.eval_shape(carry, first)[1]
        so_far = carry, {name: jnp.zeros(length) for name in names}
        if length == 1:  # a single step stays out of a loop
            so_far = noted_step(first, so_far)
        elif program.placement.accelerated:
            # After each pass of a loop whose length is traced, and at each branch, the host waits
            # for the GPU. So the few calls that are not full compute spare steps and discard them,
            # which costs less than compiling a second program.
            so_far = jax.lax.fori_loop(0, length, step_if_asked, so_far)
        else:
            so_far = jax.lax.fori_loop(first, count, noted_step, so_far)
    return program.placement.constrain(so_far)


def refresh(
    program: Program,
    hp: HParams,
    key: Array,
    table: Examples | None,
    state: TrainState,
    examples: Any,
    call: Array,
) -> TrainState:
    """Make one call of the algorithm's work between steps."""
    assert program.algorithm.refresh
    key = jax.random.fold_in(jax.random.fold_in(key, state.step), call)
    batch = make_batch(program, receive(table, examples), key)
    with program.arithmetic.applied():
        state = program.algorithm.refresh.update(program.task, hp, state, batch, call)
    return program.placement.constrain(state)
