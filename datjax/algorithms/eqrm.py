"""Quantile risk minimisation (Eastwood et al., 2022): lower a quantile of the domains' risks."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

from datjax.algorithms.base import Batch, HParams, Loss, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import domain_risks, forward
from datjax.algorithms.optimiser import descend, restart_optimiser
from datjax.algorithms.record import Algorithm
from datjax.algorithms.requirements import needs
from datjax.perturbations import l2_norm
from datjax.support.settings import LogUniform, Uniform, hparam

BISECTIONS = 32


class EQRMParams(HParams):
    eqrm_quantile: float = hparam(0.75, Uniform(0.5, 0.99), low=1e-6, high=1 - 1e-6)
    eqrm_burnin_iters: int = hparam(2500, LogUniform(2.5, 3.5))
    eqrm_lr: float = hparam(1e-6, LogUniform(-7, -5))  # the rate after the burn-in


def smoothed_quantile(values: Array, level: float) -> Array:
    """Find a quantile of the values' Gaussian kernel density, by bisection.

    As in DomainBed, the gradient passes only through the ends of the first bracket.
    """
    count = len(values)
    deviation = l2_norm(values - values.mean(), batch_dims=0) / math.sqrt(count - 1)
    bandwidth = 1.06 * deviation * count**-0.2

    def halve(_: int, bracket: Array) -> Array:
        middle = bracket.mean()
        below = norm.cdf((middle - values) / jnp.maximum(bandwidth, 1e-30)).mean() < level
        return jnp.where(jnp.stack([below, ~below]), middle, bracket)

    bracket = jnp.stack([values.min(), values.max()]) + bandwidth * norm.ppf(level)
    return jax.lax.fori_loop(0, BISECTIONS, halve, bracket).mean()


def step(
    task: Task, hp: EQRMParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    burning_in = state.step < hp.eqrm_burnin_iters

    def loss(params: PyTree) -> Loss:
        output = forward(task, params, state.stats, batch, separately=True)
        losses = domain_risks(output.logits, batch.y)
        value = jnp.where(burning_in, losses.mean(), smoothed_quantile(losses, hp.eqrm_quantile))
        return value, (output.stats, {})

    current = hp.replace(lr=jnp.where(burning_in, hp.lr, hp.eqrm_lr))
    return descend(current, restart_optimiser(state, at=hp.eqrm_burnin_iters), loss)


EQRM = Algorithm(
    EQRMParams,
    step,
    check=needs(domains=2, why="it fits a density to their risks"),
    penalty_starts=lambda hp: [hp.eqrm_burnin_iters],
)
