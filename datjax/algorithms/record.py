"""The `Algorithm` record, and what its optional functions do by default."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, HParams, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import init_network, network
from datjax.algorithms.optimiser import adam_init


def start_state(params: PyTree, stats: PyTree, extra: PyTree = ()) -> TrainState:
    return TrainState(jnp.zeros((), jnp.int32), params, stats, adam_init(params), extra)


def init_state(task: Task, hp: Any, key: Array) -> TrainState:
    return start_state(*init_network(task, key))


def predict_logits(task: Task, hp: Any, params: PyTree, stats: PyTree, x: Array) -> Array:
    return network(task, params, stats, None)(x)[0]


# Named, unlike lambdas, so that an algorithm can be pickled.
def no_draws(task: Task, hp: Any, key: Array) -> PyTree:
    return ()


def no_objection(task: Task, hp: Any) -> str | None:
    return None


def no_starts(hp: Any) -> Sequence[int]:
    return ()


class Refresh(NamedTuple):
    """Work between steps that is too rare and too large to be part of one. Compiled apart."""

    after: Callable[[Any], Sequence[int]]  # hp -> the numbers of steps after which it runs
    batches: Callable[[Task, Any, int], int]  # (task, hp, training examples) -> calls each time
    # (task, hp, state, batch, call) -> state, where `call` counts from 0 each time
    update: Callable[..., TrainState]


class Algorithm(NamedTuple):
    """A record of pure functions, like an Optax optimiser. Only the first two are required."""

    hparams: type[HParams]
    # (task, hp, state, batch, draws) -> state, scalar metrics
    step: Callable[..., tuple[TrainState, Metrics]]
    init: Callable[[Task, Any, Array], TrainState] = init_state
    # (task, hp, key) -> the step's randomness, kept apart so that a test can pass its own
    draw: Callable[[Task, Any, Array], PyTree] = no_draws
    # (task, hp, params, stats, x) -> logits
    predict: Callable[..., Array] = predict_logits
    # Where a prediction depends on its batch: evaluate one domain at a time in batches of this size
    eval_batch: int | None = None
    refresh: Refresh | None = None
    # Before training: raises UserError where the algorithm cannot work, or returns a warning
    check: Callable[[Task, Any], str | None] = no_objection
    # (task, hp, extra) -> each domain's additive δ as `[domain, ...]`, saved with the model
    deltas: Callable[[Task, Any, PyTree], Array] | None = None
    # hp -> the steps at which its penalties start. Halving cuts no draw before those in the run
    penalty_starts: Callable[[Any], Sequence[int]] = no_starts
    name: str | None = None


def take_step(
    algorithm: Algorithm, task: Task, hp: HParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    state, metrics = algorithm.step(task, hp, state, batch, draws)
    return state.replace(step=state.step + 1), metrics
