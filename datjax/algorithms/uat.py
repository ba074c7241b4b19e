"""Universal adversarial training (Shafahi et al., 2020): one perturbation for all domains."""

import functools
from typing import Literal

import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Task
from datjax.algorithms.perturbed import DATParams, Perturbation, move_in_ball, random_deltas
from datjax.objectives import uat_loss
from datjax.support.settings import hparam


class UATParams(DATParams):
    order: Literal["joint", "simultaneous"] = hparam("joint", static=True)


def for_each_domain(task: Task, hp: UATParams, delta: Array) -> Array:
    return jnp.broadcast_to(delta, (task.num_domains, *delta.shape))


UAT = Perturbation(
    start=lambda task, hp, key: random_deltas(task, key, 1, hp.eps, hp.norm)[0],
    loss=lambda task, hp: uat_loss,
    move=functools.partial(move_in_ball, batch_dims=0),
).algorithm(UATParams, deltas=for_each_domain, by_domain=False, pools=True)
