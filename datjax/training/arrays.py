"""Pytrees as named host arrays, the form in which they are averaged and stored."""

from typing import Any

import jax
import numpy as np

__all__: list[str] = []

Arrays = dict[str, np.ndarray]


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def to_arrays(tree: Any) -> Arrays:
    """Copies, which outlive the donation of `tree`."""
    named = jax.tree.leaves_with_path(jax.device_get(tree))
    return {_name(path): np.array(leaf, order="C") for path, leaf in named}


def from_arrays(arrays: Arrays, like: Any) -> Any:
    """A tree of the structure and shapes of `like`. Raises ValueError if `arrays` do not fit."""

    def stored(path: Any, leaf: Any) -> np.ndarray:
        found = arrays.get(_name(path))
        if found is None or np.shape(found) != leaf.shape:
            raise ValueError(f"it has no {_name(path)} of shape {leaf.shape}")
        return np.asarray(found, leaf.dtype)

    return jax.tree.map_with_path(stored, like)
