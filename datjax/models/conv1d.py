"""A small convolutional network for signals, as `[example, time, channel]`."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from datjax.models.layers import UNROUNDED, cast, widen
from datjax.models.places import place

SIZE = 5


def _as_product(
    x: Array, kernel: Array, strides: Sequence[int], *_: Any, precision: str | None, **__: Any
) -> Array:
    """Convolve by a matrix product, which in a compiled loop is several times faster on a CPU."""
    padded = jnp.pad(x, ((0, 0), (SIZE // 2, SIZE // 2), (0, 0)))
    windows = [lax.slice_in_dim(padded, i, i + x.shape[1], strides[0], axis=1) for i in range(SIZE)]
    matrix = kernel.reshape(-1, kernel.shape[-1])
    return jnp.matmul(jnp.concatenate(windows, axis=-1), matrix, precision=precision)


class Conv1D(nn.Module):
    """Each layer after the first halves the times. The features are means and maxima over them."""

    width: int
    depth: int
    dropout: float = 0.0
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        if x.ndim != 3:
            raise ValueError(
                "it needs signals, as [row, time, channel]. uint8 arrays are taken for images, so "
                "make those float32"
            )
        for index in range(self.depth):
            stride, init = 2 if index else 1, nn.initializers.he_normal()
            conv = nn.Conv(
                self.width,
                SIZE,
                stride,
                SIZE // 2,
                dtype=x.dtype,
                precision=None if index else UNROUNDED,
                kernel_init=init,
                conv_general_dilated=_as_product,
            )
            x = place(f"block{index + 1}", cast(nn.relu(conv(x)), self.dtype))
        features = jnp.hstack([widen(x).mean(axis=1), widen(x).max(axis=1)])
        return nn.Dropout(self.dropout, deterministic=not train)(features)
