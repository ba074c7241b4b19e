"""scikit-learn's models, with its defaults, as something for a network to beat."""

import warnings
from collections.abc import Callable

import numpy as np

from datjax.data.targets import LEAST_PROBABILITY

MOST_INPUTS = 10_000


def classifier(
    name: str, x: np.ndarray, y: np.ndarray, classes: int, weights: np.ndarray | None, seed: int
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from rows to the logits of all `classes`."""
    from sklearn.dummy import DummyClassifier
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    models = {
        "linear": LogisticRegression(max_iter=1000, random_state=seed),
        "trees": HistGradientBoostingClassifier(random_state=seed),
    }
    model = models[name] if len(np.unique(y)) > 1 else DummyClassifier()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # on separable classes it never does
        model.fit(x, y, sample_weight=weights)

    def logits(rows: np.ndarray) -> np.ndarray:
        shares = np.zeros((len(rows), classes))
        if len(rows):
            shares[:, model.classes_] = model.predict_proba(rows)
        return np.log(np.maximum(shares, LEAST_PROBABILITY))

    return logits


def regressor(
    name: str, x: np.ndarray, y: np.ndarray, targets: int, weights: np.ndarray | None, seed: int
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from rows to `[row, target]`."""
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.linear_model import Ridge
    from sklearn.multioutput import MultiOutputRegressor

    trees = MultiOutputRegressor(HistGradientBoostingRegressor(random_state=seed))
    model = {"linear": Ridge(), "trees": trees}[name].fit(x.astype(np.float64), y, weights)
    return lambda rows: np.reshape(model.predict(rows) if len(rows) else (), (len(rows), targets))


FITTED = {"classification": classifier, "regression": regressor}
