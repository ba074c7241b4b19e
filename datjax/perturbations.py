"""Start, ascent and projection of perturbations.

A perturbation δ is an array, or a pytree of arrays whose leaves share one ball. Its first
`batch_dims` axes number separate perturbations, each with its own ball: 1 for DAT's
`[domain, ...]`, 0 for UAT's single δ, 2 for AT's `[domain, example, ...]`.
"""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, TypeVar, get_args

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from datjax.core.batches import clipped, leading

__all__ = ["ascend", "ascent_step", "init_deltas", "project"]

Norm = Literal["l2", "linf"]
Deltas = TypeVar("Deltas")
Shapes = Any  # a shape, or a pytree of them
Bounds = tuple[Any, Any]


def init_deltas(
    key: Array, shape: Shapes, eps: ArrayLike, norm: Norm = "l2", *, batch_dims: int = 1
) -> Any:
    """Perturbations drawn uniformly from the ball of radius `eps`.

    For DAT, `shape` is `(domains, *input_shape)`, or `(domains, channels)` for one value a channel.
    A pytree of shapes gives that pytree of arrays, which share one ball.

    >>> deltas = init_deltas(jax.random.key(0), (3, 28, 28, 2), eps=0.5)
    >>> bool((jnp.linalg.norm(deltas.reshape(3, -1), axis=1) <= 0.5).all())
    True
    """
    check_norm(norm)
    if not is_shape(shape):
        shapes, structure = jax.tree.flatten(shape, is_shape)
        if len(batches := {tuple(one[:batch_dims]) for one in shapes}) != 1:
            raise ValueError(f"The shapes {shapes} must share their first {batch_dims} axes.")
        ends = list(itertools.accumulate(math.prod(one[batch_dims:]) for one in shapes))
        joined = init_deltas(key, (*batches.pop(), ends[-1]), eps, norm, batch_dims=batch_dims)
        return jax.tree.unflatten(
            structure, map(jnp.reshape, jnp.split(joined, ends[:-1], -1), shapes)
        )
    if norm == "linf":
        return jax.random.uniform(key, shape, minval=-1.0, maxval=1.0) * eps
    direction_key, radius_key = jax.random.split(key)
    direction = unit(jax.random.normal(direction_key, shape), batch_dims)
    volume = jax.random.uniform(radius_key, shape[:batch_dims])
    return _per_entry(volume ** (1 / math.prod(shape[batch_dims:])), direction) * eps * direction


def project(deltas: Deltas, eps: ArrayLike, norm: Norm = "l2", *, batch_dims: int = 1) -> Deltas:
    """The nearest point in each ball: δ·min(1, ε/‖δ‖₂), or for `linf` δ clamped to ±ε.

    >>> project(jnp.array([[0.0, 4.0], [0.5, 0.0]]), eps=1.0).tolist()
    [[0.0, 1.0], [0.5, 0.0]]
    """
    check_norm(norm)
    if norm == "linf":
        return jax.tree.map(lambda leaf: jnp.clip(leaf, jnp.negative(eps), eps), deltas)
    length = l2_norm(deltas, batch_dims)
    # What rounding has left just outside stays, so that the δ of an absent domain does.
    outside = length > eps * (1 + 4 * float(min(jnp.finfo(length.dtype).eps, jnp.finfo("f4").eps)))
    shrink = jnp.where(outside, eps / jnp.where(outside, length, 1), 1)
    return jax.tree.map(lambda leaf: leaf * _per_entry(shrink, leaf), deltas)


def ascent_step(
    deltas: Deltas,
    gradient: Deltas,
    *,
    eps: ArrayLike,
    alpha: ArrayLike,
    norm: Norm = "l2",
    batch_dims: int = 1,
) -> Deltas:
    """`ascend` for a gradient already at hand, such as one taken with the parameters' gradient."""
    chex.assert_trees_all_equal_shapes(deltas, gradient)
    direction = jax.tree.map(jnp.sign, gradient) if norm == "linf" else unit(gradient, batch_dims)
    moved = jax.tree.map(lambda leaf, way: leaf + alpha * way, deltas, direction)
    return project(moved, eps, norm, batch_dims=batch_dims)


