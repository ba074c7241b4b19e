"""Fitting a trained model to a new domain, from a few labelled rows or from unlabelled ones.

DAT ascends on one δ for each training domain. Here the new domain gets a δ too, which descends.
This is our addition, not the paper's. The model `f` maps rows `[n, ...]` to logits `[n, class]` and
stays as it is. Every function works under `jit`.

`from_labels` lets the labels decide how much to change. The methods without labels can do great
harm where their assumptions fail, so each has a guard. A guard that declines gives the adaptation
that changes nothing, and its reason. One that accepts still lets at most 7% of the rows change
their class, unless similar rows then agree more often than before.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.example_libraries.optimizers import adam
from jax.flatten_util import ravel_pytree
from jax.scipy.special import entr
from jax.typing import ArrayLike

from datjax.core.batches import Layout
from datjax.core.losses import cross_entropy
from datjax.core.prior_widths import cross_validated_path

__all__ = ["Adaptation", "Choice", "centre", "from_labels", "infomax", "prior"]

Model = Callable[[Array], Any]  # which gives logits, or a tuple of them and of features

LEAST_SHARE = 1e-6  # keeps the logarithm of an absent class finite
LEAST_VARIANCE = 0.1  # of standardised inputs; a column that is constant in a domain has none
# The guards' limits were found by experiment: see docs/results.md.
FEWEST_ROWS, ROWS_A_CLASS = 50, 10
MOST_ENTROPY = 0.45  # of the predictions, over that of the classes' shares
MOST_ERROR = 0.1  # these three are shares of `_room`
MOST_GAP_AFTER = 0.22
LEAST_CHANGE = 0.45
SPREADS = 0.7, 1.4  # of a regression's predictions, over that in training
PULL = 1 / 3  # of `prior`'s estimate towards the training shares
# The share of rows whose class may change with no evidence, and so the most accuracy that is risked
MOST_CHANGED = 0.07
NEIGHBOURS, MOST_ANCHORS = 5, 1024  # rows whose agreement is evidence, and those they lie nearest
# The gain in that agreement which `infomax` must show, over the share of rows that it changes. It
# moves the boundaries away from the rows, which gives some gain whether it is right or not.
INFOMAX_EVIDENCE = 0.125
CHANCE_EVIDENCE = 0.6  # over the root of the rows' number: about two standard errors of that gain

# The priors among which `from_labels` chooses, as multiples of `_UNIT_PRIOR`. The first number is
# for the outputs' bias and slope, and the second, the prior's width, is for δ and the last layer.
PRIORS = np.array([(0.3, 0), (1, 0), (1, 0.5), (1, 1), (1, 2), (1, 4)])
NARROWEST = 1e-5  # stands for a width of 0, by which nothing could be divided
STANDARD_ERRORS = 0.5  # of a fit's gain in cross-validation, which are put down to chance
START_COST = 2  # a start from unlabelled rows needs as much evidence as this many wider priors


class Verdict(enum.IntEnum):
    """A guard's decision: to adapt, or its reason not to."""

    ADAPTED = 0
    FEW_ROWS = 1
    UNSURE = 2
    SKEWED = 3
    SAME_SHARES = 4
    OTHER_RANGE = 5


REASONS = {
    Verdict.FEW_ROWS: (
        f"it needs at least {FEWEST_ROWS} rows, and {ROWS_A_CLASS} for each class if there are any"
    ),
    Verdict.UNSURE: "the model is too unsure of these rows for its predictions to guide it",
    Verdict.SKEWED: "the rows do not seem to hold the classes in the expected shares",
    Verdict.SAME_SHARES: "the classes' shares seem to be about those of training",
    Verdict.OTHER_RANGE: "the rows do not seem to span the targets of training",
}


