"""BERT (Devlin et al., 2019) and the text encoders that share its layout."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from datjax.models.layers import parameter
from datjax.models.places import place
from datjax.models.shapes import Pooling, SentenceLayer, TextShape
from datjax.models.transformer import Block, Linear, gelu, layer_norm, small_init

MASKED = -1e9  # a score that softmax turns into 0
FARTHEST = 128  # tokens that lie further apart share MPNet's last bucket
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": nn.tanh,
    "ReLU": nn.relu,
    "GELU": gelu,
    "Sigmoid": nn.sigmoid,
    "SiLU": nn.silu,
}


def distance_buckets(length: int, buckets: int) -> np.ndarray:
    """Return MPNet's bucket for the distance of each pair of tokens, as `[query, key]`.

    Half the buckets are for each direction. Of those, half are exact and half logarithmic.
    """
    ahead = np.arange(length)[None] - np.arange(length)[:, None]
    distance, exact = np.abs(ahead), buckets // 4
    octaves = np.log2(np.maximum(distance, 1) / exact) / np.log2(FARTHEST / exact)
    far = np.minimum(exact + (octaves * exact).astype(int), 2 * exact - 1)
    return np.where(distance < exact, distance, far) + np.where(ahead > 0, 2 * exact, 0)


def pool(tokens: Array, real: Array, mode: Pooling) -> Array:
    """Pool the `real` ones of `[text, token, width]`, as sentence-transformers does."""
    if mode == "cls":
        return tokens[:, 0]
    if mode == "max":
        return jnp.where(real[..., None], tokens, MASKED).max(axis=1)
    weights = real.astype(tokens.dtype)[..., None]
    if mode == "weightedmean":
        weights = weights * weights.cumsum(axis=1)
    elif mode == "lasttoken":
        weights = weights * (weights.cumsum(axis=1) == weights.sum(axis=1, keepdims=True))
    total = jnp.maximum(weights.sum(axis=1), 1)
    divisor = jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
    return (tokens * weights).sum(axis=1) / divisor


def _through(layer: SentenceLayer, x: Array) -> Array:
    """Apply a layer that follows the pooling, inside the encoder that owns its weights."""
    match layer.kind:
        case "Dense":
            dense = Linear(layer.width, use_bias=layer.bias, name=f"{layer.folder}.linear")
            return ACTIVATIONS[layer.activation](dense(x))
        case "LayerNorm":
            return layer_norm(1e-5, f"{layer.folder}.norm")(x)
        case "Normalize":
            return x / jnp.sqrt(jnp.maximum((x * x).sum(axis=1, keepdims=True), 1e-24))
    return x[:, : layer.width]


class Embeddings(nn.Module):
    """Embed each token and its position, normalise their sum, and add the row's shift."""

    shape: TextShape

    @nn.compact
    def __call__(self, ids: Array, shift: Array) -> Array:
        shape = self.shape

        def table(name: str, rows: int) -> Array:
            return parameter(self, f"{name}_embeddings.weight", small_init, rows, shape.width)

        fixed = table("position", shape.positions)[shape.first_position :][: ids.shape[1]]
        if shape.segments:
            fixed = fixed + table("token_type", shape.segments)[:1]
        words = jnp.asarray(table("word", shape.vocabulary))[ids]
        tokens = words.astype(shift.dtype) + fixed[None].astype(shift.dtype)
        return layer_norm(shape.eps, "LayerNorm")(tokens) + shift[:, None]


class TextEncoder(nn.Module):
    """Encode a text as its pooled tokens, followed by any inputs of a table.

    A row holds a shift that is added to every token's embedding, the table's inputs, and token ids
    padded with −1. The shift is 0 in the data: it is where δ acts, since ids cannot be moved.
    """

    shape: TextShape
    dropout: float = 0.0
    lora_rank: int = 0
    dtype: DTypeLike | None = None
    feeds_classifier: bool = False  # directly, and not through a frozen model's standardisation
    # Where the texts of a run are known to end, so that it does not pay for their padding
    training_tokens: int | None = None
    evaluated_tokens: int | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        shape = self.shape
        shift, table, ids = jnp.split(x, [shape.width, shape.width + shape.beside], axis=1)
        ids = ids[:, : self.training_tokens if train else self.evaluated_tokens]
        real = ids >= 0
        tokens = Embeddings(shape, name="embeddings")(jnp.maximum(ids, 0).astype(jnp.int32), shift)
        bias = jnp.where(real, 0, MASKED).astype(x.dtype)[:, None, None]
        if shape.distances:
            name = "encoder.relative_attention_bias.weight"
            by_bucket = jnp.asarray(parameter(self, name, small_init, shape.distances, shape.heads))
            by_pair = by_bucket[distance_buckets(ids.shape[1], shape.distances)]
            bias = bias + by_pair.transpose(2, 0, 1)[None].astype(x.dtype)
        for index in range(shape.depth):
            block = Block(
                shape, self.dtype or x.dtype, self.lora_rank, name=f"encoder.layer.{index}"
            )
            tokens = block(tokens, bias=bias)
            if index < shape.depth - 1:
                tokens = place(f"block{index + 1}", tokens)
        modes = (shape.pooling,) if isinstance(shape.pooling, str) else shape.pooling
        pooled = jnp.hstack([pool(tokens, real, mode) for mode in modes])
        for layer in shape.layers:
            pooled = _through(layer, pooled)
        if self.feeds_classifier and any(layer.kind == "Normalize" for layer in shape.layers):
            # At a rate that suits the encoder, features of length 1 would never give large logits.
            pooled = pooled * pooled.shape[1] ** 0.5
        return jnp.hstack([nn.Dropout(self.dropout, deterministic=not train)(pooled), table])
