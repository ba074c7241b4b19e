"""Drawing perturbations, moving them up a gradient, and projecting them into their ball.

A perturbation δ is an array, or a pytree of arrays whose leaves share one ball. Its first
`batch_dims` axes number separate perturbations, each with its own ball: 1 for DAT's
`[domain, ...]`, 0 for UAT's single δ, 2 for AT's `[domain, example, ...]`.
"""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from datjax.core.batches import clipped, leading

__all__ = ["ascend", "ascent_step", "init_deltas", "project", "projected_ascent"]

Norm = Literal["l2", "linf"]
Deltas = TypeVar("Deltas")
Shapes = Any  # a shape, or a pytree of them
Bounds = tuple[Any, Any]
Scheduled = ArrayLike | Callable[[Array], ArrayLike]  # a number, or a function of the step's number


def init_deltas(
    key: Array, shape: Shapes, eps: ArrayLike, norm: Norm = "l2", *, batch_dims: int = 1
) -> Any:
    """Draw perturbations uniformly from the ball of radius `eps`.

    For DAT, `shape` is `(domains, *input_shape)`, or `(domains, channels)` for one value a channel.
    A pytree of shapes gives that pytree of arrays, which share one ball.

    >>> deltas = init_deltas(jax.random.key(0), (3, 28, 28, 2), eps=0.5)
    >>> bool((jnp.linalg.norm(deltas.reshape(3, -1), axis=1) <= 0.5).all())
    True
    """
    check_norm(norm)
    if not is_shape(shape):
        # One flat δ is drawn, and cut into the leaves.
        shapes, structure = jax.tree.flatten(shape, is_shape)
        batch_shapes = {tuple(one[:batch_dims]) for one in shapes}
        if len(batch_shapes) != 1:
            raise ValueError(f"The shapes {shapes} must share their first {batch_dims} axes.")
        ends = list(itertools.accumulate(math.prod(one[batch_dims:]) for one in shapes))
        flat = init_deltas(key, (*batch_shapes.pop(), ends[-1]), eps, norm, batch_dims=batch_dims)
        parts = jnp.split(flat, ends[:-1], axis=-1)
        return jax.tree.unflatten(structure, map(jnp.reshape, parts, shapes))
    if norm == "linf":
        return jax.random.uniform(key, shape, minval=-1.0, maxval=1.0) * eps
    direction_key, radius_key = jax.random.split(key)
    direction = unit(jax.random.normal(direction_key, shape), batch_dims)
    volume = jax.random.uniform(radius_key, shape[:batch_dims])
    return _per_entry(volume ** (1 / math.prod(shape[batch_dims:])), direction) * eps * direction


def project(deltas: Deltas, eps: ArrayLike, norm: Norm = "l2", *, batch_dims: int = 1) -> Deltas:
    """Return the nearest point in each ball: δ·min(1, ε/‖δ‖₂), or for `linf` δ clamped to ±ε.

    >>> project(jnp.array([[0.0, 4.0], [0.5, 0.0]]), eps=1.0).tolist()
    [[0.0, 1.0], [0.5, 0.0]]
    """
    check_norm(norm)
    if norm == "linf":
        return jax.tree.map(lambda leaf: jnp.clip(leaf, jnp.negative(eps), eps), deltas)
    length = l2_norm(deltas, batch_dims)
    # What rounding has left just outside stays, so that the δ of an absent domain does.
    rounding = float(min(jnp.finfo(length.dtype).eps, jnp.finfo(jnp.float32).eps))
    outside = length > eps * (1 + 4 * rounding)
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
    """Take the step of `ascend` along a gradient that is already at hand."""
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
    """Take one step of projected ascent on `loss(deltas)`: lines 2 and 3 of Algorithm 1.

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


class AscentState(NamedTuple):
    """The state of `projected_ascent`."""

    step: Array  # the number of updates so far, which a schedule reads


def projected_ascent(
    eps: Scheduled, alpha: Scheduled, norm: Norm = "l2", *, batch_dims: int = 1
) -> optax.GradientTransformation:
    """Return the step of `ascend` as an Optax transformation, whose parameters are the δs.

    Its update is Π(δ + α·g/‖g‖₂) − δ, or Π(δ + α·sign g) − δ for `linf`. It climbs g, where Optax's
    optimisers descend. So put it last in a chain, after transformations that keep the gradient's
    sign, such as `optax.trace` for momentum or `optax.scale_by_adam`. Those then choose the
    direction, and α is still the length of the step.

    Args:
        eps: The radius of the ball, or a schedule of it.
        alpha: The length of a step, or a schedule of it.
        norm: `"l2"` or `"linf"`.
        batch_dims: The number of leading axes whose entries each have their own ball.

    >>> ascent = optax.chain(optax.trace(0.9), projected_ascent(eps=1.0, alpha=0.25))
    >>> deltas = jnp.zeros((1, 2))
    >>> updates, state = ascent.update(jnp.array([[0.0, 8.0]]), ascent.init(deltas), deltas)
    >>> optax.apply_updates(deltas, updates).tolist()
    [[0.0, 0.25]]
    """
    check_norm(norm)
    check_lengths(eps=eps, alpha=alpha)

    def init(deltas: Any) -> AscentState:
        return AscentState(jnp.zeros((), jnp.int32))

    def update(gradient: Any, state: AscentState, params: Any = None) -> tuple[Any, AscentState]:
        if params is None:
            raise ValueError("projected_ascent needs the δs: call update(gradient, state, deltas).")
        radius, length = value_at(eps, state.step), value_at(alpha, state.step)
        moved = ascent_step(
            params, gradient, eps=radius, alpha=length, norm=norm, batch_dims=batch_dims
        )
        updates = jax.tree.map(jnp.subtract, moved, params)
        return updates, AscentState(optax.safe_increment(state.step))

    return optax.GradientTransformation(init, update)


# Shared with the losses, the steps and the algorithms


def value_at(setting: Scheduled, step: ArrayLike) -> Any:
    """Return a schedule's value at `step`, or a number as it is."""
    return setting(jnp.asarray(step)) if callable(setting) else setting


