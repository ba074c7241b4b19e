"""A saved model, with what the study around its file knows of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datjax.data.domains import DomainData
from datjax.data.labelled_examples import roles_in
from datjax.data.sources import IN_MEMORY
from datjax.errors import UserError
from datjax.inference.saved import SavedModel, read_model
from datjax.study.execution.workspace import Workspace
from datjax.study.options import Machine, Wanted
from datjax.study.results.saved_models import find_models
from datjax.study.store.records import MODEL, RECORDS, by_column, read_records
from datjax.study.store.spec import FILE_NAME, Run, StudySpec, read_spec
from datjax.support.plugins import Object


class OpenedModel(NamedTuple):
    """A saved model, and the file that it was read from."""

    model: SavedModel
    file: Path


def open_models(
    path: Path, wanted: Wanted, trust: bool, several: bool = False, objects: Sequence[Object] = ()
) -> list[OpenedModel]:
    """Read the models that `wanted` picks from a study, a run's folder or a file."""
    files = find_models(path, wanted, several)
    return [OpenedModel(_completed(read_model(file, trust, objects), file), file) for file in files]


def training_data(
    opened: OpenedModel, cache_dir: Path | None
) -> tuple[DomainData, list[np.ndarray]]:
    """Return the study's data, and the rows of each domain that the model trained on."""
    remedy = "Name inputs like those that it trained on, one for each domain."
    if not (place := _place(opened.file)):
        raise UserError(f"{opened.file} lies in no study, so its data are unknown. {remedy}")
    spec, run = place
    if spec.datasets[run.dataset].location == IN_MEMORY:
        raise UserError(f"This model trained on data in memory, which were not kept. {remedy}")
    workspace = workspace_for(spec, {opened.model: run}, cache_dir)
    try:
        run_data = workspace.run_data(run)
        return run_data.data, run_data.training_rows
    except UserError as error:
        raise UserError(f"The study's data cannot be used. {remedy} ({error})") from None


def workspace_for(
    spec: StudySpec, run_of: Mapping[SavedModel, Run], cache_dir: Path | None
) -> Workspace:
    """Return a reader of the study's data that runs only the code which these models brought."""
    code: dict[str, Any] = {}
    for model, run in run_of.items():
        code[spec.method(run).algorithm] = model.spec.algorithm
        code[spec.values(run)["model"]] = model.spec.model
    return Workspace(spec, code, Machine(cache_dir))


def _completed(model: SavedModel, file: Path) -> SavedModel:
    """Give a model that holds no history and no roles those of its run, if it lies there."""
    if model.history or file.name != MODEL:
        return model
    if not (records := read_records(file.with_name(RECORDS))):
        return model
    if not (place := _place(file)):
        return dataclasses.replace(model, history=by_column(records, ()), roles=None)
    spec, run = place
    dataset = spec.datasets[run.dataset]
    history = by_column(records, dataset.domains)
    return dataclasses.replace(model, history=history, roles=roles_in(dataset.options))


def _place(file: Path) -> tuple[StudySpec, Run] | None:
    """Return the study and the run whose model `file` is, unless it has been moved away."""
    folder = file.resolve().parent
    if file.name != MODEL or not (folder.parent / FILE_NAME).exists():
        return None
    spec = read_spec(folder.parent)
    return next(((spec, run) for run in spec.runs if run.name == folder.name), None)
