"""Adam, as PyTorch computes it, and a step on a loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from datjax.algorithms.base import HParams, Loss, Metrics, PyTree, TrainState


def adam_init(params: PyTree) -> PyTree:
    return optax.scale_by_adam().init(params)


def adam_step(
    params: PyTree,
    gradient: PyTree,
    opt_state: PyTree,
    lr: ArrayLike,
    weight_decay: ArrayLike,
    betas: tuple[Any, Any] = (0.9, 0.999),
) -> tuple[PyTree, PyTree]:
    """PyTorch's Adam: the decay joins the gradient before the moments, unlike in AdamW."""
    gradient = optax.tree.add_scale(gradient, weight_decay, params)
    direction, opt_state = optax.scale_by_adam(*betas).update(gradient, opt_state)
    return optax.tree.add_scale(params, jnp.negative(lr), direction), opt_state


def apply_gradient(hp: HParams, state: TrainState, gradient: PyTree, stats: PyTree) -> TrainState:
    params, opt_state = adam_step(state.params, gradient, state.opt_state, hp.lr, hp.weight_decay)
    return state.replace(params=params, stats=stats, opt_state=opt_state)


def descend(
    hp: HParams, state: TrainState, loss: Callable[[PyTree], Loss]
) -> tuple[TrainState, Metrics]:
    """One Adam step on a loss.

    Args:
        hp: Gives `lr` and `weight_decay`.
        state: Before the step.
        loss: `params -> (value, (stats, metrics))`. A third entry after the metrics becomes the
            state's `extra`.

    Returns:
        What a step returns: the new state, and the metrics with the value as `loss`.
    """
    (value, (stats, metrics, *extra)), gradient = jax.value_and_grad(loss, has_aux=True)(
        state.params
    )
    state = state.replace(extra=extra[0]) if extra else state
    return apply_gradient(hp, state, gradient, stats), {"loss": value, **metrics}


def restart_adam(state: TrainState, at: ArrayLike) -> TrainState:
    """Fresh moments before the update of step `at`, where the loss changes its scale."""
    fresh = adam_init(state.params)
    return state.replace(opt_state=optax.tree.where(state.step == at, fresh, state.opt_state))
