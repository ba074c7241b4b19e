"""What one process keeps from one run to the next: open sources, loaded data and its devices."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from datjax.data.domains import DomainData
from datjax.data.kinds.arrays import ArrayPreprocessing
from datjax.data.options import DataOptions
from datjax.data.sources import Source, find_source
from datjax.errors import UserError
from datjax.models.forest import Forest
from datjax.study.execution import features
from datjax.study.execution.jobs import TrainedData, describe_model, make_job
from datjax.study.execution.resolved import ResolvedRun
from datjax.study.execution.run_data import RunData
from datjax.study.options import Machine
from datjax.study.store.spec import Run, StudySpec
from datjax.support.allocator import keep_freed_memory
from datjax.support.plugins import Code
from datjax.support.timing import phase
from datjax.training.boosting import fit_forest
from datjax.training.loader import Loader
from datjax.training.loop import Job
from datjax.training.model_spec import ModelSpec
from datjax.training.networks import find_network
from datjax.training.placement import Placement, on_devices

T = TypeVar("T")


class KeepLatest(Generic[T]):
    """A function that keeps its latest result, and frees it before it makes another.

    Its positional arguments are the key. Any keyword arguments must follow from those.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._latest: tuple[tuple[Any, ...], T] | None = None

    def __call__(self, *key: Any, **implied: Any) -> T:
        if self._latest is None or self._latest[0] != key:
            self._latest = None
            self._latest = key, self._function(*key, **implied)
        return self._latest[1]


class Workspace:
    """The way from a study's runs to their jobs. Each step keeps its result for the next run."""

    def __init__(
        self,
        spec: StudySpec,
        plugins: Mapping[str, Code],
        machine: Machine,
        sources: Mapping[str, Source] = {},
    ) -> None:
        self.spec, self.plugins, self.machine, self.sources = spec, plugins, machine, dict(sources)
        self._find_network = functools.cache(lambda name, rules: find_network(name, plugins, rules))
        self.forget()

    def forget(self) -> None:
        """Free the data, as while other processes do the work."""
        self._resolved = KeepLatest(ResolvedRun)
        self._loaded = KeepLatest(_load)
        self._run_data = KeepLatest(RunData)
        self._loader = KeepLatest(_make_loader)
        self._forests = KeepLatest(_fit_forests)
        self.compute_features_with(features.compute_features)

    def compute_features_with(self, compute: features.ComputeFeatures) -> None:
        """Let `compute` give a frozen model's features from now on."""
        self._features = KeepLatest(compute)
        self._head_inputs = KeepLatest(
            lambda source, run_data, x: features.head_inputs(x, run_data)
        )

    @functools.cached_property
    def placement(self) -> Placement:
        """The devices, which are found on use since a process keeps those that it has looked at."""
        return on_devices(self.machine.devices)

    def resolve(self, run: Run) -> ResolvedRun:
        """Return what the run's names and numbers stand for."""
        return self._resolved(
            run, self.spec, self.plugins, self._find_network, self.machine.cache_dir
        )

    def run_data(self, run: Run) -> RunData:
        """Return the data as the run sees them."""
        resolved = self.resolve(run)
        options, settings = resolved.options, resolved.settings
        if run.dataset not in self.sources:
            self.sources[run.dataset] = find_source(resolved.dataset.location, options)
        source = self.sources[run.dataset]
        # The network makes the tokens, so their settings are no reason to read the data again.
        of_reading = dataclasses.replace(options, max_tokens=DataOptions.max_tokens, prefix=None)
        whole = self._loaded(source, of_reading, run.trial if source.by_trial else 0)
        if resolved.dataset.fingerprint not in ("", whole.fingerprint):
            raise UserError(
                f"The data {run.dataset} that this process reads are not those that the study "
                "began with. Restore them, or start a new study with --out."
            )
        holdout, network, frozen = settings.holdout, resolved.network, settings.frozen
        return self._run_data(
            whole, source, options, run.roles, holdout, run.trial, network, frozen
        )

    def model_spec(self, run: Run) -> ModelSpec:
        """Return the run's model, as far as it is known without computing any features."""
        return describe_model(self.resolve(run), self.run_data(run))

    def job(self, run: Run) -> tuple[Job, ModelSpec]:
        """Return what the engine needs to train the run, and the whole spec of its model."""
        resolved, run_data = self.resolve(run), self.run_data(run)
        model_spec, data = describe_model(resolved, run_data), run_data.data
        keep_freed_memory()
        if resolved.settings.frozen:
            data, scaling = self._through_backbone(resolved, run_data, model_spec)
            model_spec = model_spec.model_copy(update={"feature_scaling": scaling})

        def loader_of(trained: TrainedData) -> Loader:
            return self._loader(trained, self.placement, self.machine.stream)

        job, model_spec = make_job(resolved, run_data, model_spec, data, self.placement, loader_of)
        job = dataclasses.replace(job, steps_per_call=self.machine.steps_per_call)
        if job.forests:
            # Draws and algorithms share the trees, which depend on none of their other settings.
            key = job.forests, job.loader, job.settings.balance, run.trial
            fit = functools.partial(self._forests, *key, job=job)
            job = dataclasses.replace(job, fit_forests=fit)
        return job, model_spec

    def _through_backbone(
        self, resolved: ResolvedRun, run_data: RunData, model_spec: ModelSpec
    ) -> tuple[DomainData, ArrayPreprocessing]:
        """Return a frozen network's features as the run's data, and their scaling."""
        source = features.feature_source(resolved, run_data)
        raw = run_data.preprocessing.backbone_rows(run_data.data.x)
        x: np.ndarray = self._features(
            source, raw=raw, variables=lambda: model_spec.pretrained() or {}
        )
        return self._head_inputs(source, run_data, x=x)


def _load(source: Source, options: DataOptions, trial: int) -> DomainData:
    return source.load(options, trial)


def _make_loader(trained: TrainedData, placement: Placement, stream: bool) -> Loader:
    return Loader(trained.examples(), placement, stream)


@phase("growing trees")
def _fit_forests(
    forests: Mapping[int, Forest],
    loader: Loader,
    balance: str,
    trial: int,
    job: Job,
) -> dict[int, Any]:
    """Return each forest's parameters. `balance` is only there to be a part of the key."""
    held_back = np.concatenate([job.splits[env].out_rows for env in job.swad_envs])
    held_back = held_back[job.row_weights(held_back) > 0]
    weights = job.balanced_weights(held_back)  # as those of the rows that the trees learn from
    return {
        number: fit_forest(forest, loader.examples, job.sampler, held_back, weights, trial)
        for number, forest in forests.items()
    }
