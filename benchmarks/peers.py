"""Sets datjax's default model beside a linear model, LightGBM and CatBoost, on twelve tables.

    uv run --with lightgbm --with catboost python benchmarks/peers.py sites

Tables that are not in the folder are first derived from public copies. Each domain is held out in
turn. Every method gets all rows of the other domains, with its own defaults, and is scored on all
rows of that one. The trees get categories as categories, and gaps as gaps. Each fit adds a line to
a CSV file, so the command resumes, and prints its tables again without fitting.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import compose, impute, linear_model, metrics, pipeline, preprocessing
from tables import TABLES, Table


class Fold(NamedTuple):
    """What a method learns from, and the rows that it must predict."""

    x: pd.DataFrame
    y: np.ndarray  # quantities, or classes numbered from 0
    domains: np.ndarray
    new_x: pd.DataFrame
    table: Table
    seed: int


def predictions(model: Any, fold: Fold, x: pd.DataFrame) -> np.ndarray:
    """What the table's metric scores: a risk, a class or a quantity."""
    if fold.table.metric == "auroc":
        return np.asarray(model.predict_proba(x))[:, 1]
    return np.ravel(model.predict(x))


def categories_of(x: pd.DataFrame) -> list[str]:
    return list(x.select_dtypes(exclude="number"))


def with_text_categories(x: pd.DataFrame) -> pd.DataFrame:
    return x.assign(**{name: x[name].fillna("missing").astype(str) for name in categories_of(x)})


def linear(fold: Fold) -> np.ndarray:
    numbers = pipeline.make_pipeline(
        impute.SimpleImputer(strategy="median", add_indicator=True), preprocessing.StandardScaler()
    )
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    inputs = compose.make_column_transformer((one_hot, categories_of(fold.x)), remainder=numbers)
    regression = fold.table.task == "regression"
    last = linear_model.Ridge() if regression else linear_model.LogisticRegression(max_iter=1000)
    model = pipeline.make_pipeline(inputs, last).fit(with_text_categories(fold.x), fold.y)
    return predictions(model, fold, with_text_categories(fold.new_x))


def lightgbm(fold: Fold) -> np.ndarray:
    from lightgbm import LGBMClassifier, LGBMRegressor

    kind = LGBMRegressor if fold.table.task == "regression" else LGBMClassifier
    types = dict.fromkeys(categories_of(fold.x), "category")
    model = kind(random_state=fold.seed, verbose=-1).fit(fold.x.astype(types), fold.y)
    return predictions(model, fold, fold.new_x.astype(types))


def catboost(fold: Fold) -> np.ndarray:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostRegressor if fold.table.task == "regression" else CatBoostClassifier
    model = kind(random_seed=fold.seed, silent=True, allow_writing_files=False)
    model.fit(with_text_categories(fold.x), fold.y, cat_features=categories_of(fold.x))
    return predictions(model, fold, with_text_categories(fold.new_x))


def ours(fold: Fold, **changes: Any) -> np.ndarray:
    import datjax

    task = fold.table.task
    model = datjax.fit(fold.x, fold.y, fold.domains, task=task, seed=fold.seed, **changes)
    return predictions(model, fold, fold.new_x)


PEERS = {"linear": linear, "lightgbm": lightgbm, "catboost": catboost}
METHODS: dict[str, Callable[[Fold], np.ndarray]] = PEERS | {
    "datjax": ours,
    "datjax-dat": partial(ours, algorithm="dat"),
}
SCORES = {
    "auroc": lambda y, risk: 100 * metrics.roc_auc_score(y, risk),
    "accuracy": lambda y, predicted: 100 * metrics.accuracy_score(y, predicted),
    "mae": metrics.mean_absolute_error,
}
KEY = ["table", "method", "trial", "domain"]


def read_fits(path: Path) -> pd.DataFrame:
    if not path.exists():
        path.write_text(",".join([*KEY, "score", "seconds", "processor_seconds"]) + "\n")
    return pd.read_csv(path, dtype={"domain": str})


def measure(name: str, folder: Path, methods: list[str], trials: int, out: Path) -> None:
    """Makes each fit of one table that the file does not hold yet."""
    table, done = TABLES[name], set(read_fits(out)[KEY].itertuples(index=False, name=None))
    x, y, domains = table.read(folder)
    y = y.astype(float) if table.task == "regression" else np.unique(y, return_inverse=True)[1]
    for method, trial, domain in itertools.product(methods, range(trials), np.unique(domains)):
        if (key := (name, method, trial, domain)) in done:
            continue
        new = domains == domain
        fold = Fold(x[~new], y[~new], domains[~new], x[new], table, trial)
        began, used = time.perf_counter(), time.process_time()
        predicted = METHODS[method](fold)
        times = time.perf_counter() - began, time.process_time() - used
        row = [*key, SCORES[table.metric](y[new], predicted), *times]
        pd.DataFrame([row]).round(4).to_csv(out, mode="a", header=False, index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("sites", type=Path, help="the folder of the tables")
    add("--only", nargs="+", choices=TABLES, default=list(TABLES))
    add("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    add("--trials", type=int, default=3)
    add("--out", type=Path, default=Path("peers.csv"), help="default: peers.csv")
    arguments = parser.parse_args()
    for name in arguments.only:
        measure(name, arguments.sites, arguments.methods, arguments.trials, arguments.out)


if __name__ == "__main__":
    main()
