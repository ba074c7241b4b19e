"""Invariant risk minimisation (Arjovsky et al., 2019): one classifier is best in every domain."""

from jax import Array

from datjax.algorithms.base import HParams, Output, Task
from datjax.algorithms.network import loss_for
from datjax.algorithms.penalised import Penalty, from_penalties
from datjax.algorithms.requirements import require
from datjax.objectives import Estimator, irm_penalty
from datjax.support.settings import LogUniform, hparam


class IRMParams(HParams):
    irm_lambda: float = hparam(100.0, LogUniform(-1, 5))
    irm_penalty_anneal_iters: int = hparam(500, LogUniform(0, 4))
    estimator: Estimator = hparam("split", static=True)


def penalty(hp: IRMParams, output: Output, y: Array) -> Array:
    return irm_penalty(output.logits, y, estimator=hp.estimator, loss=loss_for(y))


def check(task: Task, hp: IRMParams) -> None:
    if hp.estimator == "split":
        require(task, hp, examples=2, why="its penalty multiplies the slopes of two half batches")


INVARIANCE = Penalty(penalty, "irm_lambda", start="irm_penalty_anneal_iters", early_weight=1.0)
IRM = from_penalties(IRMParams, {"penalty": INVARIANCE}, check=check)
