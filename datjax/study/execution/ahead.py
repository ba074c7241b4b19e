"""Hiding compilation. A new batch size can take longer to compile than its run takes to train."""

import dataclasses
import functools
import os
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from datjax.study.execution.jobs import JobBuilder
from datjax.study.spec import Run
from datjax.training import hosts
from datjax.training.loop import Job
from datjax.training.model_spec import ModelSpec, find_algorithm

STEPS_AHEAD = 4  # well below `compiled.KEPT`, so that none is dropped before its run
CORES_PER_THREAD = 4
SAME_INPUTS = ("model", "frozen", "weights")


def by_compiled_step(builder: JobBuilder, runs: Sequence[Run]) -> list[list[Run]]:
    """Runs that differ only in their test domain and traced settings, in order of appearance.

    Trials stay apart, since each may have data of its own.
    """

    @functools.cache
    def static_settings(dataset: str, label: str, draw: int, trial: int) -> Hashable:
        method = builder.spec.methods[dataset][label]
        algorithm = find_algorithm(builder.plugins.get(method.algorithm, method.algorithm))
        fields = dataclasses.fields(algorithm.hparams)
        traced = {field.name for field in fields if field.metadata.get("pytree_node", True)}
        static = (item for item in method.values(draw, trial).items() if item[0] not in traced)
        return dataset, trial, method.algorithm, *static

    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        settings = static_settings(run.dataset, run.method, run.draw, run.trial)
        groups.setdefault((settings, run.kind, len(run.test_envs)), []).append(run)
    return list(groups.values())


@contextmanager
def compiling_ahead(builder: JobBuilder, groups: Sequence[Sequence[Run]]) -> Iterator[None]:
    """Inside the block, each run that starts has threads compile the next groups' steps.

    On a CPU they would only take cores from training. Several hosts must compile in step.
    """
    if hosts.several() or not (builder.placement.accelerated or builder.machine.steps_per_call):
        yield
        return
    places = {run: place for place, group in enumerate(groups) for run in group}
    threads = min(STEPS_AHEAD, max(1, (os.cpu_count() or 1) // CORES_PER_THREAD))
    pool, asked = ThreadPoolExecutor(threads, "compile-ahead"), set()

    def look_ahead(run: Run, job: Job, model_spec: ModelSpec) -> None:
        for coming, *_ in groups[places[run] + 1 :][:STEPS_AHEAD]:
            if coming not in asked and _same_inputs(builder, run, coming):
                asked.add(coming)
                # A failure is left in its future. The run meets it again, and records it.
                pool.submit(_compile, builder, coming, job, model_spec)

    builder.on_job = look_ahead
    try:
        yield
    finally:
        builder.on_job = None
        pool.shutdown(wait=False, cancel_futures=True)


def _same_inputs(builder: JobBuilder, *runs: Run) -> bool:
    def inputs(run: Run) -> Hashable:
        values = builder.spec.values(run)
        return run.dataset, builder.options(run), *map(values.get, SAME_INPUTS)

    return len(set(map(inputs, runs))) == 1


def _compile(builder: JobBuilder, run: Run, job: Job, model_spec: ModelSpec) -> None:
    """`job` and `model_spec` are another run's, and stand in for data that are not loaded yet."""
    spec = builder.spec
    dataset, algorithm = spec.datasets[run.dataset], spec.method(run).algorithm
    own = {
        "algorithm": builder.plugins.get(algorithm, algorithm),
        "settings": spec.values(run),
        "training_domains": tuple(dataset.domains[env] for env in run.train_envs(dataset)),
    }
    model_spec = model_spec.model_copy(update=own)
    program, hp, settings = builder.program(model_spec)
    dataclasses.replace(job, program=program, hp=hp, settings=settings).compiled()
