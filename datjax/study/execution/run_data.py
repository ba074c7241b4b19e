"""The data as one run sees them: its splits, and all that is fitted to its training rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from datjax.data.domains import DomainData
from datjax.data.kinds.base import Preprocessing
from datjax.data.options import DataOptions
from datjax.data.sources import Source
from datjax.data.splits import Split
from datjax.data.targets import Quantities, trained_classes
from datjax.inference.drift import summarise
from datjax.study.execution.rows import run_splits
from datjax.study.store.spec import Roles
from datjax.support.former_rules import Former
from datjax.training.flatten import Arrays
from datjax.training.networks import Network


@dataclass(frozen=True, eq=False)
class RunData:
    """One run's view of the data. Runs that agree in these fields share it.

    This is the one place through which a run reaches the data, and so the one that keeps its test
    domains from it: whatever is learnt here is learnt from `known_rows` or fewer.
    """

    whole: DomainData  # as they are read with all domains in view
    source: Source
    options: DataOptions
    roles: Roles
    holdout: float
    trial: int
    network: Network
    frozen: bool

    @cached_property
    def train_envs(self) -> tuple[int, ...]:
        return self.roles.train_envs(len(self.whole.domains))

    @cached_property
    def splits(self) -> dict[int, Split]:
        return run_splits(self.whole, self.roles, self.holdout, self.trial, self.options)

    @cached_property
    def training_rows(self) -> list[np.ndarray]:
        """The rows that batches are drawn from, for each training domain."""
        return [self.splits[env].in_rows for env in self.train_envs]

    @cached_property
    def training_domains(self) -> list[np.ndarray]:
        """The training rows and the held-back rows, in order, for each training domain."""
        return [np.union1d(*self.splits[env]) for env in self.train_envs]

    @cached_property
    def known_rows(self) -> np.ndarray:
        """The rows from which the run may learn anything at all."""
        if self.options.learns_from_all:
            return np.arange(len(self.whole.y))
        return np.sort(np.concatenate(self.training_domains))

    @cached_property
    def data(self) -> DomainData:
        """The rows of all domains, read as the known ones call for, and with any tokens."""
        learns_from_all = self.options.learns_from_all
        data = self.whole if learns_from_all else self.whole.learnt_from(self.known_rows)
        return self.network.raw_data(data, self.options, self.frozen)

    @cached_property
    def preprocessing(self) -> Preprocessing:
        rows = np.concatenate(self.training_rows)
        return self.network.fit_preprocessing(self.source.kind, self.data, rows, self.options)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The model's classes, which a regression has none of."""
        return trained_classes(self.whole, self.known_rows)

    @cached_property
    def labels(self) -> list[Any] | None:
        """The classes as the caller gave them, if JSON can hold those."""
        labels = self.source.labels(self.classes) if self.source.labels else [None]
        return (
            labels if all(isinstance(label, bool | int | float | str) for label in labels) else None
        )

    @cached_property
    def quantities(self) -> Quantities | None:
        if not self.whole.targets:
            return None
        damps = Former.PLAIN_TABLES not in self.options.former_rules
        return Quantities.fitted(self.whole, self.training_rows, damps)

    @cached_property
    def largest_domain(self) -> int:
        return int(np.bincount(self.whole.domain[self.known_rows]).max())

    @cached_property
    def summary(self) -> Arrays:
        """The summary of the training domains, from which a model finds drift."""
        return summarise(self.preprocessing, self.data, self.training_domains)
