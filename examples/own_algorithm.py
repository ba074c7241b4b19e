"""An algorithm and a model for `--algorithm FILE.py:Spread` and `--model FILE.py:Gated`."""

import jax.numpy as jnp
from flax import linen as nn

from datjax.algorithms import HParams, LogUniform, from_penalty, hparam
from datjax.objectives import risks


class SpreadParams(HParams):
    weight: float = hparam(1.0, LogUniform(-1, 2))


def spread(hp, output, y):
    """How far the worst domain's risk is from the best one's."""
    return jnp.ptp(risks(output.logits, y))


Spread = from_penalty(SpreadParams, spread)


class Gated(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.glu(nn.Dense(128)(x.reshape(x.shape[0], -1)))
