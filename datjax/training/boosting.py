"""Fitting a `Forest` with scikit-learn, before the networks beside it are trained."""

from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from datjax.data.sampling import Sampler
from datjax.models.forest import DEPTH, NEVER, Forest, complete_tree
from datjax.training.loader import Examples

MOST_ROWS = 100_000  # beyond which a sample grows much the same trees
GROWTH = {"max_depth": DEPTH, "max_leaf_nodes": None, "l2_regularization": 10}
# The learning rate times the rounds. Classes are noisier than most quantities, so where their rows
# are few they get as little as a quarter of it, and each split chooses among fewer inputs.
TOTAL_RATE, ROWS_FOR_FULL_RATE = 30, 8000
INPUTS_FOR_CLASSES, INPUTS_FOR_QUANTITIES = 0.2, 0.5
PATIENCE, FEWEST_HELD_BACK = 40, 10  # rounds without a gain, and rows that can show one
PENALTIES = 0.1, 1, 0.01, 1e-3, 1e-5  # on the slopes. Without held-back rows, the first is used.
ABSENT = -20.0  # the logit of a class that no training row has


class Rows(NamedTuple):
    """Inputs and targets, with weights whose mean is 1."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray


class Boosted(NamedTuple):
    """The trees of scikit-learn that are kept, each with what it adds to every output."""

    trees: list[tuple[np.ndarray, np.ndarray]]
    slopes: np.ndarray
    intercept: np.ndarray


class Grown(NamedTuple):
    """Each round's trees, the constant before them, and their loss on the held-back rows."""

    rounds: list[list[Any]]
    start: np.ndarray
    loss: float  # of quantities, half the squared error; infinite if too few rows are held back


def fit_forest(
    forest: Forest,
    examples: Examples,
    sampler: Sampler,
    held_back: np.ndarray,
    held_weights: np.ndarray,
    seed: int,
) -> dict[str, np.ndarray]:
    """Return the forest's parameters. It learns from rows as often as the sampler draws them."""
    train = _rows(examples, np.concatenate(sampler.rows), sampler.chances)
    held = _rows(examples, held_back, held_weights)
    boost = _boost_classes if train.y.ndim == 1 else _boost_quantities
    boosted = boost(forest, train, held, seed)
    values = [np.unique(column) for column in train.x.T]
    trees = [(_with_safe_thresholds(tree, values), served) for tree, served in boosted.trees]
    return _parameters(forest, boosted._replace(trees=trees))


def _rows(examples: Examples, numbers: np.ndarray, weights: np.ndarray) -> Rows:
    kept = np.flatnonzero(weights > 0)
    kept = np.sort(np.random.default_rng(0).permutation(kept)[:MOST_ROWS])
    numbers, weights = numbers[kept], weights[kept]
    return Rows(
        examples.x[numbers], examples.y[numbers], weights / weights.mean() if len(kept) else weights
    )


