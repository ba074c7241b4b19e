"""A finished run's predictions for its test domains, as one safetensors file in its folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from datjax.errors import UserError, first_line
from datjax.study.store.records import PREDICTIONS
from datjax.support.files import BLANK, is_altered, write_checked

ARRAYS = "data_rows", "positions", "y", "outputs", "weights"


class DomainPredictions(NamedTuple):
    """One model's outputs on the scored rows of one test domain."""

    data_rows: np.ndarray  # the number of each row in `DomainData`
    positions: np.ndarray  # its position in the user's table or arrays, from 0
    y: np.ndarray  # an index into the data set's classes, or `[row, target]`
    outputs: np.ndarray  # logits of the data set's classes, or predictions in the user's units
    weights: np.ndarray | None = None  # of --sample-weight
    files: list[str] | None = None  # each row's image or recording, if it has one


class RunPredictions(NamedTuple):
    """The predictions of the checkpoint that a run has kept."""

    step: int
    names: tuple[str, ...]  # of the outputs: classes or targets
    by_domain: Mapping[int, DomainPredictions]  # by the test domain's number


def write_predictions(folder: Path, predictions: RunPredictions) -> None:
    """Write the file into a run's folder, with a checksum."""
    arrays = {
        f"{env}/{name}": np.ascontiguousarray(getattr(part, name))
        for env, part in predictions.by_domain.items()
        for name in ARRAYS
        if getattr(part, name) is not None
    }
    header = BLANK | {"step": predictions.step, "names": predictions.names}
    header |= {"files": {env: part.files for env, part in predictions.by_domain.items()}}
    content = safetensors.numpy.save(arrays, {"predictions": json.dumps(header)})
    write_checked(folder / PREDICTIONS, content)


def read_predictions(folder: Path) -> RunPredictions | None:
    """Read a run's predictions, or return None if its folder has none."""
    if not (path := folder / PREDICTIONS).is_file():
        return None
    try:
        if is_altered(path.read_bytes()):
            raise ValueError("it does not match its checksum")
        with safetensors.safe_open(str(path), "numpy") as file:
            header, by_domain = json.loads(file.metadata()["predictions"]), {}
            stored = set(file.keys())
            for env, files in header["files"].items():
                own = (name for name in ARRAYS if f"{env}/{name}" in stored)
                arrays = {name: np.asarray(file.get_tensor(f"{env}/{name}")) for name in own}
                by_domain[int(env)] = DomainPredictions(**arrays, files=files)
        return RunPredictions(header["step"], tuple(header["names"]), by_domain)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({first_line(error)}). Restore it from a copy, or train its run "
            "again with --redo."
        ) from None
