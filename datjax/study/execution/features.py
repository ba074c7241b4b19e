"""A frozen model's features, as the data on which its head is trained."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import linen as nn

from datjax.data.domains import DomainData
from datjax.data.kinds.arrays import ArrayPreprocessing, fit_arrays
from datjax.data.kinds.base import Preprocessing
from datjax.study.execution.precision import DTYPES
from datjax.study.execution.resolved import ResolvedRun
from datjax.study.execution.run_data import RunData
from datjax.support.progress import counting
from datjax.support.settings import fill
from datjax.support.timing import phase
from datjax.training.frozen import cached_features
from datjax.training.networks import as_network
from datjax.training.settings import FrozenSettings


class FeatureSource(NamedTuple):
    """All that decides the features. Every split of a data set usually has the same."""

    name: str  # of the data set
    identity: str  # changes whenever the data do
    form: Preprocessing
    backbone: nn.Module
    weights: str | None
    cache: Path


# From a source, its raw rows and a function that loads the backbone's variables
ComputeFeatures = Callable[[FeatureSource, np.ndarray, Callable[[], Mapping[str, Any]]], np.ndarray]


def feature_source(resolved: ResolvedRun, run_data: RunData) -> FeatureSource:
    """Return what decides the features of a run whose network is frozen."""
    values, options, name = resolved.other_values, resolved.options, resolved.run.dataset
    form = run_data.preprocessing.for_backbone()
    dtype = DTYPES.get(fill(FrozenSettings, values).backbone_precision)
    backbone = as_network(resolved.network.stored(form)).build(values | {"dropout": 0.0}, dtype)
    trial = run_data.trial if run_data.source.by_trial else 0
    identity = str((run_data.whole.fine_fingerprint, name, trial, options.tint, options.grey))
    return FeatureSource(name, identity, form, backbone, values["weights"], options.cache_root)


@phase("features")
def compute_features(
    source: FeatureSource, raw: np.ndarray, variables: Callable[[], Mapping[str, Any]]
) -> np.ndarray:
    """Return the features of all rows, from the cache as far as it has them."""
    with counting(f"Features of {source.name}", len(raw)) as on_rows:
        return cached_features(
            source.backbone, source.form, variables(), raw, source.identity, source.cache, on_rows
        )


def head_inputs(features: np.ndarray, run_data: RunData) -> tuple[DomainData, ArrayPreprocessing]:
    """Return the features beside any table, and their scaling as the training rows call for."""
    form, rows = run_data.preprocessing, np.sort(np.concatenate(run_data.training_rows))
    x, numeric = form.head_for_training(features, run_data.data, rows)
    scaling = fit_arrays(x[rows], scaled=features.shape[1]).model_copy(update={"numeric": numeric})
    return dataclasses.replace(run_data.data, x=x), scaling
