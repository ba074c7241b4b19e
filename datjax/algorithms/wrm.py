"""Wasserstein robustness (Sinha et al., 2018): each example moves, at a price for the distance."""

from jax import Array

from datjax.algorithms import erm
from datjax.algorithms.base import Batch, HParams, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import bind_network, loss_for
from datjax.algorithms.record import Algorithm
from datjax.algorithms.requirements import require_numeric
from datjax.core.loops import iterate
from datjax.objectives import input_gradients
from datjax.support.settings import LogUniform, hparam


class WRMParams(HParams):
    wrm_gamma: float = hparam(1.0, LogUniform(-0.5, 0.5))
    wrm_lr: float = hparam(0.03, LogUniform(-2, -1))
    wrm_steps: int = hparam(10, static=True, low=1, high=100)


def step(
    task: Task, hp: WRMParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    f = bind_network(task, state.params, state.stats, batch.key)

    def climb(x: Array) -> Array:
        """Move each example one step up ℓ(x) − γ‖x − x₀‖²."""
        slope = input_gradients(lambda rows: f(rows)[0], x, batch.y, loss=loss_for(batch.y))
        return x + hp.wrm_lr * (slope - 2 * hp.wrm_gamma * (x - batch.x))

    return erm.step(task, hp, state, batch._replace(x=iterate(climb, batch.x, hp.wrm_steps)))


WRM = Algorithm(WRMParams, step, check=require_numeric, pools=True)
