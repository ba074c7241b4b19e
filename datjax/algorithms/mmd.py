"""Maximum mean discrepancy (Li et al., 2018): match the features of domains under a kernel."""

from jax import Array

from datjax.algorithms.base import HParams, Output
from datjax.algorithms.penalised import from_penalty
from datjax.algorithms.requirements import needs
from datjax.objectives import mmd_penalty
from datjax.support.settings import LogUniform, hparam


class MMDParams(HParams):
    mmd_gamma: float = hparam(1.0, LogUniform(-1, 1))


def penalty(hp: MMDParams, output: Output, y: Array) -> Array:
    return mmd_penalty(output.features)


MMD = from_penalty(
    MMDParams,
    penalty,
    weight="mmd_gamma",
    separately=True,
    check=needs(domains=2, why="it compares their features"),
)
