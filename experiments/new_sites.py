"""Five real data sets, with each site held out in turn: algorithms, adapted rows and baselines.

python experiments/derive_sites.py sources sites
python experiments/new_sites.py sites
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

import datjax
from datjax.reporting.scores import estimate
from datjax.support.logs import log_to_standard_error

DATA: dict[str, dict[str, Any]] = {
    "gas": {"data": "gas.csv.gz", "label": "gas", "domain": "batch", "ignore": "concentration"},
    "spoken-digits": {"data": "spoken-digits-mel.npz"},
    "surf": {"data": "office-caltech-surf.csv.gz", "label": "label", "domain": "domain"},
    "activities": {"data": "activities.npz"},
    "heart": {"data": "heart.csv", "label": "num", "negative": "0", "domain": "dataset"}
    | {"ignore": "id", "metric": "auroc"},
}
# Each call adds its rows to the study.
ROWS: list[dict[str, Any]] = [
    {"algorithm": "erm", "adapt": "none,infomax,centre", "baselines": "linear,trees"},
    {"algorithm": ["dat", "coral", "auto"], "adapt": "none,infomax"},
]


def measured(name: str, sites: Path, out: Path, trials: int) -> datjax.Study:
    data = DATA[name] | {"data": sites / DATA[name]["data"]}
    for rows in ROWS:
        study = datjax.run(**data, **rows, trials=trials, out=out / name, workers="auto")
    return study


def table(studies: dict[str, datjax.Study]) -> str:
    """The mean over the held-out sites, ± its standard error over the trials."""
    averages = {
        name: study.scores().query("test_domain == 'average'").set_index("algorithm")
        for name, study in studies.items()
    }
    first = next(iter(averages.values()))
    lines = [
        f"| | {' | '.join(studies)} | Mean | On other rows |",
        "|---" * (len(studies) + 3) + "|",
    ]
    for label in first.index:
        rows = pd.DataFrame([found.loc[label] for found in averages.values()])
        by_trial = pd.DataFrame(list(rows["by_trial"]))
        estimates = [*map(estimate, rows["by_trial"]), estimate(by_trial.mean().to_dict())]
        cells = [
            f"{e.mean:.1f}" + (f" ± {e.stderr:.1f}" if e.trials > 1 else "") for e in estimates
        ]
        others = f"{rows['other_rows'].mean():.1f}" if rows["adapted"].all() else ""
        lines.append(f"| `{label}` | {' | '.join(cells)} | {others} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sites", type=Path, help="the folder that derive_sites.py wrote")
    parser.add_argument("--out", type=Path, default=Path("runs/sites"), help="default: runs/sites")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=DATA, default=list(DATA))
    given = parser.parse_args()
    log_to_standard_error()
    try:
        print(table({n: measured(n, given.sites, given.out, given.trials) for n in given.only}))
    except datjax.UserError as error:
        parser.error(str(error))
