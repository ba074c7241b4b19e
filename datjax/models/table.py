"""The networks of the model for tables."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from datjax.models.mlp import MLP

# Inputs times outputs. Wider tables are mostly many alike measurements, on which trees are slow and
# weak, and on which a network gains from training as if each sensor were a little off.
MOST_FOR_TREES = 512
SENSOR_NOISE = 0.3
MOST_WAVES, ALL_WAVES = 8, 256  # of one number, and of all numbers together
FREQUENCY = 0.5  # the deviation of the first frequencies, in periods for each standard deviation
AMPLITUDE = 0.3  # small, so that a network leans on the waves only where the data ask for it


class TableNetwork(nn.Module):
    """An MLP that reads each number with its tails drawn in, and as waves of learnt frequencies.

    The waves let it learn sharp effects, such as a rush hour's (Gorishniy et al., 2022). The inputs
    also pass straight to the features, so that a linear trend holds to the end of a long tail.
    """

    width: int
    depth: int
    dropout: float
    numeric: int | None = None  # how many of the inputs are numbers, which come first, if not all
    noise: float = 0.0  # in training, the deviation of an offset on each number
    linear_tails: bool = False  # whether the straight path takes the numbers as they are
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = x.reshape(x.shape[0], math.prod(x.shape[1:]))
        count = x.shape[1] if self.numeric is None else self.numeric
        numbers, others = x[:, :count], x[:, count:]
        drawn_in = 3 * jnp.sign(numbers) * jnp.log1p(jnp.abs(numbers) / 3)
        drawn_in = jnp.where(numbers == 0, numbers, drawn_in)  # so that its slope at 0 is 1
        if train and self.noise:
            spread = self.noise * math.sqrt(3)
            shape = (2, *numbers.shape)
            offset, gain = jax.random.uniform(self.make_rng("dropout"), shape, x.dtype, -1, 1)
            drawn_in = drawn_in * (1 + spread / 3 * gain) + spread * offset
        parts = [drawn_in, others]
        if not self.noise and (waves := min(MOST_WAVES, ALL_WAVES // max(count, 1))) > 1:
            parts.append(self._waves(jnp.tile(drawn_in, (1, waves))))
        hidden = MLP(self.width, self.depth, dropout=self.dropout, dtype=self.dtype, name="mlp")
        straight = numbers if self.linear_tails else drawn_in
        return jnp.hstack([hidden(jnp.hstack(parts), train), straight, others])

    def _waves(self, x: Array) -> Array:
        """Return a triangle wave of each entry, which on a CPU is far cheaper than a sine."""
        shape = (1, x.shape[1])
        frequencies = self.param("frequencies", nn.initializers.normal(FREQUENCY), shape)
        turns = x * frequencies + self.param("phases", nn.initializers.uniform(1.0), shape)
        return AMPLITUDE * (4 * jnp.abs(turns - jnp.floor(turns) - 0.5) - 1)
