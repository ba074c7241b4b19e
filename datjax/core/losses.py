"""The loss of each example: the cross-entropy, or a user's own."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from datjax.core.batches import SHAPES, Model, PyTree, clipped, lay_out, widened

ExampleLoss = Callable[[Any, Any], Array]


def cross_entropy(logits: Array, y: Array) -> Array:
    """Return each example's ℓ, for logits `[..., classes]`. A label that is no class gives NaN.

    >>> cross_entropy(jnp.zeros((1, 4)), jnp.array([2])).round(3)  # log 4
    Array([1.386...], dtype=float32)
    """
    logits, y = _as_multiclass(logits, y)
    log_p = jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], axis=-1)[..., 0]
    return jnp.where(_is_class(y, logits), -log_p, jnp.nan)


class Targets:
    """A batch's labels, with its layout and its loss."""

    def __init__(self, y: PyTree, loss: ExampleLoss | None = None, **options: Any) -> None:
        self.layout = lay_out(y, **options)
        self._y, self._loss = self.layout.finite(y), None if loss is cross_entropy else loss

    def outputs(self, f: Model, x: PyTree, has_aux: bool = False) -> tuple[PyTree, Any]:
        """Return `f`'s output for each example, and `aux` or None. One logit gets an axis."""
        outputs, aux = self.layout.outputs(f, x, has_aux)
        if self._loss is None and isinstance(outputs, tuple):
            raise TypeError("f returned a tuple. A loss takes (logits, aux) with has_aux=True.")
        is_one_logit = self._loss is None and outputs.shape == self.layout.shape
        return outputs[..., None] if is_one_logit else outputs, aux

    def mean_risk(self, f: Model, x: PyTree, has_aux: bool, clamp: ArrayLike | None = None) -> Any:
        """Return the mean over domains of `f`'s risk, and with `has_aux` its `aux` too."""
        outputs, aux = self.outputs(f, x, has_aux)
        value = self.layout.mean(self.losses(outputs, clamp))
        return (value, aux) if has_aux else value

    def losses(self, outputs: PyTree, clamp: ArrayLike | None = None) -> Array:
        """Return each example's ℓ, which is at most `clamp`."""
        layout, outputs = self.layout, self.layout.finite(outputs)
        if self._loss is None:
            losses = cross_entropy(self._spoilt_by_stray_labels(outputs), self._y)
        else:
            output_rows, y_rows = layout.rows((layout.detached(outputs), self._y))
            by_row = self._loss(output_rows, y_rows)
            shapes = [leaf.shape for leaf in jax.tree.leaves((output_rows, y_rows))]
            if not (by_row.ndim and any(shape[: by_row.ndim] == by_row.shape for shape in shapes)):
                raise ValueError(
                    f"loss must give a value for each row or token, but for outputs and targets of "
                    f"the shapes {shapes} it gave {by_row.shape}. Take no mean over the rows."
                )
            losses = widened(layout.examples(by_row))
        return clipped(layout.over_tokens(losses), None if clamp is None else (-jnp.inf, clamp))

    def _spoilt_by_stray_labels(self, outputs: Array) -> Array:
        """Make the logits NaN where a label that counts is no class, and so their gradient too.

        A step that never looks at its loss would otherwise train on the other rows without a sign.
        """
        logits, y = _as_multiclass(outputs, self._y)
        is_stray = ~_is_class(y, logits)
        if self.layout.weights is not None:
            is_stray &= self.layout.counts(y)
        return outputs * jnp.where(is_stray, jnp.nan, 1).astype(outputs.dtype)[..., None]

    def slopes(self, outputs: PyTree) -> Array:
        """Return each example's d/dw ℓ(w·outputs) at w = 1.

        There is no dummy scale, since `shard_map` would sum its gradient over the replicas.
        """
        outputs = self.layout.finite(outputs)
        if self._loss is not None:
            outputs = self.layout.detached(outputs)
            return jax.jvp(self.losses, (outputs,), (outputs,))[1]
        logits, y = _as_multiclass(outputs, self._y)
        onehot = jax.nn.one_hot(y, logits.shape[-1], dtype=logits.dtype)
        return self.layout.over_tokens(((jax.nn.softmax(logits) - onehot) * logits).sum(axis=-1))


def over_domains(f: Model, x: Array, has_aux: bool = False) -> tuple[Array, Any]:
    """Call `f` once on all of `x`. Return outputs `[domain, example, ...]`, and `aux` or None."""
    return Targets(x).outputs(f, x, has_aux)


def _is_class(y: Array, logits: Array) -> Array:
    return (y >= 0) & (y < logits.shape[-1])


def _as_multiclass(logits: Array, y: Array) -> tuple[Array, Array]:
    """Widen the logits to float32, and turn one logit z into (0, z), whose softmax is σ(z)."""
    message = "labels must be integers, unless you pass another loss="
    chex.assert_type(y, jnp.integer, custom_message=message)
    message = (
        "logits must be [*y.shape, classes], so y holds plain class numbers, and neither a column "
        f"nor one-hot rows; and {SHAPES}"
    )
    chex.assert_shape(logits, (*y.shape, None), custom_message=message)
    logits, y = widened(logits), y.astype(int)  # a byte may not hold the number of classes
    if logits.shape[-1] > 1:
        return logits, y
    return jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1), jnp.where(y == -1, 0, y)
