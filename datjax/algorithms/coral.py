"""Deep CORAL (Sun and Saenko, 2016): match the means and covariances of features."""

from jax import Array

from datjax.algorithms import mmd
from datjax.algorithms.base import Output
from datjax.algorithms.penalised import from_penalty
from datjax.algorithms.requirements import needs
from datjax.objectives import coral_penalty


def penalty(hp: mmd.MMDParams, output: Output, y: Array) -> Array:
    return coral_penalty(output.features)


CORAL = from_penalty(
    mmd.MMDParams,
    penalty,
    weight="mmd_gamma",
    separately=True,
    check=needs(domains=2, examples=2, why="it compares the covariances of domains"),
)