class Adaptation(NamedTuple):
    """The adapted model is `f(x · gain + shift) + bias`.

    `from_labels` also multiplies `f`'s outputs by `slope`, and adds its features times `kernel`.

    Attributes:
        gain: A scalar, or an array with the shape of one row or of its last axes.
        shift: An array with the shape of `gain`.
        bias: `[class]`.
        verdict: 0 unless the guard declined.
        slope: A positive scalar, or None.
        kernel: `[feature, class]`, or None.
        withheld: If the guard has held the adaptation back, the share of the rows whose class the
            whole of it would have changed. Otherwise 0, or None.
    """

    gain: Array
    shift: Array
    bias: Array
    verdict: Array
    slope: Array | None = None
    kernel: Array | None = None
    withheld: Array | None = None

    def move(self, x: Array) -> Array:
        """Return the rows as the model is to see them."""
        return x * jnp.broadcast_to(self.gain, x.shape) + jnp.broadcast_to(self.shift, x.shape)

    def apply(self, f: Model, x: Array) -> Array:
        """Return the adapted logits, for any rows of the new domain."""
        outputs, features = _outputs_and_features(f, self.move(x))
        if self.slope is not None:
            outputs = self.slope * outputs
        if self.kernel is not None:
            if not features:
                raise ValueError("This adaptation was fitted to an f that returns features too.")
            outputs = outputs + jnp.matmul(jnp.hstack(features), self.kernel, precision="highest")
        return outputs + self.bias[None]

    @property
    def declined(self) -> str | None:
        """The guard's reason for declining, or None. Not for use under `jit`."""
        return REASONS.get(Verdict(int(self.verdict)))


class Choice(NamedTuple):
    """What the labels made `from_labels` choose.

    Attributes:
        width: The width of the prior on δ and the last layer, from 0 to 4, as a weighted mean.
        used_start: Whether the fits that built on `start` have most of the weight.
        held_out: `[n, class]`: each row's outputs from the fits that left it out. Their score is a
            little too good, since the same rows chose the width.
    """

    width: Array
    used_start: Array
    held_out: Array


def from_labels(
    f: Model,
    x: ArrayLike,
    y: ArrayLike,
    *,
    start: Adaptation | None = None,
    movable: ArrayLike = True,
    weights: ArrayLike | None = None,
) -> tuple[Adaptation, Choice]:
    """Fit the new domain's δ and a change to the last layer, from a few labelled rows.

    The change minimises the rows' summed loss under a Gaussian prior around no change. It is fitted
    for six priors, from one that moves only the outputs' bias and slope to a wide one. Those fits
    and the unchanged model are then averaged, each weighted by its likelihood in five-fold
    cross-validation. So labels that show no gain change little, and there is no guard.

    Args:
        f: The trained model, in evaluation. It may return a tuple `(outputs, features, ...)`, with
            one or more arrays `[n, feature]`, on which a change to the last layer is then fitted.
        x: Rows drawn at random from the new domain, scaled as for `infomax`.
        y: Their classes, as integers `[n]`. Or a regression's targets, as floats `[n, target]`, on
            a scale on which each varied by about 1 in training. Their loss is a smooth Huber loss.
            A label that is no class is refused, or under `jit` makes the adaptation NaN.
        start: A δ from the domain's unlabelled rows, such as `infomax(..., guard=False)` gives.
            Everything is fitted with and without it, and cross-validation weighs those fits too.
        movable: As for `infomax`.
        weights: `[n]`: how many rows each one counts as, which is 0 for padding.

    Returns:
        The adaptation, and what was chosen.

    >>> sides = jnp.tile(jnp.array([[-1.0], [1.0]]), (10, 1))
    >>> f = lambda x: jnp.concatenate([-x, x], axis=1)
    >>> y = jnp.tile(jnp.array([0, 1]), 10)
    >>> adapted, choice = jax.jit(from_labels, static_argnums=0)(f, sides + 1.5, y)
    >>> f(sides[:2] + 1.5).argmax(axis=1), adapted.apply(f, sides[:2] + 1.5).argmax(axis=1)
    (Array([1, 1], dtype=int32), Array([0, 1], dtype=int32))
    """
    labelled = _labelled(f, x, y, weights)
    shape, dtype = jnp.shape(movable) or labelled.x.shape[1:], labelled.x.dtype
    deltas = [(1, 0), *([] if start is None else [(start.gain, start.shift)])]
    gains, shifts = (
        jnp.stack([jnp.broadcast_to(part, shape).astype(dtype) for part in parts])
        for parts in zip(*deltas, strict=True)
    )
    is_movable = jnp.broadcast_to(movable, shape)
    fits, held_out = jax.lax.map(
        lambda delta: _fits_by_prior(f, labelled, is_movable, *delta), (gains, shifts)
    )

    # Both are [start, prior]. Each step away from the trained model must be earned.
    steps_away = np.arange(1 + len(PRIORS)) + START_COST * np.arange(len(deltas))[:, None]
    by_row = jax.vmap(jax.vmap(labelled.log_likelihoods))(held_out)
    chance = jnp.sqrt(jnp.square(by_row - by_row[:, :1]) @ labelled.weights)
    merits = by_row @ labelled.weights - STANDARD_ERRORS * chance
    merits -= labelled.caution(held_out.shape[-1]) * steps_away.astype(dtype)
    # If nothing is finite, the trained model stands.
    merits = jnp.where(jnp.isfinite(merits), merits, -jnp.inf).at[0, 0].max(jnp.finfo(dtype).min)
    shares = jax.nn.softmax(merits, axis=None)

    def averaged(by_fit: Array) -> Array:
        return jnp.tensordot(shares, jnp.nan_to_num(by_fit), 2, precision="highest")

    adaptation = jax.tree.map(averaged, fits)
    if labelled.has_classes:  # under jit, a label that is no class cannot be refused
        is_stray = (labelled.y < 0) | (labelled.y >= held_out.shape[-1])
        adaptation = adaptation._replace(bias=jnp.where(is_stray.any(), jnp.nan, adaptation.bias))
    width = shares.sum(axis=0) @ jnp.asarray([0, *PRIORS[:, 1]], dtype)
    choice = Choice(width, shares[0].sum() < 0.5, averaged(held_out))
    return adaptation._replace(verdict=jnp.int32(0)), choice


