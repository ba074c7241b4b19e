"""The convolution of images, in the form that each kind of device computes fastest.

Every form gives the same result, apart from rounding.
"""

import itertools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

Padding = tuple[int, int]  # before and after, along both axes
# "portable" suits any device and any exporter. "tf32" is for a GPU that may round to TF32.
Form = Literal["portable", "cpu", "accelerator", "tf32"]

# The engine sets this while it traces a step, as `with convolution_form("cpu"):`.
convolution_form = jax.make_user_context("portable")

LEAST_CHANNELS_FOR_PRODUCT = 128  # of the output


def convolve(
    x: Array, kernel: Array, stride: int, padding: Padding, precision: str | None = None
) -> Array:
    """Convolve images `[n, height, width, in]` with a square kernel `[size, size, in, out]`."""
    form: Form = convolution_form.value
    if form == "tf32":
        return _native(x, kernel, stride, padding, precision or "default")
    if form == "accelerator":
        return _native(x, kernel, stride, padding, precision)
    # On a map smaller than the kernel, XLA's convolution on a CPU is 30 times slower.
    if min(_output_sides(x, len(kernel), stride, padding)) < len(kernel):
        return _as_product(x, kernel, stride, padding, precision)
    if form == "cpu":
        return _for_training_on_cpu(x, kernel, stride, padding, precision)
    return _native(x, kernel, stride, padding, precision)


def _for_training_on_cpu(
    x: Array, kernel: Array, stride: int, padding: Padding, precision: str | None
) -> Array:
    """Convolve in the way whose gradient a CPU computes fastest."""
    # The gradient of a strided convolution multiplies three zeros for each number. And XLA
    # multiplies matrices faster than it convolves, which in a wide layer pays for the copying.
    is_wide = kernel.shape[-1] >= LEAST_CHANNELS_FOR_PRODUCT
    compute = _as_product if stride > 1 or is_wide else _native
    # The kernel's gradient needs both the input and the output's gradient transposed. Without the
    # barriers, XLA computes the layers around this one again inside those transposes.
    y = compute(lax.optimization_barrier(x), kernel, stride, padding, precision)
    return lax.optimization_barrier(y)


def _native(x: Array, kernel: Array, stride: int, padding: Padding, precision: str | None) -> Array:
    """Convolve with XLA's own operation."""
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(stride, stride),
        padding=(padding, padding),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=precision,
    )


def _as_product(
    x: Array, kernel: Array, stride: int, padding: Padding, precision: str | None
) -> Array:
    """Copy each window into a row, and multiply those rows by the kernel."""
    rows, columns = _output_sides(x, len(kernel), stride, padding)
    x = jnp.pad(x, ((0, 0), padding, padding, (0, 0)))
    shifted = [
        x[:, i : i + stride * rows : stride, j : j + stride * columns : stride]
        for i, j in itertools.product(range(len(kernel)), repeat=2)
    ]
    windows, matrix = jnp.concatenate(shifted, axis=-1), kernel.reshape(-1, kernel.shape[-1])
    return jnp.matmul(windows, matrix, precision=precision)


def _output_sides(x: Array, size: int, stride: int, padding: Padding) -> list[int]:
    """Return the height and width of a convolution's output."""
    return [(side + sum(padding) - size) // stride + 1 for side in x.shape[1:3]]
