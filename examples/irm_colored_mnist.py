"""ColoredMNIST with the recipe of "Invariant Risk Minimization" (Arjovsky et al., 2019).

That paper reports a test accuracy of 17.1% for ERM and 66.9% for IRM, with settings that it chose
on the test domain. MNIST is downloaded unless --data-dir holds its four idx files.
"""

import argparse
import itertools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from datjax.data.options import DataOptions
from datjax.data.sources import find_source
from datjax.errors import UserError
from datjax.objectives import irm_loss


class Recipe(NamedTuple):
    width: int
    lr: float
    l2: float
    early_weight: float  # of the penalty, before ANNEAL_STEP
    late_weight: float


ANNEAL_STEP = 190
RECIPES = {
    "ERM": Recipe(width=256, lr=1e-3, l2=1e-3, early_weight=0.0, late_weight=0.0),
    "IRM": Recipe(width=390, lr=4.9e-4, l2=1.1e-3, early_weight=1.0, late_weight=91257.0),
}


def load(data_dir, seed):
    """The two training domains as one batch [domain, example, ...], and the test domain."""
    data = find_source("cmnist-irm").load(DataOptions(data_dir=data_dir), seed)
    x = data.x.reshape(len(data.x), -1).astype(np.float32) / 255
    train, test = np.stack([data.rows(0), data.rows(1)]), data.rows(2)
    return (x[train], data.y[train]), (x[test], data.y[test])


def init(key, sizes):
    xavier, shapes = jax.nn.initializers.xavier_uniform(), list(itertools.pairwise(sizes))
    keys = jax.random.split(key, len(shapes))
    return [(xavier(k, shape), jnp.zeros(shape[1])) for k, shape in zip(keys, shapes, strict=True)]


def mlp(params, rows):
    *hidden, (weights, bias) = params
    for w, b in hidden:
        rows = jax.nn.relu(rows @ w + b)
    return rows @ weights + bias  # one logit, so the losses are logistic


def objective(params, x, y, l2, weight):
    loss = irm_loss(lambda rows: mlp(params, rows), x, y, weight)
    loss += l2 * sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(params))
    return loss / jnp.maximum(weight, 1)  # keeps the gradient's size when the weight jumps


def train(recipe, x, y, seed, steps):
    params = init(jax.random.key(seed), [x.shape[-1], recipe.width, recipe.width, 1])
    optimiser = optax.adam(recipe.lr)

    @jax.jit
    def step(params, opt_state, x, y, weight):
        grads = jax.grad(objective)(params, x, y, recipe.l2, weight)
        updates, opt_state = optimiser.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state

    opt_state, x, y = optimiser.init(params), jnp.asarray(x), jnp.asarray(y)
    for i in range(steps):
        weight = recipe.early_weight if i < ANNEAL_STEP else recipe.late_weight
        params, opt_state = step(params, opt_state, x, y, weight)
    return params


def accuracy(params, x, y):
    return 100 * float(((mlp(params, x)[..., 0] > 0) == y).mean())


def main(data_dir, seeds, steps):
    scores = {name: [] for name in RECIPES}
    for seed in seeds:
        seen, unseen = load(data_dir, seed)
        for name, recipe in RECIPES.items():
            params = train(recipe, *seen, seed, steps)
            fit, score = accuracy(params, *seen), accuracy(params, *unseen)
            scores[name].append(score)
            print(f"{name} seed {seed}: train {fit:.1f}%, test {score:.1f}%")
    for name, tests in scores.items():
        print(f"{name} mean of {len(seeds)}: test {np.mean(tests):.1f}%")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=501)
    try:
        main(**vars(parser.parse_args()))
    except UserError as error:
        parser.error(str(error))