def ball_norm(deltas: Any, norm: Norm, batch_dims: int) -> Array:
    """Return the size of each δ, in the norm of its ball."""
    if norm == "l2":
        return dual_norm(deltas, norm, batch_dims)  # l2 is its own dual
    return _peak(deltas, batch_dims)


def dual_norm(gradient: Any, norm: Norm, batch_dims: int) -> Array:
    """Return the size of each gradient, in the dual of the ball's norm: l1 for `linf`."""
    check_norm(norm)
    if norm == "l2":
        # An input may be one number, which has no axis for a ball.
        return l2_norm(jax.tree.map(lambda leaf: leaf[..., None], gradient), batch_dims)
    return sum_within(jax.tree.map(jnp.abs, gradient), batch_dims)


def sum_within(tree: Any, batch_dims: int) -> Any:
    """Sum each leading entry, over all its other axes and all the leaves."""
    return sum(leaf.sum(axis=tuple(range(batch_dims, leaf.ndim))) for leaf in jax.tree.leaves(tree))


def l2_norm(tree: Any, batch_dims: int = 1) -> Array:
    """Return each leading entry's norm, with gradient 0 at 0, and without under- or overflow."""
    peak, _, length = _rescaled(tree, batch_dims)
    return peak * length


def unit(tree: Deltas, batch_dims: int = 1) -> Deltas:
    """Scale each leading entry to norm 1, however small it is. Zero stays zero."""
    _, scaled, length = _rescaled(tree, batch_dims)
    return jax.tree.map(lambda leaf: leaf / _per_entry(length, leaf), scaled)


def shifted(x: Any, deltas: Any, batch_dims: int, clip: Bounds | None = None) -> Any:
    """Add δ to the leaves of `x` that it has, and clip them. After `batch_dims`, δ broadcasts."""
    by_name = dict(zip(_names(deltas), jax.tree.leaves(deltas), strict=True))
    leaves_like(x, deltas)  # which refuses a leaf that x lacks

    def moved(name: str, leaf: Array) -> Array:
        if (delta := by_name.get(name)) is None:
            return leaf
        own, whole = delta.shape[batch_dims:], leaf.shape[batch_dims:]
        chex.assert_is_broadcastable(own, whole, custom_message="δ must fit the shape of an input")
        delta = jnp.expand_dims(delta, range(batch_dims, batch_dims + len(whole) - len(own)))
        if leaf.dtype == jnp.float32:  # or under x64, δ would widen the whole network
            delta = delta.astype(leaf.dtype)
        bounds = clip and tuple(b[name] if isinstance(b, Mapping) else b for b in clip)
        return clipped(leaf + delta, bounds)

    leaves, structure = jax.tree.flatten(x)
    return jax.tree.unflatten(structure, map(moved, _names(x), leaves))


def leaves_like(x: Any, tree: Any) -> Any:
    """Return the leaves of `x` at the places that `tree`, of δs or of their shapes, has."""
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


def check_lengths(**lengths: Any) -> None:
    """Refuse a negative radius or step, which would lower the loss. Only constants can be told."""
    for name, length in lengths.items():
        if isinstance(length, numbers.Real) and length < 0:
            raise ValueError(f"{name} is a length, and cannot be {length}.")


def _rescaled(tree: Deltas, batch_dims: int) -> tuple[Array, Deltas, Array]:
    """Return each entry's peak magnitude, the entry over that, and the result's norm (1 at 0)."""
    leaves = jax.tree.leaves(tree)
    if all(leaf.ndim <= batch_dims for leaf in leaves):
        raise ValueError(
            f"Shapes {[leaf.shape for leaf in leaves]} leave no axis for the ball after "
            f"batch_dims={batch_dims}. For a single perturbation pass batch_dims=0."
        )
    chex.assert_equal_shape_prefix(leaves, batch_dims)
    peak = jax.lax.stop_gradient(_peak(tree, batch_dims))
    # The reciprocal of a larger peak would be flushed to zero.
    peak = jnp.minimum(peak, 1 / float(jnp.finfo(peak.dtype).tiny))
    # A product, since XLA merges two divisions in a row into one that can overflow.
    factor = 1 / jnp.where(peak > 0, peak, 1)
    scaled = jax.tree.map(lambda leaf: leaf * _per_entry(factor, leaf), tree)
    squares = sum_within(jax.tree.map(jnp.square, scaled), batch_dims)
    # The root's input is masked: masking only its output would leave a NaN gradient.
    return peak, scaled, jnp.sqrt(jnp.where(peak > 0, squares, 1))


def _peak(tree: Any, batch_dims: int) -> Array:
    leaves = jax.tree.leaves(tree)
    peaks = (jnp.abs(leaf).max(axis=tuple(range(batch_dims, leaf.ndim))) for leaf in leaves)
    return functools.reduce(jnp.maximum, peaks)


def _per_entry(values: Array, like: Array) -> Array:
    return leading(values, like).astype(like.dtype)
