"""scikit-learn's models, or a user's own estimator, as something for a network to beat."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datjax.data.targets import LEAST_PROBABILITY, Target
from datjax.errors import UserError
from datjax.support.declarations import some_of
from datjax.support.metrics import RowWeights, log_probabilities

MOST_INPUTS = 10_000

Predict = Callable[[np.ndarray], np.ndarray]  # from rows to `[row, output]`, as a network's


class Baseline(NamedTuple):
    """For each task, a function from a seed to an estimator. It imports scikit-learn on use."""

    about: str
    classification: Callable[[int], Any]
    regression: Callable[[int], Any]


@dataclass(frozen=True, eq=False)
class Labelled:
    """A user's own estimator, with the label that they gave it, if any."""

    label: str | None
    estimator: Any


def _logistic_regression(seed: int) -> Any:
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(max_iter=1000, random_state=seed)


def _ridge(seed: int) -> Any:
    from sklearn.linear_model import Ridge

    return Ridge()


def _boosted_classifier(seed: int) -> Any:
    from sklearn.ensemble import HistGradientBoostingClassifier

    return HistGradientBoostingClassifier(random_state=seed)


def _boosted_regressor(seed: int) -> Any:
    from sklearn.ensemble import HistGradientBoostingRegressor

    return HistGradientBoostingRegressor(random_state=seed)


BASELINES = {
    "linear": Baseline(
        "Logistic regression, or ridge regression for a quantity.", _logistic_regression, _ridge
    ),
    "trees": Baseline(
        "The gradient-boosted trees of scikit-learn, with their defaults.",
        _boosted_classifier,
        _boosted_regressor,
    ),
}


def read_baselines(value: Any) -> list[Any]:
    """Read names and estimators, alone, in a list, or estimators by label."""
    if isinstance(value, Mapping):
        return [Labelled(str(label), _estimator(own)) for label, own in value.items()]
    read: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, str | int):
            read += [name for name in some_of(BASELINES, "baseline")(item) if name not in read]
        else:
            read.append(Labelled(None, _estimator(item)))
    return read


def _estimator(value: Any) -> Any:
    """Return an unfitted copy of an estimator, and refuse anything else."""
    from sklearn.base import clone

    if isinstance(value, type):
        raise UserError(f"A baseline is an instance, as in {value.__name__}(), and not its class.")
    if not all(hasattr(value, method) for method in ("fit", "predict", "get_params")):
        raise UserError(
            f"A baseline is one of {', '.join(BASELINES)}, or a scikit-learn estimator with fit, "
            f"predict and get_params. A label is only for an estimator. This is {value!r}."
        )
    return clone(value)


def check_task(estimator: Any, task: str) -> None:
    """Refuse an estimator that says that it is for the other task."""
    from sklearn.utils import get_tags

    try:
        kind = get_tags(estimator).estimator_type
    except AttributeError:  # it only follows scikit-learn's conventions, and has no tags
        kind = getattr(estimator, "_estimator_type", None)
    if kind == {"classification": "regressor", "regression": "classifier"}[task]:
        raise UserError(f"it is a {kind}, and the task is {task}.")


def make_estimator(baseline: Any, task: str, seed: int) -> Any:
    """Return a fresh estimator from a name or a user's own, which gets `seed` if it has none."""
    from sklearn.base import clone

    if isinstance(baseline, str):
        return getattr(BASELINES[baseline], task)(seed)
    estimator = clone(baseline)
    for name, value in estimator.get_params().items():
        if name.rpartition("__")[2] == "random_state" and value is None:
            estimator.set_params(**{name: seed})
    return estimator


def fit_baseline(
    estimator: Any, target: Target, x: np.ndarray, y: np.ndarray, weights: RowWeights, seed: int
) -> Predict:
    """Fit an estimator to flat rows, and return its outputs for any others.

    One that takes no `sample_weight` gets rows that are drawn in proportion to the weights.
    """
    from sklearn.utils.validation import has_fit_parameter

    if weights is not None and not has_fit_parameter(estimator, "sample_weight"):
        drawn = np.random.default_rng(seed).choice(len(y), len(y), p=weights / weights.sum())
        x, y, weights = x[drawn], y[drawn], None
    # A mean of 1 leaves a penalty as strong as it is without weights.
    weighted = {} if weights is None else {"sample_weight": weights / weights.mean()}
    fit = _fit_classifier if target.task == "classification" else _fit_regressor
    predict, outputs = fit(estimator, x, y, weighted, len(target.names)), len(target.names)
    return lambda rows: predict(rows) if len(rows) else np.empty((0, outputs))


def _fit_classifier(
    estimator: Any, x: np.ndarray, y: np.ndarray, weighted: dict[str, Any], classes: int
) -> Predict:
    """Fit the estimator, and return a function that gives logits for all the `classes`."""
    from sklearn.dummy import DummyClassifier
    from sklearn.exceptions import ConvergenceWarning

    present, numbers = np.unique(y, return_inverse=True)  # some estimators allow no gap in these
    model = estimator if len(present) > 1 else DummyClassifier()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # on separable classes it never does
        model.fit(x, numbers, **weighted)

    def logits(rows: np.ndarray) -> np.ndarray:
        every = np.full((len(rows), classes), np.log(LEAST_PROBABILITY))
        every[:, present] = _log_probabilities(model, rows, len(present))
        return every

    return logits


def _log_probabilities(model: Any, rows: np.ndarray, classes: int) -> np.ndarray:
    """Return a classifier's log probabilities, or else what its margins or its labels give."""
    if hasattr(model, "predict_proba"):
        probabilities = np.asarray(model.predict_proba(rows), np.float64)
        return np.log(np.maximum(probabilities, LEAST_PROBABILITY))
    if hasattr(model, "decision_function"):
        margins = np.reshape(model.decision_function(rows), (len(rows), -1))
        margins = np.hstack([0 * margins, margins]) if classes == 2 else margins
        if margins.shape[1] == classes:  # and not one for each pair of classes
            return log_probabilities(margins)
    is_named = np.reshape(model.predict(rows), (-1, 1)) == np.arange(classes)[None]
    return np.where(is_named, 0, np.log(LEAST_PROBABILITY))


def _fit_regressor(
    estimator: Any, x: np.ndarray, y: np.ndarray, weighted: dict[str, Any], targets: int
) -> Predict:
    """Fit a copy of the estimator to each target, since few take several."""
    from sklearn.base import clone

    models = [clone(estimator) for _ in range(targets)]
    for model, column in zip(models, y.T, strict=True):
        model.fit(x.astype(np.float64), column, **weighted)
    return lambda rows: np.column_stack([model.predict(rows) for model in models])
