"""Pytrees as named host arrays, the form in which they are averaged and stored."""

from typing import Any

import jax
import numpy as np

from datjax.algorithms.optimiser import parameter_name

Arrays = dict[str, np.ndarray]  # by their paths in a tree, such as `params/classifier/bias`


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def by_name(tree: Any) -> dict[str, Any]:
    """Return a tree's leaves by their paths, without copying them."""
    return {parameter_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def to_arrays(tree: Any) -> Arrays:
    """Copy a tree's leaves to the host, where they outlive the donation of `tree`."""
    plain = jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)
    leaves = by_name(jax.device_get(plain))
    return {name: np.array(leaf, order="C") for name, leaf in leaves.items()}


def from_arrays(arrays: Arrays, like: Any) -> Any:
    """Build a tree with the structure and shapes of `like`, or raise ValueError."""

    def stored(path: Any, leaf: Any) -> Any:
        if _is_key(leaf):
            return jax.random.wrap_key_data(stored(path, jax.eval_shape(jax.random.key_data, leaf)))
        array = arrays.get(name := parameter_name(path))
        if array is None or np.shape(array) != leaf.shape:
            raise ValueError(f"it has no {name} of shape {leaf.shape}")
        return np.asarray(array, leaf.dtype)

    return jax.tree.map_with_path(stored, like)


def branch(arrays: Arrays, prefix: str) -> Arrays:
    """Return the arrays below `prefix`, named by the rest of their paths."""
    start = f"{prefix}/"
    return {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}


def nested(arrays: Arrays) -> dict[str, Any]:
    """Arrange arrays in nested dictionaries, from which `by_name` gives them back."""
    tree: dict[str, Any] = {}
    for name in sorted(arrays):
        node, parts = tree, name.split("/")
        # A user's key may hold a slash, so that `a` and `a/b` are both arrays. Then both stay keys.
        while len(parts) > 1 and isinstance(node.setdefault(parts[0], {}), dict):
            node = node[parts.pop(0)]
        node["/".join(parts)] = arrays[name]
    return tree
