"""Adding a number to each class's logit, in the weights themselves.

So it needs no place in a model's file, and every way of using or exporting the model has it.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from datjax.algorithms.base import PyTree


def with_class_bias(params: PyTree, bias: np.ndarray) -> PyTree:
    """Return `params` with `bias` added to that of each classifier, as an ensemble has several."""

    def shifted(path: tuple[Any, ...], leaf: Array) -> Array:
        if not _is_class_bias(path):
            return leaf
        moved = np.asarray(leaf.addressable_data(0)) + bias.astype(leaf.dtype)
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda part: moved[part])

    return jax.tree.map_with_path(shifted, params)


def has_classifier(params: PyTree) -> bool:
    """Return whether `with_class_bias` would change anything."""
    return any(_is_class_bias(path) for path, _ in jax.tree.leaves_with_path(params))


def _is_class_bias(path: tuple[Any, ...]) -> bool:
    """Return whether this is an algorithm's own classifier, and no layer of the featurizer."""
    names = [getattr(entry, "key", None) for entry in path]
    return names[-2:] == ["classifier", "bias"] and "featurizer" not in names
