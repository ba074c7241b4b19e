"""Uncertain styles (Li et al., 2022): add noise to each style, as large as the batch's spread."""

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.restyled import EPS, Restyling, StyleParams


def exchange(hp: StyleParams, style: Array, key: Array) -> tuple[Array, Array]:
    spread = jnp.sqrt(style.var(axis=(1, 2), ddof=1, keepdims=True) + EPS)
    return style, style + spread * jax.random.normal(key, style.shape, style.dtype)


DSU = Restyling(exchange, default_places=list).algorithm(StyleParams)._replace(pools=True)
