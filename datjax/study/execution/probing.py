"""Timing the parts of a run, by training a shortened copy of it a few times as a worker would.

Such a run is a probe, and each training of it is a pass. The first pass loads and compiles, the
second has other test domains, and later ones take more steps until their speed can be trusted.
"""

import contextlib
import dataclasses
import logging
import math
import shutil
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import pydantic

from datjax.errors import UserError
from datjax.study.execution import attempt
from datjax.study.execution.jobs_for_timing import FeatureTiming, Shortened
from datjax.study.execution.learners import learner_of
from datjax.study.execution.workspace import Workspace
from datjax.study.results.selection import search_of
from datjax.study.store import records
from datjax.study.store.spec import Run, StudySpec
from datjax.support.files import write_text
from datjax.support.progress import without_bars
from datjax.support.timing import timed
from datjax.training import evaluation, step
from datjax.training.loop import Job

ENOUGH = 1  # second of work from which a speed is taken
LOADING_SHARE = 0.1  # of XLA's time to compile a program, that it takes to load it from the cache
XLA_EVENT = "/jax/core/compile/backend_compile_duration"


class Compilation(NamedTuple):
    """The seconds in which a worker gets a program."""

    first: float = 0
    cached: float = 0  # when another worker has compiled it
    by_split: bool = False  # other test domains give it other shapes, and so need their own


class Timing(pydantic.BaseModel, frozen=True):
    """The seconds that each part of one run takes, and the memory that it needs."""

    step: float = 0
    evaluation: float = 0  # of all the rows that the real run scores
    refresh: float = 0  # of one call of the algorithm's work between steps
    deriving: float = 0  # of a baseline or an adaptation, which has none of those three
    overhead: float = 0  # of opening and saving, each time that a worker takes the run up
    new_split: float = 0  # further, if the worker's last run had other training rows
    loading: float = 0  # further, if it had other data
    programs: dict[str, Compilation] = {}  # "start", "step" and "evaluation"
    features: FeatureTiming = FeatureTiming()
    worker_start: float = 0
    host_bytes: float = 0  # at the peak
    device_bytes: float = 0  # at the peak, on an accelerator
    devices: int = 1  # that the run is split over
    device_kind: str = "cpu"


class Pass(NamedTuple):
    """One training of a shortened run."""

    seconds: Mapping[str, float]  # by phase
    programs: Mapping[str, Compilation]
    steps: int  # fewer than were asked for, if it diverged

    @property
    def overhead(self) -> float:
        """Return the seconds that do not grow with the steps."""
        return self.seconds["starting"] + self.seconds["saving"] + self.seconds.get("trees", 0)


def probe(
    study: Path,
    workspace: Workspace,
    runs: Sequence[Run],
    worker_start: float = 0,
    on_end: Callable[[int], object] = lambda ended: None,
) -> None:
    """Time those of `runs` that no other worker has taken, in a study that is only for that."""
    short, scratch = Shortened(workspace), study / uuid.uuid4().hex
    for number, run in enumerate(runs):
        try:
            (study / run.name).mkdir()
        except FileExistsError:
            continue
        measure = _time_deriving if workspace.spec.method(run).derived else _time_training
        short.feature_timing = FeatureTiming()
        with _quietly():
            timing = measure(scratch, short, run)
        about = {
            "features": short.feature_timing,
            "worker_start": worker_start,
            "host_bytes": peak_host_bytes(),
            "device_bytes": short.placement.peak_gigabytes() * 2**30,
            "devices": len(short.placement.devices),
            "device_kind": short.placement.devices[0].device_kind,
        }
        text = timing.model_copy(update=about).model_dump_json()
        write_text(study / run.name / records.DONE, text)  # which the parent's progress counts
        on_end(number + 1)


def read_timing(study: Path, run: Run) -> Timing:
    """Return what `probe` found."""
    try:
        return Timing.model_validate_json((study / run.name / records.DONE).read_bytes())
    except FileNotFoundError:
        raise ChildProcessError(
            f"A worker ended while it timed {run.name}, perhaps for want of memory"
        ) from None


