"""Giving a model a temperature, a threshold, sets or intervals, from held-out domains."""

import dataclasses
import logging
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

import numpy as np

from datjax.data.decisions import Decisions, Goal, Threshold
from datjax.data.positive_class import is_in_doubt
from datjax.errors import UserError
from datjax.inference import temperature
from datjax.inference.decision_scores import decision_scores
from datjax.inference.rule_fitting import HeldOut, fit_intervals, fit_sets, fit_threshold
from datjax.inference.saved import SavedModel
from datjax.inference.scoring import Scored
from datjax.support.messages import abbreviate_list, option, warn
from datjax.support.metrics import weights_or_ones
from datjax.training.model_spec import ModelSpec

log = logging.getLogger(__name__)
CALIBRATION = "calibration"  # in a model's origin: how its decisions fared on each held-out domain
CALIBRATED_ON = "calibrated_on"  # and the names of those domains
OF_OTHER_CLASS: dict[Goal, Goal] = {
    "sensitivity": "specificity",
    "specificity": "sensitivity",
    "threshold": "threshold",
}


class Goals(NamedTuple):
    """What the user asks of a model's decisions. None means that it was not said."""

    sensitivity: float | None = None
    specificity: float | None = None
    threshold: float | None = None
    coverage: float | None = None

    @property
    def for_threshold(self) -> dict[Goal, float]:
        """Those of the goals that are set and that decide a threshold."""
        levels = ((goal, getattr(self, goal)) for goal in get_args(Goal))
        return {goal: float(level) for goal, level in levels if level is not None}

    def check(self, spec: ModelSpec) -> None:
        """Refuse goals that are no shares, that clash, or that do not suit this model."""
        for goal, level in self._asdict().items():
            if level is not None and not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
                raise UserError(
                    f"--{goal} lies between 0 and 1, such as 0.9, and is not {level!r}."
                )
        flags = [f"--{goal}" for goal in self.for_threshold]
        if len(flags) > 1:
            raise UserError(f"{' and '.join(flags)} each decide the threshold. Give only one.")
        if flags:
            spec.require_two_classes(flags[0])
        if spec.quantities and self.coverage is None and not spec.decisions.intervals:
            raise UserError(
                "A temperature needs a model of classes, and this one is a regression. For "
                f"intervals, add {option('coverage', 0.9)}."
            )

    def with_those_of(self, spec: ModelSpec) -> "Goals":
        """Add the goals that a model has already, since a new temperature moves its rules."""
        goals = self._asdict()
        if (old := spec.decisions.threshold) and not self.for_threshold:
            goal, level = old.goal, old.level
            if old.positive != spec.positive_number:  # the same goal, as the other class sees it
                goal, level = OF_OTHER_CLASS[goal], 1 - level if goal == "threshold" else level
            goals[goal] = level
        if spec.decisions.conformal and self.coverage is None:
            goals["coverage"] = spec.decisions.conformal.coverage
        return Goals(**goals)

    @property
    def need_predictions(self) -> bool:
        return any(self._replace(threshold=None))


class Evidence(NamedTuple):
    """What is known of each held-out domain: its predictions, or else only its losses."""

    predictions: Mapping[str, HeldOut]  # whose logits have no temperature
    curves: Mapping[str, temperature.LossCurve]


def warn_of_doubtful_positive(model: SavedModel) -> None:
    """Warn if nobody has named the positive class, and its being the rarer one means little."""
    spec, is_named = model.spec, {"positive", "negative"} & set(model.roles or ())
    if is_named or not spec.class_shares or not is_in_doubt(spec.classes, spec.class_shares):
        return
    warn(
        f"The classes are about equally common, and {spec.positive_class!r} is taken as the one to "
        f"find. For the other, pass {option('positive', spec.classes[1 - spec.positive_number])}."
    )


def evidence_of(scored: Scored) -> Evidence:
    """Return the model's own predictions for labelled rows of domains that it has not seen."""
    if seen := list(map(repr, scored.seen)):
        raise UserError(
            f"The model trained on {abbreviate_list(seen)}, where its confidence says nothing of a "
            "new domain. Give only domains that it has not seen, or a study that held each one "
            "out. To calibrate on new rows of the same domains, leave out the column that names "
            "them."
        )
    spec, y = scored.model.spec, scored.y
    outputs = scored.logits.astype(np.float64) * spec.temperature
    if spec.quantities:
        y, outputs = (spec.quantities.standardise(part) for part in (y, outputs))
    rows = HeldOut(y, outputs, weights_or_ones(scored.weights, len(y)))
    domains = enumerate(scored.domain.names)
    return Evidence({name: rows.where(scored.domain.codes == i) for i, name in domains}, {})


def calibrated(model: SavedModel, evidence: Evidence, goals: Goals) -> SavedModel:
    """Return the model with rules that meet the goals, and a temperature if it has classes."""
    domains = dict(evidence.predictions)
    origin = _without_table(model) | {CALIBRATED_ON: list(domains or evidence.curves)}
    if model.spec.classes:
        curves = {name: temperature.loss_curve(domain) for name, domain in domains.items()}
        divisor = temperature.fit_temperature(curves or evidence.curves)
        model = temperature.with_temperature(model, divisor)
        domains = {name: d._replace(outputs=d.outputs / divisor) for name, d in domains.items()}
    model = model.with_spec(decisions=_decisions(model.spec, list(domains.values()), goals))
    if domains and any(goals):
        origin[CALIBRATION] = [_row(model.spec, name, domain) for name, domain in domains.items()]
    return _announced(dataclasses.replace(model, origin=origin))


def with_threshold(model: SavedModel, probability: float) -> SavedModel:
    """Return the model with this threshold, and otherwise as it is."""
    threshold = _decisions(model.spec, [], Goals(threshold=probability)).threshold
    changed = dataclasses.replace(model.with_threshold(threshold), origin=_without_table(model))
    return _announced(changed)


def _without_table(model: SavedModel) -> dict[str, Any]:
    """Return the model's origin, without the scores of its present rules."""
    return {name: fact for name, fact in model.origin.items() if name != CALIBRATION}


def _announced(model: SavedModel) -> SavedModel:
    if threshold := model.spec.decisions.threshold:
        log.info(
            "The model predicts %r where its probability is at least %.3g.",
            model.spec.positive_class,
            threshold.probability,
        )
    return model


def _decisions(spec: ModelSpec, domains: list[HeldOut], goals: Goals) -> Decisions:
    """Fit a rule for each goal."""
    rules: dict[str, Any] = {}
    for goal, level in goals.for_threshold.items():
        if goal == "threshold":
            log_odds = math.log(level / (1 - level))
            rules["threshold"] = Threshold(
                positive=spec.positive_number, log_odds=log_odds, goal="threshold", level=level
            )
        else:
            rules["threshold"] = fit_threshold(domains, spec.positive_number, goal, level)
    if goals.coverage and spec.quantities:
        rules["intervals"] = fit_intervals(domains, float(goals.coverage))
    elif goals.coverage:
        rules["sets"] = fit_sets(domains, float(goals.coverage))
    return Decisions(**rules)


def _row(spec: ModelSpec, name: str, domain: HeldOut) -> dict[str, Any]:
    """Return how the model's rules fare on one of the domains that they were fitted to."""
    row: dict[str, Any] = {"domain": name, "rows": domain.rows}
    if len(spec.classes) == 2:
        row["positives"] = domain.where(domain.y == spec.positive_number).rows
    y = spec.quantities.decode(domain.y) if spec.quantities else domain.y
    outputs = spec.target.decode(domain.outputs)
    return row | decision_scores(spec, y, outputs, domain.weights)
