"""The ERM, IRM, AT, UAT and DAT losses, their penalties, and other ways to compare domains.

`f` is a pure function from inputs `[n, ...]` to logits `[n, classes]`, with its parameters bound.
It sees all domains in one call. `x` is `[domain, example, ...]`, or a pytree of such arrays, and
`y` is `[domain, example]`, of integers. One logit per example means the logistic loss, with labels
0/1 or ±1. Every function also takes these keywords:

- `domains`: for a flat batch `[row, ...]`, each row's domain as a number from 0. An absent domain
  adds nothing. Under `jit`, give `num_domains` too, unless δs tell it.
- `weights`: of each example, or of each of its tokens. 0 is padding, which may hold anything.
- `loss`: `(outputs, y) -> [n]` or `[n, token]`, on rows as `f` gave them, for other targets.
- `axis_name`: under `pmap` or `shard_map`, the axis whose replicas make up one batch.

A loss is the mean over domains of each one's weighted mean: the paper's sum divided by the number
of domains. With `has_aux=True`, `f` returns `(logits, aux)` and a loss returns `(loss, aux)`.
`clip=(low, high)` bounds the perturbed input; each bound is a number, an array such as one value
per channel, or a dictionary of those by the leaves' names.

Equation numbers are those of "Domain-wise Adversarial Training for Out-of-Distribution
Generalization".
"""

from collections.abc import Hashable
from typing import Any, Literal, TypedDict, Unpack, get_args

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from datjax.core.batches import (
    SHAPES,
    Layout,
    Model,
    PyTree,
    average,
    lay_out,
    leading,
    ratio,
    widened,
)
from datjax.core.loops import iterate
from datjax.core.losses import ExampleLoss, Targets, cross_entropy
from datjax.perturbations import (
    Bounds,
    Norm,
    Shapes,
    ascend,
    dual_norm,
    leaves_like,
    shifted,
    sum_within,
)

__all__ = [
    "at_loss",
    "at_penalty",
    "coral_penalty",
    "cross_entropy",
    "dat_loss",
    "dat_penalty",
    "erm_loss",
    "groupdro_risk",
    "irm_loss",
    "irm_penalty",
    "linearized_dat_penalty",
    "mmd_penalty",
    "risks",
    "uat_loss",
    "uat_penalty",
    "vrex_penalty",
]

Estimator = Literal["squared", "split"]
PRECISIONS = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3)  # MMD's kernel is a sum of Gaussians


class Rows(TypedDict, total=False):
    domains: ArrayLike | None
    num_domains: int | None
    weights: ArrayLike | None


class Replicated(Rows, total=False):
    axis_name: Hashable | None


class Labelled(Rows, total=False):
    loss: ExampleLoss | None


class Options(Labelled, Replicated, total=False):
    pass


# On logits


def risks(
    logits: Array, y: Array, *, clamp: ArrayLike | None = None, **options: Unpack[Options]
) -> Array:
    """Return R_e, the mean ℓ of each domain, for logits `[domain, example, classes]`.

    An absent domain's is 0. With `clamp`, an example counts at most that much, and above it gives
    no gradient.
    """
    targets = Targets(y, **options)
    return targets.layout.means(targets.losses(logits, clamp))


def irm_penalty(
    logits: Array,
    y: Array,
    *,
    estimator: Estimator = "squared",
    axis_name: Hashable | None = None,
    reduce: bool = True,
    **options: Unpack[Labelled],
) -> Array:
    """Return the penalty of Eq 4, which is (d/dw R_e(w·logits))² at w = 1.

    It is averaged over the domains, unless `reduce` is false.

    On a batch the square is biased upwards. `estimator="split"` multiplies the slopes of the even
    and the odd examples instead, as DomainBed does: unbiased, and at times negative. A domain with
    one example is then absent. `axis_name` averages the slopes before they are multiplied.

    >>> irm_penalty(jnp.log(jnp.array([[[3.0]]])), jnp.array([[1]])).round(4)  # (log(3) / 4)²
    Array(0.075..., dtype=float32)
    """
    targets = Targets(y, axis_name=axis_name, **options)
    layout = targets.layout
    if estimator not in get_args(Estimator):
        raise ValueError(f"estimator must be one of {get_args(Estimator)}, not {estimator!r}")
    if estimator == "split" and layout.shape[-1] < 2:
        raise ValueError("The split estimator needs at least 2 examples per domain")
    slopes = targets.slopes(logits)
    halves = layout.halves(slopes) if estimator == "split" else [(layout, slopes)] * 2
    (first, first_slopes), (second, second_slopes) = halves
    products = first.means(first_slopes) * second.means(second_slopes)
    return average(products, second.present()) if reduce else products


