"""How often 90% intervals, sets and thresholds hold in a domain that had no part in fitting them.

Each domain of each table is held out in turn. Its model is calibrated on the study's predictions
for the other domains, and is then scored on all the rows of that one.
"""

import numpy as np
import pandas as pd
from held_out_models import markdown, parser_for
from scipy.special import log_softmax
from tables import TABLES

import datjax
from datjax.inference.decision_scores import interval_ends

LEVEL = 0.9


def scored_rows(study: datjax.Study, domain: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Returns, for each of a domain's predictions, whether the calibrated model is right."""
    model = study.model("erm", domain, trial=0)
    goals = {} if model.positive is None else {"sensitivity": LEVEL}
    spec = model.calibrate(study, coverage=LEVEL, **goals)._saved.spec
    y = rows.label.to_numpy()
    if spec.quantities:
        low, high = (end[:, 0] for end in interval_ends(spec, rows[["prediction"]].to_numpy()))
        scores = {"coverage": (low <= y) & (y <= high), "size": high - low}
        scores["prediction"] = rows.prediction.to_numpy()
    else:
        probabilities = rows[[f"p({name})" for name in spec.classes]].to_numpy()
        logits = np.log(probabilities) / spec.temperature
        decided = spec.decisions.apply(logits, np)
        # A row of a class that the model has never seen counts as a miss.
        is_true, sets = y[:, None] == np.array(spec.classes), decided["set"]
        scores = {"coverage": (sets & is_true).any(axis=1), "size": sets.sum(axis=1)}
        for name, each in {"before": np.log(probabilities), "after": logits}.items():
            losses = -(log_softmax(each, axis=1) * is_true).sum(axis=1)
            scores[name] = np.where(is_true.any(axis=1), losses, np.nan)
        if goals:
            is_flagged = decided["label"] == spec.positive_number
            scores["sensitivity"] = np.where(y == spec.positive_class, is_flagged, np.nan)
            scores["specificity"] = np.where(y == spec.positive_class, np.nan, ~is_flagged)
    return pd.DataFrame(scores).astype(float).assign(domain=domain)


def summary(rows: pd.DataFrame) -> dict[str, str]:
    """Returns the means over domains, with the least and the most that one domain has."""
    by_domain = rows.groupby("domain").mean()
    cells = {"domains": str(len(by_domain))}
    for name in by_domain.columns.intersection(["coverage", "sensitivity", "specificity"]):
        shares = 100 * by_domain[name]
        cells[name] = f"{shares.mean():.1f} ({shares.min():.0f} to {shares.max():.0f})"
    cells["size"] = f"{by_domain['size'].mean():,.{0 if 'prediction' in rows else 2}f}"
    if "prediction" in rows:
        quarters = pd.qcut(rows.prediction, 4, labels=False)
        shares = 100 * rows.coverage.groupby(quarters).mean()
        cells["by quarter"] = ", ".join(f"{share:.1f}" for share in shares)
    else:
        cells["log loss"] = f"{by_domain.before.mean():.3f} → {by_domain.after.mean():.3f}"
    return cells


def main() -> None:
    arguments = parser_for(__doc__, list(TABLES)).parse_args()
    headings = ["domains", "coverage", "size", "by quarter", "sensitivity", "specificity"]
    headings.append("log loss")  # before and after the temperature
    lines = []
    for name in arguments.only:
        if not (folder := arguments.studies / name).exists():
            datjax.run(**TABLES[name].options(arguments.sites), algorithm="erm", out=folder)
        study = datjax.Study(folder)
        domains = (
            study.predictions().query("algorithm == 'erm' and trial == 0").groupby("test_domain")
        )
        cells = summary(pd.concat([scored_rows(study, *one) for one in domains], ignore_index=True))
        lines.append([name, *(cells.get(heading, "") for heading in headings)])
    print(markdown(["table", *headings], lines))


if __name__ == "__main__":
    main()
