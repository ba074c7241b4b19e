"""ERM with an information bottleneck (Ahuja et al., 2021): features of low variance."""

from jax import Array

from datjax.algorithms.base import HParams, Output
from datjax.algorithms.penalised import Penalty, from_penalties
from datjax.algorithms.requirements import needs
from datjax.support.settings import LogUniform, hparam


class IBParams(HParams):
    ib_lambda: float = hparam(100.0, LogUniform(-1, 5))
    ib_penalty_anneal_iters: int = hparam(500, LogUniform(0, 4))


def penalty(hp: IBParams, output: Output, y: Array) -> Array:
    return output.features.var(axis=1, ddof=1).mean()


check = needs(examples=2, why="its penalty is a variance over a domain's examples")

BOTTLENECK = Penalty(penalty, "ib_lambda", start="ib_penalty_anneal_iters")
IB_ERM = from_penalties(IBParams, {"IB_penalty": BOTTLENECK}, check=check)