def vrex_penalty(logits: Array, y: Array, **options: Unpack[Options]) -> Array:
    """Return the penalty of V-REx (Krueger et al., 2021): the biased variance of the risks R_e."""
    return _variance(risks(logits, y, **options), Targets(y, **options).layout.present(), ddof=0)


def groupdro_risk(
    logits: Array, y: Array, log_q: Array, *, eta: ArrayLike, **options: Unpack[Options]
) -> tuple[Array, Array]:
    """Take a step of GroupDRO (Sagawa et al., 2020), and return its risk and the new log q.

    The step is q_e ∝ q_e·exp(η·R_e), and the risk is Σ_e q_e·R_e after it.

    Keep `log_q`, which is `[domain]` and may start at zeros, from step to step. As logarithms, no
    weight can underflow for good. An absent domain keeps its weight, and has no part in the sum.
    """
    options = {"num_domains": len(log_q), **options}
    losses, present = risks(logits, y, **options), Targets(y, **options).layout.present()
    raised = log_q + eta * jax.lax.stop_gradient(losses)
    if present is None:
        log_q = jax.nn.log_softmax(raised)
        return (jnp.exp(log_q) * losses).sum(), log_q
    among, held = jax.nn.log_softmax(raised, where=present), jax.nn.logsumexp(log_q, where=present)
    shares = jnp.where(present, jnp.exp(among), 0)
    return (shares * losses).sum(), jnp.where(present, among + held, log_q)


# On features `[domain, example, feature]`. With fewer than two domains, these are 0.


def coral_penalty(features: Array, **options: Unpack[Replicated]) -> Array:
    """Return the penalty of Deep CORAL (Sun and Saenko, 2016), as DomainBed has it.

    It is the mean over pairs of domains of the mean squared differences of their means and of their
    unbiased covariances. A domain with one example has no covariance, and is absent.
    """
    layout = lay_out(features, **options)
    features = layout.finite(widened(features))
    means, weights = layout.means(features), layout.example_weights(features.dtype)
    unbiased = 1 - ratio(layout.sums(weights**2), layout.sums(weights) ** 2)  # (n − 1) / n
    present = layout.sums((weights != 0).astype(jnp.int32)) > 1
    scatter = layout.products(features - layout.of_examples(means))
    covariances = ratio(scatter, leading(jnp.where(present, unbiased, 0), scatter))
    # The mean squared difference over pairs of domains is twice the unbiased variance over domains.
    of_means, of_covariances = (_variance(part, present, ddof=1) for part in (means, covariances))
    return 2 * (of_means.mean() + of_covariances.mean())


def mmd_penalty(features: Array, **options: Unpack[Replicated]) -> Array:
    """Return the squared maximum mean discrepancy (Li et al., 2018), averaged over domain pairs.

    As in DomainBed, the kernel is Σ exp(−γ·distance²) over γ = 0.001, 0.01, …, 1000.
    """
    own = lay_out(features, **options)
    layout, features = own.gathered(own.finite(widened(features)))
    # The narrowest Gaussian magnifies rounding a thousandfold. Hence the full precision, and norms
    # from the same products, which put an example at exactly 0 from itself.
    rows = layout.rows(features)
    products = jnp.matmul(rows, rows.T, precision="highest")
    norms = jnp.diagonal(products)
    distances = jnp.maximum(norms[:, None] + norms[None] - 2 * products, 1e-30)
    kernel = sum(jnp.exp(-g * distances) for g in PRECISIONS)
    means = layout.means(layout.examples(layout.means(layout.examples(kernel)).T))
    a, b = jnp.triu_indices(layout.size, k=1)
    if (present := layout.present()) is None:
        present = jnp.ones(layout.size, bool)
    value = average(means[a, a] + means[b, b] - 2 * means[a, b], present[a] & present[b])
    return value if own.axis_name is None else jax.lax.pmean(value, own.axis_name)


