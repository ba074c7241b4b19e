"""What adapting costs when the new rows are few, skewed or no different: one Markdown table.

python benchmarks/harm.py STUDY... [--methods infomax centre prior] [--batches FILE.csv]

A study needs the row `erm`, and `erm+centre` for that method. Each of its models is adapted to
batches of its test domain, and scored on the same batch. A figure is the change in accuracy from
ERM's unadapted model, in points: the mean over batches, test domains and trials.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datjax.errors import UserError
from datjax.inference import adapting
from datjax.inference.saved import SavedModel, read_model
from datjax.study.execution.workspace import Workspace
from datjax.study.options import Machine
from datjax.study.results.saved_models import model_of_run
from datjax.study.results.selection import select
from datjax.study.store.records import read_study

REPEATS = 3  # of each random kind of batch
FEW = 20


def batches(y: np.ndarray, random: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Each kind of batch, as positions in `y`. Where there are two classes, "two" is one."""
    present = np.unique(y)
    yield "whole domain", np.arange(len(y))
    for _ in range(REPEATS):
        yield f"{FEW} rows", random.permutation(len(y))[:FEW]
        common, rare = (np.flatnonzero(y == c) for c in random.choice(present, 2, replace=False))
        yield "two classes", np.concatenate([common, rare]) if len(present) > 2 else common
        tenth = max(1, min(len(rare), len(common) // 9))
        skewed = [random.permutation(common)[: 9 * tenth], random.permutation(rare)[:tenth]]
        yield "90 to 10", np.concatenate(skewed)


def accuracy(model: SavedModel, rows: np.ndarray, y: np.ndarray) -> float:
    return 100 * float(np.mean(adapting.logits_from_cut(model, rows).argmax(axis=-1) == y))


def adapted_accuracies(
    model: SavedModel, method: str, raw: np.ndarray, y: np.ndarray
) -> dict[str, Any]:
    rows = adapting.at_cut(model, raw)
    guarded, forced = (
        adapting.adapt(model, raw, adapting.Recipe(method, force=force)) for force in (False, True)
    )
    scores = {
        "guarded": accuracy(guarded.model, rows, y),
        "forced": accuracy(forced.model, rows, y),
    }
    return scores | {"declined": bool(guarded.declined)}


def measured(folder: Path, methods: list[str]) -> Iterator[dict[str, Any]]:
    """A record for each batch and method."""
    study = read_study(folder)
    workspace = Workspace(study.spec, {}, Machine())
    chosen = {
        (found.run.method, found.run.test_envs, found.run.trial): found
        for found in (one.result for one in select(study))
    }
    needed = {"erm", *["erm-centred"] * ("centre" in methods)}
    if not needed <= {label for label, _, _ in chosen}:
        raise UserError(f"{folder} needs finished runs of {' and '.join(sorted(needed))}.")
    for run in (found.run for found in chosen.values() if found.run.method == "erm"):
        models = {
            label: read_model(model_of_run(chosen[label, run.test_envs, run.trial].folder))
            for label in needed
        }
        data, splits, (env,) = (
            workspace.run_data(run).data,
            workspace.run_data(run).splits,
            run.test_envs,
        )
        new, random = splits[env].in_rows, np.random.default_rng([env, run.trial])
        known = [splits[e].out_rows for e in run.train_envs(study.spec.datasets[run.dataset])]
        cases = [(case, new[positions]) for case, positions in batches(data.y[new], random)]
        for case, rows in [*cases, ("no shift", np.concatenate(known))]:
            raw, y = data.x[rows], data.y[rows]
            before = accuracy(models["erm"], adapting.at_cut(models["erm"], raw), y)
            about = {"data": folder.resolve().name, "domain": data.domains[env], "case": case}
            for method in methods:
                model = models["erm-centred" if method == "centre" else "erm"]
                after = adapted_accuracies(model, method, raw, y)
                yield about | {"method": method, "rows": len(y), "before": before} | after


def table(found: pd.DataFrame) -> str:
    names = list(found["data"].unique())
    headings = ["Method", "Batch", *names, "Worst batch", "Declined", "Mean without the guard"]
    lines = [headings, ["---"] * len(headings)]
    found = found.assign(gain=found.guarded - found.before, unguarded=found.forced - found.before)
    for method, of_method in found.groupby("method", sort=False):
        for case, part in of_method.groupby("case", sort=False):
            means = part.groupby("data")[["gain", "unguarded"]].mean()
            gains = [f"{gain:+.1f}" for gain in (*means["gain"][names], part["gain"].min())]
            guard = [f"{part['declined'].mean():.0%}", f"{means['unguarded'].mean():+.1f}"]
            lines.append([f"`{method}`", str(case), *gains, *guard])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="STUDY")
    every = list(adapting.METHODS)
    parser.add_argument("--methods", nargs="+", choices=every, default=every)
    parser.add_argument("--batches", type=Path, metavar="FILE", help="a CSV of every batch")
    given = parser.parse_args()
    try:
        records = pd.DataFrame([r for one in given.folders for r in measured(one, given.methods)])
    except UserError as error:
        sys.exit(f"Error: {error}")
    if given.batches:
        records.to_csv(given.batches, index=False)
    print(table(records))
