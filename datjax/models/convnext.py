"""ConvNeXt (Liu et al., 2022), with timm's module names."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from datjax.models.layers import GlobalPool, cast, parameter, per_channel, widen
from datjax.models.places import place
from datjax.models.shapes import ConvNeXtShape
from datjax.models.transformer import Linear, gelu, layer_norm, small_init
from datjax.models.vit import PatchProjection

EPS, SIZE = 1e-6, 7


class Depthwise(nn.Module):
    """A convolution of each channel by itself, as a sum of shifted maps.

    On a CPU, XLA's grouped convolution is many times slower than this.
    """

    @nn.compact
    def __call__(self, x: Array) -> Array:
        _, rows, columns, channels = x.shape
        kernel = parameter(self, "kernel", small_init, SIZE, SIZE, 1, channels).astype(x.dtype)
        bias = parameter(self, "bias", nn.initializers.zeros, channels)
        padded = jnp.pad(x, ((0, 0), *[(SIZE // 2, SIZE // 2)] * 2, (0, 0)))
        shifted = (
            padded[:, i : i + rows, j : j + columns] * per_channel(kernel[i, j, 0], x)
            for i in range(SIZE)
            for j in range(SIZE)
        )
        return sum(shifted, per_channel(bias, x))


class Block(nn.Module):
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = layer_norm(EPS, "norm")(Depthwise(name="conv_dw")(x))
        y = Linear(width, name="mlp.fc2")(gelu(Linear(4 * width, self.dtype, name="mlp.fc1")(y)))
        gamma = parameter(self, "gamma", nn.initializers.constant(1e-6), width)
        return x + widen(y) * per_channel(gamma, x)


class ConvNeXt(nn.Module):
    """The spatial mean of the last maps, after a norm."""

    shape: ConvNeXtShape
    dropout: float = 0.0
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        dtype = self.dtype or x.dtype
        for stage, (depth, width) in enumerate(
            zip(self.shape.depths, self.shape.widths, strict=True)
        ):
            if stage:
                x = cast(layer_norm(EPS, f"stages.{stage}.downsample.0")(x), dtype)
                x = widen(PatchProjection(width, 2, name=f"stages.{stage}.downsample.1")(x))
            else:
                x = widen(PatchProjection(width, 4, name="stem.0")(cast(x, dtype)))
                x = layer_norm(EPS, "stem.1")(x)
            for index in range(depth):
                x = Block(dtype, name=f"stages.{stage}.blocks.{index}")(x)
            x = place(f"block{stage + 1}", x)
        features = layer_norm(self.shape.eps, "head.norm")(GlobalPool()(x))
        return nn.Dropout(self.dropout, deterministic=not train)(features)
