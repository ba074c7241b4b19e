"""A frozen model's features, as the data on which its head is trained."""

import dataclasses
from pathlib import Path

import numpy as np
from flax import linen as nn

from datjax.data.domains import DomainData
from datjax.data.preprocessing import ArrayPreprocessing, TextPreprocessing, fit_arrays
from datjax.models.shapes import Backbone
from datjax.progress import counting
from datjax.settings import fill
from datjax.study.execution.precision import DTYPES
from datjax.timing import phase
from datjax.training.frozen import cached_features
from datjax.training.model_spec import ModelSpec
from datjax.training.networks import find_featurizer
from datjax.training.settings import FrozenSettings


def without_table(spec: ModelSpec) -> ModelSpec:
    """A table passes a text encoder by, so every split shares the texts' features."""
    if not (isinstance(spec.preprocessing, TextPreprocessing) and isinstance(spec.model, Backbone)):
        return spec
    form = spec.preprocessing.model_copy(update={"table": None})
    return spec.model_copy(update={"model": spec.model.with_table(0), "preprocessing": form})


def backbone(spec: ModelSpec) -> nn.Module:
    dtype = DTYPES[fill(FrozenSettings, spec.settings).backbone_precision]
    return find_featurizer(spec.model, spec.settings | {"dropout": 0.0}, dtype)


@phase("features")
def features(
    spec: ModelSpec, data: DomainData, name: str, identity: str, cache: Path
) -> np.ndarray:
    """`spec` is `without_table`, and `identity` changes whenever the data do."""
    form = spec.preprocessing
    raw = data.x[:, -form.length :] if isinstance(form, TextPreprocessing) else data.x
    variables = spec.pretrained() or {}
    with counting(f"Features of {name}", len(raw)) as on_rows:
        return cached_features(backbone(spec), form, variables, raw, identity, cache, on_rows)


def head_inputs(
    spec: ModelSpec, data: DomainData, x: np.ndarray, rows: np.ndarray
) -> tuple[DomainData, ArrayPreprocessing]:
    """The features `x` beside any table, and their scaling, which is fitted to `rows`."""
    if not isinstance(form := spec.preprocessing, TextPreprocessing):
        return dataclasses.replace(data, x=x), fit_arrays(x[rows])
    if form.table:
        x = np.hstack([x, form.table.apply(data.x[:, : -form.length], np)])
    scaling = fit_arrays(x[rows], form.width).model_copy(update={"numeric": form.numeric})
    return dataclasses.replace(data, x=x), scaling