def ascend(
    loss: Callable[[Deltas], Any],
    deltas: Deltas,
    *,
    eps: ArrayLike,
    alpha: ArrayLike,
    norm: Norm = "l2",
    batch_dims: int = 1,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
) -> Deltas:
    """One step of projected ascent on `loss(deltas)`: lines 2 and 3 of Algorithm 1.

    With g the gradient, δ ← Π(δ + α·g/‖g‖₂), or Π(δ + α·sign g) for `linf`. The paper states no
    normalisation; with it, α is a distance in the units of ε. A zero gradient makes no step. The
    result is a constant to any outer gradient.

    With `has_aux`, `loss` returns `(value, aux)` and `aux` is dropped, so that an ascent leaves
    batch-norm statistics alone. Under `pmap` or `shard_map`, `axis_name` averages the gradient,
    which keeps δ the same on every replica.

    >>> ascend(lambda d: d[0, 1], jnp.zeros((1, 2)), eps=1.0, alpha=0.25).tolist()
    [[0.0, 0.25]]
    """
    gradient = jax.grad(lambda d: loss(d)[0] if has_aux else loss(d))(deltas)
    if axis_name is not None:
        gradient = jax.lax.pmean(gradient, axis_name)
    moved = ascent_step(deltas, gradient, eps=eps, alpha=alpha, norm=norm, batch_dims=batch_dims)
    return jax.lax.stop_gradient(moved)


def l2_norm(tree: Any, batch_dims: int = 1) -> Array:
    """The norm of each leading entry, with gradient 0 at 0, and without under- or overflow."""
    peak, _, length = _rescaled(tree, batch_dims)
    return peak * length


def unit(tree: Deltas, batch_dims: int = 1) -> Deltas:
    """Each leading entry scaled to norm 1, however small it is. Zero stays zero."""
    _, scaled, length = _rescaled(tree, batch_dims)
    return jax.tree.map(lambda leaf: leaf / _per_entry(length, leaf), scaled)


def shifted(x: Any, deltas: Any, batch_dims: int, clip: Bounds | None = None) -> Any:
    """x + δ within `clip`, on the leaves that `deltas` has. After `batch_dims`, a δ broadcasts."""
    by_name = dict(zip(_names(deltas), jax.tree.leaves(deltas), strict=True))
    leaves_like(x, deltas)

    def moved(name: str, leaf: Array) -> Array:
        if (delta := by_name.get(name)) is None:
            return leaf
        own, whole = delta.shape[batch_dims:], leaf.shape[batch_dims:]
        chex.assert_is_broadcastable(own, whole, custom_message="δ must fit the shape of an input")
        delta = jnp.expand_dims(delta, range(batch_dims, batch_dims + len(whole) - len(own)))
        bounds = clip and tuple(b[name] if isinstance(b, Mapping) else b for b in clip)
        return clipped(leaf + delta, bounds)

    leaves, structure = jax.tree.flatten(x)
    return jax.tree.unflatten(structure, map(moved, _names(x), leaves))


def leaves_like(x: Any, tree: Any) -> Any:
    """`tree`, of perturbations or of their shapes, with the leaves of `x` at the same places."""
    inputs, wanted = dict(zip(_names(x), jax.tree.leaves(x), strict=True)), _names(tree, is_shape)
    if not wanted or not inputs.keys() >= set(wanted):
        raise ValueError(f"δ has the leaves {wanted}, which must be among x's: {list(inputs)}.")
    return jax.tree.unflatten(jax.tree.structure(tree, is_shape), map(inputs.get, wanted))


def is_shape(node: Any) -> bool:
    return isinstance(node, tuple | list) and all(isinstance(n, numbers.Integral) for n in node)


def _names(tree: Any, is_leaf: Any = None) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(tree, is_leaf))
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]


def check_norm(norm: str) -> None:
    if norm not in get_args(Norm):
        raise ValueError(f"norm must be one of {get_args(Norm)}, not {norm!r}")


def _rescaled(tree: Deltas, batch_dims: int) -> tuple[Array, Deltas, Array]:
    """Each entry's peak magnitude, the entry divided by it, and the norm of that (1 at 0)."""
    leaves = jax.tree.leaves(tree)
    if all(leaf.ndim <= batch_dims for leaf in leaves):
        raise ValueError(
            f"Shapes {[leaf.shape for leaf in leaves]} leave no axis for the ball after "
            f"batch_dims={batch_dims}. For a single perturbation pass batch_dims=0."
        )
    chex.assert_equal_shape_prefix(leaves, batch_dims)

    def within(leaf: Array) -> tuple[int, ...]:
        return tuple(range(batch_dims, leaf.ndim))

    peaks = (jnp.abs(leaf).max(within(leaf)) for leaf in leaves)
    peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, peaks))
    # The reciprocal of a larger peak would be flushed to zero.
    peak = jnp.minimum(peak, 1 / float(jnp.finfo(peak.dtype).tiny))
    # A product, since XLA merges two divisions in a row into one that can overflow.
    factor = 1 / jnp.where(peak > 0, peak, 1)
    scaled = jax.tree.map(lambda leaf: leaf * _per_entry(factor, leaf), tree)
    squares = sum(jnp.square(leaf).sum(within(leaf)) for leaf in jax.tree.leaves(scaled))
    # The root's input is masked: masking only its output would leave a NaN gradient.
    return peak, scaled, jnp.sqrt(jnp.where(peak > 0, squares, 1))


def _per_entry(values: Array, like: Array) -> Array:
    return leading(values, like).astype(like.dtype)
