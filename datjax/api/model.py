"""A trained model, for use from Python."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from datjax.errors import UserError
from datjax.files import user_path
from datjax.inference.prediction import batch_caveat, probabilities
from datjax.inference.saved import SavedModel, read_model, write_model
from datjax.study.finding import Wanted, find_model
from datjax.training.model_spec import as_object


class Model:
    """A classifier with its preprocessing, as `datjax.fit` and `datjax.load` return it.

    Its inputs are like those it trained on. For a table: a data frame, whose columns are found by
    name. For images: a uint8 array `[n, height, width, channel]`, or a list of paths, Pillow
    images or arrays of any sizes. Otherwise: an array with one row an example.
    """

    def __init__(self, saved: SavedModel) -> None:
        self._saved = saved

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of `predict_proba`'s columns."""
        labels = self._saved.labels or self._saved.spec.classes
        return np.array(labels, None if len(set(map(type, labels))) == 1 else object)

    def predict(self, x: Any) -> np.ndarray:
        """The likeliest of `classes` for each example."""
        return self.classes[self.predict_proba(x).argmax(axis=-1)]

    def predict_proba(self, x: Any) -> np.ndarray:
        """Probabilities, as `[example, class]`."""
        raw = self._saved.spec.preprocessing.convert(x)
        if caveat := batch_caveat(self._saved):
            warnings.warn(caveat, stacklevel=2)
        return probabilities(self._saved, raw)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, for `datjax.load` and the commands."""
        file = user_path(path)
        if file.is_dir():
            raise UserError(f"{file} is a folder. Name a file, such as model.safetensors.")
        file.parent.mkdir(parents=True, exist_ok=True)
        write_model(file, self._saved)

    def __repr__(self) -> str:
        return f"<datjax.Model: {self._saved}>"


def load(
    path: str | os.PathLike[str],
    *,
    algorithm: str | None = None,
    test_domain: str | None = None,
    train_domain: str | None = None,
    trial: int | None = None,
    data: str | None = None,
    trust: bool = False,
    code: Any = (),
) -> Model:
    """Opens a model's file, a run's folder, or a study, of whose models the keywords choose one.

    A model built from a user's own Python file holds that code, which runs only with `trust`.
    One built from Python objects holds none: `code` is its module or its `Algorithm`, or a list.
    """
    wanted = Wanted(data, algorithm, test_domain, train_domain, trial)
    objects = list(map(as_object, code if type(code) in (list, tuple) else [code]))
    return Model(read_model(find_model(Path(path), wanted), trust, objects))
