"""Maximum mean discrepancy (Li et al., 2018): match the features of domains under a kernel."""

import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import HParams, Output
from datjax.algorithms.penalised import from_penalty
from datjax.algorithms.requirements import needs
from datjax.settings import LogUniform, hparam

PRECISIONS = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3)  # the kernel is a sum of Gaussians


class MMDParams(HParams):
    mmd_gamma: float = hparam(1.0, LogUniform(-1, 1))


def penalty(hp: MMDParams, output: Output, y: Array) -> Array:
    # The narrowest Gaussian magnifies rounding a thousandfold. Hence the full precision, and norms
    # from the same products, which put an example at exactly 0 from itself.
    products = jnp.einsum("aif,bjf->aibj", output.features, output.features, precision="highest")
    norms = jnp.einsum("aiai->ai", products)
    distances = jnp.maximum(norms[:, :, None, None] + norms[None, None] - 2 * products, 1e-30)
    kernel = jnp.stack([jnp.exp(-g * distances).mean(axis=(1, 3)) for g in PRECISIONS]).sum(axis=0)
    a, b = jnp.triu_indices(len(kernel), k=1)
    return (kernel[a, a] + kernel[b, b] - 2 * kernel[a, b]).mean()


MMD = from_penalty(
    MMDParams,
    penalty,
    weight="mmd_gamma",
    separately=True,
    check=needs(domains=2, why="it compares their features"),
)
