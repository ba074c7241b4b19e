"""A small network and seeded batches for the steps."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from datjax import steps

DOMAINS, EXAMPLES, FEATURES = 3, 8, 4
EPS, ALPHA, RATE = 0.3, 0.2, 0.1
KEY = jax.random.key(0)
_rng = np.random.default_rng(0)
PARAMS = {"hidden": _rng.normal(size=(FEATURES, 5)), "out": _rng.normal(size=(5, 3))}

BALL = {"eps": EPS, "alpha": ALPHA}
METHODS = {
    "erm": steps.erm,
    "irm": functools.partial(steps.irm, weight=2.0),
    "at": functools.partial(steps.at, **BALL, steps=2),
    "uat": functools.partial(steps.uat, **BALL),
    "dat": functools.partial(steps.dat, **BALL),
    "dat sequential": functools.partial(steps.dat, **BALL, order="sequential"),
    "dat simultaneous": functools.partial(steps.dat, **BALL, order="simultaneous"),
}

assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-7, atol=1e-9)


def apply(params, x):
    return jnp.tanh(x @ params["hidden"]) @ params["out"]


def make(name, network=apply, optimiser=None, **options):
    """By default with plain SGD, which unlike Adam shows a gradient of the wrong scale."""
    return METHODS[name](network, optimiser or optax.sgd(RATE), **options)


def start(name, method, params=PARAMS, key=KEY, **options):
    shapes = {"dat": (DOMAINS, FEATURES), "uat": (FEATURES,)}
    if name[:3] in shapes:
        options = {"delta_shape": shapes[name[:3]]} | options
    return method.init(key, params, **options)


def stacked(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(DOMAINS, EXAMPLES, FEATURES)) + rng.normal(size=(DOMAINS, 1, FEATURES))
    return {"x": x, "y": rng.integers(3, size=(DOMAINS, EXAMPLES))}


def flat(seed):
    """Domains of unequal sizes and weights, with padding. For odd seeds, domain 1 is absent."""
    rng, rows = np.random.default_rng(seed), DOMAINS * EXAMPLES
    batch = {name: part.reshape(rows, *part.shape[2:]) for name, part in stacked(seed).items()}
    domains = rng.choice(DOMAINS, rows, p=[0.7, 0, 0.3] if seed % 2 else [0.5, 0.3, 0.2])
    weights = rng.uniform(0.2, 2, rows) * (rng.uniform(size=rows) > 0.2)
    return batch | {"domains": domains, "weights": weights}
