"""The optimisers, as PyTorch computes them, and a step on a loss.

Algorithms start with Adam's moments. Where a run asks for more, the engine puts an `Optimiser` in
the place of each, so that every algorithm gets it, and none has to know.
"""

import fnmatch
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from datjax.algorithms.base import HParams, Loss, Metrics, PyTree, TrainState

BETAS = 0.9, 0.999
# The share of the rate, as the steps after the warm-up go from 0 to 1
SCHEDULES: dict[str, Callable[[Array], Any]] = {
    "constant": jnp.ones_like,
    "cosine": lambda done: (1 + jnp.cos(jnp.pi * done)) / 2,
    "linear": lambda done: 1 - done,
}


class Optimiser(struct.PyTreeNode):
    """An update rule with its state. Its numbers are traced, so a search of them compiles once."""

    rule: str | optax.GradientTransformation = struct.field(pytree_node=False, default="adam")
    schedule: str = struct.field(pytree_node=False, default="constant")
    freeze: str | None = struct.field(pytree_node=False, default=None)
    steps: Any = None
    warmup: Any = 0
    momentum: Any = 0.0
    clip_norm: Any = None
    within: str = struct.field(pytree_node=False, default="")  # the place of its parameters
    state: PyTree = ()

    def moving(self, tree: PyTree) -> PyTree:
        """Return a tree like the parameters, with None in the place of each frozen one."""

        def unless_frozen(path: Any, leaf: Any) -> Any:
            return None if is_frozen(self.within + parameter_name(path), self.freeze) else leaf

        return jax.tree.map_with_path(unless_frozen, tree) if self.freeze else tree

    def started(self, params: PyTree) -> "Optimiser":
        """Return this optimiser with a fresh state for `params`."""
        return self.replace(state=self._transformation(BETAS).init(self.moving(params)))

    def update(
        self,
        params: PyTree,
        gradient: PyTree,
        step: Array,
        lr: ArrayLike,
        weight_decay: ArrayLike,
        betas: tuple[Any, Any],
    ) -> tuple[PyTree, "Optimiser"]:
        """Return the parameters after one update, and the optimiser with its new state.

        Nothing reads a frozen parameter's gradient, so the compiler never computes it.
        """
        own, gradient = self.moving(params), self.moving(gradient)
        is_built_in = isinstance(self.rule, str)  # a user's own has its rate and its decay within
        rate: ArrayLike = jnp.negative(lr) if is_built_in else 1.0
        if self.clip_norm is not None:
            gradient, _ = optax.clip_by_global_norm(self.clip_norm).update(gradient, ())
        if is_built_in and self.rule != "adamw":
            gradient = optax.tree.add_scale(gradient, weight_decay, own)
        direction, state = self._transformation(betas).update(gradient, self.state, own)
        if self.steps is not None:
            rate = rate * self._share(step)
        if self.rule == "adamw":
            direction = optax.tree.add_scale(direction, weight_decay, own)
        moved = optax.tree.add_scale(own, rate, direction)
        return filled(moved, params), self.replace(state=state)

    def _transformation(self, betas: tuple[Any, Any]) -> optax.GradientTransformation:
        if not isinstance(self.rule, str):
            return self.rule
        return optax.trace(self.momentum) if self.rule == "sgd" else optax.scale_by_adam(*betas)

    def _share(self, step: Array) -> Array:
        """Return the share of the rate that the warm-up and the schedule leave at `step`."""
        done = jnp.clip((step - self.warmup) / jnp.maximum(self.steps - self.warmup, 1), 0, 1)
        rising = (step + 1) / jnp.maximum(self.warmup, 1)
        return jnp.where(step < self.warmup, rising, SCHEDULES[self.schedule](done))


