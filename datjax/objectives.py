"""The ERM, IRM, AT, UAT and DAT losses, and their penalties.

`f` is a pure function from inputs `[n, ...]` to logits `[n, classes]`, with its parameters bound.
It sees all domains in one call. `x` is `[domain, example, ...]` and `y` is `[domain, example]`,
of integers. One logit per example means the logistic loss, with labels 0/1 or ±1.

Losses are means over domains: the paper's sums divided by the number of domains. With
`has_aux=True`, `f` returns `(logits, aux)` and a loss returns `(loss, aux)`. `clip=(low, high)`
bounds the perturbed input; each bound is a number, or an array such as one value per channel.

Equation numbers are those of "Domain-wise Adversarial Training for Out-of-Distribution
Generalization".
"""

from collections.abc import Callable, Hashable
from typing import Any, Literal, get_args

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from datjax.perturbations import Norm, ascend, check_norm, l2_norm

__all__ = [
    "at_loss",
    "at_penalty",
    "cross_entropy",
    "dat_loss",
    "dat_penalty",
    "erm_loss",
    "irm_loss",
    "irm_penalty",
    "linearized_dat_penalty",
    "risks",
    "uat_loss",
    "uat_penalty",
]

Model = Callable[[Array], Any]
Bounds = tuple[ArrayLike, ArrayLike]
Estimator = Literal["squared", "split"]


# On logits


def cross_entropy(logits: Array, y: Array) -> Array:
    """ℓ of each example, for logits `[..., classes]`. A label that is no class gives NaN.

    >>> cross_entropy(jnp.zeros((1, 4)), jnp.array([2])).round(3)  # log 4
    Array([1.386...], dtype=float32)
    """
    logits, y = _as_multiclass(logits, y)
    log_p = jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], axis=-1)[..., 0]
    return jnp.where((y >= 0) & (y < logits.shape[-1]), -log_p, jnp.nan)


def risks(logits: Array, y: Array, *, clamp: ArrayLike | None = None) -> Array:
    """R_e, the mean ℓ of each domain, for logits `[domain, example, classes]`.

    With `clamp`, an example counts at most that much, and above it gives no gradient.
    """
    chex.assert_rank(y, 2)
    losses = cross_entropy(logits, y)
    return clipped(losses, None if clamp is None else (0.0, clamp)).mean(axis=1)


def irm_penalty(
    logits: Array,
    y: Array,
    *,
    estimator: Estimator = "squared",
    axis_name: Hashable | None = None,
    reduce: bool = True,
) -> Array:
    """Eq 4: (d/dw R_e(w·logits))² at w = 1, averaged over domains unless `reduce` is false.

    On a batch the square is biased upwards. `estimator="split"` multiplies the slopes of the even
    and the odd examples instead, as DomainBed does: unbiased, and at times negative. Under `pmap`
    or `shard_map`, `axis_name` averages the slopes over replicas before they are multiplied.

    >>> irm_penalty(jnp.log(jnp.array([[[3.0]]])), jnp.array([[1]])).round(4)  # (log(3) / 4)²
    Array(0.075..., dtype=float32)
    """
    chex.assert_rank(y, 2)
    if estimator not in get_args(Estimator):
        raise ValueError(f"estimator must be one of {get_args(Estimator)}, not {estimator!r}")
    if estimator == "split" and y.shape[1] < 2:
        raise ValueError("The split estimator needs at least 2 examples per domain")
    logits, y = _as_multiclass(logits, y)
    # In closed form: under shard_map, the gradient of a dummy scale is summed over the replicas.
    onehot = jax.nn.one_hot(y, logits.shape[-1], dtype=logits.dtype)
    slopes = ((jax.nn.softmax(logits) - onehot) * logits).sum(axis=-1)
    halves = (slopes[:, ::2], slopes[:, 1::2]) if estimator == "split" else (slopes, slopes)
    first, second = (half.mean(axis=1) for half in halves)
    if axis_name is not None:
        first, second = jax.lax.pmean((first, second), axis_name)
    return _reduced(first * second, reduce)


# Losses


def erm_loss(f: Model, x: Array, y: Array, *, has_aux: bool = False) -> Any:
    """Eq 2: mean_e R_e.

    >>> x, y = jnp.ones((2, 5, 3)), jnp.zeros((2, 5), int)
    >>> erm_loss(lambda rows: rows, x, y).round(3)  # log 3
    Array(1.099..., dtype=float32)
    """
    return _loss(lambda logits: risks(logits, y).mean(), f, x, y, has_aux)


