"""The chosen models' predictions for their test domains, a row each."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from datjax.errors import UserError
from datjax.reporting.document import inert
from datjax.reporting.report import Report
from datjax.reporting.scores import names
from datjax.study.results.selection import Chosen
from datjax.study.store import archives
from datjax.study.store.predictions import DomainPredictions, RunPredictions, read_predictions
from datjax.support.messages import abbreviate_list, warn
from datjax.support.metrics import log_probabilities

FIRST_COLUMNS = "algorithm", "trial", "test_domain", "row"


def as_frame(report: Report) -> pd.DataFrame:
    """Return the frame of `Study.predictions`."""
    study = report.study
    if report.has_several_rules:
        raise UserError("--predictions writes the choices of one rule. Give only one to --select.")
    for folder in study.folders:
        archives.check_unpacked(folder, "predictions")
    tested = {
        chosen.result: (row.label, chosen)
        for board, row, chosen in report.chosen()
        if board.protocol.is_tested
    }
    if not tested:
        raise UserError(f"{study.folder} has no finished run that held a domain out.")
    parts, lacking = list[pd.DataFrame](), list[str]()
    for label, chosen in tested.values():
        if stored := _of_checkpoint(report, chosen):
            parts += _frames(report, label, chosen, stored)
        else:
            lacking.append(study.spec.title(chosen.result.run))
    if lacking:
        message = (
            f"There are no predictions of {abbreviate_list(lacking, 3, '; ')}. Earlier releases "
            "did not keep any. Train those runs again with --redo."
        )
        if not parts:
            raise UserError(message)
        warn(message)
    return pd.concat(parts, ignore_index=True)


def as_csv(report: Report) -> str:
    """Return that frame as CSV, in which no cell is a formula."""
    frame = as_frame(report)
    for name in frame.columns.drop(frame.select_dtypes("number").columns):
        frame[name] = frame[name].map({text: inert(text) for text in frame[name].unique()})
    return frame.to_csv(index=False, lineterminator="\n")


def _of_checkpoint(report: Report, chosen: Chosen) -> RunPredictions | None:
    """Return a run's predictions, and refuse those of another checkpoint than the chosen one."""
    stored = read_predictions(chosen.result.folder)
    if stored and stored.step != chosen.record["step"]:
        raise UserError(
            "A run keeps the predictions of the checkpoint that the study's own rule, "
            f"{report.study.dataset(chosen.result).rule}, has chosen. Leave out --select."
        )
    return stored


def _frames(
    report: Report, label: str, chosen: Chosen, stored: RunPredictions
) -> Iterator[pd.DataFrame]:
    """Yield one model's predictions for each of its test domains."""
    run, dataset = chosen.result.run, report.study.dataset(chosen.result)
    further = {"dataset": run.dataset} if len(report.study.spec.datasets) > 1 else {}
    if run.kind != "held-out":  # so that the test domain does not tell which model this is
        further["train_domains"] = names(dataset, run.train_envs(dataset))
    for env, part in sorted(stored.by_domain.items()):
        first = label, run.trial, dataset.domains[env], part.positions
        values = _quantities if part.y.ndim == 2 else _classes
        files = {"file": part.files} if part.files else {}
        columns = dict(zip(FIRST_COLUMNS, first, strict=True)) | values(part, stored.names)
        yield pd.DataFrame(columns | files | further)


def _classes(part: DomainPredictions, classes: tuple[str, ...]) -> dict[str, Any]:
    labels, probabilities = np.array(classes, object), np.exp(log_probabilities(part.outputs))
    columns = {"label": labels[part.y], "prediction": labels[part.outputs.argmax(axis=1)]}
    return columns | {f"p({name})": probabilities[:, i] for i, name in enumerate(classes)}


def _quantities(part: DomainPredictions, targets: tuple[str, ...]) -> dict[str, Any]:
    return {
        heading if len(targets) == 1 else f"{heading}({name})": values[:, i]
        for heading, values in (("label", part.y), ("prediction", part.outputs))
        for i, name in enumerate(targets)
    }
