"""Jobs that do a little of each part of a run, so that the parts can be timed."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from datjax.data.splits import Split
from datjax.study.execution.features import FeatureSource
from datjax.study.execution.step_sizes import Sizes
from datjax.study.execution.workspace import Workspace
from datjax.study.store.spec import Run
from datjax.support.timing import phase
from datjax.training import evaluation
from datjax.training.frozen import BATCHES_AT_ONCE, PART, cached_features, frozen_features
from datjax.training.loop import Job
from datjax.training.model_spec import ModelSpec

# Multiplications of a short evaluation, on a CPU and on an accelerator: under a second's worth
EVALUATION_WORK = {False: 2e10, True: 1e13}
ROWS_UNIT = 8  # an evaluation pads its batches to a multiple of this
FEATURE_SECONDS = 2  # for which a frozen model's features are timed


class FeatureTiming(NamedTuple):
    """What it takes to compute those of a frozen model's features that the cache lacks."""

    warm_up: float = 0  # seconds in which each worker loads and compiles the backbone
    rows: int = 0
    per_row: float = 0  # seconds

    def seconds(self, workers: int) -> float:
        """Return the time on the clock, when that many workers take whole parts of the rows."""
        parts = math.ceil(self.rows / PART)
        return self.warm_up + self.per_row * min(self.rows, math.ceil(parts / workers) * PART)


class Shortened(Workspace):
    """A workspace that cuts each job's steps, its scored rows and its work between steps."""

    def __init__(self, whole: Workspace) -> None:
        # This rule keeps a model of every run, however short, and needs no other run to choose it.
        datasets = {
            name: dataset.model_copy(update={"rule": "last"})
            for name, dataset in whole.spec.datasets.items()
        }
        spec = whole.spec.model_copy(update={"datasets": datasets})
        super().__init__(spec, whole.plugins, whole.machine, whole.sources)
        self._loaded = whole._loaded  # the checks have loaded the data already
        self.compute_features_with(self._time_features)
        self.sizes = Sizes(self)
        self.steps = 1
        self.refresh_calls = 0  # of the algorithm's work between steps, which follow the first step
        self.built: dict[Run, tuple[Job, Job]] = {}  # whole, and shortened
        self.feature_timing = FeatureTiming()  # of the latest features

    def job(self, run: Run) -> tuple[Job, ModelSpec]:
        """Return the shortened job. Its step is the program that the whole one compiles."""
        whole, model_spec = super().job(run)
        algorithm, settings = whole.program.algorithm, whole.settings
        if algorithm.refresh:
            rounds = algorithm.refresh._replace(after=self._rounds, batches=self._calls)
            algorithm = algorithm._replace(refresh=rounds)
        short = dataclasses.replace(
            whole,
            program=dataclasses.replace(whole.program, algorithm=algorithm),
            settings=dataclasses.replace(settings, steps=self.steps, eval_every=settings.interval),
            splits=_sampled(whole, self.sizes.step(run).network.work),
        )
        self.built[run] = whole, short
        return short, model_spec

    def _rounds(self, hp: Any) -> list[int]:
        """Return the steps after which the work between steps is done."""
        return [1] if self.refresh_calls else []

    def _calls(self, task: Any, hp: Any, examples: int) -> int:
        """Return the calls of that work."""
        return self.refresh_calls

    @phase("features")
    def _time_features(
        self, source: FeatureSource, raw: np.ndarray, variables: Callable[[], Mapping[str, Any]]
    ) -> np.ndarray:
        """Time the features of some rows. Noise stands in for them, unless all are at hand."""
        form, network, weights = source.form, source.backbone, variables()
        clock, features = _FeatureClock(len(raw), by_part=form.has_tokens), None
        with contextlib.suppress(_Enough):
            features = cached_features(
                network, form, weights, raw, source.identity, source.cache, clock.note
            )
        self.feature_timing = clock.timing(finished=features is not None)
        if features is not None:
            return features
        apply = functools.partial(frozen_features, network, form)
        width = jax.eval_shape(apply, weights, form.trimmed(raw[:1])).shape[1]
        return np.random.default_rng(0).standard_normal((len(raw), width), np.float32)


def _sampled(job: Job, work: int) -> Mapping[int, Split]:
    """Return the first rows of each split: few enough to be quick, but at least a whole batch."""
    program, sizes = job.program, list(map(len, evaluation.scored_parts(job.splits)))
    shape = program.work_shape or program.task.input_shape
    batch = evaluation.batch_size(shape, program.placement, sum(sizes))
    rows = max(batch, EVALUATION_WORK[program.placement.accelerated] / work)
    if rows >= sum(sizes):
        return job.splits
    unit = program.algorithm.eval_batch or ROWS_UNIT
    limit = unit * math.ceil(rows / len(sizes) / unit)
    return {env: Split(*(part[:limit] for part in split)) for env, split in job.splits.items()}


class _Enough(Exception):
    """Raised to stop computing features once their speed is known."""


class _FeatureClock:
    """A clock that times batches of features, and stops them when it has timed enough."""

    def __init__(self, rows: int, by_part: bool) -> None:
        self._rows, self._began = rows, time.perf_counter()
        self._by_part = by_part  # a part's texts go from short to long, so only whole parts compare
        self._batches = 0
        self._marks: list[tuple[float, int]] = []  # a time, and the rows that were done by then

    def note(self, done: int) -> None:
        """Take the count of finished rows. What precedes the first mark includes compiling."""
        self._batches += 1
        is_mark = done % PART == 0 if self._by_part else self._batches % BATCHES_AT_ONCE == 0
        if not is_mark:
            return
        self._marks.append((time.perf_counter(), done))
        if self._marks[-1][0] - self._marks[0][0] > FEATURE_SECONDS and done < self._rows:
            raise _Enough

    def timing(self, finished: bool) -> FeatureTiming:
        """Return the time that the features took, or would have taken."""
        if finished:
            return FeatureTiming(warm_up=time.perf_counter() - self._began)
        (first_time, first_rows), (last_time, last_rows) = self._marks[0], self._marks[-1]
        per_row = (last_time - first_time) / (last_rows - first_rows)
        to_first_mark = self._marks[1][1] - first_rows
        warm_up = max(0, first_time - self._began - to_first_mark * per_row)
        return FeatureTiming(warm_up, self._rows - first_rows + to_first_mark, per_row)
