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
    """A rule, with its state. The numbers are traced, so that a search of them compiles once."""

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
        """A tree like the parameters, without the frozen ones."""

        def unless_frozen(path: Any, leaf: Any) -> Any:
            return None if is_frozen(self.within + parameter_name(path), self.freeze) else leaf

        return jax.tree.map_with_path(unless_frozen, tree) if self.freeze else tree

    def started(self, params: PyTree) -> "Optimiser":
        return self.replace(state=self._chain(0.0, 0.0, BETAS)[1].init(self.moving(params)))

    def update(
        self, params: PyTree, gradient: PyTree, step: Array, *numbers: Any
    ) -> tuple[PyTree, "Optimiser"]:
        """Nothing reads a frozen parameter's gradient, so the compiler never computes it."""
        own, gradient = self.moving(params), self.moving(gradient)
        before, core, after, rate = self._chain(*numbers)
        if self.clip_norm is not None:
            gradient, _ = optax.clip_by_global_norm(self.clip_norm).update(gradient, ())
        direction, state = core.update(_decayed(gradient, before, own), self.state, own)
        rate = rate if self.steps is None else rate * self._share(step)
        moved = optax.tree.add_scale(own, rate, _decayed(direction, after, own))
        return filled(moved, params), self.replace(state=state)

    def _chain(
        self, lr: ArrayLike, decay: ArrayLike, betas: tuple[Any, Any]
    ) -> tuple[Any, optax.GradientTransformation, Any, Any]:
        """The decay that joins the gradient, the rule, the decay that follows it, and the rate."""
        if not isinstance(self.rule, str):  # a user's own has its rate and its decay within
            return None, self.rule, None, 1.0
        core = optax.trace(self.momentum) if self.rule == "sgd" else optax.scale_by_adam(*betas)
        before, after = (None, decay) if self.rule == "adamw" else (decay, None)
        return before, core, after, jnp.negative(lr)

    def _share(self, step: Array) -> Array:
        done = jnp.clip((step - self.warmup) / jnp.maximum(self.steps - self.warmup, 1), 0, 1)
        rising = (step + 1) / jnp.maximum(self.warmup, 1)
        return jnp.where(step < self.warmup, rising, SCHEDULES[self.schedule](done))


def parameter_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_frozen(name: str, patterns: str | None) -> bool:
    """A pattern is whole parts of a name, which `/` and `.` separate, and may hold wildcards.

    `A!B` is what A names and B does not.
    """
    name, each = f"/{name}/".replace(".", "/"), (patterns or "").replace(".", "/").split(",")

    def names(pattern: str) -> bool:
        part = pattern.strip().strip("/")
        return bool(part) and fnmatch.fnmatchcase(name, f"*/{part}/*")

    split = (re.split(r"(?<!\[)!", pattern) for pattern in each)
    return any(names(first) and not any(map(names, spared)) for first, *spared in split)


def filled(tree: PyTree, whole: PyTree) -> PyTree:
    """`tree`, with the leaves of `whole` where it has None."""
    return jax.tree.map(lambda old, new: old if new is None else new, whole, tree)


def adam_init(params: PyTree) -> PyTree:
    return optax.scale_by_adam().init(params)


def is_adam(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState)


def with_optimiser(state: TrainState, optimiser: Optimiser) -> TrainState:
    """An algorithm's first state, with `optimiser` in the place of each Adam."""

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
    """New parameters, and the new state of the run's optimiser or of plain Adam."""
    optimiser = Optimiser(state=opt_state) if is_adam(opt_state) else opt_state
    params, optimiser = optimiser.update(params, gradient, step, lr, weight_decay, betas)
    return params, optimiser.state if is_adam(opt_state) else optimiser


def apply_gradient(hp: HParams, state: TrainState, gradient: PyTree, stats: PyTree) -> TrainState:
    given = state.params, gradient, state.opt_state, state.step
    params, opt_state = update(*given, hp.lr, hp.weight_decay)
    return state.replace(params=params, stats=stats, opt_state=opt_state)


def descend(
    hp: HParams, state: TrainState, loss: Callable[[PyTree], Loss]
) -> tuple[TrainState, Metrics]:
    """One step of the run's optimiser on a loss.

    Args:
        hp: Gives `lr` and `weight_decay`.
        state: Before the step.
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
    """Fresh moments before the update of step `at`, where the loss changes its scale."""
    fresh = restarted(state.opt_state, state.params)
    return state.replace(opt_state=optax.tree.where(state.step == at, fresh, state.opt_state))


def _decayed(tree: PyTree, decay: Any, params: PyTree) -> PyTree:
    return tree if decay is None else optax.tree.add_scale(tree, decay, params)
