"""Boosted trees as a member of an ensemble: fitted once by scikit-learn, and stored as arrays."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from datjax.models.ensemble import members_of
from datjax.models.layers import UNROUNDED

DEPTH = 5
NEVER = 1e30  # the threshold of a node that sends every row to its left


class Forest(nn.Module):
    """A linear function plus a sum of trees, whose features are the model's outputs themselves.

    Every tree is complete, so that predicting needs no branch. A level's nodes are stored as the
    left children of the level above and then the right ones, and the trees vary fastest. No step
    changes these parameters, and no gradient passes through the trees.
    """

    trees: int
    outputs: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        nodes, zeros = (2**DEPTH - 1) * self.trees, nn.initializers.zeros
        # The columns' numbers are floats, like all the weights that are averaged.
        columns = jnp.floor(self.param("columns", zeros, (nodes,)) + 0.5).astype(jnp.int32)
        thresholds = self.param("thresholds", zeros, (nodes, 1))
        values = self.param("leaves", zeros, (2**DEPTH * self.trees, 1))
        served = self.param("served", zeros, (self.trees, self.outputs))  # by each tree
        slopes = self.param("slopes", zeros, (x.shape[1], self.outputs))
        intercept = self.param("intercept", zeros, (1, self.outputs))

        by_column = jax.lax.stop_gradient(x).T
        for level in reversed(range(DEPTH)):  # each node takes the value of the child it chooses
            count = 2**level * self.trees
            own = slice(count - self.trees, 2 * count - self.trees)
            goes_right = jnp.take(by_column, columns[own], axis=0, mode="clip") > thresholds[own]
            values = jnp.where(goes_right, values[count:], values[:count])
        of_trees = jnp.matmul(values.T, served, precision=UNROUNDED)
        return of_trees + jnp.matmul(x, slopes, precision=UNROUNDED) + intercept


def forests_of(featurizer: nn.Module) -> dict[int, Forest]:
    """Return the members of an ensemble that are forests, by their numbers."""
    members = enumerate(members_of(featurizer))
    return {number: member for number, member in members if isinstance(member, Forest)}


def complete_tree(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the columns, thresholds and leaves of a tree of scikit-learn's, in `Forest`'s order.

    A leaf above the last level is repeated below a node that chooses nothing.
    """
    columns, thresholds, level = [], [], np.zeros(1, int)
    for _ in range(DEPTH):
        own = nodes[level]
        is_leaf = own["is_leaf"].astype(bool)
        columns.append(np.where(is_leaf, 0, own["feature_idx"]))
        thresholds.append(np.where(is_leaf, NEVER, own["num_threshold"]))
        level = np.concatenate([np.where(is_leaf, level, own[side]) for side in ("left", "right")])
    return np.concatenate(columns), np.concatenate(thresholds), nodes["value"][level]
