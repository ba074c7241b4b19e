"""Inputs and variables for testing networks, made without compiling an initialiser."""

import math

import jax
import numpy as np
from flax.traverse_util import path_aware_map


def waves(height, width, channels, a, b):
    """The input of tests/reference/networks.json, as a batch of one."""
    h, w, c = np.ogrid[:height, :width, :channels]
    return (np.sin(a * h * (c + 1)) * np.cos(b * w))[None]


def shapes(network, x):
    return jax.eval_shape(lambda: network.init(jax.random.key(0), x, train=False))


def random_variables(network, x):
    """Far from their start, at which a misplaced mean, scale or bias would not show."""
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        if path[-1] == "kernel":
            return rng.normal(size=leaf.shape) / math.sqrt(math.prod(leaf.shape[:-1]))
        if path[-1] == "var":
            return rng.uniform(0.5, 2, leaf.shape)
        if path[-1] == "scale":  # a negative scale must act before the max pool
            return rng.uniform(0.5, 1.5, leaf.shape) * rng.choice([-1, 1], leaf.shape)
        return rng.normal(size=leaf.shape) / 4

    return path_aware_map(draw, shapes(network, x))
