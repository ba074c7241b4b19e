"""ConvNeXt (Liu et al., 2022), with timm's module names."""

import itertools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from datjax.models.layers import UNROUNDED, GlobalPool, cast, parameter, per_channel, widen
from datjax.models.places import place
from datjax.models.shapes import ConvNeXtShape
from datjax.models.transformer import Linear, gelu, layer_norm, small_init
from datjax.models.vit import PatchProjection

EPS, SIZE = 1e-6, 7


class Depthwise(nn.Module):
    """Convolve each channel by itself."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        kernel = parameter(self, "kernel", small_init, SIZE, SIZE, 1, channels).astype(x.dtype)
        bias = parameter(self, "bias", nn.initializers.zeros, channels)
        y = lax.platform_dependent(x, kernel, cpu=_sum_of_shifted_maps, default=_grouped)
        return y + per_channel(bias, y)


def _grouped(x: Array, kernel: Array) -> Array:
    """Convolve each channel by itself, as XLA's grouped convolution."""
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=x.shape[-1]
    )


def _sum_of_shifted_maps(x: Array, kernel: Array) -> Array:
    """Compute what `_grouped` does, many times faster on a CPU."""
    _, rows, columns, _ = x.shape
    padded = jnp.pad(x, ((0, 0), *[(SIZE // 2, SIZE // 2)] * 2, (0, 0)))
    first, *others = (
        padded[:, i : i + rows, j : j + columns] * per_channel(kernel[i, j, 0], x)
        for i, j in itertools.product(range(SIZE), repeat=2)
    )
    return sum(others, first)


class Block(nn.Module):
    """Add a depthwise convolution, a norm and an MLP, scaled by channel, to the input."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = layer_norm(EPS, "norm")(Depthwise(name="conv_dw")(x))
        y = Linear(width, name="mlp.fc2")(gelu(Linear(4 * width, self.dtype, name="mlp.fc1")(y)))
        gamma = parameter(self, "gamma", nn.initializers.constant(1e-6), width)
        return x + widen(y) * per_channel(gamma, x)


class ConvNeXt(nn.Module):
    """The features are the spatial mean of the last maps, after a norm."""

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
                x = widen(
                    PatchProjection(width, self.shape.patch, True, UNROUNDED, name="stem.0")(x)
                )
                x = layer_norm(EPS, "stem.1")(x)
            for index in range(depth):
                x = Block(dtype, name=f"stages.{stage}.blocks.{index}")(x)
            x = place(f"block{stage + 1}", x)
        features = layer_norm(self.shape.eps, "head.norm")(GlobalPool()(x))
        return nn.Dropout(self.dropout, deterministic=not train)(features)
