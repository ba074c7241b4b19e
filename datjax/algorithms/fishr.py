"""Fishr (Ramé et al., 2022): match the variances of the classifier's gradients across domains."""

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, HParams, Loss, Metrics, Output, PyTree, Task, TrainState
from datjax.algorithms.network import feature_count, forward, init_network, loss_for, mean_risk
from datjax.algorithms.optimiser import descend, restart_optimiser
from datjax.algorithms.record import Algorithm, start_state
from datjax.algorithms.requirements import needs
from datjax.support.settings import LogUniform, Uniform, hparam


class FishrParams(HParams):
    lambda_: float = hparam(1000.0, LogUniform(1, 4))
    penalty_anneal_iters: int = hparam(1500, Uniform(0, 5000))
    ema: float = hparam(0.95, Uniform(0.9, 0.99), high=0.9999)


def init(task: Task, hp: FishrParams, key: Array) -> TrainState:
    params, stats = init_network(task, key)
    averages = jnp.zeros((task.num_domains, feature_count(params) + 1, task.num_classes))
    return start_state(params, stats, averages)


def gradient_variances(output: Output, y: Array) -> Array:
    """Return each domain's variance of gradients in the kernel and, as a last row, the bias.

    An example's gradient is an outer product, so its moments need no array of all the gradients.
    """
    errors = jax.grad(lambda logits: loss_for(y)(logits, y).sum())(output.logits)
    inputs = jnp.pad(output.features, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    mean, mean_square = (
        jnp.einsum("eif,eic->efc", inputs**power, errors**power, precision="highest") / y.shape[1]
        for power in (1, 2)
    )
    return mean_square - mean**2


def step(
    task: Task, hp: FishrParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    weight = jnp.where(state.step >= hp.penalty_anneal_iters, hp.lambda_, 0)

    def loss(params: PyTree) -> Loss:
        output = forward(task, params, state.stats, batch)
        nll = mean_risk(output.logits, batch.y)
        averages = hp.ema * state.extra + (1 - hp.ema) * gradient_variances(output, batch.y)
        penalty = (averages / (1 - hp.ema)).var(axis=0).mean()
        return nll + weight * penalty, (output.stats, {"nll": nll, "penalty": penalty}, averages)

    return descend(hp, restart_optimiser(state, at=hp.penalty_anneal_iters), loss)


check = needs(domains=2, examples=2, why="it compares the variances of gradients in each domain")
Fishr = Algorithm(
    FishrParams,
    step,
    init,
    check=check,
    by_domain=True,
    penalty_starts=lambda hp: [hp.penalty_anneal_iters],
)
