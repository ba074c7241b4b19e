"""The multi-layer perceptron."""

import math

import flax.linen as nn
from jax import Array
from jax.typing import DTypeLike

from datjax.models.layers import UNROUNDED, Dense, default_kernel_init, widen
from datjax.models.places import place

glorot_relu_init = nn.initializers.variance_scaling(2.0, "fan_avg", "uniform")  # gain √2


class MLP(nn.Module):
    """Apply `depth` linear layers to the flattened input, with dropout and then ReLU between."""

    width: int
    depth: int
    out: int | None = None  # the last layer's width, if it differs
    dropout: float = 0.0
    final_relu: bool = True  # whether dropout and ReLU follow the last layer too
    glorot: bool = False  # Glorot kernels and zero biases, in place of PyTorch's default
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = x.reshape(x.shape[0], math.prod(x.shape[1:]))
        for index in range(self.depth):
            last = index == self.depth - 1
            x = Dense(
                self.out if last and self.out is not None else self.width,
                dtype=self.dtype if index else None,
                precision=None if index else UNROUNDED,
                kernel_init=glorot_relu_init if self.glorot else default_kernel_init,
                bias_init=nn.initializers.zeros if self.glorot else None,
                name=f"layer{index}",
            )(x)
            if self.final_relu or not last:
                x = nn.relu(nn.Dropout(self.dropout, deterministic=not train)(x))
                x = place(f"block{index + 1}", x)
        return widen(x)