def peak_host_bytes() -> float:
    """Return the most memory that this process has held."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def evaluations(done: int, steps: int, interval: int) -> int:
    """Return how often a run of `steps` has been evaluated when it has taken `done` of them."""
    if done == steps:
        return math.ceil((steps - 1) / interval) + 1
    return math.ceil(done / interval)


def _time_training(scratch: Path, workspace: Shortened, run: Run) -> Timing:
    """Time a run of the engine."""
    machine = workspace.machine
    workspace.machine = dataclasses.replace(machine, keep="all")  # a checkpoint takes memory too
    cold = _pass(scratch, workspace, run, refreshes=1)
    workspace.machine = machine
    run = _other_split(workspace.spec, run)
    moved = warm = _pass(scratch, workspace, run)
    whole = workspace.built[run][0]
    # A call on an accelerator computes all its steps, however few it is asked for.
    spare = _least_steps_of_a_call(whole) - 1
    asked = 1
    while warm.seconds["steps"] < ENOUGH and warm.steps == asked < whole.settings.steps:
        wanted = 1.3 * ENOUGH * (asked + spare) / warm.seconds["steps"]
        asked = steps_in_whole_calls(wanted, spare + 1, whole.settings.interval)
        asked = min(asked, whole.settings.steps)
        warm = _pass(scratch, workspace, run, asked)
    per_step = warm.seconds["steps"] / (warm.steps + spare)

    short = workspace.built[run][1]
    scored = _scored_rows(short) * evaluations(warm.steps, asked, short.settings.interval)
    return Timing(
        step=per_step,
        evaluation=warm.seconds["evaluation"] * _scored_rows(whole) / max(1, scored),
        refresh=_time_refresh(scratch, workspace, run, first_call=per_step * (1 + spare)),
        overhead=warm.overhead,
        new_split=max(0, moved.overhead - warm.overhead),
        # The cold pass also imports Orbax for its checkpoint, which a short run never does.
        loading=max(0, cold.seconds["starting"] - moved.seconds["starting"]),
        programs={
            name: program._replace(by_split=moved.programs[name].first > 0)
            for name, program in cold.programs.items()
        },
    )


def steps_in_whole_calls(wanted: float, call: int, interval: int) -> int:
    """Return at least the `wanted` steps: the one before the first evaluation, and whole calls."""
    unit = interval if call > 1 and wanted > interval else call  # no call spans an evaluation
    return 1 + unit * math.ceil(wanted / unit)


def _least_steps_of_a_call(job: Job) -> int:
    """Return the steps that a call computes when it is asked for one."""
    placement = job.program.placement
    if not placement.accelerated:
        return 1
    return job.steps_per_call or placement.steps_per_call(job.settings.interval, params={})


def _time_refresh(scratch: Path, workspace: Shortened, run: Run, first_call: float) -> float:
    """Time a call of the algorithm's work between steps, as what it adds to the `first_call`."""
    if not workspace.resolve(run).algorithm.refresh:
        return 0
    calls = 1
    while (seconds := _pass(scratch, workspace, run, refreshes=calls).seconds["steps"]) < ENOUGH:
        if calls > 1:  # two passes must do, even for work that takes no time
            break
        calls = 1 + math.ceil(ENOUGH / seconds)
    return max(0, seconds - first_call) / calls


def _time_deriving(scratch: Path, workspace: Shortened, run: Run) -> Timing:
    """Time a baseline, or the adaptation or combination of a model that has taken one step."""
    method, source = workspace.spec.method(run), run
    if method.source:
        source = run.model_copy(update={"method": method.source})
        _pass(scratch, workspace, source)
    cold = warm = _pass(scratch, workspace, run)
    work = learner_of(method).phase
    if method.source or cold.seconds[work] < 10 * ENOUGH:  # much of it may be imports
        warm = _pass(scratch, workspace, run)
    whole, short = (
        sum(len(job.splits[env].in_rows) for env in run.test_envs)
        for job in workspace.built[source]
    )
    draws = sum(search_of(other) == source for other in workspace.spec.runs)
    times = (whole / short if method.source and short else 1) * (draws if method.is_combined else 1)
    return Timing(
        deriving=warm.seconds[work] * times,
        overhead=warm.overhead,
        loading=max(0, cold.seconds[work] - warm.seconds[work]),
    )


def _pass(
    scratch: Path, workspace: Shortened, run: Run, steps: int = 1, refreshes: int = 0
) -> Pass:
    """Train the run afresh for `steps`, with that many calls of any work between steps."""
    folder = scratch / run.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    workspace.steps, workspace.refresh_calls = steps, refreshes
    with timed(time.time()) as seconds, _compile_times() as compiling:
        failure = attempt.train(scratch, workspace, run, None)
        result = records.read_result(scratch, run)
    if failure:
        raise UserError(f"{workspace.spec.title(run)} fails in its first steps: {failure.cause}")
    done = result.outcome["step"] + 1 if result.status == "diverged" else steps
    return Pass(seconds, _programs(compiling, seconds["compiling"]), done)


def _other_split(spec: StudySpec, run: Run) -> Run:
    """Return the same draw with other test domains, or `run` if it has no others."""

    dataset = spec.datasets[run.dataset]
    domains = len(run.train_envs(dataset))
    alike = (other for other in spec.runs if other.draw_key == run.draw_key and other != run)
    return next((other for other in alike if len(other.train_envs(dataset)) == domains), run)


def _scored_rows(job: Job) -> int:
    """Return the rows that each evaluation scores. SWAD's need only a validation loss."""
    if job.settings.average == "swad":
        return sum(len(job.splits[env].out_rows) for env in job.swad_envs)
    return sum(map(len, evaluation.scored_parts(job.splits)))


@contextlib.contextmanager
def _compile_times() -> Iterator[Mapping[tuple[str, str], float]]:
    """Yield the seconds that JAX spends on each program, for "xla" and for "tracing"."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    programs = {step.start.__name__: "start", evaluation.predict.__name__: "evaluation"}

    def note(event: str, duration_secs: float, **about: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            function = str(about.get("fun_name")).removeprefix("jit(").removesuffix(")")
            stage = "xla" if event == XLA_EVENT else "tracing"
            seconds[programs.get(function, "step"), stage] += duration_secs

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def _programs(times: Mapping[tuple[str, str], float], total: float) -> dict[str, Compilation]:
    """Share the `total` seconds of compiling among a run's three programs."""
    first = {
        "start": times["start", "xla"],  # it is traced anew with each step, so that counts there
        "evaluation": times["evaluation", "xla"] + times["evaluation", "tracing"],
    }
    first["step"] = max(0, total - sum(first.values())) if times["step", "xla"] else 0
    return {
        name: Compilation(seconds, max(0, seconds - (1 - LOADING_SHARE) * times[name, "xla"]))
        for name, seconds in first.items()
    }


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide the shortened runs' bars and lines, which would read as the study's."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    attempt.log.addFilter(drop)
    try:
        with without_bars():
            yield
    finally:
        attempt.log.removeFilter(drop)
