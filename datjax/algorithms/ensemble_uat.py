"""One UAT model for each training domain, and a vote. The members are stacked in the state."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms import uat
from datjax.algorithms.base import Batch, Metrics, PyTree, Task, TrainState
from datjax.algorithms.perturbed import check_order
from datjax.algorithms.record import Algorithm, member_logits
from datjax.core.loops import in_turn, member
from datjax.errors import UserError


def init(task: Task, hp: uat.UATParams, key: Array) -> TrainState:
    keys = jax.random.split(key, task.num_domains)
    members = jax.vmap(lambda key: uat.UAT.init(task, hp, key))(keys)
    return members.replace(step=members.step[0])


def step(
    task: Task, hp: uat.UATParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    members = state.replace(step=jnp.full(task.num_domains, state.step))

    def train(_: None, index: int) -> tuple[None, PyTree]:
        return None, uat.UAT.step(task, hp, member(members, index), batch.domain(index), ())

    # Not `vmap`, whose grouped convolutions are several times slower on a CPU.
    _, (members, metrics) = in_turn(train, None, task.num_domains)
    return members.replace(step=state.step), jax.tree.map(jnp.mean, metrics)


def predict(task: Task, hp: uat.UATParams, params: PyTree, stats: PyTree, x: Array) -> Array:
    """Return the members' vote, as log((votes + mean probability) / (members + 1)).

    The probability can only break a tie. A regression gets the mean of the members.
    """
    logits, count = member_logits(task, hp, params, stats, x), task.num_domains
    if task.regression:
        return logits.mean(axis=0)
    votes = jax.nn.one_hot(logits.argmax(axis=-1), task.num_classes).sum(axis=0)
    log_mean = jax.nn.logsumexp(jax.nn.log_softmax(logits), axis=0) - math.log(count)
    return jnp.logaddexp(jnp.log(votes), log_mean) - math.log(count + 1)


def check(task: Task, hp: uat.UATParams) -> str | None:
    check_order(task, hp)
    if task.domains_per_step:
        raise UserError("it trains a network for each domain, so it cannot sample them.")
    if task.live_batch_norm:
        return (
            "each member shows live batch norm one domain, which cancels much of a δ that all its "
            "examples share. Prefer batch_norm=frozen."
        )
    return None


EnsembleUAT = Algorithm(
    uat.UATParams, step, init, predict=predict, check=check, deltas=lambda task, hp, deltas: deltas
)