def infomax(
    f: Model,
    x: ArrayLike,
    shares: ArrayLike,
    *,
    new_shares: ArrayLike | None = None,
    accuracy: ArrayLike = 0.0,
    movable: ArrayLike = True,
    weights: ArrayLike | None = None,
    steps: int = 50,
    lr: ArrayLike = 0.01,
    guard: ArrayLike = True,
) -> Adaptation:
    """Fit gains and shifts of the inputs that make predictions sure and keep the classes' shares.

    With p = softmax f(x·exp(g) + b), full-batch Adam lowers E[H(p)] + KL(E[p] ‖ shares) from
    g = b = 0. For equal shares that is the information maximisation of SHOT (Liang et al., 2020).

    Args:
        f: The trained model, in evaluation.
        x: Rows of the new domain, on a scale on which each input varied by about 1 in training.
        shares: `[class]`: how much of the training batches each class made up.
        new_shares: Those of the new domain, if they are known to differ. They also set `bias`.
        accuracy: The model's accuracy on held-out rows of its training domains, from 0 to 1. The
            guard trusts one that is nearly always right there, however unsure it is.
        movable: False for inputs to leave alone, such as categories. Its shape is that of the gain
            and the shift: a row's, or `[channel]` to share them along the other axes.
        weights: `[n]`: 1 for a row, and 0 for padding.
        steps: The number of Adam's steps.
        lr: Adam's rate.
        guard: If false, it never declines, and never stops short.

    >>> sides = jnp.tile(jnp.array([[-1.0], [1.0]]), (50, 1))
    >>> f = lambda x: 4 * jnp.concatenate([-x, x], axis=1)
    >>> adapted = infomax(f, sides + 0.5, shares=[0.5, 0.5])
    >>> adapted.declined, bool(adapted.shift[0] < 0)
    (None, True)
    """
    site = _site(f, x, shares, new_shares, weights)

    def adaptation(delta: Array) -> Adaptation:
        log_gain, shift = jnp.where(jnp.broadcast_to(movable, delta.shape), delta, 0)
        return site.unmoved._replace(gain=jnp.exp(log_gain), shift=shift)

    def loss(delta: Array) -> Array:
        logits = adaptation(delta).apply(f, site.x)
        mix = site.mean(jax.nn.softmax(logits))
        return site.entropy(logits) + mix @ (jnp.log(mix + LEAST_SHARE) - jnp.log(site.target))

    start, update, delta_of = adam(lambda step: lr)
    state = jax.lax.fori_loop(
        0,
        steps,
        lambda step, state: update(step, jax.grad(loss)(delta_of(state)), state),
        start(jnp.zeros((2, *(jnp.shape(movable) or site.x.shape[1:])), site.x.dtype)),
    )
    return _guarded_move(f, site, adaptation(delta_of(state)), accuracy, INFOMAX_EVIDENCE, guard)


