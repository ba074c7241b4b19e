"""Group distributionally robust optimisation (Sagawa et al., 2020): hard domains weigh more."""

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, HParams, Loss, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import forward, init_network, loss_for
from datjax.algorithms.optimiser import descend
from datjax.algorithms.record import Algorithm, start_state
from datjax.algorithms.requirements import needs
from datjax.objectives import groupdro_risk
from datjax.support.settings import LogUniform, hparam


class GroupDROParams(HParams):
    groupdro_eta: float = hparam(0.01, LogUniform(-3, -1))


def init(task: Task, hp: GroupDROParams, key: Array) -> TrainState:
    return start_state(*init_network(task, key), jax.nn.log_softmax(jnp.zeros(task.num_domains)))


def step(
    task: Task, hp: GroupDROParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    def loss(params: PyTree) -> Loss:
        output = forward(task, params, state.stats, batch, separately=True)
        value, log_q = groupdro_risk(
            output.logits, batch.y, state.extra, eta=hp.groupdro_eta, loss=loss_for(batch.y)
        )
        # A sample of the domains keeps the share of the weight that it had.
        return value, (output.stats, {}, log_q + jax.nn.logsumexp(state.extra))

    return descend(hp, state, loss)


GroupDRO = Algorithm(
    GroupDROParams, step, init, by_domain=True, check=needs(domains=2, why="it reweighs them")
)
