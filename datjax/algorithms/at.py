"""Adversarial training (Madry et al., 2018): a new perturbation for each example, by PGD."""

from datjax.algorithms.base import Batch, Loss, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import bind_network, loss_for
from datjax.algorithms.optimiser import descend
from datjax.algorithms.perturbed import BallParams
from datjax.algorithms.record import Algorithm
from datjax.algorithms.requirements import require_numeric
from datjax.objectives import at_loss
from datjax.support.settings import LogUniform, hparam


class ATParams(BallParams):
    eps: float = hparam(0.3, LogUniform(-1, 1))
    alpha: float = hparam(0.075, LogUniform(-2, 0))
    pgd_steps: int = hparam(10, static=True, low=1, high=100)


def step(
    task: Task, hp: ATParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    def loss(params: PyTree) -> Loss:
        value, stats = at_loss(
            bind_network(task, params, state.stats, batch.key),
            batch.x,
            batch.y,
            eps=hp.eps,
            alpha=hp.alpha,
            steps=hp.pgd_steps,
            norm=hp.norm,
            clip=hp.bounds(task),
            has_aux=True,
            loss=loss_for(batch.y),
        )
        return value, (stats, {})

    return descend(hp, state, loss)


AT = Algorithm(ATParams, step, check=require_numeric, pools=True)
