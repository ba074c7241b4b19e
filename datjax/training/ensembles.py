"""Any algorithm, applied to each member of an `Ensemble`.

The state has the members' parameters, statistics and optimisers under `member0`, `member1`, …,
and their `extra` as a tuple. A `Forest` among them is fitted beforehand, and takes no steps.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, HParams, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import init_network
from datjax.algorithms.optimiser import Optimiser, with_optimiser
from datjax.algorithms.record import Algorithm
from datjax.models.ensemble import members_of
from datjax.training.networks import variable_shapes

MEMBER = "member{}"


def _start_fixed(task: Task, hp: Any, key: Array) -> TrainState:
    """Return the state of a member whose features are its outputs, with nothing to optimise."""
    params, stats = init_network(task, key)
    identity = {"kernel": jnp.eye(task.num_classes), "bias": jnp.zeros(task.num_classes)}
    return TrainState(jnp.zeros((), jnp.int32), params | {"classifier": identity}, stats, ())


def _stay(
    task: Task, hp: Any, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    return state, {}


FIXED = Algorithm(HParams, _stay, _start_fixed, by_domain=False)


@functools.lru_cache(maxsize=64)  # equal algorithms share their compiled steps
def for_each_member(algorithm: Algorithm, is_fixed: tuple[bool, ...]) -> Algorithm:
    """Return the algorithm that trains each member as `algorithm` does, except the fixed ones."""
    count, of_members = len(is_fixed), [FIXED if fixed else algorithm for fixed in is_fixed]

    def members(task: Task, *more: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
        """Yield each member's algorithm and task, and its entry of each of `more`."""
        return zip(of_members, _tasks(task), *more, strict=True)

    def init(task: Task, hp: Any, key: Array) -> TrainState:
        starts = members(task, jax.random.split(key, count))
        return _joined([one.init(own, hp, own_key) for one, own, own_key in starts])

    def draw(task: Task, hp: Any, key: Array) -> PyTree:
        starts = members(task, jax.random.split(key, count))
        return tuple(one.draw(own, hp, own_key) for one, own, own_key in starts)

    def step(
        task: Task, hp: Any, state: TrainState, batch: Batch, draws: PyTree
    ) -> tuple[TrainState, Metrics]:
        each = members(task, _apart(state), _batches(batch, count), draws)
        steps = [one.step(own, hp, *arguments) for one, own, *arguments in each]
        states, metrics = zip(*steps, strict=True)
        return _joined(states), jax.tree.map(lambda *values: _mean(values), *filter(None, metrics))

    def predict(task: Task, hp: Any, params: PyTree, stats: PyTree, x: Array) -> Array:
        each = members(task, map(MEMBER.format, range(count)))
        return _mean(
            [one.predict(own, hp, params[name], stats[name], x) for one, own, name in each]
        )

    def check(task: Task, hp: Any) -> str | None:
        return next(filter(None, [one.check(own, hp) for one, own in members(task)]), None)

    def first_deltas(task: Task, hp: Any, extra: PyTree) -> Array:
        assert algorithm.deltas
        return algorithm.deltas(_tasks(task)[0], hp, extra[0])

    def refresh(task: Task, hp: Any, state: TrainState, batch: Batch, call: Array) -> TrainState:
        each = members(task, _apart(state), _batches(batch, count))
        return _joined(
            [
                one.refresh.update(own, hp, before, own_batch, call) if one.refresh else before
                for one, own, before, own_batch in each
            ]
        )

    by_domain = tuple(one.by_domain for one in of_members)
    return algorithm._replace(
        init=init,
        draw=draw,
        step=step,
        predict=predict,
        check=check,
        deltas=first_deltas if algorithm.deltas else None,
        refresh=algorithm.refresh and algorithm.refresh._replace(update=refresh),
        by_domain=None if algorithm.by_domain is None else by_domain,
    )


def start_optimiser(task: Task, state: TrainState, optimiser: Optimiser) -> TrainState:
    """Put the run's optimiser in the place of each Adam, in every member if there are several."""
    if not members_of(task.featurizer):
        return with_optimiser(state, optimiser)
    return _joined([with_optimiser(own, optimiser) for own in _apart(state)])


def with_fitted(state: TrainState, fitted: Mapping[int, PyTree]) -> TrainState:
    """Give the fixed members, by their numbers, the parameters that were fitted to them."""
    params = dict(state.params)
    for number, featurizer in fitted.items():
        params[MEMBER.format(number)] = params[MEMBER.format(number)] | {"featurizer": featurizer}
    return state.replace(params=params)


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
