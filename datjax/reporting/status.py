"""How far a study's runs have come."""

import typing
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from datjax.reporting.document import Entry, Line, Table
from datjax.reporting.scores import names, unfinished
from datjax.reporting.time_left import UNDER_WAY, Activity, TimeLeft, outlook
from datjax.study.store.records import Result, Status, StoredStudy
from datjax.support.messages import abbreviate_list, counted

STATUSES: tuple[Status, ...] = typing.get_args(Status)
# A unit of time, the seconds from which it is used, and the seconds that it has
UNITS = (("h", 6000, 3600), ("min", 100, 60), ("s", 0.1, 1), ("ms", 0, 0.001))


def status_table(study: StoredStudy) -> Table:
    """Return each method's runs by the statuses that occur, with the time left and any stalls."""
    by_method = defaultdict(list)
    for result in study.results:
        by_method[result.run.dataset, result.run.method].append(result)
    total = counts(study.results)
    shown = [status for status in STATUSES if total[status] or status == "done"]
    lines = []
    for (dataset, method), results in by_method.items():
        entries = [Entry(f"{count:,}") for count in map(counts(results).__getitem__, shown)]
        seconds = [result.outcome["seconds"] for result in results if "seconds" in result.outcome]
        time = Entry(rough_duration(sum(seconds)) if seconds else "–")
        lines.append(Line(_method_name(study, dataset, method), [*entries, time]))
    activities, time_left = outlook(study)
    stalled = [result for result, activity in activities.items() if activity.is_stalled]
    caption = f"{total['done']:,} of {counted(len(study.results), 'run')} done"
    if total["pruned"]:
        caption += f", and {total['pruned']:,} pruned"
    if stalled:
        caption += f"; {len(stalled):,} stalled"
    header = ["algorithm", *shown, "trained for"]
    warnings = [_stall(study, result, activities[result]) for result in stalled]
    notes = troubles(study, activities)
    if any(total[status] for status in UNDER_WAY):
        notes.append(_time_left_in_words(study, time_left))
    return Table(str(study.folder), caption, header, lines, warnings=warnings, notes=notes)


def status_data(study: StoredStudy) -> dict[str, Any]:
    """Return what `status --format json` prints."""
    activities, time_left = outlook(study)
    untimed = [{"dataset": dataset, "algorithm": label} for dataset, label in time_left.untimed]
    return {
        "counts": counts(study.results),
        "time_left": time_left._asdict() | {"untimed": untimed},
        "running": [
            {"folder": result.folder.name, **activity._asdict()}
            for result, activity in activities.items()
        ],
        "runs": [run_data(study, result) for result in study.results],
        "unread": [folder.name for folder in study.unread],
    }


def counts(results: Iterable[Result]) -> dict[Status, int]:
    """Return the number of runs with each status."""
    tally = Counter(result.status for result in results)
    return {status: tally[status] for status in STATUSES}


def run_data(study: StoredStudy, result: Result) -> dict[str, Any]:
    """Return what the JSON formats say of one run."""
    run, dataset = result.run, study.dataset(result)
    return {
        "dataset": run.dataset,
        "algorithm": run.method,
        "test_domains": [dataset.domains[env] for env in run.test_envs],
        "train_domains": [dataset.domains[env] for env in run.train_envs(dataset)],
        "draw": run.draw,
        "trial": run.trial,
        "folder": result.folder.name,
        "status": result.status,
        "step": _step(result),
        "cause": result.outcome.get("cause"),
        "seconds": result.outcome.get("seconds"),
    }


def troubles(study: StoredStudy, activities: Mapping[Result, Activity] = {}) -> list[str]:
    """Return a line for each run that started and is not done, and one for those that wait.

    A run that `activities` call stalled is left out, since it gets a warning.
    """
    lines, waiting = [], []
    for result in unfinished(study.results):
        if result.status == "waiting":
            waiting.append(_describe(study, result))
        elif activity := activities.get(result):
            if not activity.is_stalled:
                lines.append(f"{_describe(study, result)}: running{_progress(activity)}")
        else:
            step, cause = _step(result), result.outcome.get("cause")
            when = "" if step is None else f" at step {step:,}"
            why = f": {cause}" if cause else ""
            lines.append(f"{_describe(study, result)}: {result.status}{when}{why}")
    lines += [f"{folder.name}: no record yet" for folder in study.unread]
    if waiting:
        lines.append(f"{counted(len(waiting), 'run')} waiting: {abbreviate_list(waiting, 3, '; ')}")
    return lines


def _progress(activity: Activity) -> str:
    """Return the end of a line on a run that is training: how far it is, and as of when."""
    age = rough_duration(max(1, round(activity.seconds_since_progress)))
    if not activity.steps:  # a baseline or an adaptation, which reports nothing until it ends
        return f" for {age}"
    return f", {activity.steps_done:,} of {activity.steps:,} steps done; last progress {age} ago"


def _stall(study: StoredStudy, result: Result, activity: Activity) -> str:
    """Return the warning for a run that holds its lock and does not go on."""
    text = f"{_describe(study, result)}: stalled"
    if activity.steps:
        text += f" after {activity.steps_done:,} of {activity.steps:,} steps"
    text += f". No progress for {rough_duration(activity.seconds_since_progress)}"
    if activity.seconds_per_step:
        text += f", where a step took {rough_duration(activity.seconds_per_step)}"
    if activity.is_silent:
        return f"{text}. Its process gives no sign of life, and may have been suspended."
    return f"{text}. Its process is alive, and may be waiting for a device or a disk."


def _time_left_in_words(study: StoredStudy, left: TimeLeft) -> str:
    """Return a sentence on the time left, which says what it leaves out."""
    if left.seconds is None:
        return "Time left: not known until one of the remaining methods has taken some steps."
    amount = f"{'at least' if left.untimed else 'about'} {rough_duration(max(1, left.seconds))}"
    if left.workers:
        text = f"Time left: {amount} with {counted(left.workers, 'worker')}."
    else:
        text = f"Time left: {amount} for one worker, but no run is making progress."
    if left.untimed:
        untimed = [_method_name(study, dataset, label) for dataset, label in left.untimed]
        text += f" Not timed yet, and so not counted: {abbreviate_list(untimed, 3)}."
    return text


def _method_name(study: StoredStudy, dataset: str, label: str) -> str:
    """Return the method's label, with its data set if the study has several."""
    return f"{label} on {dataset}" if len(study.spec.datasets) > 1 else label


def _describe(study: StoredStudy, result: Result) -> str:
    """Return a phrase that tells a run from the study's others."""
    run, dataset = result.run, study.dataset(result)
    if run.protocol.by_source:
        roles = f"trained on {names(dataset, run.train_envs(dataset))}"
    else:
        roles = f"test {names(dataset, run.test_envs)}" if run.test_envs else "final model"
    where = f" on {run.dataset}" if len(study.spec.datasets) > 1 else ""
    return f"{run.method}{where}, {roles}, draw {run.draw}, trial {run.trial}"


def _step(result: Result) -> int | None:
    """Return the last step that a run is known to have reached."""
    return result.outcome.get("step", result.records[-1]["step"] if result.records else None)


def rough_duration(seconds: float) -> str:
    """Return a time to two or three figures, in a unit that suits it."""
    unit, size = next((unit, size) for unit, least, size in UNITS if seconds >= least)
    amount = seconds / size
    return f"{amount:,.0f} {unit}" if amount >= 10 else f"{amount:.2g} {unit}"
