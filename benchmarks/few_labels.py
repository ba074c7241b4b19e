"""What a few labelled rows of a new domain gain, beside peers that are trained again with them.

    python benchmarks/few_labels.py sites
    uv run --with lightgbm python benchmarks/few_labels.py sites --methods linear lightgbm

Each domain is held out in turn. Some of its rows, drawn at random, get their labels, and every
method is scored on the same other rows. datjax adapts the default model, and also reads those rows'
inputs. A peer is trained again on the other domains and the labelled rows, which are repeated until
they weigh as much as a domain. At most half of a domain is labelled.

Each fit adds a line to a CSV file, so the command resumes, and prints its tables without fitting.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import peers
from held_out_models import HeldOut, held_out_models, markdown, parser_for
from tables import TABLES

from datjax.data.labelled_examples import no_labels
from datjax.inference import adapting
from datjax.inference.adapting_recipe import Recipe
from datjax.support.metrics import METRICS, log_loss, score

COUNTS = 10, 30, 100
MOST_SCORED = 2000
PEERS = "linear", "lightgbm"
KEY = ["table", "domain", "draw", "labels", "method"]


class Draw(NamedTuple):
    """The rows of the new domain that have labels, and those that are scored."""

    labelled: np.ndarray
    scored: np.ndarray


def draw_rows(held_out: HeldOut, draw: int, count: int) -> Draw:
    order = np.random.default_rng([held_out.env, draw]).permutation(held_out.new_rows)
    offered, others = np.split(order, [min(max(COUNTS), len(order) // 2)])
    return Draw(offered[:count], others[:MOST_SCORED])


def ours(name: str, held_out: HeldOut, rows: Draw) -> tuple[float | None, float | None]:
    """The score and any log loss of the model, once it is adapted to any labelled rows."""
    model, data, metric = held_out.model, held_out.run_data.data, TABLES[name].metric
    if len(rows.labelled):
        y = np.concatenate([data.y[rows.labelled], no_labels(len(rows.scored), like=data.y)])
        recipe = Recipe(force=True)  # since the labelled rows are known to be drawn at random
        model = adapting.adapt(model, data.x[np.concatenate(rows)], recipe, y).model
    outputs = adapting.logits_from_cut(model, adapting.at_cut(model, data.x[rows.scored]))
    y, outputs = data.y[rows.scored], model.spec.target.decode(outputs)
    loss = log_loss(y, outputs) if data.classes else None
    return METRICS[metric].shown(score(metric, y, outputs)), loss


def peer(method: str, name: str, sites: Path, held_out: HeldOut, rows: Draw) -> float:
    table, data = TABLES[name], held_out.run_data.data
    x, y, domains = table.read(sites)
    y = y.astype(float) if table.task == "regression" else np.unique(y, return_inverse=True)[1]
    known = np.flatnonzero(data.domain != held_out.env)
    repeats = max(1, round(len(known) / (len(data.domains) - 1) / len(rows.labelled)))
    trained, scored = np.concatenate([known, np.repeat(rows.labelled, repeats)]), rows.scored
    if data.positions is not None:
        trained, scored = data.positions[trained], data.positions[scored]
    assert len(set(domains[scored])) == 1, "the file's rows are not the study's"
    fold = peers.Fold(x.iloc[trained], y[trained], domains[trained], x.iloc[scored], table, 0)
    return peers.SCORES[table.metric](y[scored], peers.PEERS[method](fold))


def read_fits(path: Path) -> pd.DataFrame:
    if not path.exists():
        path.write_text(",".join([*KEY, "score", "log_loss"]) + "\n")
    return pd.read_csv(path, dtype={"domain": str})


def measure(
    name: str,
    sites: Path,
    studies: Path,
    methods: list[str],
    counts: list[int],
    draws: int,
    domains: int | None,
    out: Path,
) -> None:
    """Makes each fit of one table that the file does not hold yet."""
    done = set(read_fits(out)[KEY].itertuples(index=False, name=None))
    fits = [(n, m) for m in methods for n in ([0, *counts] if m == "datjax" else counts)]
    for held_out in itertools.islice(held_out_models(name, sites, studies / name), domains):
        for draw, (count, method) in itertools.product(range(draws), fits):
            if (key := (name, held_out.domain, draw, count, method)) in done:
                continue
            rows = draw_rows(held_out, draw, count)
            if method in PEERS:
                scores = peer(method, name, sites, held_out, rows), None
            else:
                scores = ours(name, held_out, rows)
            pd.DataFrame([[*key, *scores]]).to_csv(out, mode="a", header=False, index=False)


def by_count(fits: pd.DataFrame) -> Iterator[list[str]]:
    """A line for each table and measure, with datjax's mean for each number of labels."""
    for name, own in fits[fits.method == "datjax"].groupby("table", sort=False):
        metric = METRICS[TABLES[name].metric]
        for column, shown in [("score", metric), ("log_loss", METRICS["log-loss"])]:
            paired = own.pivot_table(column, ["domain", "draw"], "labels").dropna()
            if len(paired):
                means = paired.mean().reindex([0, *COUNTS])
                yield [name, shown.title, str(len(paired)), *map(shown.unit.text, means)]


def beside_peers(fits: pd.DataFrame) -> Iterator[list[str]]:
    """A line for each table, peer and number of labels, from the draws that both methods have."""
    for name, own in fits.groupby("table", sort=False):
        unit = METRICS[TABLES[name].metric].unit
        scores = own.pivot_table("score", ["labels", "domain", "draw"], "method")
        for method in (method for method in PEERS if {method, "datjax"} <= set(scores)):
            for count, paired in scores[[method, "datjax"]].dropna().groupby("labels"):
                yield [name, method, str(count), str(len(paired)), *map(unit.text, paired.mean())]


def main() -> None:
    parser = parser_for(__doc__, list(TABLES))
    add = parser.add_argument
    add("--methods", nargs="*", choices=["datjax", *PEERS], default=["datjax"])
    add("--counts", nargs="+", type=int, choices=COUNTS, default=list(COUNTS))
    add("--draws", type=int, default=3, help="of the labelled rows; default: 3")
    add("--domains", type=int, help="hold out only the first so many of each table")
    add("--out", type=Path, default=Path("few-labels.csv"), help="default: few-labels.csv")
    options = vars(parser.parse_args())
    for name in options.pop("only"):
        measure(name, **options)
    fits = read_fits(options["out"])
    counts = [f"{count} labels" for count in COUNTS]
    print(markdown(["Table", "Measure", "Fits", "Unadapted", *counts], list(by_count(fits))))
    print()
    print(
        markdown(
            ["Table", "Peer", "Labels", "Fits", "Its score", "datjax"], list(beside_peers(fits))
        )
    )


if __name__ == "__main__":
    main()
