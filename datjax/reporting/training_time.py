"""How long each algorithm took to train."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from datjax.reporting.document import MISSING, Entry, Line, Table
from datjax.reporting.report import Report
from datjax.study.store.records import FINAL, Result


class TrainingTime(NamedTuple):
    """The time that some runs of one method took. What their records do not tell is None."""

    runs: int  # that have ended, including those that were pruned or diverged
    seconds: float | None  # of all those together
    seconds_per_run: float | None  # the mean over those that finished
    seconds_per_step: float | None  # the median, which leaves out compiling
    devices: list[str]


def training_time(results: Iterable[Result]) -> TrainingTime:
    """Add up the time of those of `results` that have ended."""
    ended = [result for result in dict.fromkeys(results) if result.status in FINAL]
    seconds = {result: spent for result in ended if (spent := _seconds(result)) is not None}
    whole = [spent for result, spent in seconds.items() if result.status == "done"]
    # A run's first record is of its first step alone, whose time includes the compiling.
    later = (record for result in ended for record in result.records if record["step"] > 0)
    steps = [record["step_time"] for record in later if record.get("step_time")]
    return TrainingTime(
        runs=len(ended),
        seconds=sum(seconds.values()) if seconds else None,
        seconds_per_run=statistics.fmean(whole) if whole else None,
        seconds_per_step=statistics.median(steps) if steps else None,
        devices=sorted({r.outcome["devices"] for r in ended if "devices" in r.outcome}),
    )


def _seconds(result: Result) -> float | None:
    """Return a run's time by the clock, or the time of its steps if that is longer.

    A run of DomainBed's has only the time of its steps. So has a pruned run of an earlier release,
    whose clock also covered only the last stretch of a run that was resumed.
    """
    stepping, steps_done = 0.0, 0
    for record in result.records:
        stepping += (record.get("step_time") or 0) * (record["step"] + 1 - steps_done)
        steps_done = record["step"] + 1
    return max(result.outcome.get("seconds", 0), stepping) or None


def training_times(report: Report) -> dict[str, dict[str, TrainingTime]]:
    """Return the time of every run of each row, whichever the rule, by data set and label."""
    runs_of = defaultdict(list)
    for result in report.study.results:
        runs_of[result.run.dataset, result.run.method].append(result)
    times: dict[str, dict[str, TrainingTime]] = defaultdict(dict)
    for board in report.boards:
        for row in board.rows:
            if row.label not in times[board.name]:
                methods = {result.run.method for result in row.average.results}
                results = (result for method in methods for result in runs_of[board.name, method])
                times[board.name][row.label] = training_time(results)
    return times


def time_tables(report: Report) -> Iterator[Table]:
    """Yield a table for each data set whose records tell any time."""
    for name, by_label in training_times(report).items():
        if not any(time.seconds for time in by_label.values()):
            continue
        devices = sorted({device for time in by_label.values() for device in time.devices})
        lines = [
            Line(
                label,
                [
                    *map(_duration, (time.seconds_per_step, time.seconds_per_run)),
                    Entry(f"{time.runs:,}"),
                    _duration(time.seconds),
                ],
            )
            for label, time in by_label.items()
        ]
        caption = "a run includes its compiling and evaluation"
        caption += f" · on {' and '.join(devices)}" if devices else ""
        header = ["algorithm", "a step", "a run", "runs", "in all"]
        yield Table(f"{name}, training time", caption, header, lines)


def _duration(seconds: float | None) -> Entry:
    if seconds is None:
        return MISSING
    units = {"h": (6000, 3600), "min": (100, 60), "s": (1, 1), "ms": (0, 0.001)}  # from, and size
    unit, size = next((unit, size) for unit, (least, size) in units.items() if seconds >= least)
    amount = seconds / size
    decimals = 1 if amount < 10 else 0
    return Entry(f"{amount:.2g} {unit}" if amount < 1 else f"{amount:,.{decimals}f} {unit}")
