"""What adapting without labels costs when the new rows are few, skewed or no different.

    python benchmarks/harm.py sites [--methods infomax centre prior] [--batches FILE.csv]

Each domain is held out in turn. The default model is adapted to batches of it, and scored on the
same batch. A figure is the change in accuracy that adapting causes, in points: the mean over
batches and domains. `centre` adapts a model that was trained for it, whose study is NAME-centred.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from held_out_models import HeldOut, held_out_models, markdown, parser_for

from datjax.inference import adapting
from datjax.inference.adapting_recipe import METHODS, Recipe
from datjax.inference.saved import SavedModel

DEFAULT_TABLES = ["gas", "spoken-digits", "surf", "activities", "heart"]
REPEATS = 3  # of each random kind of batch
FEW = 20


def batches(held_out: HeldOut) -> Iterator[tuple[str, np.ndarray]]:
    """Each kind of batch, with its rows. Where there are two classes, "two" is one."""
    new, run_data = held_out.new_rows, held_out.run_data
    y, random = run_data.data.y[new], np.random.default_rng(held_out.env)
    present = np.unique(y)
    yield "whole domain", new
    for _ in range(REPEATS):
        yield f"{FEW} rows", random.permutation(new)[:FEW]
        common, rare = (new[y == own] for own in random.choice(present, 2, replace=False))
        yield "two classes", np.concatenate([common, rare]) if len(present) > 2 else common
        tenth = max(1, min(len(rare), len(common) // 9))
        skewed = [random.permutation(common)[: 9 * tenth], random.permutation(rare)[:tenth]]
        yield "90 to 10", np.concatenate(skewed)
    chances = random.dirichlet([2] * (y.max() + 1))[y]
    yield "uneven classes", new[random.random(len(new)) < chances / chances.max()]
    yield "no shift", np.concatenate([run_data.splits[e].out_rows for e in run_data.train_envs])


def accuracy(model: SavedModel, raw: np.ndarray, y: np.ndarray) -> float:
    logits = adapting.logits_from_cut(model, adapting.at_cut(model, raw))
    return 100 * float(np.mean(logits.argmax(axis=-1) == y))


def measured(held_out: HeldOut, method: str, force: bool = False) -> Iterator[dict[str, Any]]:
    """A record for each batch."""
    model, data = held_out.model, held_out.run_data.data
    for case, rows in batches(held_out):
        raw, y = data.x[rows], data.y[rows]
        attempt = adapting.adapt(model, raw, Recipe(method, force=force))
        before, after = accuracy(model, raw, y), accuracy(attempt.model, raw, y)
        about = {"domain": held_out.domain, "method": method, "case": case, "rows": len(y)}
        yield about | {"before": before, "gain": after - before, "declined": bool(attempt.declined)}


def lines(records: pd.DataFrame, names: list[str]) -> Iterator[list[str]]:
    for method, of_method in records.groupby("method", sort=False):
        for case, part in of_method.groupby("case", sort=False):
            means = part.groupby("table")["gain"].mean()[names]
            gains = [f"{gain:+.1f}" for gain in (*means, part["gain"].min())]
            yield [f"`{method}`", str(case), *gains, f"{part['declined'].mean():.0%}"]


def main() -> None:
    parser = parser_for(__doc__, DEFAULT_TABLES)
    every = [name for name, method in METHODS.items() if not method.reads_labels]
    parser.add_argument("--methods", nargs="+", choices=every, default=every)
    parser.add_argument("--domains", type=int, help="hold out only the first so many of each table")
    parser.add_argument("--force", action="store_true", help="adapt without the guard")
    parser.add_argument("--batches", type=Path, metavar="FILE", help="a CSV of every batch")
    given, rows = parser.parse_args(), []
    for name, method in itertools.product(given.only, given.methods):
        settings = {"centre": True} if method == "centre" else {}
        study = given.studies / (f"{name}-centred" if settings else name)
        models = held_out_models(name, given.sites, study, **settings)
        for held_out in itertools.islice(models, given.domains):
            rows += ({"table": name} | row for row in measured(held_out, method, given.force))
        if given.batches:
            pd.DataFrame(rows).to_csv(given.batches, index=False)
    headings = ["Method", "Batch", *given.only, "Worst batch", "Declined"]
    print(markdown(headings, list(lines(pd.DataFrame(rows), given.only))))


if __name__ == "__main__":
    main()
