"""Algorithms that add weighted penalties to the mean risk."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, HParams, Loss, Metrics, Output, PyTree, Task, TrainState
from datjax.algorithms.network import forward, mean_risk
from datjax.algorithms.optimiser import descend, restart_optimiser
from datjax.algorithms.record import Algorithm
from datjax.errors import UserError


class Penalty(NamedTuple):
    """One term of the loss. `weight` and `start` are names of settings."""

    value: Callable[[Any, Output, Array], Array]
    weight: str
    start: str | None = None
    early_weight: float = 0.0

    def weight_at(self, hp: HParams, step: Array) -> Array:
        weight = getattr(hp, self.weight)
        if self.start is None:
            return weight
        return jnp.where(step >= getattr(hp, self.start), weight, self.early_weight)


def penalised_step(
    penalties: Mapping[str, Penalty],
    separately: bool,
    task: Task,
    hp: HParams,
    state: TrainState,
    batch: Batch,
    draws: PyTree,
) -> tuple[TrainState, Metrics]:
    for penalty in penalties.values():
        if penalty.start is not None:
            state = restart_optimiser(state, at=getattr(hp, penalty.start))

    def loss(params: PyTree) -> Loss:
        output = forward(task, params, state.stats, batch, separately)
        nll = mean_risk(output.logits, batch.y)
        values = {name: penalty.value(hp, output, batch.y) for name, penalty in penalties.items()}
        weighted = (penalties[name].weight_at(hp, state.step) * values[name] for name in values)
        return nll + sum(weighted), (output.stats, {"nll": nll, **values})

    return descend(hp, state, loss)


def _values(names: list[str], hp: HParams) -> list[int]:
    return [getattr(hp, name) for name in names]


def from_penalties(
    hparams: type[HParams], penalties: Mapping[str, Penalty], separately: bool = False, **rest: Any
) -> Algorithm:
    """Return the algorithm that adds several penalties, which its metrics show by these names."""
    starts = [penalty.start for penalty in penalties.values() if penalty.start]
    for name in (*(penalty.weight for penalty in penalties.values()), *starts):
        if name not in hparams.__dataclass_fields__ and not hasattr(hparams, name):
            raise UserError(
                f"{hparams.__name__} has no setting {name!r} for the penalty. Declare one, or "
                "tell from_penalty what yours are called, with weight= and start=."
            )
    rest.setdefault("penalty_starts", functools.partial(_values, starts))
    return Algorithm(hparams, functools.partial(penalised_step, penalties, separately), **rest)


def from_penalty(
    hparams: type[HParams],
    penalty: Callable[[Any, Output, Array], Array],
    *,
    weight: str = "weight",
    start: str | None = None,
    early_weight: float = 0.0,
    separately: bool = False,
    **rest: Any,
) -> Algorithm:
    """Return the algorithm that minimises the mean risk + w·`penalty(hp, output, y)`.

    Args:
        hparams: The subclass of `HParams` with the algorithm's settings.
        penalty: A function of the settings, an `Output` and the labels `[domain, example]`.
        weight: The name of the setting that holds w.
        start: The name of the setting that holds the penalty's first step. The optimiser restarts
            there, and it is the algorithm's `penalty_starts`.
        early_weight: The penalty's weight before `start`.
        separately: Whether live batch norm sees one domain at a time.
        **rest: Other fields of `Algorithm`, such as `name`.
    """
    term = Penalty(penalty, weight, start, early_weight)
    return from_penalties(hparams, {"penalty": term}, separately, **rest)
