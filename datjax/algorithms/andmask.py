"""AND-mask (Parascandolo et al., 2021): move a weight only where the domains agree on the sign."""

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, HParams, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import bind_risk
from datjax.algorithms.optimiser import apply_gradient
from datjax.algorithms.record import Algorithm
from datjax.algorithms.requirements import needs
from datjax.settings import Uniform, hparam


class ANDMaskParams(HParams):
    tau: float = hparam(1.0, Uniform(0.5, 1), high=1)


def step(
    task: Task, hp: ANDMaskParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    def where_agreed(*leaves: Array) -> Array:
        stacked = jnp.stack(leaves)
        # A sum of signs is exact, where their mean could fall just short of τ = 1.
        mask = (jnp.abs(jnp.sign(stacked).sum(axis=0)) >= hp.tau * len(leaves)).astype(
            stacked.dtype
        )
        return mask * stacked.mean(axis=0) / (mask.mean() + 1e-10)

    stats, losses, gradients = state.stats, [], []
    for index in range(task.num_domains):
        risk = bind_risk(task, stats, batch.domain(index))
        (loss, stats), gradient = jax.value_and_grad(risk, has_aux=True)(state.params)
        losses.append(loss)
        gradients.append(gradient)
    state = apply_gradient(hp, state, jax.tree.map(where_agreed, *gradients), stats)
    return state, {"loss": jnp.stack(losses).mean()}


ANDMask = Algorithm(ANDMaskParams, step, check=needs(domains=2, why="it compares their gradients"))
