"""The block of every transformer here (Vaswani et al., 2017), with DINOv2's module names."""

import math
from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from datjax.models.layers import Dense, cast, default_kernel_init, parameter, per_channel, widen
from datjax.models.shapes import TransformerShape

ALL_TOKENS, FIRST_TOKEN = slice(None), slice(1)
LORA = "lora_"  # begins the names of its parameters

small_init = nn.initializers.normal(0.02)


def layer_norm(eps: float, name: str) -> nn.Module:
    return nn.LayerNorm(epsilon=eps, use_fast_variance=False, name=name)


def gelu(x: Array) -> Array:
    """Compute x · Φ(x), rounded once. `nn.gelu` takes Φ from erfc, which is slower than erf."""
    wide = widen(x)
    return (wide * (0.5 + 0.5 * lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


def swiglu(x: Array) -> Array:
    """Gate the second half of the last axis by the SiLU of the first."""
    gate, value = jnp.split(x, 2, axis=-1)
    return nn.silu(gate) * value


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_new": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": nn.relu,
    "swiglu": swiglu,
}


class LoRADense(Dense):
    """Add x·A·B of low rank to a dense layer (Hu et al., 2022). B starts at 0."""

    rank: int = 0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = super().__call__(x)
        if not self.rank:
            return y
        a = parameter(self, f"{LORA}a", default_kernel_init, x.shape[-1], self.rank)
        b = parameter(self, f"{LORA}b", nn.initializers.zeros, self.rank, self.features)
        return y + x.astype(y.dtype) @ a.astype(y.dtype) @ b.astype(y.dtype)


Linear = partial(LoRADense, kernel_init=small_init, bias_init=nn.initializers.zeros)


class Attention(nn.Module):
    """Compute self-attention with several heads."""

    shape: TransformerShape
    lora_rank: int
    is_last: bool

    @nn.compact
    def __call__(self, x: Array, outputs: slice, bias: Array | None) -> Array:
        """Return what the tokens in `outputs` gather from all. `bias` is added to the scores."""
        width, heads, asking = self.shape.width, self.shape.heads, x[:, outputs]
        linear = partial(Linear, width, rank=self.lora_rank)
        query, key, value = (
            linear(use_bias=self.shape.qkv_bias, name=f"attention.{name}")(y).reshape(
                *y.shape[:2], heads, -1
            )
            for name, y in (("query", asking), ("key", x), ("value", x))
        )
        scores = widen(jnp.einsum("nqhd,nkhd->nhqk", query, key)) / math.sqrt(width // heads)
        scores = scores if bias is None else scores + bias
        mixed = jnp.einsum("nhqk,nkhd->nqhd", nn.softmax(scores).astype(x.dtype), value)
        return linear(name="output.dense")(mixed.reshape(asking.shape))


class Block(nn.Module):
    """Apply attention and then an MLP, both in `dtype`. The sum that they add to stays wide."""

    shape: TransformerShape
    dtype: DTypeLike
    lora_rank: int = 0
    is_last: bool = False

    @nn.compact
    def __call__(self, x: Array, outputs: slice = ALL_TOKENS, bias: Array | None = None) -> Array:
        shape, linear = self.shape, partial(Linear, rank=self.lora_rank)

        def attend(y: Array) -> Array:
            attention = Attention(shape, self.lora_rank, self.is_last, name="attention")
            return attention(y, outputs, bias)

        def mlp(y: Array) -> Array:
            y = linear(shape.hidden * (2 if shape.activation == "swiglu" else 1), name="mlp.fc1")(y)
            return linear(shape.width, name="mlp.fc2")(ACTIVATIONS[shape.activation](y))

        for number, branch, kept in ((1, attend, outputs), (2, mlp, ALL_TOKENS)):
            norm = layer_norm(shape.eps, f"norm{number}")
            y = widen(branch(cast(norm(x) if shape.norm_first else x, self.dtype)))
            if shape.layer_scale:
                name, ones = f"layer_scale{number}.lambda1", nn.initializers.ones
                y = y * per_channel(parameter(self, name, ones, shape.width), y)
            x = x[:, kept] + y if shape.norm_first else norm(x[:, kept] + y)
        return x
