"""Inter-domain mixup (Yan et al., 2020): train on blends of examples from two domains."""

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, HParams, Loss, Metrics, PyTree, Task, TrainState
from datjax.algorithms.blending import symmetric_beta
from datjax.algorithms.network import domain_risks, forward
from datjax.algorithms.optimiser import descend
from datjax.algorithms.record import Algorithm
from datjax.algorithms.requirements import require
from datjax.core.batches import leading
from datjax.errors import UserError
from datjax.support.settings import LogUniform, hparam


class MixupParams(HParams):
    mixup_alpha: float = hparam(0.2, LogUniform(-1, 1), low=1e-3)


def draw(task: Task, hp: MixupParams, key: Array) -> PyTree:
    order_key, share_key = jax.random.split(key)
    return {
        "domain_order": jax.random.permutation(order_key, task.num_domains),
        "lambdas": symmetric_beta(share_key, hp.mixup_alpha, (task.num_domains,)),
    }


def step(
    task: Task, hp: MixupParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    first = draws["domain_order"]
    second = jnp.roll(first, -1)

    def blend(a: Array, b: Array) -> Array:
        share = leading(draws["lambdas"], a)
        return share * a + (1 - share) * b

    blended = batch._replace(x=blend(batch.x[first], batch.x[second]))

    def loss(params: PyTree) -> Loss:
        logits, _, stats = forward(task, params, state.stats, blended, separately=True)
        losses = blend(domain_risks(logits, batch.y[first]), domain_risks(logits, batch.y[second]))
        return losses.mean(), (stats, {})

    return descend(hp, state, loss)


def check(task: Task, hp: MixupParams) -> None:
    require(task, hp, domains=2, why="it blends pairs of them")
    if task.has_tokens:
        raise UserError("it blends inputs, and token ids cannot be blended. Use --frozen.")


Mixup = Algorithm(MixupParams, step, draw=draw, check=check)