def centre(
    f: Model,
    x: ArrayLike,
    shares: ArrayLike,
    *,
    new_shares: ArrayLike | None = None,
    accuracy: ArrayLike = 0.0,
    movable: ArrayLike = True,
    weights: ArrayLike | None = None,
    guard: ArrayLike = True,
) -> Adaptation:
    """Standardise the new domain by its own rows: (x − mean) / √max(variance, 0.1).

    `f` must have been trained on domains that were each standardised so. The arguments are those
    of `infomax`. With `new_shares`, the means are those that the rows would have in `shares`, as
    far as the model's predictions tell.
    """
    site = _site(f, x, shares, new_shares, weights)
    classes = jax.nn.softmax(site.unmoved.apply(f, site.x))
    as_in_training = site.weights * (classes @ jnp.exp(-site.unmoved.bias))
    gain, shift = standardising(site.x, as_in_training, movable)
    return _guarded_move(f, site, site.unmoved._replace(gain=gain, shift=shift), accuracy, 0, guard)


def centre_quantities(
    f: Model,
    x: ArrayLike,
    explained: ArrayLike,
    *,
    movable: ArrayLike = True,
    weights: Array,
    guard: ArrayLike = True,
) -> Adaptation:
    """Centre the rows for a model of standardised targets, whose R² in training is `explained`.

    Centring gives the rows the mean target of training. If their predictions spread as they did
    there, the rows are at least no narrow part of the targets' range.
    """
    rows, counted = jnp.asarray(x), weights.astype(float)
    gain, shift = standardising(rows, counted, movable)
    centred = Adaptation(gain, shift, jnp.zeros(jax.eval_shape(f, rows).shape[1:]), jnp.int32(0))
    before, after = (
        jnp.sqrt(outputs.var(axis=0, where=weights[:, None]).mean() / jnp.maximum(explained, 0))
        for outputs in (f(rows), centred.apply(f, rows))
    )
    doubts = {
        Verdict.FEW_ROWS: counted.sum() < FEWEST_ROWS,
        Verdict.OTHER_RANGE: ~((jnp.minimum(before, after) >= SPREADS[0]) & (after <= SPREADS[1])),
    }
    return _unless(doubts, centred, guard)


def prior(
    f: Model,
    x: ArrayLike,
    shares: ArrayLike,
    *,
    new_shares: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    guard: ArrayLike = True,
) -> Adaptation:
    """Correct for a change in the classes' shares alone: bias = log(new / old shares).

    Unless they are given, the new shares are estimated by EM (Saerens et al., 2002). The guard
    pulls each iterate a third of the way to `shares`, since a model that is not calibrated sends
    the plain estimate to one class. Inputs that have moved can look like new shares, so the guard
    also shrinks the bias until at most 7% of the rows change their class. The arguments are those
    of `infomax`.
    """
    site = _site(f, x, shares, new_shares, weights)
    if new_shares is not None:
        return site.unmoved
    logits, pull = _outputs_and_features(f, site.x)[0], jnp.where(guard, PULL, 0)

    def step(_: Array, estimate: Array) -> Array:
        posteriors = jax.nn.softmax(logits + _bias(site.target, estimate)[None])
        return (1 - pull) * site.mean(posteriors) + pull * site.target

    estimate = jax.lax.fori_loop(0, 100, step, site.target)
    change = _distance(estimate, site.target) / (1 - pull)
    doubts = {
        Verdict.FEW_ROWS: site.has_few_rows,
        Verdict.UNSURE: jnp.isnan(change),
        Verdict.SAME_SHARES: change < LEAST_CHANGE * _room(site.target),
    }
    proposal = site.unmoved._replace(bias=_bias(site.target, estimate))
    changed = site.changed(logits, logits + proposal.bias[None])
    return _unless(doubts, _held_back(lambda x: logits, site, proposal, changed, guard), guard)


