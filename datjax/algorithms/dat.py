"""Domain-wise adversarial training: one persistent additive perturbation for each domain."""

from datjax.algorithms.perturbed import DATParams, Perturbation, random_deltas
from datjax.objectives import dat_loss

DAT = Perturbation(
    start=lambda task, hp, key: random_deltas(task, key, task.num_domains, hp.eps, hp.norm),
    loss=lambda task, hp: dat_loss,
).algorithm(DATParams, deltas=lambda task, hp, deltas: deltas)