def irm_loss(
    f: Model,
    x: Array,
    y: Array,
    weight: ArrayLike = 1.0,
    *,
    estimator: Estimator = "squared",
    axis_name: Hashable | None = None,
    has_aux: bool = False,
) -> Any:
    """Eq 4, IRMv1 (Arjovsky et al., 2019): mean_e R_e + `weight`·`irm_penalty`."""

    def penalised(logits: Array) -> Array:
        penalty = irm_penalty(logits, y, estimator=estimator, axis_name=axis_name)
        return risks(logits, y).mean() + weight * penalty

    return _loss(penalised, f, x, y, has_aux)


def at_loss(
    f: Model,
    x: Array,
    y: Array,
    *,
    eps: ArrayLike,
    alpha: ArrayLike,
    steps: int = 10,
    norm: Norm = "l2",
    clip: Bounds | None = None,
    has_aux: bool = False,
) -> Any:
    """Eq 5, adversarial training (Madry et al., 2018): mean ℓ(f(x + δ_x), y).

    Each example has its own δ_x, found from zero by `steps` projected ascents of size `alpha` in
    the ball of radius `eps`, and constant to the gradient. `aux` is that of the last pass.
    """
    check_batch(x, y)

    def loss(deltas: Array) -> Any:
        return erm_loss(f, x + deltas, y, has_aux=has_aux)

    def attack(deltas: Array) -> Array:
        deltas = ascend(
            loss, deltas, eps=eps, alpha=alpha, norm=norm, batch_dims=2, has_aux=has_aux
        )
        return (deltas if clip is None else clipped(x + deltas, clip) - x).astype(x.dtype)

    return loss(jax.lax.stop_gradient(iterate(attack, jnp.zeros_like(x), steps)))


def uat_loss(
    f: Model,
    x: Array,
    y: Array,
    delta: Array,
    *,
    clip: Bounds | None = None,
    clamp: ArrayLike | None = None,
    has_aux: bool = False,
) -> Any:
    """Eq 6, universal adversarial training (Shafahi et al., 2020): DAT with one δ for all domains.

    `delta` has the shape of one input. Move it with `ascend(..., batch_dims=0)`.
    """
    check_batch(x, y)
    chex.assert_shape(delta, x.shape[2:])
    deltas = jnp.broadcast_to(delta, (len(x), *delta.shape))
    return dat_loss(f, x, y, deltas, clip=clip, clamp=clamp, has_aux=has_aux)


def dat_loss(
    f: Model,
    x: Array,
    y: Array,
    deltas: Array,
    *,
    clip: Bounds | None = None,
    clamp: ArrayLike | None = None,
    has_aux: bool = False,
) -> Any:
    """Eq 9, domain-wise adversarial training: mean_e mean ℓ(f(x + δ_e), y).

    `deltas` is `[domain, ...]`. Raise this loss in `deltas` with `ascend`, then lower it in the
    parameters. `clamp` caps each example's loss; the paper uses 2 in the ascent on NICO.

    >>> from datjax.perturbations import ascend
    >>> f = lambda rows: rows.sum(axis=1, keepdims=True)
    >>> x, y = jnp.zeros((2, 4, 1)), jnp.array([[1, 1, 1, 1], [0, 0, 0, 0]])
    >>> ascend(lambda d: dat_loss(f, x, y, d), jnp.zeros((2, 1)), eps=1.0, alpha=0.5).tolist()
    [[-0.5], [0.5]]
    """
    check_batch(x, y)
    chex.assert_shape(deltas, (len(x), *x.shape[2:]))
    perturbed = clipped(x + deltas[:, None], clip)
    return _loss(lambda logits: risks(logits, y, clamp=clamp).mean(), f, perturbed, y, has_aux)


# Penalties on the input gradient. To first order, an adversarial loss is ERM's + ε·penalty.
# `norm` names the ball of δ; the gradient is measured in its dual, so in l1 for `linf`.


def at_penalty(f: Model, x: Array, y: Array, *, norm: Norm = "l2", reduce: bool = True) -> Array:
    """Eq 7: the mean of ‖∇_x ℓ‖ over examples, or with `reduce` false each example's."""
    return _reduced(_dual_norm(input_gradients(f, x, y), norm, batch_dims=2), reduce)


def uat_penalty(f: Model, x: Array, y: Array, *, norm: Norm = "l2") -> Array:
    """Eq 8: ‖mean ∇_x ℓ‖, with the mean over the examples of all domains."""
    return _dual_norm(input_gradients(f, x, y).mean(axis=(0, 1)), norm, batch_dims=0)