def part_way(start: Adaptation, end: Adaptation, fraction: ArrayLike) -> Adaptation:
    """Return the adaptation whose δ and bias lie this fraction of the way from `start` to `end`."""
    gain, shift, bias = jax.tree.map(lambda a, b: a + fraction * (b - a), start[:3], end[:3])
    return end._replace(gain=gain, shift=shift, bias=bias)


def standardising(
    x: Array, weights: Array | np.ndarray, movable: ArrayLike = True
) -> tuple[Array, Array]:
    """Return the gain and the shift that give the weighted rows mean 0 and variance 1."""
    shared = tuple(range(x.ndim - 1 - jnp.ndim(movable))) if jnp.ndim(movable) else ()

    def average(values: Array) -> Array:
        return jnp.tensordot(weights / weights.sum(), values, 1).mean(shared)

    mean = average(x)
    variance = average(jnp.square(x - jnp.broadcast_to(mean, x.shape)))
    gain = jax.lax.rsqrt(jnp.maximum(variance, LEAST_VARIANCE))
    return jnp.where(movable, gain, 1), jnp.where(movable, -mean * gain, 0)


def _outputs_and_features(f: Model, x: Array) -> tuple[Array, list[Array]]:
    result = f(x)
    outputs, *features = result if isinstance(result, tuple) else (result,)
    return outputs, features


class _Change(NamedTuple):
    """The parameters that `from_labels` fits. All are 0 where nothing changes."""

    bias: Any
    log_slope: Any
    shift: Any
    gain: Any  # less 1
    kernel: Any  # in units in which it moves the outputs by as much as they vary among the rows


_UNIT_PRIOR = _Change(bias=1.0, log_slope=0.3, shift=0.5, gain=0.25, kernel=0.7)  # deviations
_TARGET_BIAS = 0.5  # the unit of a regression's bias, in deviations of its target
_LEAST_SPREAD = 0.1  # of outputs, so that a model that is constant on the rows can still learn


class _Labelled(NamedTuple):
    """The new domain's labelled rows."""

    x: Array
    y: Array
    weights: Array

    @property
    def has_classes(self) -> bool:
        return jnp.issubdtype(self.y.dtype, jnp.integer)

    def mean(self, values: Array) -> Array:
        return (self.weights / jnp.maximum(self.weights.sum(), 1e-12)) @ values

    def losses(self, before: Array) -> Callable[[Array], Array]:
        """Return the function from outputs to each row's loss, given the outputs to improve on."""
        if self.has_classes:
            return lambda logits: cross_entropy(logits, self.y)
        # The errors' scale is that of the rows about their median error, and of one typical row.
        errors = self.y - before
        median = jnp.nanmedian(jnp.where(self.weights[:, None] > 0, errors, jnp.nan), axis=0)
        scale = (self.weights @ abs(errors - median[None]) + 0.4) / self.weights.sum()
        return lambda outputs: jnp.hypot((outputs - self.y) / scale[None], 0.5).sum(axis=-1)

    def log_likelihoods(self, outputs: Array) -> Array:
        """Return that of each label. For targets it is Laplace's, at the scale that fits best."""
        if self.has_classes:
            return -cross_entropy(outputs, self.y)
        errors = abs(outputs - self.y)
        scale = self.mean(errors)[None] + 1e-6
        return -(errors / scale + jnp.log(scale)).sum(axis=-1)

    def caution(self, outputs: int) -> float:
        """Return the log likelihood that each wider prior must gain.

        A label of two classes, or one noisy number, says little, so chance often favours a change.
        """
        return 1 / (outputs - 1) if self.has_classes else 1.0


