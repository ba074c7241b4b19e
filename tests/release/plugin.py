"""An algorithm and a network, as the first release's manual taught them. Never edit this folder."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from datjax.algorithms import (
    Algorithm,
    HParams,
    LogUniform,
    descend,
    forward,
    from_penalty,
    hparam,
)
from datjax.models.layers import Conv, GlobalPool
from datjax.objectives import risks


class SpreadParams(HParams):
    weight: float = hparam(1.0, LogUniform(-1, 2))


def spread(hp, output, y):
    return jnp.ptp(risks(output.logits, y))


def draw(task, hp, key):
    return jax.random.dirichlet(key, jnp.ones(task.num_domains))


def step(task, hp, state, batch, shares):
    def loss(params):
        output = forward(task, params, state.stats, batch)
        return shares @ risks(output.logits, batch.y), (output.stats, {})

    return descend(hp, state, loss)


Spread = from_penalty(SpreadParams, spread)
Shares = Algorithm(HParams, step, draw=draw)


class Pooled(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return GlobalPool()(nn.relu(Conv(4, 3)(x)))
