"""The ResNet's first convolution and its max pool, rearranged for speed with the same results.

Both work on the network's largest arrays, and accelerators run their textbook forms badly.
"""

import itertools

import jax
import jax.numpy as jnp
from jax import Array, lax

from datjax.models.convolution import convolve
from datjax.models.layers import UNROUNDED, Conv

# Along one axis, pixel 2k is the middle of pooling window k. Pixel 2k + 1 ends that window and
# starts the next. By the pixel's parity: pairs of (window − k, place in the window).
WINDOWS = (((0, 1),), ((0, 2), (1, 0)))


class StemConv(Conv):
    """Compute the 7×7 convolution of stride 2 as a 4×4 one over blocks of 2×2 pixels."""

    size: int = 7
    stride: int = 2
    precision: str | None = UNROUNDED

    def convolve(self, x: Array, kernel: Array) -> Array:
        # A leading row and column of zeros make the kernel 8×8 and line it up with the blocks.
        kernel = jnp.pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0)))
        kernel = jax.vmap(_blocks_to_channels, in_axes=-1, out_axes=-1)(kernel)
        blocks = jax.vmap(_blocks_to_channels)(x)
        return convolve(blocks, kernel, stride=1, padding=(2, 1), precision=self.precision)


def _blocks_to_channels(image: Array) -> Array:
    """Turn `[h, w, c]` into `[h / 2, w / 2, 4 c]`, with each side rounded up with zeros."""
    height, width, channels = image.shape
    image = jnp.pad(image, ((0, height % 2), (0, width % 2), (0, 0)))
    rows, columns = (height + 1) // 2, (width + 1) // 2
    return image.reshape(rows, 2, columns, 2, channels).swapaxes(1, 2).reshape(rows, columns, -1)


def max_pool(x: Array) -> Array:
    """Take the maximum of 3×3 windows, with stride 2 and padding 1.

    The gradient goes to the first of a window's largest entries, as in PyTorch. It is gathered
    from a stored int8 index, where XLA's own would search the input again and scatter.
    """
    _, height, width, _ = x.shape
    padding = ((0, 0), (0, height % 2), (0, width % 2), (0, 0))
    return _pool_even_sides(jnp.pad(x, padding, constant_values=-jnp.inf))


@jax.custom_vjp
def _pool_even_sides(x: Array) -> Array:
    return _maxima_and_winners(x)[0]


def _maxima_and_winners(x: Array) -> tuple[Array, Array]:
    """Return each window's maximum, and its place 3 · row + column in the window."""
    n, height, width, channels = x.shape
    x = jnp.pad(x, ((0, 0), (1, 0), (1, 0), (0, 0)), constant_values=-jnp.inf)
    best, *others = (
        lax.slice(x, (0, i, j, 0), (n, i + height - 1, j + width - 1, channels), (1, 2, 2, 1))
        for i, j in itertools.product(range(3), repeat=2)
    )
    winners = jnp.zeros(best.shape, jnp.int8)
    for place, entry in enumerate(others, start=1):
        winners = jnp.where(entry > best, place, winners)
        best = jnp.maximum(best, entry)
    return best, winners


def _gather_gradient(winners: Array, gradient: Array) -> tuple[Array]:
    """Each input pixel collects from those of its windows, at most four, that it won."""
    n, rows, columns, channels = gradient.shape
    padding = ((0, 0), (0, 1), (0, 1), (0, 0))
    winners, gradient = jnp.pad(winners, padding), jnp.pad(gradient, padding)

    def collect(row_parity: int, column_parity: int) -> Array:
        total = jnp.zeros((), gradient.dtype)
        for (down, i), (right, j) in itertools.product(WINDOWS[row_parity], WINDOWS[column_parity]):
            window = jnp.s_[:, down : down + rows, right : right + columns]
            total += jnp.where(winners[window] == 3 * i + j, gradient[window], 0)
        return total

    blocks = jnp.stack([jnp.stack([collect(a, b) for b in (0, 1)], axis=3) for a in (0, 1)], axis=2)
    return (blocks.reshape(n, 2 * rows, 2 * columns, channels),)


_pool_even_sides.defvjp(_maxima_and_winners, _gather_gradient)