def _labelled(f: Model, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None) -> _Labelled:
    """Check the arguments of `from_labels`, and gather them."""
    rows, labels = jnp.asarray(x), jnp.asarray(y)
    chex.assert_type(rows, float)
    outputs, _ = jax.eval_shape(lambda rows: _outputs_and_features(f, rows), rows)
    chex.assert_rank(outputs, 2)
    has_classes = jnp.issubdtype(labels.dtype, jnp.integer)
    if labels.shape != (outputs.shape[:1] if has_classes else outputs.shape):
        raise ValueError(
            f"For outputs of the shape {outputs.shape}, y must hold an integer class for each row, "
            f"or for a regression floats of that shape. It holds {labels.dtype} of the shape "
            f"{labels.shape}."
        )
    if has_classes and outputs.shape[1] < 2:
        raise ValueError("f must give a logit for each class, so at least two.")
    counted = jnp.asarray(jnp.ones(len(rows)) if weights is None else weights, rows.dtype)
    chex.assert_shape(counted, rows.shape[:1])
    if not any(isinstance(values, jax.core.Tracer) for values in (y, weights)):
        is_real = slice(None) if weights is None else np.asarray(weights) > 0
        _check_labels(np.asarray(y)[is_real], outputs.shape[1])
    # Padding becomes a copy of a real row, so that nothing in it can be NaN.
    real = jnp.where(counted > 0, jnp.arange(len(rows)), jnp.argmax(counted))
    return _Labelled(rows[real], labels[real], counted)


def _check_labels(y: np.ndarray, outputs: int) -> None:
    """Refuse labels that would pass for no evidence, or for a regression's targets."""
    if y.ndim == 1 and not np.isin(y, np.arange(outputs)).all():
        raise ValueError(
            f"y must hold classes from 0 to {outputs - 1}. Give a row without a label the weight 0."
        )
    if y.ndim == 2 and outputs > 1 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        raise ValueError("y looks like one-hot classes. Pass y.argmax(axis=1).")


def _fits_by_prior(
    f: Model, labelled: _Labelled, movable: Array, gain: Array, shift: Array
) -> tuple[Adaptation, Array]:
    """Return the adaptations and the held-out outputs: of this δ alone, and then for each prior."""
    start = Adaptation(gain, shift, jnp.zeros(()), jnp.zeros((), gain.dtype))
    before, blocks = _outputs_and_features(f, start.move(labelled.x))
    typical = labelled.mean(before)
    variation = before - typical[None]
    if labelled.has_classes:  # whose probabilities ignore what all logits have in common
        variation -= variation.mean(axis=1, keepdims=True)
    spread = jnp.hypot(jnp.sqrt(labelled.mean(variation**2).mean()), _LEAST_SPREAD)
    centres = jnp.hstack([jnp.zeros(0, gain.dtype), *map(labelled.mean, blocks)])
    scales = [_feature_scales(labelled, block) / len(blocks) ** 0.5 for block in blocks]

    def adaptation(change: _Change) -> Adaptation:
        slope, bias, kernel = jnp.exp(change.log_slope), change.bias, None
        if not labelled.has_classes:  # the slope turns about the rows' mean prediction
            bias = _TARGET_BIAS * bias + (1 - slope) * typical
        if blocks:
            kernel = spread * jnp.hstack(scales)[:, None] * change.kernel
            bias = bias - jnp.matmul(centres, kernel, precision="highest")
        return start._replace(
            gain=gain * (1 + jnp.where(movable, change.gain, 0)),
            shift=shift + jnp.where(movable, change.shift, 0),
            bias=bias,
            slope=slope,
            kernel=kernel,
        )

    shapes = _Change(typical.shape, (), gain.shape, gain.shape, (len(centres), len(typical)))

    def filled(values: _Change) -> _Change:
        return _Change(*map(jnp.full, shapes, values, [gain.dtype] * len(shapes)))

    def deviations(of_outputs: float, width: float) -> Array:
        factors = [of_outputs] * 2 + [max(width, NARROWEST)] * 3
        return ravel_pytree(filled(_Change(*np.multiply(_UNIT_PRIOR, factors))))[0]

    unchanged, change_of = ravel_pytree(filled(_Change(0, 0, 0, 0, 0)))
    path = cross_validated_path(
        lambda vector: adaptation(change_of(vector)).apply(f, labelled.x),
        labelled.losses(before),
        jnp.stack([deviations(*multiples) for multiples in PRIORS]),
        labelled.weights,
    )
    vectors = jnp.vstack([unchanged, path.parameters])
    fits = jax.vmap(lambda vector: adaptation(change_of(vector)))(vectors)
    return fits, jnp.concatenate([before[None], path.held_out])


