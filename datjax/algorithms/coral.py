"""Deep CORAL (Sun and Saenko, 2016): match the means and covariances of features."""

import jax.numpy as jnp
from jax import Array

from datjax.algorithms import mmd
from datjax.algorithms.base import Output
from datjax.algorithms.penalised import from_penalty
from datjax.algorithms.requirements import needs


def penalty(hp: mmd.MMDParams, output: Output, y: Array) -> Array:
    means = output.features.mean(axis=1)
    centred = output.features - means[:, None]
    covariances = jnp.einsum("eif,eig->efg", centred, centred) / (centred.shape[1] - 1)
    # The mean squared difference over pairs of domains is twice the unbiased variance over domains.
    return 2 * (means.var(axis=0, ddof=1).mean() + covariances.var(axis=0, ddof=1).mean())


CORAL = from_penalty(
    mmd.MMDParams,
    penalty,
    weight="mmd_gamma",
    separately=True,
    check=needs(domains=2, examples=2, why="it compares the covariances of domains"),
)
