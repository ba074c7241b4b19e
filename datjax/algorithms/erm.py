"""Empirical risk minimisation: the mean risk over the training domains."""

from datjax.algorithms.base import (
    Algorithm,
    Batch,
    HParams,
    Loss,
    Metrics,
    PyTree,
    Task,
    TrainState,
    bind_risk,
    descend,
)


def step(
    task: Task, hp: HParams, state: TrainState, batch: Batch, draws: PyTree = ()
) -> tuple[TrainState, Metrics]:
    def loss(params: PyTree) -> Loss:
        value, stats = bind_risk(task, state.stats, batch)(params)
        return value, (stats, {})

    return descend(hp, state, loss)


ERM = Algorithm(HParams, step)
