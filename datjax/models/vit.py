"""The vision transformer (Dosovitskiy et al., 2021), which DINOv2 and CLIP's tower are too."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from datjax.errors import UserError
from datjax.models.layers import UNROUNDED, cast, parameter, per_channel, widen
from datjax.models.places import place
from datjax.models.shapes import ViTShape
from datjax.models.transformer import ALL_TOKENS, FIRST_TOKEN, Block, Linear, layer_norm, small_init

DINOV2_SMALL = ViTShape(
    width=384, depth=12, heads=6, hidden=1536, eps=1e-6, layer_scale=True, patch=14, side=518
)


def bicubic_weights(old: int, new: int) -> np.ndarray:
    """Return the `[new, old]` matrix of PyTorch's bicubic resizing along one axis.

    `jax.image.resize` has another kernel (a = −0.5), and does not repeat the border.
    """
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    cubic = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", cubic, np.eye(old)[taps.clip(0, old - 1)])


def resize_positions(table: Array, rows: int, columns: int) -> Array:
    """Resize the square table `[positions, width]` to `[rows · columns, width]`."""
    side = math.isqrt(len(table))
    down, across = (cast(bicubic_weights(side, n), table.dtype) for n in (rows, columns))
    grid = table.reshape(side, side, -1)
    resized = jnp.einsum("ri,cj,ijw->rcw", down, across, grid, precision="highest")
    return resized.reshape(rows * columns, -1)


class PatchProjection(nn.Module):
    """Convolve with a stride of the kernel's size, as one product. Spare pixels are dropped."""

    width: int
    size: int
    use_bias: bool = True
    precision: str | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        (n, height, width, channels), size = x.shape, self.size
        rows, columns = height // size, width // size
        if not (rows and columns):
            raise UserError(
                f"it needs maps of at least {size}×{size} pixels for a patch, and has "
                f"{height}×{width}. Use larger images or another model."
            )
        kernel = parameter(self, "kernel", small_init, size, size, channels, self.width)
        patches = x[:, : rows * size, : columns * size].reshape(n, rows, size, columns, size, -1)
        y = jnp.einsum(
            "nricjk,ijkw->nrcw", patches, kernel.astype(x.dtype), precision=self.precision
        )
        if not self.use_bias:
            return y
        return y + per_channel(parameter(self, "bias", nn.initializers.zeros, self.width), y)


class Embeddings(nn.Module):
    """Make the class token and then one token per patch, each with its position added."""

    shape: ViTShape

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape, width, name = self.shape, self.shape.width, "patch_embeddings.projection"
        projection = PatchProjection(width, shape.patch, not shape.early_norm, UNROUNDED, name=name)
        patches = widen(projection(x))
        n, rows, columns, _ = patches.shape
        token = parameter(self, "cls_token", small_init, 1, 1, width)
        stored = 1 + (shape.side // shape.patch) ** 2
        table = parameter(self, "position_embeddings", small_init, 1, stored, width)
        token, table = token.astype(patches.dtype), table.astype(patches.dtype)
        positions = resize_positions(table[0, 1:], rows, columns)
        first = jnp.broadcast_to(token + table[:, :1], (n, 1, width))
        return jnp.concatenate([first, patches.reshape(n, -1, width) + positions[None]], axis=1)


class ViT(nn.Module):
    """The features are the class token after the final norm, and after CLIP's projection."""

    shape: ViTShape = DINOV2_SMALL
    dropout: float = 0.0
    lora_rank: int = 0
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool, last_outputs: slice = FIRST_TOKEN) -> Array:
        """The last block computes only `last_outputs`: the features need none of its patches."""
        shape, dtype = self.shape, self.dtype or x.dtype
        tokens = Embeddings(shape, name="embeddings")(x)
        if shape.early_norm:
            tokens = layer_norm(shape.eps, "early_norm")(tokens)
        for index in range(shape.depth):
            last = index == shape.depth - 1
            block = Block(shape, dtype, self.lora_rank, last, name=f"encoder.layer.{index}")
            tokens = block(tokens, last_outputs if last else ALL_TOKENS)
            if not last:
                tokens = place(f"block{index + 1}", tokens)
        features = layer_norm(shape.eps, "layernorm")(tokens)[:, 0]
        if shape.projection:
            features = Linear(shape.projection, use_bias=False, name="visual_projection")(features)
        return nn.Dropout(self.dropout, deterministic=not train)(features)
