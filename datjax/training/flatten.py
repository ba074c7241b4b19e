"""Pytrees as named host arrays, the form in which they are averaged and stored."""

from typing import Any

import jax
import numpy as np

from datjax.algorithms.optimiser import parameter_name

Arrays = dict[str, np.ndarray]


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def to_arrays(tree: Any) -> Arrays:
    """Copies, which outlive the donation of `tree`."""
    plain = jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)
    named = jax.tree.leaves_with_path(jax.device_get(plain))
    return {parameter_name(path): np.array(leaf, order="C") for path, leaf in named}


def from_arrays(arrays: Arrays, like: Any) -> Any:
    """A tree of the structure and shapes of `like`. Raises ValueError if `arrays` do not fit."""

    def stored(path: Any, leaf: Any) -> Any:
        if _is_key(leaf):
            return jax.random.wrap_key_data(stored(path, jax.eval_shape(jax.random.key_data, leaf)))
        found = arrays.get(name := parameter_name(path))
        if found is None or np.shape(found) != leaf.shape:
            raise ValueError(f"it has no {name} of shape {leaf.shape}")
        return np.asarray(found, leaf.dtype)

    return jax.tree.map_with_path(stored, like)
