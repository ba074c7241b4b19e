"""Layers that start and compute as PyTorch's do, on channels-last arrays.

Parameters and statistics are stored in float32. A layer computes in its input's type, so one cast
after a network's first layer sets the type of all the others.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from datjax.models.convolution import convolve
from datjax.models.places import place

__all__ = ["GlobalPool", "place"]

NORM_EPS = 1e-5
MOMENTUM = 0.1  # the weight of the new batch in the running statistics
# The precision of a network's first layer, which also keeps its inputs in float32. Rounding a
# photograph to bfloat16 or TF32 moves it further than the paper's smaller δs do.
UNROUNDED = "highest"

default_kernel_init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def cast(x: ArrayLike, dtype: DTypeLike | None) -> Array:
    """Return `x` in `dtype`. None keeps its own type."""
    return jnp.asarray(x, dtype)


def widen(x: Array) -> Array:
    """Return `x` in at least float32."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def per_channel(values: Array, like: Array) -> Array:
    """Return `values[channel]` in the type and rank of `like`."""
    return jnp.expand_dims(values.astype(like.dtype), range(like.ndim - 1))


def parameter(module: nn.Module, name: str, init: Initializer, *shape: int) -> Array:
    """Declare a parameter of `module`, which is stored in float32."""
    return module.param(name, init, shape, jnp.float32)


def default_bias_init(fan_in: int) -> Initializer:
    """Return PyTorch's initialiser of a bias, U(±1/√fan_in), which is also the kernel's."""
    bound = 1 / math.sqrt(fan_in)
    return lambda key, shape, dtype=jnp.float32, out_sharding=None: jax.random.uniform(
        key, shape, dtype, -bound, bound
    )


class Dense(nn.Module):
    """Compute `x @ kernel + bias` in `dtype`, which by default is the input's."""

    features: int
    dtype: DTypeLike | None = None
    kernel_init: Initializer = default_kernel_init
    bias_init: Initializer | None = None  # None: PyTorch's, which depends on the input's width
    use_bias: bool = True
    precision: str | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x, fan_in = cast(x, self.dtype), x.shape[-1]
        kernel = parameter(self, "kernel", self.kernel_init, fan_in, self.features)
        y = jnp.matmul(x, kernel.astype(x.dtype), precision=self.precision)
        if not self.use_bias:
            return y
        bias = parameter(self, "bias", self.bias_init or default_bias_init(fan_in), self.features)
        # The bias's gradient is a sum, which in bfloat16 is coarse, and on a CPU slow.
        y = widen(y)
        return (y + per_channel(bias, y)).astype(x.dtype)


class Conv(nn.Module):
    """Convolve with a square kernel, padded by `size // 2`. At stride 2 that is not SAME."""

    features: int
    size: int
    stride: int = 1
    use_bias: bool = True
    dtype: DTypeLike | None = None
    kernel_init: Initializer = default_kernel_init
    precision: str | None = None

    @nn.compact
    def __call__(self, x: Array, gain: Array | None = None) -> Array:
        """Convolve `x`. `gain` scales each output channel of the kernel, which costs little."""
        x = cast(x, self.dtype)
        window = (self.size, self.size, x.shape[-1])
        kernel = parameter(self, "kernel", self.kernel_init, *window, self.features)
        if gain is not None:
            kernel = kernel * per_channel(gain, kernel)
        y = self.convolve(x, kernel.astype(x.dtype))
        if not self.use_bias:
            return y
        bias = parameter(self, "bias", default_bias_init(math.prod(window)), self.features)
        return y + per_channel(bias, y)

    def convolve(self, x: Array, kernel: Array) -> Array:
        return convolve(x, kernel, self.stride, (self.size // 2, self.size // 2), self.precision)


def moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the mean and the biased variance, in at least float32."""
    wide = widen(x)
    mean = wide.mean(axes)
    if wide.dtype == x.dtype:
        return mean, wide.var(axes)
    # One pass over x in place of two: float32 has the digits to spare for the cancellation.
    return mean, jnp.maximum(jnp.square(wide).mean(axes) - jnp.square(mean), 0)


def scale_and_bias(norm: nn.Module, channels: int) -> tuple[Array, Array]:
    """Declare the two parameters of a norm."""
    return (
        parameter(norm, "scale", nn.initializers.ones, channels),
        parameter(norm, "bias", nn.initializers.zeros, channels),
    )


def normalise(x: Array, mean: Array, var: Array, scale: Array, bias: Array) -> Array:
    """Compute (x − mean) / √(var + eps) · scale + bias, and round to the type of `x` last.

    `mean` and `var` have the rank of `x`.
    """
    wide = widen(x)
    gain = per_channel(scale, wide) * lax.rsqrt(var + NORM_EPS)
    return ((wide - mean) * gain + per_channel(bias, wide)).astype(x.dtype)


class BatchNorm(nn.Module):
    """Normalise by the batch's statistics in training, and otherwise by their running means."""

    @nn.compact
    def state(self, channels: int) -> tuple[nn.Variable, nn.Variable, Array, Array]:
        """Declare the running mean and variance, the scale and the bias."""
        mean = self.variable("batch_stats", "mean", jnp.zeros, channels, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, channels, jnp.float32)
        return mean, var, *scale_and_bias(self, channels)

    def __call__(self, x: Array, train: bool) -> Array:
        running_mean, running_var, scale, bias = self.state(x.shape[-1])
        mean, var = running_mean.value, running_var.value
        if train and not self.is_initializing():
            mean, var = moments(x, tuple(range(x.ndim - 1)))
            count = math.prod(x.shape[:-1])
            _track(running_mean, mean)
            _track(running_var, var * (count / max(count - 1, 1)))
        wide = widen(x)
        return normalise(x, per_channel(mean, wide), per_channel(var, wide), scale, bias)

    def frozen(self, channels: int) -> tuple[Array, Array]:
        """Return the `gain` and `shift` with which, outside training, this is x · gain + shift."""
        mean, var, scale, bias = self.state(channels)
        gain = scale * lax.rsqrt(var.value + NORM_EPS)
        return gain, bias - mean.value * gain


def _track(running: nn.Variable, value: Array) -> None:
    """Move a running statistic towards a batch's."""
    running.value = (1 - MOMENTUM) * running.value + MOMENTUM * value.astype(running.value.dtype)


class GroupNorm(nn.Module):
    """Normalise each image over groups of adjacent channels.

    The moments are taken per channel and then pooled, so the image is never reshaped.
    """

    groups: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        means, variances = moments(x, (1, 2))
        mean = self._mean_of_group(means)
        var = self._mean_of_group(variances + jnp.square(means - mean))  # the law of total variance
        scale, bias = scale_and_bias(self, x.shape[-1])
        return normalise(x, mean[:, None, None], var[:, None, None], scale, bias)

    def _mean_of_group(self, values: Array) -> Array:
        """Replace each channel's value by the mean of its group, as a matrix product.

        On a GPU, XLA takes a mean along the last axis for a softmax. It then spends minutes on
        finding tiles for one kernel that would also hold the whole image's gradient.
        """
        size = values.shape[-1] // self.groups
        averaging = np.kron(np.eye(self.groups), np.full((size, size), 1 / size))
        return jnp.matmul(values, averaging.astype(values.dtype), precision="highest")


class GlobalPool(nn.Module):
    """Take the spatial mean. It is a module so that `nn.intercept_methods` can reach its input."""

    def __call__(self, x: Array) -> Array:
        return widen(x).mean((1, 2))
