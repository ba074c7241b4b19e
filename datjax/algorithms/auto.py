"""For a good model without a comparison: the mean logits of an ERM, a DAT and a CORAL network."""

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, Metrics, PyTree, Task, TrainState
from datjax.algorithms.coral import CORAL
from datjax.algorithms.dat import DAT
from datjax.algorithms.erm import ERM
from datjax.algorithms.mmd import MMDParams
from datjax.algorithms.perturbed import DATParams, check_order
from datjax.algorithms.record import Algorithm, member_logits
from datjax.algorithms.sampling import of_a_step
from datjax.core.loops import member, stack

MEMBERS = 3


class AutoParams(DATParams, MMDParams):
    pass


def portfolio(task: Task, hp: AutoParams) -> tuple[Algorithm, ...]:
    """Return the members' algorithms. ERM stands in for one that cannot work on the data."""
    has_numbers = task.numeric != 0
    has_covariances = min(of_a_step(task).num_domains, hp.batch_size) > 1
    return ERM, DAT if has_numbers else ERM, CORAL if has_covariances else ERM


def init(task: Task, hp: AutoParams, key: Array) -> TrainState:
    keys = jax.random.split(key, MEMBERS)
    return _joined([one.init(task, hp, keys[i]) for i, one in enumerate(portfolio(task, hp))])


def step(
    task: Task, hp: AutoParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    stacked, states, losses = state.replace(step=(), extra=()), [], []
    for index, algorithm in enumerate(portfolio(task, hp)):
        own = member(stacked, index).replace(step=state.step, extra=state.extra[index])
        own_batch = batch._replace(key=jax.random.fold_in(batch.key, index))
        own, metrics = algorithm.step(task, hp, own, own_batch, ())
        states.append(own)
        losses.append(metrics["loss"])
    return _joined(states), {"loss": jnp.stack(losses).mean()}


def predict(task: Task, hp: AutoParams, params: PyTree, stats: PyTree, x: Array) -> Array:
    return member_logits(task, hp, params, stats, x).mean(axis=0)


def check(task: Task, hp: AutoParams) -> str | None:
    return check_order(task, hp) if DAT in portfolio(task, hp) else None


def _joined(states: list[TrainState]) -> TrainState:
    """Stack the members' networks. Their `extra`s differ in shape, and so form a tuple."""
    stacked = stack([state.replace(step=(), extra=()) for state in states])
    return stacked.replace(step=states[0].step, extra=tuple(state.extra for state in states))


Auto = Algorithm(
    AutoParams, step, init, predict=predict, check=check, by_domain=(False, True, False)
)