# Losses


def erm_loss(
    f: Model, x: PyTree, y: Array, *, has_aux: bool = False, **options: Unpack[Options]
) -> Any:
    """Return the loss of empirical risk minimisation, Eq 2: mean_e R_e.

    >>> x, y = jnp.ones((2, 5, 3)), jnp.zeros((2, 5), int)
    >>> erm_loss(lambda rows: rows, x, y).round(3)  # log 3
    Array(1.099..., dtype=float32)
    >>> x, y, site = jnp.zeros(3), jnp.array([1.0, 3.0, 1.0]), jnp.array([0, 0, 2])
    >>> erm_loss(lambda rows: rows, x, y, domains=site, loss=lambda out, y: abs(out - y)).item()
    1.5
    """
    return Targets(y, **options).mean_risk(f, x, has_aux)


def irm_loss(
    f: Model,
    x: PyTree,
    y: Array,
    weight: ArrayLike = 1.0,
    *,
    estimator: Estimator = "squared",
    axis_name: Hashable | None = None,
    has_aux: bool = False,
    **options: Unpack[Labelled],
) -> Any:
    """Return the loss of IRMv1 (Arjovsky et al., 2019), Eq 4: mean_e R_e + `weight`·penalty."""
    risk, penalty, aux = irm_terms(f, x, y, estimator, axis_name, has_aux, **options)
    value = risk + weight * penalty
    return (value, aux) if has_aux else value


def at_loss(
    f: Model,
    x: PyTree,
    y: Array,
    *,
    eps: ArrayLike,
    alpha: ArrayLike,
    steps: int = 10,
    norm: Norm = "l2",
    clip: Bounds | None = None,
    has_aux: bool = False,
    delta_shape: Shapes = None,
    **options: Unpack[Options],
) -> Any:
    """Return the loss of adversarial training (Madry et al., 2018), Eq 5: mean ℓ(f(x + δ_x), y).

    Each example has its own δ_x, found from zero by `steps` projected ascents of size `alpha` in
    the ball of radius `eps`, and constant to the gradient. `aux` is that of the last pass.
    δ_x covers every floating leaf of an input, unless `delta_shape` gives its shape or shapes.
    """
    targets = Targets(y, **options)
    perturbed, _ = attack(
        f,
        x,
        targets,
        eps=eps,
        alpha=alpha,
        steps=steps,
        norm=norm,
        clip=clip,
        has_aux=has_aux,
        delta_shape=delta_shape,
    )
    return targets.mean_risk(f, perturbed, has_aux)


