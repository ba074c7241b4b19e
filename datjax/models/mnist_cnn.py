"""DomainBed's convolutional network for 28×28 digits."""

import flax.linen as nn
from jax import Array
from jax.typing import DTypeLike

from datjax.models.layers import UNROUNDED, Conv, GlobalPool, GroupNorm, cast
from datjax.models.places import place

WIDTHS_AND_STRIDES = ((64, 1), (128, 2), (128, 1), (128, 1))


class MnistCNN(nn.Module):
    """Compute 128 features with four blocks of 3×3 convolution, ReLU and group norm."""

    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        for index, (width, stride) in enumerate(WIDTHS_AND_STRIDES):
            precision = None if index else UNROUNDED
            x = Conv(width, 3, stride, precision=precision, name=f"conv{index}")(x)
            x = cast(nn.relu(x), self.dtype)
            x = place(f"block{index + 1}", GroupNorm(groups=8, name=f"norm{index}")(x))
        return GlobalPool()(x)
