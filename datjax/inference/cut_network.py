"""The trained part of a model, cut open at the place where an adaptation acts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from datjax.adaptation import Adaptation
from datjax.algorithms.base import HParams, Task
from datjax.errors import UserError
from datjax.models.ensemble import members_of
from datjax.training.step import Weights


@dataclass(frozen=True)
class CutNetwork:
    """A network without weights, so that the models of a study share what is compiled from it."""

    predict: Callable[..., Array]
    task: Task
    on_features: bool  # a network on pixels is adapted at its last features, others at their inputs

    def logits(self, hp: HParams, weights: Weights, inputs: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return self.predict(self.task, hp, *weights, inputs)

    def features(self, hp: HParams, weights: Weights, inputs: Array) -> Array:
        """Return what `predict` gets from the featurizer, as `[example, call, feature]`."""
        if (features := self._traced(hp, weights, inputs)[1]) is None:
            raise UserError(
                "This model has no features, because its algorithm's predict does not call the "
                "featurizer directly on the batch. Apply your network to model.params instead."
            )
        return features

    def _traced(self, hp: HParams, weights: Weights, inputs: Array) -> tuple[Array, Array | None]:
        """Return the logits, and the features behind them if those can be seen."""
        parts: list[Array] = []

        def note(call: Callable[[], Array]) -> Array:
            parts.append(call())
            return parts[-1]

        with self._featurizer_as(note):
            logits = self.logits(hp, weights, inputs)
        if parts and all(part.shape[0] == inputs.shape[0] for part in parts):
            with suppress(jax.errors.UnexpectedTracerError):  # from within a `vmap` or a `jit`
                stacked = jnp.hstack(parts)[:, None] if self._members else jnp.stack(parts, axis=1)
                return logits, stacked
        return logits, None

    def up_to_cut(self, hp: HParams, weights: Weights, inputs: Array) -> Array:
        """Return the rows on which an adaptation acts."""
        return self.features(hp, weights, inputs) if self.on_features else inputs

    def from_cut(self, hp: HParams, weights: Weights, rows: Array) -> Array:
        """Return the logits of rows from `up_to_cut`."""
        if not self.on_features:
            return self.logits(hp, weights, rows)
        each = iter(jnp.unstack(rows, axis=1))
        unread = jnp.zeros((rows.shape[0], *self.task.input_shape), rows.dtype)
        taken = 0

        def next_part(call: Callable[[], Array]) -> Array:
            """Give a member its share of an ensemble's features, which may differ in width."""
            nonlocal taken
            first, taken = taken, taken + call().shape[1]
            return rows[:, 0, first:taken]

        with self._featurizer_as(next_part if self._members else lambda call: next(each)):
            return self.logits(hp, weights, unread)

    def with_features(
        self, hp: HParams, weights: Weights, temperature: ArrayLike, rows: Array
    ) -> tuple[Array, ...]:
        """Return the tempered logits of rows from `up_to_cut`, and what a new last layer may read.

        That is the network's last features, if they can be seen, and the rows themselves, or a
        signal's mean over time.
        """
        if self.on_features:
            logits, features = self.from_cut(hp, weights, rows), None
        else:
            logits, features = self._traced(hp, weights, rows)
        blocks = [features, rows.mean(axis=1) if self.task.by_channel else rows]
        flat = (block.reshape(rows.shape[0], -1) for block in blocks if block is not None)
        return logits / temperature, *flat

    def final_logits(
        self,
        hp: HParams,
        weights: Weights,
        temperature: ArrayLike,
        fitted: Adaptation | None,
        rows: Array,
    ) -> Array:
        """Return the logits of rows from `up_to_cut`, with the temperature and any adaptation."""

        def tempered(rows: Array) -> Array:
            return self.from_cut(hp, weights, rows) / temperature

        if fitted is None:
            return tempered(rows)
        if fitted.kernel is None:
            return fitted.apply(tempered, rows)
        return fitted.apply(lambda x: self.with_features(hp, weights, temperature, x), rows)

    @property
    def _members(self) -> tuple[nn.Module, ...]:
        return members_of(self.task.featurizer)

    def _featurizer_as(self, stand_in: Callable[[Callable[[], Array]], Array]) -> Any:
        """Return a context in which each call of the featurizer goes through `stand_in`."""
        kinds = {type(module) for module in self._members or [self.task.featurizer]}

        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            module = context.module
            outermost = type(module) in kinds and not module.path
            if outermost and context.method_name == "__call__" and not module.is_initializing():
                return stand_in(lambda: call(*args, **kwargs))
            return call(*args, **kwargs)

        return nn.intercept_methods(intercept)


compiled_logits = jax.jit(CutNetwork.final_logits, static_argnums=0)