def uat_loss(
    f: Model,
    x: PyTree,
    y: Array,
    delta: PyTree,
    *,
    clip: Bounds | None = None,
    clamp: ArrayLike | None = None,
    has_aux: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Return the loss of universal adversarial training (Shafahi et al., 2020), Eq 6.

    It is DAT's with one δ for all domains. Move `delta` with `ascend(..., batch_dims=0)`.
    """
    size = Targets(y, **options).layout.size
    deltas = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (size, *leaf.shape)), delta)
    return dat_loss(f, x, y, deltas, clip=clip, clamp=clamp, has_aux=has_aux, **options)


def dat_loss(
    f: Model,
    x: PyTree,
    y: Array,
    deltas: PyTree,
    *,
    clip: Bounds | None = None,
    clamp: ArrayLike | None = None,
    has_aux: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Return the loss of domain-wise adversarial training, Eq 9: mean_e mean ℓ(f(x + δ_e), y).

    `deltas` is `[domain, ...]`, and each δ broadcasts to an input. For a pytree `x`, it has the
    leaves that are to move. Raise this loss in `deltas` with `ascend`, then lower it in the
    parameters. `clamp` caps each example's loss; the paper uses 2 in the ascent on NICO.

    >>> from datjax.perturbations import ascend
    >>> f = lambda rows: rows.sum(axis=1, keepdims=True)
    >>> x, y = jnp.zeros((2, 4, 1)), jnp.array([[1, 1, 1, 1], [0, 0, 0, 0]])
    >>> ascend(lambda d: dat_loss(f, x, y, d), jnp.zeros((2, 1)), eps=1.0, alpha=0.5).tolist()
    [[-0.5], [0.5]]
    """
    leaves = jax.tree.leaves(deltas)
    if options.get("domains") is not None and options.get("num_domains") is None and leaves:
        options["num_domains"] = len(leaves[0])
    targets = Targets(y, **options)
    layout = targets.layout
    layout.check(x)
    chex.assert_shape(leaves, (layout.size, ...), custom_message="deltas must be [domain, ...]")
    perturbed = shifted(x, jax.tree.map(layout.of_examples, deltas), len(layout.shape), clip)
    return targets.mean_risk(f, perturbed, has_aux, clamp)


# Penalties on the input gradient. To first order, an adversarial loss is ERM's + ε·penalty.
# `norm` names the ball of δ; the gradient is measured in its dual, so in l1 for `linf`.
# `delta_shape` is as in `at_loss`.


def at_penalty(
    f: Model,
    x: PyTree,
    y: Array,
    *,
    norm: Norm = "l2",
    reduce: bool = True,
    delta_shape: Shapes = None,
    **options: Unpack[Options],
) -> Array:
    """Return Eq 7: the mean of ‖∇_x ℓ‖ over examples, or with `reduce` false each example's."""
    layout = Targets(y, **options).layout
    norms = dual_norm(input_gradients(f, x, y, delta_shape, **options), norm, len(layout.shape))
    return layout.mean(norms) if reduce else norms


def uat_penalty(
    f: Model,
    x: PyTree,
    y: Array,
    *,
    norm: Norm = "l2",
    delta_shape: Shapes = None,
    **options: Unpack[Options],
) -> Array:
    """Return Eq 8: ‖mean ∇_x ℓ‖, with the mean over the examples of all domains."""
    gradients = input_gradients(f, x, y, delta_shape, **options)
    return dual_norm(jax.tree.map(Targets(y, **options).layout.mean, gradients), norm, 0)


def dat_penalty(
    f: Model,
    x: PyTree,
    y: Array,
    *,
    norm: Norm = "l2",
    reduce: bool = True,
    delta_shape: Shapes = None,
    **options: Unpack[Options],
) -> Array:
    """Return Eq 10: ‖mean ∇_x ℓ‖ in a domain, averaged over domains unless `reduce` is false."""
    layout = Targets(y, **options).layout
    gradients = input_gradients(f, x, y, delta_shape, **options)
    norms = dual_norm(jax.tree.map(layout.means, gradients), norm, batch_dims=1)
    return average(norms, layout.present()) if reduce else norms


def linearized_dat_penalty(
    f: Model,
    x: PyTree,
    y: Array,
    *,
    eps: ArrayLike,
    reduce: bool = True,
    delta_shape: Shapes = None,
    **options: Unpack[Options],
) -> Array:
    """Return Eq 12: ⟨∇_x ℓ, δ⟩ for the worse of δ = ±εx, that is ε·|∇_x ℓ · x|.

    It is averaged over the examples, unless `reduce` is false. The paper calls it LDAT.
    Here `delta_shape` only chooses the leaves.
    """
    layout = Targets(y, **options).layout
    moving = leaves_like(layout.finite(x), _zero_deltas(layout, x, delta_shape))
    whole = jax.tree.map(lambda leaf: leaf.shape[len(layout.shape) :], moving)
    products = jax.tree.map(jnp.multiply, input_gradients(f, x, y, whole, **options), moving)
    terms = jnp.abs(sum_within(products, len(layout.shape))) * eps
    return layout.mean(terms) if reduce else terms


# Shared with the steps, the algorithms and the identities


def irm_terms(
    f: Model,
    x: PyTree,
    y: Array,
    estimator: Estimator,
    axis_name: Hashable | None,
    has_aux: bool,
    **options: Unpack[Labelled],
) -> tuple[Array, Array, Any]:
    """Return the mean risk and the penalty that make up `irm_loss`, and `aux` or None."""
    # In an even batch the risk is this replica's own, whose mean over the replicas is the whole.
    is_even = Targets(y, **options).layout.is_even
    targets = Targets(y, axis_name=None if is_even else axis_name, **options)
    logits, aux = targets.outputs(f, x, has_aux)
    penalty = irm_penalty(logits, y, estimator=estimator, axis_name=axis_name, **options)
    return targets.layout.mean(targets.losses(logits)), penalty, aux


def attack(
    f: Model,
    x: PyTree,
    targets: Targets,
    *,
    eps: ArrayLike,
    alpha: ArrayLike,
    steps: int,
    norm: Norm,
    clip: Bounds | None,
    has_aux: bool,
    delta_shape: Shapes,
) -> tuple[PyTree, PyTree]:
    """Return the perturbed inputs at which `at_loss` is taken, and each example's δ."""
    x, dims = targets.layout.finite(x), len(targets.layout.shape)
    # A δ with a value for each input is itself cut to `clip`. One that broadcasts cannot be.
    delta_clip, input_clip = (clip, None) if delta_shape is None else (None, clip)

    def loss(deltas: PyTree) -> Any:
        return targets.mean_risk(f, shifted(x, deltas, dims, input_clip), has_aux)

    def one_ascent(deltas: PyTree) -> PyTree:
        deltas = ascend(
            loss, deltas, eps=eps, alpha=alpha, norm=norm, batch_dims=dims, has_aux=has_aux
        )
        if delta_clip is not None:
            moved = leaves_like(shifted(x, deltas, dims, delta_clip), deltas)
            deltas = jax.tree.map(jnp.subtract, moved, leaves_like(x, deltas))
        return jax.tree.map(lambda new, old: new.astype(old.dtype), deltas, start)

    start = _zero_deltas(targets.layout, x, delta_shape)
    deltas = jax.lax.stop_gradient(iterate(one_ascent, start, steps))
    return shifted(x, deltas, dims, input_clip), deltas


def input_gradients(
    f: Model, x: PyTree, y: Array, delta_shape: Shapes = None, **options: Unpack[Options]
) -> PyTree:
    """Return each example's ∇_x ℓ. Where `f` mixes examples, ℓ is their summed loss."""
    targets = Targets(y, **options)
    layout = targets.layout

    def total(deltas: PyTree) -> Array:
        losses = targets.losses(targets.outputs(f, shifted(x, deltas, len(layout.shape)))[0])
        return jnp.where(layout.example_weights(losses.dtype) == 0, 0, losses).sum()

    return jax.grad(total)(_zero_deltas(layout, x, delta_shape))


def check_batch(x: Array, y: Array) -> None:
    """Refuse a batch that is not stacked, with one label for each example."""
    chex.assert_rank(y, 2, custom_message=SHAPES)
    lay_out(y).check(x)


def _zero_deltas(layout: Layout, x: PyTree, shapes: Shapes) -> PyTree:
    """Return a δ of 0 for each example, made from `x` so that it varies over replicas alike."""
    layout.check(x)
    if shapes is None:
        return jax.tree.map(
            lambda leaf: jnp.zeros_like(leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else None,
            x,
        )
    return jax.tree.map(
        lambda leaf, shape: jnp.zeros_like(leaf, shape=(*layout.shape, *shape)),
        leaves_like(x, shapes),
        shapes,
    )


def _variance(values: Array, present: Array | None, ddof: int) -> Array:
    """Return the variance over the domains that are present."""
    if present is None:
        return values.var(axis=0, ddof=ddof)
    count = present.sum().astype(values.dtype)
    spread = average(jnp.square(values - average(values, present)[None]), present)
    return spread * count / jnp.maximum(count - ddof, 1)
