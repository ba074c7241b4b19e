"""What a finished run keeps of its test domains."""

from pathlib import Path

import numpy as np

from datjax.data.domains import DomainData
from datjax.study.execution.learners.learner import Learnt
from datjax.study.store.predictions import DomainPredictions, RunPredictions, read_predictions
from datjax.support.metrics import weights_of


def run_predictions(study: Path, data: DomainData, learnt: Learnt) -> RunPredictions | None:
    """Return the run's predictions beside their rows, unless it has made none.

    Where an adaptation has declined, the predictions of its source stand.
    """
    job, by_domain = learnt.job, dict[int, DomainPredictions]()
    if learnt.outcome.get("declined"):
        if not (source := read_predictions(study / learnt.outcome["source"][0])):
            return None
        by_domain |= source.by_domain
    for env, outputs in learnt.predictions.items():
        by_domain[env] = _with_rows(data, job.splits[env].in_rows, job.target.decode(outputs))
    step = learnt.records[-1]["step"] if learnt.step is None else learnt.step
    return RunPredictions(step, data.classes or data.targets, by_domain) if by_domain else None


def _with_rows(data: DomainData, rows: np.ndarray, outputs: np.ndarray) -> DomainPredictions:
    """Return the outputs on these rows, in the order of the data."""
    order = np.argsort(rows)
    rows, outputs = rows[order], outputs[order]
    positions = rows if data.positions is None else data.positions[rows]
    files = [str(data.files[row]) for row in rows] if data.files else None
    weights = weights_of(data.weights, rows)
    return DomainPredictions(rows, positions, data.y[rows], outputs, weights, files)
