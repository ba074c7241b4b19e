"""DAT on colours: each domain's δ is a matrix that mixes the channels."""

import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Task
from datjax.algorithms.perturbed import (
    DATParams,
    Perturbation,
    check_order,
    pixel_units,
    shifted_loss,
)
from datjax.algorithms.requirements import require_images
from datjax.errors import UserError
from datjax.support.settings import LogUniform, hparam


class ColourParams(DATParams):
    """The settings of colour DAT. ε and α measure the matrix, which acts on pixels from 0 to 1."""

    eps: float = hparam(2.0, LogUniform(0, 0.5))
    alpha: float = hparam(0.3, LogUniform(-1.5, 0))


def start(task: Task, hp: ColourParams, key: Array) -> Array:
    channels = task.input_shape[-1]
    return jnp.zeros((task.num_domains, channels, channels))


def shift(task: Task, hp: ColourParams, matrices: Array, x: Array) -> Array:
    black, span = pixel_units(task, x)
    centred = matrices - matrices.mean(axis=-1, keepdims=True)  # which keeps a pixel's brightness
    return span * jnp.einsum("eihwc,ecd->eihwd", (x - black) / span, centred)


def check(task: Task, hp: ColourParams) -> str | None:
    require_images(task, why="its δ mixes their colours")
    if task.input_shape[-1] < 2:
        raise UserError("it needs at least 2 channels, because its δ mixes them. Use dat.")
    return check_order(task, hp)


ColourDAT = Perturbation(start, shifted_loss(shift)).algorithm(ColourParams, check=check)