def parameter_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_frozen(name: str, patterns: str | None) -> bool:
    """Tell whether any of the `patterns`, which commas separate, names a parameter.

    A pattern is whole parts of a name, which `/` and `.` separate, and may hold wildcards. `A!B`
    is what A names and B does not.
    """
    path = f"/{name}/".replace(".", "/")

    def matches(pattern: str) -> bool:
        part = pattern.replace(".", "/").strip().strip("/")
        return bool(part) and fnmatch.fnmatchcase(path, f"*/{part}/*")

    for pattern in (patterns or "").split(","):
        wanted, *spared = re.split(r"(?<!\[)!", pattern)  # `[!` begins a wildcard
        if matches(wanted) and not any(map(matches, spared)):
            return True
    return False


def filled(tree: PyTree, whole: PyTree) -> PyTree:
    """Replace each None in `tree` with the leaf that `whole` has there."""
    return jax.tree.map(lambda old, new: old if new is None else new, whole, tree)


def adam_init(params: PyTree) -> PyTree:
    return optax.scale_by_adam().init(params)


def is_adam(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState)


def with_optimiser(state: TrainState, optimiser: Optimiser) -> TrainState:
    """Put `optimiser` in the place of each Adam, in an algorithm's first state."""

    def started(path: Any, adam: Any) -> Any:
        if not is_adam(adam):
            return adam
        # An Adam serves the networks that its moments name, or the one under whose name it lies.
        if (name := parameter_name(path)) in state.params:
            start, params = optimiser.replace(within=f"{name}/").started, state.params[name]
        else:
            start, params = optimiser.started, {name: state.params[name] for name in adam.mu}
        return jax.vmap(start)(params) if adam.count.ndim else start(params)  # of an ensemble

    opt_state = jax.tree.map_with_path(started, state.opt_state, is_leaf=is_adam)
    return state.replace(opt_state=opt_state)


def restarted(opt_state: PyTree, params: PyTree) -> PyTree:
    return adam_init(params) if is_adam(opt_state) else opt_state.started(params)


def update(
    params: PyTree,
    gradient: PyTree,
    opt_state: PyTree,
    step: Array,
    lr: ArrayLike,
    weight_decay: ArrayLike,
    betas: tuple[Any, Any] = BETAS,
) -> tuple[PyTree, PyTree]:
    """Return the new parameters, and the new state of the run's optimiser or of plain Adam."""
    optimiser = Optimiser(state=opt_state) if is_adam(opt_state) else opt_state
    params, optimiser = optimiser.update(params, gradient, step, lr, weight_decay, betas)
    return params, optimiser.state if is_adam(opt_state) else optimiser


def apply_gradient(hp: HParams, state: TrainState, gradient: PyTree, stats: PyTree) -> TrainState:
    """Return the state after the optimiser's update, with these new batch-norm statistics."""
    params, opt_state = update(
        state.params, gradient, state.opt_state, state.step, hp.lr, hp.weight_decay
    )
    return state.replace(params=params, stats=stats, opt_state=opt_state)


def descend(
    hp: HParams, state: TrainState, loss: Callable[[PyTree], Loss]
) -> tuple[TrainState, Metrics]:
    """Take one step of the run's optimiser on a loss.

    Args:
        hp: The settings, which give `lr` and `weight_decay`.
        state: The state before the step.
        loss: `params -> (value, (stats, metrics))`. A third entry after the metrics becomes the
            state's `extra`.

    Returns:
        What a step returns: the new state, and the metrics with the value as `loss`.
    """
    (value, aux), gradient = jax.value_and_grad(loss, has_aux=True)(state.params)
    stats, metrics, *extra = aux
    state = state.replace(extra=extra[0]) if extra else state
    return apply_gradient(hp, state, gradient, stats), {"loss": value, **metrics}


def restart_optimiser(state: TrainState, at: ArrayLike) -> TrainState:
    """Start the optimiser anew if this is the step `at`, where the loss changes its scale."""
    fresh = restarted(state.opt_state, state.params)
    return state.replace(opt_state=optax.tree.where(state.step == at, fresh, state.opt_state))
