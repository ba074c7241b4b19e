"""Domain-wise adversarial training: one persistent additive perturbation for each domain."""

import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Task
from datjax.algorithms.perturbed import AscentParams, Perturbation
from datjax.objectives import dat_loss
from datjax.perturbations import init_deltas

__all__: list[str] = []


def start(task: Task, hp: AscentParams, key: Array) -> Array:
    if task.numeric is None:
        return init_deltas(key, (task.num_domains, *task.input_shape), hp.eps, hp.norm)
    deltas = init_deltas(key, (task.num_domains, task.numeric), hp.eps, hp.norm)
    return jnp.pad(deltas, ((0, 0), (0, task.input_shape[0] - task.numeric)))


ADDITIVE = Perturbation(start, lambda task, hp: dat_loss)
DAT = ADDITIVE.algorithm(AscentParams, deltas=lambda task, hp, deltas: deltas)
