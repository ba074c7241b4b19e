"""Products with a network's Jacobian J = ∂f/∂x, which is never stored."""

import jax
import jax.numpy as jnp
from jax import Array

from datjax.core.batches import Model


def jacobian_times(f: Model, x: Array, direction: Array) -> Array:
    """Return J·direction, with J taken at `x`.

    This transposes the linear map e -> eᵀJ, so it needs only reverse mode. `jax.jvp` would fail on
    a `jax.custom_vjp`, such as the ResNets' max pool.
    """
    outputs, times_jacobian = jax.vjp(f, x)
    _, transposed = jax.vjp(times_jacobian, jnp.zeros_like(outputs))
    return transposed((direction,))[0]
