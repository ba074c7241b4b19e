"""Proposition 1 on a saved model: a few examples of each domain, and the check on them."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from datjax import identities
from datjax.api.model import Model
from datjax.data.domains import DomainData
from datjax.data.inputs import Inputs, Paths, Warn
from datjax.data.options import DataOptions
from datjax.errors import UserError
from datjax.inference.prediction import logits
from datjax.inference.saved import SavedModel
from datjax.support.messages import counted

# Of each domain, by default. The check makes some twenty passes over them, in float64.
NUMBERS, FEWEST, MOST = 2**14, 2, 64


class DomainSample(NamedTuple):
    """A few labelled examples of each domain."""

    domains: Sequence[str]
    raw: Sequence[np.ndarray]  # of each domain
    y: Sequence[np.ndarray]
    labels: Literal["true", "predicted"]

    @property
    def summary(self) -> dict[str, Any]:
        counts = dict(zip(self.domains, map(len, self.y), strict=True))
        return {"examples": counts, "labels": self.labels}

    def __str__(self) -> str:
        examples = counted(sum(map(len, self.y)), "example")
        return f"{examples} of {counted(len(self.y), 'domain')}, with their {self.labels} labels"


def from_data(
    model: SavedModel, data: DomainData, rows: Sequence[np.ndarray], count: int | None, seed: int
) -> DomainSample:
    """Sample the model's own data. `rows` has those of each of its training domains."""
    model.spec.require_classes("Proposition 1")
    labels = model.spec.target.for_data(data).encode(data.y)
    chosen = [part[_some(model, len(part), count, seed)] for part in rows]
    raw, y = ([values[part] for part in chosen] for values in (data.x, labels))
    return DomainSample(model.spec.training_domains, raw, y, "true")


def from_files(
    model: SavedModel, paths: Paths, options: DataOptions, warn: Warn, count: int | None, seed: int
) -> DomainSample:
    """Sample a domain from each path. The identities hold for any labels, so predictions serve."""
    model.spec.require_classes("Proposition 1")
    raw = {}
    for path in paths:
        rows = model.spec.preprocessing.read([path], options, warn).raw
        if not len(rows):
            raise UserError(f"{path} holds no input.")
        raw[str(path)] = rows[_some(model, len(rows), count, seed)]
    y = [logits(model, rows).argmax(axis=-1) for rows in raw.values()]
    return DomainSample(list(raw), list(raw.values()), y, "predicted")


def check_sample(model: SavedModel, sample: DomainSample) -> identities.Check:
    """Check the identities on the model, at the sample's examples."""
    domains = np.repeat(sample.domains, [len(part) for part in sample.y])
    raw, y = np.concatenate(sample.raw), np.concatenate(sample.y)
    opened = Model(model)
    return identities.check(opened, Inputs((), raw), opened.classes[y], domains)


def _some(model: SavedModel, total: int, count: int | None, seed: int) -> np.ndarray:
    """Return `count` random row numbers below `total`. By default, larger inputs get fewer."""
    default = np.clip(NUMBERS // math.prod(model.spec.preprocessing.input_shape), FEWEST, MOST)
    return np.random.default_rng(seed).permutation(total)[: count or default]
