"""MixStyle (Zhou et al., 2021): blend each example's style with one from another domain."""

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.blending import symmetric_beta
from datjax.algorithms.restyled import Restyling, StyleParams
from datjax.support.settings import Uniform, hparam


class MixStyleParams(StyleParams):
    mixstyle_alpha: float = hparam(0.1, Uniform(0.1, 0.4), low=1e-3)


def exchange(hp: MixStyleParams, style: Array, key: Array) -> tuple[Array, Array]:
    share_key, partner_key = jax.random.split(key)
    style = jax.lax.stop_gradient(style)
    axis = 1 if style.shape[1] > 1 else 2  # with one domain, another example of it
    partners = jnp.roll(style, jax.random.randint(partner_key, (), 1, style.shape[axis]), axis)
    shape = (1, *style.shape[1:3], *[1] * (style.ndim - 3))
    own = symmetric_beta(share_key, hp.mixstyle_alpha, shape).astype(style.dtype)
    return style, own * style + (1 - own) * partners


def early(places: list[str]) -> list[str]:
    """Choose up to three first places, but not the last of several, whose means tell the class."""
    return places[:-1][:3] or places


MixStyle = Restyling(exchange, early).algorithm(MixStyleParams)
