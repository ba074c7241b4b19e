"""Empirical risk minimisation: the mean risk over the training domains."""

from datjax.algorithms.base import Batch, HParams, Loss, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import bind_risk
from datjax.algorithms.optimiser import descend
from datjax.algorithms.record import Algorithm


def step(
    task: Task, hp: HParams, state: TrainState, batch: Batch, draws: PyTree = ()
) -> tuple[TrainState, Metrics]:
    def loss(params: PyTree) -> Loss:
        value, stats = bind_risk(task, state.stats, batch)(params)
        return value, (stats, {})

    return descend(hp, state, loss)


ERM = Algorithm(HParams, step, pools=True)
