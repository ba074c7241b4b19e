"""Empirical risk minimisation: the mean risk over the training domains."""

from jax import Array

from datjax.algorithms.base import (
    Algorithm,
    Batch,
    HParams,
    Metrics,
    PyTree,
    Task,
    TrainState,
    descend,
    network,
)
from datjax.objectives import erm_loss

__all__: list[str] = []


def step(
    task: Task, hp: HParams, state: TrainState, batch: Batch, draws: PyTree = ()
) -> tuple[TrainState, Metrics]:
    def loss(params: PyTree) -> tuple[Array, tuple[PyTree, Metrics]]:
        f = network(task, params, state.stats, batch.key)
        value, stats = erm_loss(f, batch.x, batch.y, has_aux=True)
        return value, (stats, {})

    return descend(hp, state, loss)


ERM = Algorithm(HParams, step)
