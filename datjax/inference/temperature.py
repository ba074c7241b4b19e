"""One number that divides the logits (Guo et al., 2017), fitted on held-out domains.

All that is needed of a domain is its log loss at a few temperatures, which a study records, so
that its archive is enough.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from datjax.inference.rule_fitting import HeldOut
from datjax.inference.saved import ADAPTATION, SavedModel
from datjax.support.messages import abbreviate_list
from datjax.support.metrics import log_loss, log_probabilities

log = logging.getLogger(__name__)
EXPONENTS = np.linspace(-6, 6, 25)  # of 2
RECORDED_EXPONENTS = EXPONENTS[8:]  # Studies store a loss for each, so they cannot change.
MOST_ROWS = 5000  # of one domain
PRIOR_SPREAD = 0.5  # of the temperature's natural logarithm, around no change


class LossCurve(NamedTuple):
    """One domain's log loss at the temperatures 2 ** exponents."""

    exponents: np.ndarray
    losses: Sequence[float] | np.ndarray
    rows: int


def loss_curve(domain: HeldOut, exponents: np.ndarray = EXPONENTS) -> LossCurve:
    """Return the curve of a domain whose outputs are logits without any temperature."""
    y, logits, weights, _ = _thinned(domain) if len(domain.y) > MOST_ROWS else domain
    losses = [round(log_loss(y, logits / 2**exponent, weights), 6) for exponent in exponents]
    return LossCurve(exponents, losses, domain.rows)


def _thinned(domain: HeldOut) -> HeldOut:
    """Return `MOST_ROWS` weighted rows whose loss stands for that of all.

    Where an outcome is rare, a few mistakes decide the temperature, and a uniform sample would
    lose most of them. So the rows are sorted by their error, and picked at even steps of it.
    """
    of_truth = log_probabilities(domain.outputs)[np.arange(len(domain.y)), domain.y]
    errors, order = -np.expm1(of_truth), np.argsort(of_truth)
    chances = errors + np.average(errors, weights=domain.weights) + 1e-12
    reached = np.cumsum((chances * domain.weights)[order])
    rows = order[np.searchsorted(reached, (np.arange(MOST_ROWS) + 0.5) / MOST_ROWS * reached[-1])]
    return HeldOut(domain.y[rows], domain.outputs[rows], 1 / chances[rows])


def fit_temperature(curves: Mapping[str, LossCurve]) -> float:
    """Return the likeliest temperature, under a prior that keeps it near 1 where rows are few.

    Every domain counts alike, so the rows count as many as their harmonic mean suggests.
    """
    from scipy.interpolate import CubicSpline

    first, last = max(curve.exponents[0] for curve in curves.values()), EXPONENTS[-1]
    exponents = np.arange(200 * first, 200 * last + 1) / 200
    # The logarithm keeps a spline from swinging where the loss falls steeply.
    splines = (CubicSpline(c.exponents, np.log(np.add(c.losses, 1e-6))) for c in curves.values())
    mean = np.mean([np.exp(spline(exponents)) for spline in splines], axis=0)
    rows = len(curves) ** 2 / sum(1 / curve.rows for curve in curves.values())
    best = int(np.argmin(rows * mean + (exponents * np.log(2) / PRIOR_SPREAD) ** 2 / 2))
    temperature = float(f"{2 ** exponents[best]:.4g}")
    if mean.argmin() == len(mean) - 1:
        log.warning("On the held-out domains, the model's probabilities are no better than chance.")
    if best == 0:
        log.warning(
            "The model may need a temperature below %.3g, the least that was tried.", temperature
        )
    log.info(
        "A temperature of %.3g takes the mean log loss on %s from %.3f to %.3f.",
        temperature,
        abbreviate_list(list(curves)),
        mean[exponents == 0].item(),
        mean[best],
    )
    return temperature


def with_temperature(model: SavedModel, temperature: float) -> SavedModel:
    """Return the model with this temperature in place of its own."""
    arrays = dict(model.arrays)
    # What an adaptation adds after the division must be divided too.
    for added in arrays.keys() & {f"{ADAPTATION}/bias", f"{ADAPTATION}/kernel"}:
        arrays[added] = arrays[added] * (model.spec.temperature / temperature)
    return dataclasses.replace(model.with_spec(temperature=temperature), arrays=arrays)
