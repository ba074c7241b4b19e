"""One number that divides the logits (Guo et al., 2017), fitted on held-out domains.

All that is needed of a domain is its log loss at a few temperatures, which a study can record.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from datjax.errors import UserError
from datjax.inference.saved import ADAPTATION, SavedModel
from datjax.inference.scoring import Scored
from datjax.support.messages import abbreviate_list
from datjax.support.metrics import log_loss

log = logging.getLogger(__name__)
EXPONENTS = np.linspace(-2, 6, 17)  # of 2. Studies store a loss for each, so they cannot change.
MOST_ROWS = 5000  # of one domain

Losses = Sequence[float] | np.ndarray  # at each of EXPONENTS


def losses(y: np.ndarray, logits: np.ndarray) -> list[float]:
    """Return one domain's log loss at each temperature of `EXPONENTS`."""
    if len(y) > MOST_ROWS:
        rows = np.random.default_rng(0).choice(len(y), MOST_ROWS, replace=False)
        y, logits = y[rows], logits[rows]
    return [round(log_loss(y, logits / 2**exponent), 6) for exponent in EXPONENTS]


def losses_by_domain(scored: Scored) -> dict[str, Losses]:
    """Return each unseen domain's losses, for the model without its present temperature."""
    scored.model.spec.require_classes("A temperature")
    if seen := [repr(name) for name in scored.domain.names if scored.trained_on(name)]:
        raise UserError(
            f"The model trained on {abbreviate_list(seen)}, where its confidence says nothing of a "
            "new domain. Give only domains that it has not seen, or a study that held each one out."
        )
    before = scored.model.spec.temperature
    return {name: losses(y, before * logits) for name, y, logits in scored.by_domain()}


def calibrated(model: SavedModel, by_domain: Mapping[str, Losses]) -> SavedModel:
    """Return the model with the temperature of the least mean loss. Every domain counts alike."""
    from scipy.interpolate import CubicSpline

    mean = np.mean(list(by_domain.values()), axis=0)
    if not mean[0] > mean.min():
        raise UserError(
            "The held-out rows hold too few mistakes to fit a temperature: the more confident the "
            "model, the better it would score. Give it more rows, or leave it as it is."
        )
    best = int(mean.argmin())
    near = np.linspace(EXPONENTS[best - 1], EXPONENTS[min(best + 1, len(mean) - 1)], 201)
    curve = CubicSpline(EXPONENTS, mean)(near)
    temperature = round(float(2 ** near[curve.argmin()]), 3)
    if best == len(mean) - 1:
        log.warning("On the held-out domains, the model's probabilities are no better than chance.")
    log.info(
        "A temperature of %.3g takes the mean log loss on %s from %.3f to %.3f.",
        temperature,
        abbreviate_list(list(by_domain)),
        mean[EXPONENTS == 0].item(),
        curve.min(),
    )
    spec = model.spec.model_copy(update={"temperature": temperature})
    origin = model.origin | {"calibrated_on": list(by_domain)}
    arrays = dict(model.arrays)
    # What an adaptation adds after the division must be divided too.
    for added in arrays.keys() & {f"{ADAPTATION}/bias", f"{ADAPTATION}/kernel"}:
        arrays[added] = arrays[added] * (model.spec.temperature / temperature)
    return dataclasses.replace(model, spec=spec, origin=origin, arrays=arrays)
