"""Any algorithm, applied to each member of an `Ensemble`.

The state has the members' parameters, statistics and optimisers under `member0`, `member1`, …,
and their `extra` as a tuple.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, Metrics, PyTree, Task, TrainState
from datjax.algorithms.optimiser import Optimiser, with_optimiser
from datjax.algorithms.record import Algorithm
from datjax.models.ensemble import members_of
from datjax.training.networks import variable_shapes

MEMBER = "member{}"


@functools.lru_cache(maxsize=64)  # equal algorithms share their compiled steps
def for_each_member(algorithm: Algorithm, count: int) -> Algorithm:
    """Return the algorithm that trains `count` members, each as `algorithm` trains a network."""

    def init(task: Task, hp: Any, key: Array) -> TrainState:
        starts = zip(_tasks(task), jax.random.split(key, count), strict=True)
        return _joined([algorithm.init(own, hp, own_key) for own, own_key in starts])

    def draw(task: Task, hp: Any, key: Array) -> PyTree:
        starts = zip(_tasks(task), jax.random.split(key, count), strict=True)
        return tuple(algorithm.draw(own, hp, own_key) for own, own_key in starts)

    def step(
        task: Task, hp: Any, state: TrainState, batch: Batch, draws: PyTree
    ) -> tuple[TrainState, Metrics]:
        members = zip(_tasks(task), _apart(state), _batches(batch, count), draws, strict=True)
        steps = [algorithm.step(own, hp, *arguments) for own, *arguments in members]
        states, metrics = zip(*steps, strict=True)
        return _joined(states), jax.tree.map(lambda *values: _mean(values), *metrics)

    def predict(task: Task, hp: Any, params: PyTree, stats: PyTree, x: Array) -> Array:
        named = {MEMBER.format(number): own for number, own in enumerate(_tasks(task))}
        return _mean(
            [
                algorithm.predict(own, hp, params[name], stats[name], x)
                for name, own in named.items()
            ]
        )

    def check(task: Task, hp: Any) -> str | None:
        return next(filter(None, [algorithm.check(own, hp) for own in _tasks(task)]), None)

    def first_deltas(task: Task, hp: Any, extra: PyTree) -> Array:
        assert algorithm.deltas
        return algorithm.deltas(_tasks(task)[0], hp, extra[0])

    def refresh(task: Task, hp: Any, state: TrainState, batch: Batch, call: Array) -> TrainState:
        assert algorithm.refresh
        members = zip(_tasks(task), _apart(state), _batches(batch, count), strict=True)
        return _joined([algorithm.refresh.update(own, hp, *rest, call) for own, *rest in members])

    return algorithm._replace(
        init=init,
        draw=draw,
        step=step,
        predict=predict,
        check=check,
        deltas=first_deltas if algorithm.deltas else None,
        refresh=algorithm.refresh and algorithm.refresh._replace(update=refresh),
        by_domain=None if algorithm.by_domain is None else (algorithm.by_domain,) * count,
    )


def start_optimiser(task: Task, state: TrainState, optimiser: Optimiser) -> TrainState:
    """Put the run's optimiser in the place of each Adam, in every member if there are several."""
    if not members_of(task.featurizer):
        return with_optimiser(state, optimiser)
    return _joined([with_optimiser(own, optimiser) for own in _apart(state)])


def _tasks(task: Task) -> list[Task]:
    """Return the task as each member sees it."""

    def of_member(member: Any) -> Task:
        has_statistics = "batch_stats" in variable_shapes(member, task.input_shape)
        is_live = task.live_batch_norm and has_statistics
        return dataclasses.replace(task, featurizer=member, live_batch_norm=is_live)

    return [of_member(member) for member in members_of(task.featurizer)]


def _batches(batch: Batch, count: int) -> list[Batch]:
    return [batch._replace(key=key) for key in jax.random.split(batch.key, count)]


def _joined(states: Sequence[TrainState]) -> TrainState:
    named = {MEMBER.format(number): state for number, state in enumerate(states)}
    return states[0].replace(
        params={name: state.params for name, state in named.items()},
        stats={name: state.stats for name, state in named.items()},
        opt_state={name: state.opt_state for name, state in named.items()},
        extra=tuple(state.extra for state in states),
    )


def _apart(state: TrainState) -> list[TrainState]:
    return [
        state.replace(
            params=state.params[name],
            stats=state.stats[name],
            opt_state=state.opt_state[name],
            extra=extra,
        )
        for number, extra in enumerate(state.extra)
        for name in [MEMBER.format(number)]
    ]


def _mean(values: Sequence[Array]) -> Array:
    return jnp.stack(values).mean(axis=0)
