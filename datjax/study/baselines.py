"""scikit-learn's models, with its defaults, as something for a network to beat."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from datjax.data.targets import LEAST_PROBABILITY, Target

MOST_INPUTS = 10_000

Predict = Callable[[np.ndarray], np.ndarray]  # from rows to `[row, output]`, as a network's


class Baseline(NamedTuple):
    """For each task, a function from a seed to an estimator. It imports scikit-learn on use."""

    classification: Callable[[int], Any]
    regression: Callable[[int], Any]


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
    from sklearn.multioutput import MultiOutputRegressor

    return MultiOutputRegressor(HistGradientBoostingRegressor(random_state=seed))


BASELINES = {
    "linear": Baseline(_logistic_regression, _ridge),
    "trees": Baseline(_boosted_classifier, _boosted_regressor),
}


def fit_baseline(
    name: str, target: Target, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None, seed: int
) -> Predict:
    """Fit a baseline to flat rows, and return its outputs for any others."""
    estimator = getattr(BASELINES[name], target.task)(seed)
    fit = _fit_classifier if target.task == "classification" else _fit_regressor
    predict, outputs = fit(estimator, x, y, weights, len(target.names)), len(target.names)
    return lambda rows: predict(rows) if len(rows) else np.empty((0, outputs))


def _fit_classifier(
    estimator: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None, classes: int
) -> Predict:
    """Fit the estimator, and return a function that gives logits for all the `classes`."""
    from sklearn.dummy import DummyClassifier
    from sklearn.exceptions import ConvergenceWarning

    model = estimator if len(np.unique(y)) > 1 else DummyClassifier()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # on separable classes it never does
        model.fit(x, y, **_weighted(weights))

    def logits(rows: np.ndarray) -> np.ndarray:
        probabilities = np.zeros((len(rows), classes))
        probabilities[:, model.classes_] = model.predict_proba(rows)
        return np.log(np.maximum(probabilities, LEAST_PROBABILITY))

    return logits


def _fit_regressor(
    estimator: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None, targets: int
) -> Predict:
    model = estimator.fit(x.astype(np.float64), y, **_weighted(weights))
    return lambda rows: np.reshape(model.predict(rows), (len(rows), targets))


def _weighted(weights: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the argument for any weights, which not every estimator takes."""
    return {} if weights is None else {"sample_weight": weights}
