"""Training with other styles: the means and deviations of activations at a network's places."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, HParams, Loss, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import forward, mean_risk
from datjax.algorithms.optimiser import descend
from datjax.algorithms.record import Algorithm
from datjax.errors import UserError
from datjax.support.names import choose
from datjax.support.settings import Choice, hparam

EPS = 1e-6


class StyleParams(HParams):
    style_chance: float = hparam(0.5, Choice(0.25, 0.5, 1.0), high=1)  # at each place, in a step
    places: str | None = hparam(None, static=True)  # their names, with commas between


def style_axes(rank: int) -> tuple[int, ...]:
    """Return the axes of `[domain, example, ...]` over which a style is taken.

    Those are a channel's positions, or all the entries of a vector.
    """
    return tuple(range(2, max(3, rank - 1)))


def style_of(x: Array) -> Array:
    """Return the activations' mean and deviation, stacked."""
    axes = style_axes(x.ndim)
    deviation = jnp.sqrt(x.var(axes, ddof=1, keepdims=True) + EPS)
    return jnp.stack([x.mean(axes, keepdims=True), deviation])


class Restyling(NamedTuple):
    """A way to change styles in training, and the places at which it acts by default."""

    # (hp, style, key) -> the style to take out, and the one to put in
    exchange: Callable[[Any, Array, Array], tuple[Array, Array]]
    default_places: Callable[[list[str]], list[str]]  # from those inside the network

    def places(self, task: Task, hp: StyleParams) -> list[str]:
        def has_style(shape: tuple[int, ...]) -> bool:
            return math.prod(shape[axis - 2] for axis in style_axes(2 + len(shape))) > 1

        usable = [name for name, shape in task.places.items() if has_style(shape)]
        if task.has_tokens:  # restyled ids would be other words
            usable.remove("input")
        if hp.places:
            return [choose(name.strip(), usable, "place") for name in hp.places.split(",")]
        return self.default_places([name for name in usable if name not in ("input", "features")])

    def restyled(self, hp: StyleParams, x: Array, key: Array) -> Array:
        chance_key, key = jax.random.split(key)
        old, new = self.exchange(hp, style_of(x), key)
        changed = (x - old[0]) / old[1] * new[1] + new[0]
        return jnp.where(jax.random.uniform(chance_key) < hp.style_chance, changed, x)

    def step(
        self, task: Task, hp: StyleParams, state: TrainState, batch: Batch, key: Array
    ) -> tuple[TrainState, Metrics]:
        keys = {name: jax.random.fold_in(key, n) for n, name in enumerate(self.places(task, hp))}

        def edit(name: str, x: Array) -> Array:
            return self.restyled(hp, x, keys[name]) if name in keys else x

        def loss(params: PyTree) -> Loss:
            output = forward(task, params, state.stats, batch, edit=edit)
            return mean_risk(output.logits, batch.y), (output.stats, {})

        return descend(hp, state, loss)

    def check(self, task: Task, hp: StyleParams) -> None:
        if task.num_domains * hp.batch_size < 2:
            raise UserError("it needs a batch_size of at least 2, because it compares styles.")
        if not self.places(task, hp):
            raise UserError(
                "it changes activations inside the network, and this one marks no such place. "
                "Mark some with datjax.models.layers.place, or set places=features."
            )

    def algorithm(self, hparams: type[StyleParams]) -> Algorithm:
        return Algorithm(hparams, self.step, draw=_key, check=self.check)


def _key(task: Task, hp: Any, key: Array) -> Array:
    return key
