"""Operations that mix the examples of a batch, on a mesh with explicit axes.

On such a mesh, which `jax.make_mesh` gives, JAX refuses an operation whose result it cannot tell
how to split. On any other mesh and on one device, these functions change nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec


def is_split(array: Any) -> bool:
    """Tell whether an explicit axis of a mesh splits `array`."""
    return any(name is not None for name in jax.typeof(array).sharding.spec)


def is_split_along_first_axis(array: Any) -> bool:
    return any(name is not None for name in jax.typeof(array).sharding.spec[:1])


def broadcast_like(value: Any, like: Array) -> Array:
    """Return `value` with the shape and dtype of `like`, and split as that is."""
    sharding = jax.typeof(like).sharding if is_split(like) else None
    return jnp.broadcast_to(jnp.asarray(value, like.dtype), like.shape, out_sharding=sharding)


def gathered(tree: Any) -> Any:
    """Return `tree` with each array whole on every device."""

    def whole(leaf: Array) -> Array:
        if not is_split(leaf):
            return leaf
        return jax.sharding.reshard(
            leaf, NamedSharding(jax.typeof(leaf).sharding.mesh, PartitionSpec())
        )

    return jax.tree.map(whole, tree)


def summed_over_devices(function: Callable[..., Array], *arrays: Array) -> Array:
    """Return `function(*arrays)`, which sums over the examples, whole on every device."""
    split = [array for array in arrays if is_split(array)]
    return (
        _with_auto_axes(function, split[0], PartitionSpec())(*arrays)
        if split
        else function(*arrays)
    )


def split_like(
    rows: Array, function: Callable[..., Any], *trees: Any, has_aux: bool = False
) -> Any:
    """Return `function(*trees)`, with its first axis split as that of `rows` is.

    With `has_aux`, the function has a second result, which is whole on every device.
    """
    if not is_split(rows):
        return function(*trees)
    by_row = PartitionSpec(jax.typeof(rows).sharding.spec[0])
    return _with_auto_axes(function, rows, (by_row, PartitionSpec()) if has_aux else by_row)(*trees)


def _with_auto_axes(function: Callable[..., Any], like: Array, specs: Any) -> Callable[..., Any]:
    """Leave it to the compiler how `function` runs on the mesh of `like`, up to its results."""
    mesh = jax.typeof(like).sharding.mesh

    def call(*trees: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):  # a caller need not have set the mesh
            automatic = jax.sharding.auto_axes(
                function, axes=mesh.explicit_axes, out_sharding=specs
            )
            return automatic(*trees)

    return call