def dat_penalty(f: Model, x: Array, y: Array, *, norm: Norm = "l2", reduce: bool = True) -> Array:
    """Eq 10: ‖mean ∇_x ℓ‖ within a domain, averaged over domains unless `reduce` is false."""
    return _reduced(_dual_norm(input_gradients(f, x, y).mean(axis=1), norm, batch_dims=1), reduce)


def linearized_dat_penalty(
    f: Model, x: Array, y: Array, *, eps: ArrayLike, reduce: bool = True
) -> Array:
    """Eq 12: ⟨∇_x ℓ, δ⟩ for the worse of δ = ±εx, that is ε·|∇_x ℓ · x|.

    Averaged over examples, or with `reduce` false each example's. The paper calls it LDAT.
    """
    along_x = (input_gradients(f, x, y) * x).reshape(*y.shape, -1).sum(axis=-1)
    return _reduced(jnp.abs(along_x) * eps, reduce)


# Shared with the algorithms and the identities


def over_domains(f: Model, x: Array, has_aux: bool = False) -> tuple[Array, Any]:
    """One call of `f` on all of `x`: its output as `[domain, example, ...]`, and `aux` or None."""
    domains, examples = x.shape[:2]
    # Example-major rows keep a batch that is sharded over examples sharded.
    result = f(x.swapaxes(0, 1).reshape(examples * domains, *x.shape[2:]))
    if has_aux and not isinstance(result, tuple):
        raise TypeError("With has_aux=True, f must return (logits, aux).")
    rows, aux = result if has_aux else (result, None)
    if isinstance(rows, tuple):
        raise TypeError("f returned a tuple. A loss takes (logits, aux) with has_aux=True.")
    chex.assert_axis_dimension(rows, 0, examples * domains)
    rows = rows[:, None] if rows.ndim == 1 else rows
    return rows.reshape(examples, domains, *rows.shape[1:]).swapaxes(0, 1), aux


def input_gradients(f: Model, x: Array, y: Array) -> Array:
    """∇_x ℓ of each example. Where `f` mixes examples, the gradient of their summed loss."""
    check_batch(x, y)
    return jax.grad(lambda inputs: cross_entropy(over_domains(f, inputs)[0], y).sum())(x)


def clipped(x: Array, bounds: Bounds | None) -> Array:
    """`x` within `bounds`. On a bound the gradient is whole, where `jnp.clip` halves it."""
    if bounds is None:
        return x
    low, high = (jnp.broadcast_to(jnp.asarray(bound, x.dtype), x.shape) for bound in bounds)
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def iterate(update: Callable[[Any], Any], start: Any, times: int) -> Any:
    """`update` applied `times` times, as a compiled loop where that is safe."""
    # XLA's CPU backend runs a convolution's gradient 10 to 50 times slower inside a loop.
    # Unrolling by 1 keeps the loop, even one of a single pass.
    unroll = max(times, 2) if jax.default_backend() == "cpu" else 1
    return jax.lax.fori_loop(0, times, lambda _, value: update(value), start, unroll=unroll)


def check_batch(x: Array, y: Array) -> None:
    shapes = "x must be [domain, example, ...] and y [domain, example]"
    chex.assert_rank(y, 2, custom_message=shapes)
    chex.assert_shape(x, (*y.shape, ...), custom_message=shapes)


def _loss(of_logits: Callable[[Array], Array], f: Model, x: Array, y: Array, has_aux: bool) -> Any:
    check_batch(x, y)
    logits, aux = over_domains(f, x, has_aux)
    return (of_logits(logits), aux) if has_aux else of_logits(logits)


def _as_multiclass(logits: Array, y: Array) -> tuple[Array, Array]:
    """Logits in at least float32. One logit z becomes (0, z), whose softmax is the sigmoid."""
    chex.assert_shape(logits, (*y.shape, None), custom_message="logits must be [*y.shape, classes]")
    chex.assert_type(y, jnp.integer, custom_message="labels must be integers")
    logits = logits.astype(jnp.float64 if logits.dtype == jnp.float64 else jnp.float32)
    if logits.shape[-1] > 1:
        return logits, y
    return jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1), jnp.where(y == -1, 0, y)


def _dual_norm(gradient: Array, norm: Norm, batch_dims: int) -> Array:
    check_norm(norm)
    if norm == "l2":
        return l2_norm(gradient, batch_dims)
    return jnp.abs(gradient).sum(axis=tuple(range(batch_dims, gradient.ndim)))


def _reduced(terms: Array, reduce: bool) -> Array:
    return terms.mean() if reduce else terms
