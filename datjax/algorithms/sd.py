"""Spectral decoupling (Pezeshki et al., 2021): penalise large logits."""

import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import HParams, Output
from datjax.algorithms.penalised import from_penalty
from datjax.support.settings import LogUniform, hparam


class SDParams(HParams):
    sd_reg: float = hparam(0.1, LogUniform(-5, -1))


def penalty(hp: SDParams, output: Output, y: Array) -> Array:
    return jnp.square(output.logits).mean()


SD = from_penalty(SDParams, penalty, weight="sd_reg", pools=True)
