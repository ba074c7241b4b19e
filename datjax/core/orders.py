"""The orders in which a step raises the loss in δ and lowers it in the parameters.

`datjax.steps` and the engine's algorithms both take their steps with these functions, and differ
only in the optimiser that receives the gradient. The sequential order is `joint` for each domain
in turn.
"""

from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from datjax.core.batches import PyTree

Order = Literal["joint", "sequential", "simultaneous"]
# (params, deltas, clamp) -> (value, aux)
PerturbedLoss = Callable[[PyTree, PyTree, ArrayLike | None], tuple[Array, Any]]
# δ's gradient -> the new δ, and whatever else the caller wants of the ascent
Move = Callable[[PyTree], tuple[PyTree, Any]]


class Outcome(NamedTuple):
    """What an order leaves for the optimiser."""

    value: Array
    aux: Any
    gradient: PyTree  # in the parameters
    deltas: PyTree  # after the ascent
    ascent: Any  # the second result of `move`


def joint(
    loss: PerturbedLoss,
    move: Move,
    params: PyTree,
    deltas: PyTree,
    clamp: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Outcome:
    """Move every δ, and then take the parameters' gradient at the new δ."""
    _, slope = value_and_gradient(lambda deltas: loss(params, deltas, clamp), deltas, axis_name)
    moved, ascent = move(slope)
    (value, aux), gradient = value_and_gradient(
        lambda params: loss(params, moved, None), params, axis_name
    )
    return Outcome(value, aux, gradient, moved, ascent)


def simultaneous(
    loss: PerturbedLoss,
    move: Move,
    params: PyTree,
    deltas: PyTree,
    axis_name: Hashable | None = None,
) -> Outcome:
    """Take both gradients in one backward pass, so the parameters train on the earlier δ."""
    (value, aux), (gradient, slope) = value_and_gradient(
        lambda both: loss(both[0], both[1], None), (params, deltas), axis_name
    )
    return Outcome(value, aux, gradient, *move(slope))


def value_and_gradient(
    loss: Callable[[PyTree], tuple[Array, Any]], at: PyTree, axis_name: Hashable | None = None
) -> tuple[tuple[Array, Any], PyTree]:
    """Return `(value, aux)` and the gradient of `loss`, as means over the replicas of an axis."""
    if axis_name is None:
        return jax.value_and_grad(loss, has_aux=True)(at)

    # `shard_map` sums the replicas' gradients itself, and `pmap` does not. With a mean before the
    # derivative and another after it, both give the mean.
    def mean_loss(at: PyTree) -> tuple[Array, Any]:
        value, aux = loss(at)
        return jax.lax.pmean(value, axis_name), aux

    result, gradient = jax.value_and_grad(mean_loss, has_aux=True)(at)
    return result, jax.lax.pmean(gradient, axis_name)
