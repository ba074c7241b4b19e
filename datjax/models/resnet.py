"""ResNet-18 and ResNet-50 (He et al., 2016), with torchvision's layout and module names."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import flax.linen as nn
from jax import Array
from jax.typing import DTypeLike

from datjax.models.layers import BatchNorm, Conv, GlobalPool, cast, per_channel
from datjax.models.places import place
from datjax.models.stem import StemConv, max_pool

he_init = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
ResNetConv = partial(Conv, use_bias=False, kernel_init=he_init)


def conv_norm(
    x: Array, conv: Conv, norm: BatchNorm, live: bool, pool: Callable[[Array], Array] = lambda x: x
) -> Array:
    """Compute `pool(norm(conv(x)))`. With `live`, the norm uses the batch's statistics.

    With stored statistics the norm is linear. Its gain goes into the kernel and its shift comes
    after the pool, so it costs no pass over the convolution's output.
    """
    if live:
        return pool(norm(conv(x), train=True))
    gain, shift = norm.frozen(conv.features)
    y = pool(conv(x, gain))
    return y + per_channel(shift, y)


class Block(nn.Module):
    """Add two 3×3 convolutions to a shortcut, or as a bottleneck 1×1, 3×3 and a wider 1×1."""

    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Array, live: bool) -> Array:
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            layers = [(self.width, 3, self.stride), (self.width, 3, 1)]

        y = x
        for number, (features, size, stride) in enumerate(layers, start=1):
            conv = ResNetConv(features, size, stride, name=f"conv{number}")
            y = conv_norm(y, conv, BatchNorm(name=f"bn{number}"), live)
            if number < len(layers):
                y = nn.relu(y)

        if x.shape[1:] != y.shape[1:]:
            conv = ResNetConv(y.shape[-1], 1, self.stride, name="downsample.0")
            x = conv_norm(x, conv, BatchNorm(name="downsample.1"), live)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Compute 512 features at depth 18, or 2,048 at depth 50, from images of any shape.

    Frozen batch norm keeps its stored statistics in training, but its scale and bias still learn.
    """

    depth: Literal[18, 50]
    frozen_bn: bool
    dropout: float = 0.0
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        live = train and not self.frozen_bn
        stem = StemConv(64, use_bias=False, kernel_init=he_init, name="conv1")

        def pool(y: Array) -> Array:
            return max_pool(cast(y, self.dtype))

        # ReLU commutes with the pool, after which there are a quarter as many values.
        x = nn.relu(conv_norm(x, stem, BatchNorm(name="bn1"), live, pool))

        for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[self.depth]):
            for index in range(blocks):
                x = Block(
                    width=64 * 2**stage,
                    stride=2 if stage > 0 and index == 0 else 1,
                    bottleneck=self.depth == 50,
                    name=f"layer{stage + 1}.{index}",
                )(x, live)
            x = place(f"block{stage + 1}", x)
        return nn.Dropout(self.dropout, deterministic=not train)(GlobalPool()(x))
