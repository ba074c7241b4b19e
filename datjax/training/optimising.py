"""From a run's settings to its optimiser, and whether that fits an algorithm."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from datjax.algorithms.base import TrainState
from datjax.algorithms.optimiser import Optimiser, is_adam, is_frozen, parameter_name
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list
from datjax.support.plugins import Code
from datjax.training.settings import RunSettings

FIELDS = "optimizer", "schedule", "warmup", "clip_norm", "freeze"


def find_optimiser(settings: RunSettings, plugins: Mapping[str, Code]) -> Optimiser | None:
    """Return the optimiser that the settings ask for, or None for the algorithm's plain Adam."""
    if all(getattr(settings, name) == getattr(RunSettings, name) for name in FIELDS):
        return None
    rule: Any = settings.optimizer
    if code := plugins.get(rule):
        rule = as_transformation(code.load())
        if not isinstance(rule, optax.GradientTransformation):
            raise UserError(
                f"the optimizer {code.name} must be an Optax transformation with its rate, such as "
                "optax.lion(1e-4)."
            )
    return Optimiser(
        rule,
        settings.schedule,
        settings.freeze,
        settings.steps,
        settings.warmup,
        settings.momentum,
        settings.clip_norm,
    )


def as_transformation(value: Any) -> Any:
    """Turn Optax's `MultiSteps` into a transformation, and return anything else as it is."""
    return value.gradient_transformation() if isinstance(value, optax.MultiSteps) else value


def check_fit(optimiser: Optimiser, state: TrainState) -> None:
    """Refuse an optimiser that does not fit an algorithm's first `state`, or its shapes."""
    parts = jax.tree.leaves(state.opt_state, is_adam)
    if not parts or not all(map(is_adam, parts)):
        raise UserError(f"it has an optimiser of its own. Leave out {', '.join(FIELDS)}.")
    names = [parameter_name(path) for path, _ in jax.tree.leaves_with_path(state.params)]
    for pattern in filter(str.strip, (optimiser.freeze or "").split(",")):
        if not any(is_frozen(name, pattern) for name in names):
            modules = dict.fromkeys("/".join(name.split("/")[:2]) for name in names)
            raise UserError(
                f"freeze has {pattern.strip()!r}, which names no parameter. They are in: "
                f"{abbreviate_list(list(modules), 20)}."
            )
    if all(is_frozen(name, optimiser.freeze) for name in names):
        raise UserError("freeze names every parameter, so nothing would be trained.")
