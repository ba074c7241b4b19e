"""Working through domains one at a time, and on a sample of them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Metrics, PyTree, Task, TrainState

# Up to this many turns are written out: on a CPU, a convolution's gradient is slow in a loop.
UNROLLED = 8


def in_turn(turn: Callable[[Any, Any], tuple[Any, Any]], carry: Any, count: int) -> tuple[Any, Any]:
    """`turn(carry, index) -> (carry, result)` for each index: the last carry, and the results."""
    if count > UNROLLED:
        return jax.lax.scan(turn, carry, jnp.arange(count))
    results = []
    for index in range(count):
        carry, result = turn(carry, index)
        results.append(result)
    return carry, stack(results)


def member(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stack(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def of_a_step(task: Task) -> Task:
    """A step sees only the domains that were sampled for it."""
    return dataclasses.replace(task, num_domains=task.domains_per_step or task.num_domains)


def on_sample(
    step: Callable[[TrainState], tuple[TrainState, Metrics]],
    by_domain: PyTree,
    state: TrainState,
    domains: Array,
) -> tuple[TrainState, Metrics]:
    """Gives `step` these domains' part of `extra`, and puts what it makes of that back."""

    def taken(own: bool, whole: PyTree) -> PyTree:
        return member(whole, domains) if own else whole

    def returned(own: bool, whole: PyTree, part: PyTree) -> PyTree:
        return jax.tree.map(lambda a, b: a.at[domains].set(b), whole, part) if own else part

    declared = by_domain or False
    after, metrics = step(state.replace(extra=jax.tree.map(taken, declared, state.extra)))
    return after.replace(extra=jax.tree.map(returned, declared, state.extra, after.extra)), metrics
