"""Sets datjax's default model beside a linear model, LightGBM and CatBoost, on twelve tables.

    uv run --with lightgbm --with catboost python benchmarks/peers.py sites

Tables that are not in the folder are first derived from public copies. Each domain is held out in
turn. Every method gets all rows of the other domains, with its own defaults, and is scored on all
rows of that one. The trees get categories as categories, and gaps as gaps. Each fit adds a line to
a CSV file, so the command resumes, and `--methods` with no names only prints the tables.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import os
import runpy
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import compose, impute, linear_model, metrics, pipeline, preprocessing
from tables import TABLES, UNTOUCHED, Table

import datjax

DERIVE = Path(__file__).parents[1] / "experiments" / "derive_sites.py"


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


PEERS: dict[str, Callable[[Fold], np.ndarray]] = {
    "linear": linear,
    "lightgbm": lightgbm,
    "catboost": catboost,
}
OURS = "erm", "dat"
FIRST_FIT = "first-fit"  # one default `datjax.fit`, in a new process and with empty caches
METHODS = [*PEERS, *OURS, FIRST_FIT]
SCORES = {
    "auroc": lambda y, risk: 100 * metrics.roc_auc_score(y, risk),
    "accuracy": lambda y, predicted: 100 * metrics.accuracy_score(y, predicted),
    "mae": metrics.mean_absolute_error,
}
COLUMNS = ["table", "method", "trial", "domain", "score", "processor_seconds"]
Fit = tuple[int, str, float, float | None]  # the last four of those


def folds(table: Table, folder: Path, trial: int) -> Iterator[tuple[str, Fold, np.ndarray]]:
    """Yield each domain, the fold that holds it out, and its labels."""
    x, y, domains = table.read(folder)
    y = y.astype(float) if table.task == "regression" else np.unique(y, return_inverse=True)[1]
    for domain in np.unique(domains):
        new = domains == domain
        yield str(domain), Fold(x[~new], y[~new], domains[~new], x[new], table, trial), y[new]


def timed(method: Callable[[Fold], np.ndarray], fold: Fold, y: np.ndarray) -> tuple[float, float]:
    """Return a method's score on a fold, and the processor time that it took."""
    began = time.process_time()
    predicted = method(fold)
    return SCORES[fold.table.metric](y, predicted), time.process_time() - began


def default_fit(fold: Fold) -> np.ndarray:
    with tempfile.TemporaryDirectory() as os.environ["DATJAX_CACHE_DIR"]:
        model = datjax.fit(fold.x, fold.y, fold.domains, task=fold.table.task)
        return predictions(model, fold, fold.new_x)


def fits(name: str, method: str, trial: int, asked: Any, done: set[str]) -> Iterator[Fit]:
    """Yield the fits of one trial, for the domains that are not `done`."""
    table = TABLES[name]
    if method in PEERS:
        for domain, fold, y in folds(table, asked.sites, trial):
            if domain not in done:
                yield trial, domain, *timed(PEERS[method], fold, y)
    elif method == FIRST_FIT and not (trial or done):
        domain, fold, y = next(folds(table, asked.sites, trial))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            yield trial, domain, *pool.apply(timed, (default_fit, fold, y))
    elif method in OURS and not done:
        options = table.options(asked.sites) | {"out": asked.studies / name, "workers": 1}
        with contextlib.redirect_stdout(io.StringIO()):
            runs = datjax.run(**options, algorithm=method, trials=trial + 1).runs()
        for run in runs.query("algorithm == @method and trial == @trial").itertuples():
            yield trial, run.test_domain, run.test, None


def read_fits(path: Path) -> pd.DataFrame:
    if not path.exists():
        path.write_text(",".join(COLUMNS) + "\n")
    return pd.read_csv(path, dtype={"domain": str})


def comparison(all_fits: pd.DataFrame) -> pd.DataFrame:
    """Return each table's mean scores, the gains on its best peer and on ERM, and the time."""
    rows = {}
    for name, table in TABLES.items():
        if (own := all_fits[all_fits["table"] == name]).empty:
            continue
        by_trial = own.groupby(["method", "trial"])["score"].agg(["mean", "count"])
        whole = by_trial.loc[by_trial["count"] == by_trial["count"].max(), "mean"]
        means = whole.groupby("method").mean().reindex([*PEERS, *OURS])
        by_domain = own.groupby(["method", "domain"])["processor_seconds"].mean()
        seconds = by_domain.unstack().reindex([FIRST_FIT, "catboost"]).dropna(axis=1).sum(axis=1)
        best = means[list(PEERS)].agg("min" if table.metric == "mae" else "max")
        # DAT is compared in the trials that it has, which may be fewer.
        trials = whole.unstack().reindex(OURS).dropna(axis=1).mean(axis=1)
        rows[name] = {
            **means.drop("dat"),
            "gain": gain(means["erm"], best, table),
            "dat − erm": gain(trials["dat"], trials["erm"], table),
            "time": seconds[FIRST_FIT] / (seconds["catboost"] or np.nan),
        }
    return pd.DataFrame(rows).T


def gain(score: float, base: float, table: Table) -> float:
    """Return how much better `score` is: in points, or in per cent of an error."""
    return 100 * (1 - score / base) if table.metric == "mae" else score - base


def summary(all_fits: pd.DataFrame) -> str:
    rows = comparison(all_fits)
    lines = [rows.round(2).to_string(na_rep="–"), ""]
    for metric, own in rows.groupby(lambda name: TABLES[name].metric, sort=False):
        lines.append(f"Mean gain in {metric} on each table's best peer: {own['gain'].mean():+.2f}")
    lines.append(f"DAT against ERM, on the mean: {rows['dat − erm'].mean():+.2f}")
    lines.append(f"A first fit's time over CatBoost's, the median: {rows['time'].median():.2f}")
    return "\n".join([*lines, f"No default was chosen on {' or '.join(UNTOUCHED)}."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("sites", type=Path, help="the folder of the tables")
    add("--only", nargs="+", choices=TABLES, default=list(TABLES))
    add("--methods", nargs="*", choices=METHODS, default=METHODS)
    add("--trials", type=int, default=3)
    add("--studies", type=Path, default=Path("runs/tables"), help="default: runs/tables")
    add("--out", type=Path, default=Path("runs/peers.csv"), help="default: runs/peers.csv")
    asked = parser.parse_args()
    asked.out.parent.mkdir(parents=True, exist_ok=True)
    if asked.methods:
        files = [TABLES[name].file for name in asked.only]
        runpy.run_path(str(DERIVE))["derive"](asked.sites / "sources", asked.sites, files)
    for trial, name, method in itertools.product(range(asked.trials), asked.only, asked.methods):
        done = read_fits(asked.out).query(
            "table == @name and method == @method and trial == @trial"
        )
        for fit in fits(name, method, trial, asked, set(done["domain"])):
            row = pd.DataFrame([[name, method, *fit]]).round(4)
            row.to_csv(asked.out, mode="a", header=False, index=False)
    print(summary(read_fits(asked.out)))


if __name__ == "__main__":
    main()
