"""BERT (Devlin et al., 2019) and the text encoders that share its layout."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from datjax.models.layers import parameter
from datjax.models.places import place
from datjax.models.shapes import TextShape
from datjax.models.transformer import Block, layer_norm, small_init

MASKED = -1e9  # a score that softmax turns into 0
FARTHEST = 128  # tokens that lie further apart share MPNet's last bucket


def distance_buckets(length: int, buckets: int) -> np.ndarray:
    """Return MPNet's bucket for the distance of each pair of tokens, as `[query, key]`.

    Half the buckets are for each direction. Of those, half are exact and half logarithmic.
    """
    ahead = np.arange(length)[None] - np.arange(length)[:, None]
    distance, exact = np.abs(ahead), buckets // 4
    octaves = np.log2(np.maximum(distance, 1) / exact) / np.log2(FARTHEST / exact)
    far = np.minimum(exact + (octaves * exact).astype(int), 2 * exact - 1)
    return np.where(distance < exact, distance, far) + np.where(ahead > 0, 2 * exact, 0)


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
        weights = real.astype(tokens.dtype)[..., None]
        mean = (tokens * weights).sum(axis=1) / jnp.maximum(weights.sum(axis=1), 1)
        pooled = tokens[:, 0] if shape.pooling == "cls" else mean
        return jnp.hstack([nn.Dropout(self.dropout, deterministic=not train)(pooled), table])
