"""DINOv2-small (Oquab et al., 2023), a vision transformer, with transformers' module names."""

import math
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from datjax.errors import UserError
from datjax.models.layers import Dense, cast, parameter, per_channel, widen
from datjax.models.places import place

WIDTH = 384
HEADS = 6
BLOCKS = 12
PATCH = 14
TABLE_SIDE = 37  # the stored positions are those of a 518×518 image
ALL_TOKENS, CLASS_TOKEN = slice(None), slice(1)

small_init = nn.initializers.normal(0.02)
Linear = partial(Dense, kernel_init=small_init, bias_init=nn.initializers.zeros)
LayerNorm = partial(nn.LayerNorm, epsilon=1e-6, use_fast_variance=False)


def bicubic_weights(old: int, new: int) -> np.ndarray:
    """The `[new, old]` matrix of PyTorch's bicubic resizing along one axis.

    `jax.image.resize` has another kernel (a = −0.5), and does not repeat the border.
    """
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    cubic = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", cubic, np.eye(old)[taps.clip(0, old - 1)])


def resize_positions(table: Array, rows: int, columns: int) -> Array:
    """The square table `[positions, width]`, resized to `[rows · columns, width]`."""
    down, across = (cast(bicubic_weights(TABLE_SIDE, n), table.dtype) for n in (rows, columns))
    grid = table.reshape(TABLE_SIDE, TABLE_SIDE, WIDTH)
    resized = jnp.einsum("ri,cj,ijw->rcw", down, across, grid, precision="highest")
    return resized.reshape(rows * columns, WIDTH)


def gelu(x: Array) -> Array:
    """x · Φ(x), rounded once. `nn.gelu` takes Φ from erfc, which is slower than erf."""
    wide = widen(x)
    return (wide * (0.5 + 0.5 * lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


class PatchProjection(nn.Module):
    """A convolution whose stride is its size, as one product. Left-over pixels are dropped."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        n, height, width, channels = x.shape
        rows, columns = height // PATCH, width // PATCH
        if not (rows and columns):
            raise UserError(
                f"DINOv2 needs images of at least {PATCH}×{PATCH} pixels, and these are "
                f"{height}×{width}. Use larger images or another model."
            )
        kernel = parameter(self, "kernel", small_init, PATCH, PATCH, channels, WIDTH)
        bias = parameter(self, "bias", nn.initializers.zeros, WIDTH)
        patches = x[:, : rows * PATCH, : columns * PATCH].reshape(
            n, rows, PATCH, columns, PATCH, -1
        )
        y = jnp.einsum("nricjk,ijkw->nrcw", patches, kernel.astype(x.dtype))
        return y + per_channel(bias, y)


class Embeddings(nn.Module):
    """The class token and then one token per patch, each with its position added."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        patches = widen(PatchProjection(name="patch_embeddings.projection")(x))
        n, rows, columns, _ = patches.shape
        token = parameter(self, "cls_token", small_init, 1, 1, WIDTH)
        table = parameter(self, "position_embeddings", small_init, 1, 1 + TABLE_SIDE**2, WIDTH)
        token, table = token.astype(patches.dtype), table.astype(patches.dtype)
        positions = resize_positions(table[0, 1:], rows, columns)
        first = jnp.broadcast_to(token + table[:, :1], (n, 1, WIDTH))
        return jnp.concatenate([first, patches.reshape(n, -1, WIDTH) + positions[None]], axis=1)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x: Array, outputs: slice) -> Array:
        """What the tokens in `outputs` gather from all tokens."""
        asking = x[:, outputs]
        query, key, value = (
            Linear(WIDTH, name=f"attention.{name}")(y).reshape(*y.shape[:2], HEADS, -1)
            for name, y in (("query", asking), ("key", x), ("value", x))
        )
        scores = widen(jnp.einsum("nqhd,nkhd->nhqk", query, key)) / math.sqrt(WIDTH // HEADS)
        mixed = jnp.einsum("nhqk,nkhd->nqhd", nn.softmax(scores).astype(x.dtype), value)
        return Linear(WIDTH, name="output.dense")(mixed.reshape(asking.shape))


class Block(nn.Module):
    """Attention, then an MLP. Both compute in `dtype`; the sum that they add to stays wide."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, outputs: slice) -> Array:
        y = Attention(name="attention")(cast(LayerNorm(name="norm1")(x), self.dtype), outputs)
        x = x[:, outputs] + self.layer_scale(widen(y), "layer_scale1")
        y = Linear(4 * WIDTH, self.dtype, name="mlp.fc1")(LayerNorm(name="norm2")(x))
        y = Linear(WIDTH, name="mlp.fc2")(gelu(y))
        return x + self.layer_scale(widen(y), "layer_scale2")

    def layer_scale(self, y: Array, name: str) -> Array:
        return y * per_channel(parameter(self, f"{name}.lambda1", nn.initializers.ones, WIDTH), y)


class DinoV2(nn.Module):
    """384 features: the class token after the final norm."""

    dropout: float = 0.0
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool, last_outputs: slice = CLASS_TOKEN) -> Array:
        """The last block computes only `last_outputs`: the features need none of its patches."""
        x = cast(x, self.dtype)
        tokens = Embeddings(name="embeddings")(x)
        for index in range(BLOCKS):
            outputs = last_outputs if index == BLOCKS - 1 else ALL_TOKENS
            tokens = Block(x.dtype, name=f"encoder.layer.{index}")(tokens, outputs)
            tokens = place(f"block{index + 1}", tokens) if index < BLOCKS - 1 else tokens
        features = LayerNorm(name="layernorm")(tokens)[:, 0]
        return nn.Dropout(self.dropout, deterministic=not train)(features)