def _feature_scales(labelled: _Labelled, features: Array) -> Array:
    """Return factors that give the centred rows a length of about 1.

    Few rows tell little of one feature's variance, so each is averaged with that of all.
    """
    variances = labelled.mean(jnp.square(features - labelled.mean(features)[None]))
    total = (variances + variances.mean()) / 2 * len(variances)
    least = 1e-3 * labelled.mean(jnp.square(features)).sum() + 1e-12  # for rows that are all alike
    return jax.lax.rsqrt(total + least)


class _Site(NamedTuple):
    """The new domain's rows, and what is expected of them."""

    x: Array
    weights: Array
    target: Array  # the classes' shares
    unmoved: Adaptation  # allows for those alone

    @property
    def has_few_rows(self) -> Array:
        return self.weights.sum() < max(FEWEST_ROWS, ROWS_A_CLASS * len(self.target))

    def mean(self, values: Array) -> Array:
        return self.weights @ values / self.weights.sum()

    def entropy(self, logits: Array) -> Array:
        logs = jax.nn.log_softmax(logits)
        return -self.mean((jnp.exp(logs) * logs).sum(axis=-1))

    def gap(self, logits: Array) -> Array:
        """Return the distance between the predicted classes' shares and the target."""
        return _distance(self.predicted_shares(logits), self.target)

    def predicted_shares(self, logits: Array) -> Array:
        classes = logits.argmax(axis=-1)
        return self.mean(jax.nn.one_hot(classes, len(self.target), dtype=self.x.dtype))

    def changed(self, before: Array, after: Array) -> Array:
        """Return the share of the rows whose class differs between these logits."""
        return self.mean((before.argmax(axis=-1) != after.argmax(axis=-1)).astype(self.x.dtype))

    def agreement(self) -> Callable[[Array], Array]:
        """Return the function from logits to how far rows share their neighbours' class.

        That is Cohen's κ, from 0 for chance to 1. Nearness is the cosine between centred rows.
        """
        flat = self.x.reshape(len(self.x), -1)
        flat -= self.mean(flat)[None]
        flat *= jax.lax.rsqrt(jnp.square(flat).sum(axis=1, keepdims=True) + 1e-12)
        anchors = np.arange(0, len(flat), math.ceil(len(flat) / MOST_ANCHORS))
        is_other = (self.weights > 0)[None] & (anchors[:, None] != jnp.arange(len(flat))[None])
        nearness = jnp.where(is_other, flat[anchors] @ flat.T, -jnp.inf)
        _, neighbours = jax.lax.top_k(nearness, min(NEIGHBOURS, len(flat)))

        def kappa(logits: Array) -> Array:
            classes = logits.argmax(axis=-1)
            is_same = (classes[neighbours] == classes[anchors, None]).astype(self.x.dtype)
            observed = jnp.average(is_same.mean(axis=1), weights=self.weights[anchors])
            by_chance = jnp.square(self.predicted_shares(logits)).sum()
            return (observed - by_chance) / (1 - by_chance + LEAST_SHARE)

        return kappa


def _site(
    f: Model,
    x: ArrayLike,
    shares: ArrayLike,
    new_shares: ArrayLike | None,
    weights: ArrayLike | None,
) -> _Site:
    """Check the arguments that all methods share, and gather them."""
    rows = jnp.asarray(x)
    chex.assert_type(rows, float)
    outputs, _ = jax.eval_shape(lambda rows: _outputs_and_features(f, rows), rows)

    def normalised(counts: ArrayLike) -> Array:
        array = jnp.asarray(counts, rows.dtype)
        message = "f must give a logit for each class, and shares must have an entry for each"
        chex.assert_shape(array, outputs.shape[1:], custom_message=message)
        return jnp.maximum(array / array.sum(), LEAST_SHARE)

    old, target = normalised(shares), normalised(shares if new_shares is None else new_shares)
    counted = jnp.asarray(jnp.ones(len(rows)) if weights is None else weights, rows.dtype)
    chex.assert_shape(counted, rows.shape[:1])
    rows = Layout(counted.shape, 1, weights=counted).finite(rows)
    one, zero = jnp.ones((), rows.dtype), jnp.zeros((), rows.dtype)
    return _Site(rows, counted, target, Adaptation(one, zero, _bias(old, target), jnp.int32(0)))


