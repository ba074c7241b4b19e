"""How long a study will still take, and which of its runs have stalled, from its folder alone."""

import dataclasses
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from datjax.study.halving import rung_shares, rung_steps, survivors
from datjax.study.results.selection import search_of
from datjax.study.store.heartbeat import SILENT_AFTER, Heartbeat, read_heartbeat
from datjax.study.store.records import Result, Status, StoredStudy
from datjax.study.store.spec import Method, StudySpec
from datjax.support.settings import fill
from datjax.training.settings import RunSettings

UNDER_WAY: tuple[Status, ...] = ("running", "interrupted", "waiting")
# A live process seems to hang after this many times its longest call, and at least these seconds.
HANGS_AFTER_CALLS, HANGS_AFTER = 10, 60

MethodKey = tuple[str, str]  # a data set and a label


class Activity(NamedTuple):
    """What a run that is training has last done."""

    steps_done: int
    steps: int | None  # of the whole run; None for a baseline or an adaptation
    seconds_since_progress: float
    seconds_per_step: float | None
    is_silent: bool  # its process has stopped writing the heartbeat
    is_stalled: bool  # it is silent, or has made no progress for far longer than a call takes


class TimeLeft(NamedTuple):
    """The time that the methods of known speed still need."""

    seconds: float | None  # by the clock, or of one worker if there is none; None if not known
    workers: int  # that are making progress
    untimed: list[MethodKey]  # methods whose runs are left out, since their speed is not known


class Outlook(NamedTuple):
    """The runs that are training and have a heartbeat, and the time left."""

    activities: dict[Result, Activity]
    time_left: TimeLeft


def outlook(study: StoredStudy) -> Outlook:
    """Read the runs' heartbeats, and work out what is left."""
    begun = (result for result in study.results if result.status in ("running", "interrupted"))
    beats = {result: beat for result in begun if (beat := read_heartbeat(result.folder))}
    now, settings = time.time(), _settings_by_result(study)
    activities = {
        result: _activity(beat, settings.get(result), now)
        for result, beat in beats.items()
        if result.status == "running" and not beat.paused
    }
    running = sum(result.status == "running" for result in study.results)
    workers = running - sum(activity.is_stalled for activity in activities.values())
    return Outlook(activities, _time_left(study, settings, beats, workers))


def _activity(beat: Heartbeat, settings: RunSettings | None, now: float) -> Activity:
    """Judge a heartbeat. Compiling and the work after the last step may take any time."""
    steps, age = settings.steps if settings else None, max(0, now - beat.progress_at)
    is_silent, hangs = now - beat.written_at > SILENT_AFTER, False
    if beat.longest_call is not None and beat.steps_done != steps:
        hangs = age > max(HANGS_AFTER, HANGS_AFTER_CALLS * beat.longest_call)
    return Activity(
        beat.steps_done, steps, age, beat.seconds_per_step, is_silent, is_silent or hangs
    )


def _settings_by_result(study: StoredStudy) -> dict[Result, RunSettings]:
    """Return the steps and the interval of each run that the engine trains."""

    @functools.cache
    def of_draw(dataset: str, label: str, draw: int, trial: int) -> RunSettings:
        return fill(RunSettings, study.spec.methods[dataset][label].values(draw, trial))

    settings = {}
    for result in study.results:
        run, method = result.run, study.spec.method(result.run)
        if "steps" in method.space and not method.derived:  # a sweep of DomainBed's has no space
            # Drawing every setting of a large study would take seconds.
            draw = (run.draw, run.trial) if _draws_its_steps(method) else (0, 0)
            drawn = of_draw(run.dataset, run.method, *draw)
            steps = study.spec.sized_values(run).get("steps", drawn.steps)
            settings[result] = dataclasses.replace(drawn, steps=steps)
    return settings


