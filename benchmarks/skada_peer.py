"""Sets skada's adaptation beside the rows of finished studies, and prints one Markdown table.

uv run --with skada python benchmarks/skada_peer.py STUDY... [--out skada.json]

The peer gets the splits and the preprocessed inputs of each study's `erm` runs. Its source is the
training domains' `in` splits, pooled. Its target is the test domain's `in` split without labels,
and it is scored on those rows. Scores are kept in the JSON file under a hash of those arrays, so
printing the table again fits nothing and needs no skada. Delete the file if you change a setting.

One set of settings serves all data, and was fixed before any score was seen:

- Logistic regression: scikit-learn's L2 penalty, C = 1, and up to 1,000 iterations.
- CORAL: skada's default, Ledoit-Wolf shrinkage of both covariances.
- Subspace alignment: half as many components as inputs, and at most 100.
- Linear transport: the identity is added to both covariances, as Sun et al. (2016) do for CORAL on
  standardised inputs. With skada's 1e-8, a target with fewer rows than inputs is singular.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import datjax
from datjax.errors import UserError
from datjax.reporting.document import Entry, Line, Table
from datjax.reporting.markup import as_markdown
from datjax.reporting.scores import estimate
from datjax.study.execution.workspace import Workspace
from datjax.study.options import Machine
from datjax.study.store.records import FINAL, read_study
from datjax.study.store.spec import Run
from datjax.support.files import write_text
from datjax.support.metrics import score

METRICS = "accuracy", "auroc"  # both in per cent, so that the columns have a mean


class Problem(NamedTuple):
    """One test domain in one trial."""

    source: np.ndarray
    source_labels: np.ndarray
    target: np.ndarray
    target_labels: np.ndarray  # only for the score
    classes: int
    metric: str


def problem(workspace: Workspace, run: Run) -> Problem:
    data, inputs = workspace.run_data(run).data, workspace.model_spec(run).preprocessing

    def examples(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = np.asarray(inputs.apply(data.x[rows], np), np.float64, order="C")
        return x.reshape(len(rows), -1), data.y[rows]

    (test_env,) = run.test_envs
    return Problem(
        *examples(np.concatenate(workspace.run_data(run).training_rows)),
        *examples(
            workspace.run_data(run)
            .splits[test_env]
            .in_rows[: workspace.resolve(run).values["eval_limit"]]
        ),
        len(data.classes),
        workspace.spec.datasets[run.dataset].metric,
    )


def aligned(source: np.ndarray, target: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each method's name, with the source and the target as its classifier sees them."""
    import skada

    components = min(100, (source.shape[1] + 1) // 2, len(source), len(target))
    adapters = {
        "skada CORAL": skada.CORALAdapter(),
        "skada subspace alignment": skada.SubspaceAlignmentAdapter(components, random_state=0),
        "skada linear transport": skada.LinearOTMappingAdapter(reg=1.0),
    }
    x, sides = np.concatenate([source, target]), np.repeat([1, -1], [len(source), len(target)])
    yield "logistic regression", source, target
    for name, adapter in adapters.items():
        moved = adapter.fit_transform(x, sample_domain=sides)
        yield name, moved[sides > 0], moved[sides < 0]


def peer_scores(task: Problem) -> dict[str, float | None]:
    scores = {}
    for name, source, target in aligned(task.source, task.target):
        model = LogisticRegression(max_iter=1000).fit(source, task.source_labels)
        chances = np.zeros((len(target), task.classes))  # training may lack a class
        chances[:, model.classes_] = model.predict_proba(target)
        scores[name] = score(task.metric, task.target_labels, np.log(chances.clip(1e-300)))
    return scores


def measured(folder: Path, out: Path) -> Iterator[dict[str, Any]]:
    """The peer's scores for each test domain and trial. What `out` lacks is fitted and added."""
    study = read_study(folder)
    runs = [r for r in study.spec.runs if (r.method, r.kind, r.draw) == ("erm", "held-out", 0)]
    if {len(run.test_envs) for run in runs} != {1} or len(study.spec.datasets) > 1:
        raise UserError(f"{folder} must have one data set, and erm on one test domain at a time.")
    if any(result.status not in FINAL for result in study.results):
        raise UserError(f"{folder} is not finished.")
    ((name, dataset),) = study.spec.datasets.items()
    if dataset.metric not in METRICS:
        raise UserError(f"{folder} is scored by {dataset.metric}, not {' or '.join(METRICS)}.")
    workspace = Workspace(study.spec, {}, Machine())
    stored = json.loads(out.read_text()) if out.exists() else {}
    for run in runs:
        task = problem(workspace, run)
        if (key := joblib.hash(tuple(task))) not in stored:
            about = {"data": name, "test_domain": dataset.domains[run.test_envs[0]]}
            stored[key] = about | {"trial": run.trial, "scores": peer_scores(task)}
            write_text(out, json.dumps(stored, indent=1))
        yield stored[key] | {"trial": run.trial}


def column(folder: Path, out: Path) -> tuple[str, dict[str, dict[int, float]]]:
    """A heading, and each row's mean over the test domains in each trial."""
    found = list(measured(folder, out))
    scores = pd.DataFrame([one["scores"] for one in found], [one["trial"] for one in found])
    theirs = (100 * scores.astype(float)).groupby(level=0).mean(skipna=False)
    ours = datjax.Study(folder).scores().query("test_domain == 'average'")
    rows = ours.set_index("algorithm")["by_trial"].to_dict()
    rows |= {name: theirs[name].dropna().to_dict() for name in theirs}
    return f"{folder.resolve().name} ({ours['metric'].iloc[0]})", rows


def line(name: str, by_study: list[dict[int, float]]) -> Line:
    """A row that some study lacks has no mean."""
    estimates = [estimate(by_trial) for by_trial in by_study]
    means = [one.mean for one in estimates]
    pairs = [one[:2] for one in estimates] + [(None if None in means else np.mean(means), None)]
    texts = [["" if number is None else f"{number:.1f}" for number in pair] for pair in pairs]
    return Line(name, [Entry(mean or "–", stderr) for mean, stderr in texts])


def table(folders: list[Path], out: Path) -> str:
    headings, columns = zip(*(column(folder, out) for folder in folders), strict=True)
    names = dict.fromkeys(name for rows in columns for name in rows)
    lines = [line(name, [rows.get(name, {}) for rows in columns]) for name in names]
    caption = "Mean over the held-out domains in per cent, ± the standard error over trials."
    return as_markdown([Table("Beside skada", caption, ["Method", *headings, "Mean"], lines)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="STUDY")
    parser.add_argument("--out", type=Path, default=Path("skada.json"), help="the peer's scores")
    try:
        print(table(**vars(parser.parse_args())), end="")
    except UserError as error:
        sys.exit(f"Error: {error}")