def _boosted(kind: Any, rounds: int, train: Rows, held: Rows, seed: int) -> Grown:
    """Grow trees up to the round with the least loss on `held`."""
    stops, total, inputs = len(held.y) >= FEWEST_HELD_BACK, float(TOTAL_RATE), INPUTS_FOR_QUANTITIES
    if train.y.dtype.kind != "f":
        total *= np.clip(np.sqrt(len(train.y) / ROWS_FOR_FULL_RATE), 0.25, 1)
        inputs = INPUTS_FOR_CLASSES
    booster = kind(
        max_iter=rounds,
        learning_rate=min(0.3, total / rounds),
        max_features=inputs,
        min_samples_leaf=int(np.clip(len(train.y) // 10, 1, 20)),
        early_stopping=stops,
        n_iter_no_change=PATIENCE,
        random_state=seed % 2**32,
        **GROWTH,
    )
    validation = {"X_val": held.x, "y_val": held.y, "sample_weight_val": held.weights}
    # On small data, threads spend their time waiting for each other, and for other workers.
    with threadpool_limits(1 if train.x.size < 2**20 else None, "openmp"):
        booster.fit(*train, **(validation if stops else {}))
    best = int(np.argmax(booster.validation_score_)) if stops else None
    loss = -booster.validation_score_.max() if stops else np.inf
    # scikit-learn has no public way to these. A test compares the result with its predictions.
    return Grown(booster._predictors[:best], booster._baseline_prediction[0], loss)


def _boost_classes(forest: Forest, train: Rows, held: Rows, seed: int) -> Boosted:
    """Boost a logit for each class, or for two classes the difference of theirs."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    classes, each = np.unique(train.y), np.eye(forest.outputs)
    served = (each[classes[1:]] - each[classes[:1]]) / 2 if len(classes) == 2 else each[classes]
    absent = np.where(np.isin(np.arange(forest.outputs), classes), 0, ABSENT)
    slopes = np.zeros((train.x.shape[1], forest.outputs))
    if len(classes) < 2:
        return Boosted([], slopes, absent)
    held = Rows(*(part[np.isin(held.y, classes)] for part in held))
    rounds, start, _ = _boosted(
        HistGradientBoostingClassifier, forest.trees // len(served), train, held, seed
    )
    trees = [(tree.nodes, own) for each in rounds for tree, own in zip(each, served, strict=True)]
    return Boosted(trees, slopes, absent + start @ served)


def _boost_quantities(forest: Forest, train: Rows, held: Rows, seed: int) -> Boosted:
    """Boost each target, or what a line leaves of it if that line alone does as well as trees.

    Trees cannot follow a trend to the end of a long tail, but a poor line misleads them.
    """
    from sklearn.ensemble import HistGradientBoostingRegressor

    (slopes, intercept), trees = _ridge(train, held), []
    kind, rounds = HistGradientBoostingRegressor, forest.trees // forest.outputs
    for target, served in enumerate(np.eye(forest.outputs)):
        own = [rows._replace(y=rows.y[:, target]) for rows in (train, held)]
        left = [r._replace(y=r.y - r.x @ slopes[:, target] - intercept[target]) for r in own]
        grown = _boosted(kind, rounds, own[0], own[1], seed)
        if len(held.y) and np.average(np.square(left[1].y), 0, held.weights) / 2 > grown.loss:
            slopes[:, target], intercept[target] = 0, 0
        else:
            grown = _boosted(kind, rounds, left[0], left[1], seed)
        trees += [(tree.nodes, served) for (tree,) in grown.rounds]
        intercept[target] += grown.start[0]
    return Boosted(trees, slopes, intercept)


def _ridge(train: Rows, held: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes and the intercept of the ridge regression that does best on `held`."""
    x_mean, y_mean = (np.average(part, 0, train.weights) for part in (train.x, train.y))
    centred = train.x - x_mean
    weighted = centred.T * train.weights / len(centred)
    covariance, with_targets = weighted @ centred, weighted @ (train.y - y_mean)
    fits = [np.linalg.solve(covariance + p * np.eye(len(x_mean)), with_targets) for p in PENALTIES]
    errors = [np.square((held.x - x_mean) @ fit + y_mean - held.y).sum(axis=1) for fit in fits]
    slopes = fits[np.argmin(np.array(errors) @ held.weights)]
    return slopes, y_mean - x_mean @ slopes


def _with_safe_thresholds(tree: np.ndarray, values: list[np.ndarray]) -> np.ndarray:
    """Place each threshold within the gap between two of its column's training `values`.

    scikit-learn may put it on a value that many rows share. Averaging the weights rounds it, and
    would send all those rows the other way.
    """
    tree = tree.copy()
    for place in np.flatnonzero(tree["is_leaf"] == 0):
        node = tree[place]
        own = values[node["feature_idx"]]
        above = np.clip(np.searchsorted(own, node["num_threshold"], "right"), 1, len(own) - 1)
        low, high, share = float(own[above - 1]), float(own[above]), 0.5
        # An unknown category's inputs are fractions. They go the way of most rows, or else they
        # would answer no at every node and end in the leaf of the rarest category.
        if (len(own), low, high) == (2, 0, 1):
            share = 0.001 if tree["count"][node["right"]] > tree["count"][node["left"]] else 0.999
        tree["num_threshold"][place] = low + share * (high - low)
    return tree


def _parameters(forest: Forest, boosted: Boosted) -> dict[str, np.ndarray]:
    """Lay the trees out as `Forest` reads them. Its places that are left over add nothing."""
    nodes = 2**DEPTH - 1
    columns, thresholds = np.zeros((nodes, forest.trees)), np.full((nodes, forest.trees), NEVER)
    leaves, served = np.zeros((nodes + 1, forest.trees)), np.zeros((forest.trees, forest.outputs))
    for place, (tree, served[place]) in enumerate(boosted.trees):
        columns[:, place], thresholds[:, place], leaves[:, place] = complete_tree(tree)
    parameters = {
        "columns": columns.ravel(),
        "thresholds": thresholds.reshape(-1, 1),
        "leaves": leaves.reshape(-1, 1),
        "served": served,
        "slopes": boosted.slopes,
        "intercept": boosted.intercept[None],
    }
    return {name: array.astype(np.float32) for name, array in parameters.items()}
