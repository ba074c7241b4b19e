"""A run of a study, with all that its names and numbers stand for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from datjax.algorithms import record_name
from datjax.algorithms.base import HParams
from datjax.algorithms.optimiser import Optimiser
from datjax.algorithms.record import Algorithm
from datjax.data.options import MAX_IMAGE_SIZE, DataOptions
from datjax.study.execution.precision import settled_precisions
from datjax.study.store.spec import Dataset, Method, Run, StudySpec
from datjax.support.former_rules import Former, FormerRules
from datjax.support.plugins import Code
from datjax.support.settings import declared, fill, seed_hash
from datjax.training.model_spec import by_owner, find_algorithm, read_run_settings
from datjax.training.networks import Network
from datjax.training.optimising import find_optimiser
from datjax.training.settings import DataSettings, RunSettings


@dataclass(frozen=True, eq=False)
class ResolvedRun:
    """A run's algorithm, settings and network, each worked out on first use without the data."""

    run: Run
    spec: StudySpec
    plugins: Mapping[str, Code]
    find_network: Callable[[str, FormerRules], Network]
    cache_dir: Path | None

    @property
    def dataset(self) -> Dataset:
        return self.spec.datasets[self.run.dataset]

    @property
    def method(self) -> Method:
        return self.spec.method(self.run)

    @property
    def title(self) -> str:
        return self.spec.title(self.run)

    @cached_property
    def train_envs(self) -> tuple[int, ...]:
        return self.run.train_envs(self.dataset)

    @property
    def stored_algorithm(self) -> str | Code:
        """The algorithm as a model's file holds it."""
        return self.plugins.get(self.method.algorithm, self.method.algorithm)

    @cached_property
    def algorithm(self) -> Algorithm:
        return find_algorithm(self.stored_algorithm)

    @cached_property
    def values(self) -> dict[str, Any]:
        """Every setting, with `auto` precisions as the study has settled them."""
        values = self.spec.values(self.run)
        _, others = by_owner(self.algorithm, values)
        return values | settled_precisions(others, self.spec.auto_precision)

    @property
    def recorded_values(self) -> dict[str, Any]:
        """The settings as the run's records hold them."""
        unrecorded = self.method.unrecorded
        return {name: value for name, value in self.values.items() if name not in unrecorded}

    @cached_property
    def algorithm_values(self) -> dict[str, Any]:
        return by_owner(self.algorithm, self.values)[0]

    @cached_property
    def other_values(self) -> dict[str, Any]:
        """The settings of the run, the network and the data, with any weights pinned."""
        _, others = by_owner(self.algorithm, self.values)
        if "weights" in others:
            others["weights"] = self.method.pinned(others["weights"])
        return others

    @cached_property
    def hp(self) -> HParams:
        return fill(self.algorithm.hparams, self.algorithm_values)

    @cached_property
    def settings(self) -> RunSettings:
        return read_run_settings(self.other_values)

    @cached_property
    def network(self) -> Network:
        return self.find_network(self.method.pinned(self.settings.model), self.dataset.former_rules)

    @property
    def patch(self) -> int:
        """The number of which the sides of the run's images must be multiples."""
        return 1 if Former.PLAIN_PRETRAINED in self.dataset.former_rules else self.network.patch

    @cached_property
    def optimiser(self) -> Optimiser | None:
        """The run's optimiser, or None for plain Adam."""
        return find_optimiser(self.settings, self.plugins)

    @cached_property
    def options(self) -> DataOptions:
        """The options with which the run's data are read."""
        dataset, data_dir = self.dataset, self.spec.data_dir
        stored = {k: tuple(v) if isinstance(v, list) else v for k, v in dataset.options.items()}
        settings = {k: v for k, v in self.other_values.items() if k in declared(DataSettings)}
        if "image_size" in settings:
            # Upwards, unless that would pass the limit
            size = -(-settings["image_size"] // self.patch) * self.patch
            settings["image_size"] = size if size <= MAX_IMAGE_SIZE else size - self.patch
        # A benchmark is used as DomainBed uses it, with any copies, and with one ground for all.
        of_benchmarks = Former.LOSSY_IMAGES, Former.LEARNS_FROM_ALL
        former_rules = of_benchmarks if dataset.benchmark else dataset.former_rules
        chosen: dict[str, Any] = stored | settings | {"former_rules": former_rules}
        return DataOptions(Path(data_dir) if data_dir else None, self.cache_dir, **chosen)

    @cached_property
    def seed(self) -> int:
        """DomainBed's seed. Variants of one algorithm share it, and so see the same batches."""
        if self.settings.run_seed is not None:
            return self.settings.run_seed
        return self._seed_of(self.run.draw)

    @property
    def start_seed(self) -> int | None:
        """The seed of the first weights, if they are those of the search's default draw."""
        return self._seed_of(0) if self.settings.shared_start else None

    def _seed_of(self, draw: int) -> int:
        run, algorithm = self.run, self.stored_algorithm
        name = record_name(algorithm) if isinstance(algorithm, str) else algorithm.name
        data_name = self.dataset.seed_name or self.dataset.record_name
        return seed_hash(data_name, name, list(run.test_envs), draw, run.trial)
