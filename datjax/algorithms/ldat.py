"""Low-rank DAT (Wang et al., 2022): each channel of a domain's δ is a product of two factors."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Task
from datjax.algorithms.perturbed import (
    Perturbation,
    PixelParams,
    check_order,
    pixel_units,
    shifted_loss,
)
from datjax.algorithms.requirements import require_images
from datjax.perturbations import ascent_step, project
from datjax.support.settings import LogUniform, Uniform, hparam


class LDATParams(PixelParams):
    at_cb_rank: int = hparam(8, Uniform(4, 8), static=True, low=1)
    A_lr: float = hparam(0.1, LogUniform(-2, 1))  # each factor's step, as a multiple of α
    B_lr: float = hparam(0.1, LogUniform(-2, 1))


class Factors(NamedTuple):
    left: Array  # [domain, channel, height, rank]
    right: Array  # [domain, channel, rank, width]


def start(task: Task, hp: LDATParams, key: Array) -> Factors:
    height, width, channels = task.input_shape
    left_key, right_key = jax.random.split(key)
    return Factors(
        jax.random.normal(left_key, (task.num_domains, channels, height, hp.at_cb_rank)),
        jax.random.normal(right_key, (task.num_domains, channels, hp.at_cb_rank, width)),
    )


def deltas(task: Task, hp: LDATParams, factors: Factors) -> Array:
    """Return each domain's δ, in the network's units."""
    product = jnp.einsum("echr,ecrw->ehwc", *factors)
    _, span = pixel_units(task, product)
    return span * project(product, hp.at_eps)


def move(hp: LDATParams, factors: Factors, gradient: Factors) -> Factors:
    climb = functools.partial(ascent_step, eps=jnp.inf)  # only their product is bounded
    return Factors(
        climb(factors.left, gradient.left, alpha=hp.at_alpha * hp.A_lr),
        climb(factors.right, gradient.right, alpha=hp.at_alpha * hp.B_lr),
    )


def check(task: Task, hp: LDATParams) -> str | None:
    require_images(task, why="its δ is a product of rows and columns")
    return check_order(task, hp)


loss = shifted_loss(lambda task, hp, factors, x: deltas(task, hp, factors)[:, None])
LDAT = Perturbation(start, loss, move).algorithm(LDATParams, check=check, deltas=deltas)