def _guarded_move(
    f: Model,
    site: _Site,
    proposal: Adaptation,
    accuracy: ArrayLike,
    evidence: float,
    guard: ArrayLike,
) -> Adaptation:
    """Return the `proposal`, unless the rows do not seem to hold the expected shares.

    Moving the inputs forces those shares on the rows, whether they hold them or not.
    With many classes, skewed rows resist that, which shows afterwards. With two or three a shift
    can reach any shares, so the unadapted model must nearly have found them already. The fourth
    power allows it a gap of 0.06 for two equal classes, 0.2 for three, and 0.66 for ten.

    Some skewed rows pass those tests. But forcing them into other shares splits up rows that are
    alike, whereas undoing a true offset brings such rows together. So the proposal is held back
    unless their agreement rises by more than chance, and by more than `evidence` times the share
    of rows that it changes.
    """
    before, after = site.unmoved.apply(f, site.x), proposal.apply(f, site.x)
    room = _room(site.target)
    plausible = (site.gap(before) <= room**4) & (site.gap(after) <= MOST_GAP_AFTER * room)
    sure = site.entropy(before) <= MOST_ENTROPY * entr(site.target).sum()
    # Smoothed labels or an early checkpoint make a model unsure of classes that it tells apart.
    accurate = 1 - accuracy <= MOST_ERROR * room
    doubts = {
        Verdict.FEW_ROWS: site.has_few_rows,
        Verdict.UNSURE: ~(sure | accurate),
        Verdict.SKEWED: ~(plausible & jnp.isfinite(after).all()),
    }
    agreement, changed = site.agreement(), site.changed(before, after)
    by_chance = CHANCE_EVIDENCE * jax.lax.rsqrt(site.weights.sum())
    is_confirmed = agreement(after) - agreement(before) > jnp.maximum(evidence * changed, by_chance)
    return _unless(doubts, _held_back(f, site, proposal, changed, ~is_confirmed & guard), guard)


def _held_back(
    f: Model, site: _Site, proposal: Adaptation, changed: Array, applies: ArrayLike
) -> Adaptation:
    """Return the longest step towards the `proposal` that changes the class of few enough rows.

    `changed` is the share of the rows whose class the whole step changes.
    """

    def is_too_far(twentieths: Array) -> Array:
        after = part_way(site.unmoved, proposal, twentieths / 20).apply(f, site.x)
        return (twentieths > 0) & applies & (site.changed(before, after) > MOST_CHANGED)

    before, whole = site.unmoved.apply(f, site.x), jnp.array(20, site.x.dtype)
    taken = jax.lax.while_loop(is_too_far, lambda left: left - 1, whole)
    withheld = jnp.where(taken < whole, changed, 0)
    return part_way(site.unmoved, proposal, taken / 20)._replace(withheld=withheld)


def _unless(doubts: dict[Verdict, Array], proposal: Adaptation, guard: ArrayLike) -> Adaptation:
    """Return the `proposal`, unless a doubt holds. The first that does is the verdict."""
    verdict = jnp.select([doubt & guard for doubt in doubts.values()], list(map(int, doubts)))
    parts = (proposal.gain, 1), (proposal.shift, 0), (proposal.bias, 0)
    gain, shift, bias = (jnp.where(verdict == 0, part, neutral) for part, neutral in parts)
    withheld = None if proposal.withheld is None else jnp.where(verdict == 0, proposal.withheld, 0)
    return Adaptation(gain, shift, bias, verdict.astype(jnp.int32), withheld=withheld)


def _bias(old: Array, new: Array) -> Array:
    return jnp.log(jnp.maximum(new, LEAST_SHARE) / old)


def _distance(shares: Array, others: Array) -> Array:
    """Return the total variation distance between two sets of shares."""
    return jnp.abs(shares - others).sum() / 2


def _room(shares: Array) -> Array:
    """Return the distance from `shares` of rows that are all of the commonest class."""
    return 1 - shares.max()