def _draws_its_steps(method: Method) -> bool:
    """Return whether the steps or the evaluations differ between the method's draws."""
    names = {"steps", "eval_every"} & method.space.keys()
    return any(name in method.grid or method.space[name].search for name in names)


def _time_left(
    study: StoredStudy,
    settings: Mapping[Result, RunSettings],
    beats: Mapping[Result, Heartbeat],
    workers: int,
) -> TimeLeft:
    """Price each method's remaining steps at its speed so far, and share them among the workers."""
    done = {result: _steps_done(result, beats.get(result)) for result in settings}
    left = _steps_left(study.spec, settings, done)
    by_method: dict[MethodKey, list[Result]] = defaultdict(list)
    for result in study.results:
        by_method[result.run.dataset, result.run.method].append(result)

    seconds, untimed = [], []
    for key, results in by_method.items():
        if not (open_runs := [result for result in results if result.status in UNDER_WAY]):
            continue
        if results[0] in settings and (speed := _seconds_per_step(results, done, beats)):
            seconds += [speed * left[result] for result in open_runs]
        elif whole := [run.outcome["seconds"] for run in results if "seconds" in run.outcome]:
            seconds += [statistics.fmean(whole)] * len(open_runs)
        else:
            untimed.append(key)
    if untimed and not seconds:
        return TimeLeft(None, workers, untimed)
    # A run has one worker at a time, however many are free.
    return TimeLeft(max([sum(seconds) / max(1, workers), *seconds]), workers, untimed)


def _steps_done(result: Result, beat: Heartbeat | None) -> int:
    """Return the steps that a run has taken, of which its heartbeat knows most."""
    recorded = result.records[-1]["step"] + 1 if result.records else 0
    return max(recorded, beat.steps_done if beat else 0)


def _seconds_per_step(
    results: Iterable[Result], done: Mapping[Result, int], beats: Mapping[Result, Heartbeat]
) -> float | None:
    """Return the mean time of a step in these runs, or None if none has been timed.

    That of an ended run includes its compiling and saving, which later runs will also need.
    """
    seconds = steps = 0.0
    for result in results:
        if "seconds" in result.outcome:
            seconds += result.outcome["seconds"]
        elif result in beats and (per_step := beats[result].seconds_per_step):
            seconds += per_step * done[result]
        else:
            continue
        steps += done[result]
    return seconds / steps if steps else None


def _steps_left(
    spec: StudySpec, settings: Mapping[Result, RunSettings], done: Mapping[Result, int]
) -> dict[Result, float]:
    """Return the steps that each run can be expected still to take."""
    if spec.strategy != "halving":
        return {result: max(0, own.steps - done[result]) for result, own in settings.items()}
    searches = defaultdict(list)
    for result in settings:
        searches[search_of(result.run)].append(result)
    left: dict[Result, float] = {}
    for draws in searches.values():
        left |= _steps_left_in_halving(draws, settings, done)
    return left


def _steps_left_in_halving(
    draws: Sequence[Result], settings: Mapping[Result, RunSettings], done: Mapping[Result, int]
) -> dict[Result, float]:
    """Return the expected steps of one search's draws, of which all have an equal chance to go on.

    Draws that are spared until their penalty starts are not foreseen: only the algorithm knows.
    """
    left, start, places = dict.fromkeys(draws, 0.0), dict.fromkeys(draws, 0), len(draws)
    for share in (*rung_shares(len(draws)), 1):
        begun = {draw for draw in draws if done[draw] > start[draw]}
        rivals = [draw for draw in draws if draw not in begun and draw.status in UNDER_WAY]
        chance = min(1, max(0, places - len(begun)) / len(rivals)) if rivals else 0
        for draw in draws:
            goal = rung_steps(settings[draw], share) if share < 1 else settings[draw].steps
            steps = max(0, goal - max(start[draw], done[draw]))
            left[draw] += steps if draw in begun else chance * steps
            start[draw] = goal
        places = survivors(places)
    return left
