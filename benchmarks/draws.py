"""Does a search of 20 draws do harm, and does combining its draws help?

    python benchmarks/draws.py DATA --out runs/draws [--tables heart,gas] [--images PACS]

DATA holds the files of `tables.py`. Each table is searched once, and every way of choosing is then
read from the same records. The studies resume, so repeating the command only prints the table.
"""

import argparse
import contextlib
import io
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tables import TABLES, UNTOUCHED

import datjax
from datjax.study.results.selection import Chosen, best_checkpoints, clearly_beats, select
from datjax.study.store.records import StoredStudy, read_study
from datjax.study.store.spec import Dataset
from datjax.support.metrics import METRICS

ONE_DRAW = "1 draw"


def searched(options: dict[str, Any], domains: int, out: Path, **more: Any) -> StoredStudy:
    """Search ERM with so many domains held out in turn, which are spread evenly over the list."""
    asked = {"algorithm": "erm", "workers": 1} | options | more
    with contextlib.redirect_stdout(io.StringIO()):
        names = datjax.run(**asked, dry_run=True).runs().test_domain.unique()
    places = np.linspace(0, len(names) - 1, min(domains, len(names))).round().astype(int)
    datjax.run(**asked, test_domain=list(names[places]), out=out)
    return read_study(out)


def best(draws: Sequence[Chosen], dataset: Dataset) -> Chosen:
    """Return the draw with the best validation score, as DomainBed chooses."""
    return max(draws, key=lambda draw: METRICS[dataset.metric].merit(draw.validation))


def cautious(draws: Sequence[Chosen], dataset: Dataset, noises: float) -> Chosen:
    """Return the default draw, unless another leads by so many times the noise."""
    ahead = [draw for draw in draws if clearly_beats(draw, draws[0], dataset, noises)]
    return best([draws[0], *ahead], dataset)


def mean_scores(study: StoredStudy, noises: Sequence[float]) -> dict[str, float]:
    """Return the mean test score of each way of choosing or combining."""
    (dataset,) = study.spec.datasets.values()
    choices: dict[str, Callable[[Sequence[Chosen], Dataset], Chosen]] = {
        ONE_DRAW: lambda draws, dataset: draws[0],
        "best draw": best,
        **{f"{times:g} × noise": partial(cautious, noises=times) for times in noises},
    }
    searches, scores = defaultdict(list), defaultdict(list)
    for chosen in sorted(best_checkpoints(study), key=lambda chosen: chosen.result.run.draw):
        if (run := chosen.result.run).method == "erm":
            searches[run.test_envs, run.trial].append(chosen)
    for name, choose in choices.items():
        scores[name] = [choose(draws, dataset).score for draws in searches.values()]
    scores["mean draw"] = [draw.score for draws in searches.values() for draw in draws]
    for chosen in select(study):
        scores[chosen.result.run.method].append(chosen.score)
    scale = METRICS[dataset.metric].unit.scale
    return {
        name: scale * statistics.fmean(score for score in own if score is not None)
        for name, own in scores.items()
    }


def gains(scores: dict[str, float], metric: str) -> dict[str, float]:
    """Return each gain over one draw: in points, or for an error in per cent of that draw's."""
    base = scores[ONE_DRAW]
    return {
        name: 100 * (1 - score / base) if metric == "mae" else score - base
        for name, score in scores.items()
        if name != ONE_DRAW
    }


def as_markdown(rows: dict[str, tuple[float, dict[str, float]]]) -> str:
    """Lay out each data set's score with one draw and its gains, then their mean and the worst."""
    columns = list(next(iter(rows.values()))[1])
    lines = [["Data", ONE_DRAW, *columns], ["---"] * (2 + len(columns))]
    for name, (base, own) in rows.items():
        lines.append([name, f"{base:,.1f}", *(f"{own[column]:+z.1f}" for column in columns)])
    for name, summary in {"Mean": statistics.fmean, "Worst": min}.items():
        figures = (summary([own[column] for _, own in rows.values()]) for column in columns)
        lines.append([name, "", *(f"{figure:+z.1f}" for figure in figures)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tables", default=",".join(t for t in TABLES if t not in UNTOUCHED))
    parser.add_argument(
        "--images", type=Path, help="a folder of domain/class/image, for a frozen model"
    )
    parser.add_argument("--model", help="for the tables, in place of the default")
    parser.add_argument("--domains", type=int, default=3, help="held out in turn")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--combine", default="ensemble,soup")
    parser.add_argument("--noises", type=float, nargs="*", default=[], help="other margins to try")
    asked = parser.parse_args()

    work = {
        name: (TABLES[name].options(asked.data) | {"model": asked.model}, asked.domains)
        for name in filter(None, asked.tables.split(","))
    }
    if asked.images:
        work[asked.images.name] = {"data": asked.images, "metric": "accuracy"}, 4
    rows = {}
    for name, (options, domains) in work.items():
        study = searched(
            options, domains, asked.out / name, draws=asked.draws, combine=asked.combine
        )
        scores = mean_scores(study, asked.noises)
        rows[name] = scores[ONE_DRAW], gains(scores, options["metric"])
    print(as_markdown(rows))


if __name__ == "__main__":
    main()
