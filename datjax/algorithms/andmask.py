"""AND-mask (Parascandolo et al., 2021): move a weight only where the domains agree on the sign."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from datjax.algorithms.base import Batch, HParams, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import bind_risk
from datjax.algorithms.optimiser import apply_gradient
from datjax.algorithms.record import Algorithm
from datjax.algorithms.requirements import needs
from datjax.core.loops import in_turn
from datjax.support.settings import Uniform, hparam


class ANDMaskParams(HParams):
    tau: float = hparam(1.0, Uniform(0.5, 1), high=1)


def step(
    task: Task, hp: ANDMaskParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    def add_domain(carry: PyTree, index: int) -> tuple[PyTree, Array]:
        total, signs, stats = carry
        risk = bind_risk(task, stats, batch.domain(index))
        (loss, stats), gradient = jax.value_and_grad(risk, has_aux=True)(state.params)
        signs = optax.tree.add(signs, jax.tree.map(jnp.sign, gradient))
        return (optax.tree.add(total, gradient), signs, stats), loss

    def where_agreed(total: Array, signs: Array) -> Array:
        # A sum of signs is exact, where their mean could fall just short of τ = 1.
        mask = (jnp.abs(signs) >= hp.tau * task.num_domains).astype(total.dtype)
        return mask * (total / task.num_domains) / (mask.mean() + 1e-10)

    zero = optax.tree.zeros_like(state.params)
    (total, signs, stats), losses = in_turn(add_domain, (zero, zero, state.stats), task.num_domains)
    state = apply_gradient(hp, state, jax.tree.map(where_agreed, total, signs), stats)
    return state, {"loss": losses.mean()}


ANDMask = Algorithm(ANDMaskParams, step, check=needs(domains=2, why="it compares their gradients"))
