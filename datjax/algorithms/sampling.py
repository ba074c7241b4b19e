"""Taking a step on a sample of the domains, as the setting `domains_per_step` asks."""

import dataclasses
from collections.abc import Callable

import jax
from jax import Array

from datjax.algorithms.base import Metrics, PyTree, Task, TrainState
from datjax.core.loops import member


def of_a_step(task: Task) -> Task:
    """Return the task as a step sees it, with only as many domains as are sampled."""
    return dataclasses.replace(task, num_domains=task.domains_per_step or task.num_domains)


def on_sample(
    step: Callable[[TrainState], tuple[TrainState, Metrics]],
    by_domain: PyTree,
    state: TrainState,
    domains: Array,
) -> tuple[TrainState, Metrics]:
    """Call `step` with these domains' part of `extra`, and write its new value back."""

    def taken(own: bool, whole: PyTree) -> PyTree:
        return member(whole, domains) if own else whole

    def returned(own: bool, whole: PyTree, part: PyTree) -> PyTree:
        return jax.tree.map(lambda a, b: a.at[domains].set(b), whole, part) if own else part

    declared = by_domain or False
    after, metrics = step(state.replace(extra=jax.tree.map(taken, declared, state.extra)))
    return after.replace(extra=jax.tree.map(returned, declared, state.extra, after.extra)), metrics
