"""Gradient matching (Shi et al., 2022): step through the domains, then go part of that way."""

import jax

from datjax.algorithms import erm
from datjax.algorithms.base import Batch, HParams, Metrics, PyTree, Task, TrainState
from datjax.algorithms.record import Algorithm
from datjax.algorithms.requirements import needs
from datjax.core.loops import in_turn, member
from datjax.support.settings import Choice, hparam


class FishParams(HParams):
    meta_lr: float = hparam(0.5, Choice(0.05, 0.1, 0.5), high=1)


def step(
    task: Task, hp: FishParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    def one_domain(inner: TrainState, index: int) -> tuple[TrainState, Metrics]:
        return erm.step(task, hp, inner, batch.domain(index))

    inner, metrics = in_turn(one_domain, state, task.num_domains)
    params, stats = jax.tree.map(
        lambda old, new: old + hp.meta_lr * (new - old),
        (state.params, state.stats),
        (inner.params, inner.stats),
    )
    return inner.replace(params=params, stats=stats), member(metrics, -1)


Fish = Algorithm(FishParams, step, check=needs(domains=2, why="it aligns their gradients"))
