"""Variance risk extrapolation (Krueger et al., 2021): equal risks in all domains."""

from jax import Array

from datjax.algorithms.base import HParams, Output
from datjax.algorithms.network import loss_for
from datjax.algorithms.penalised import from_penalty
from datjax.algorithms.requirements import needs
from datjax.objectives import vrex_penalty
from datjax.support.settings import LogUniform, hparam


class VRExParams(HParams):
    vrex_lambda: float = hparam(10.0, LogUniform(-1, 5))
    vrex_penalty_anneal_iters: int = hparam(500, LogUniform(0, 4))


def penalty(hp: VRExParams, output: Output, y: Array) -> Array:
    return vrex_penalty(output.logits, y, loss=loss_for(y))


VREx = from_penalty(
    VRExParams,
    penalty,
    weight="vrex_lambda",
    start="vrex_penalty_anneal_iters",
    early_weight=1.0,
    check=needs(domains=2, why="it compares their risks"),
)
