"""Progress on standard error: bars in a terminal, and an occasional line in a log file."""

import datetime
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

from datjax.support.stopping import on_stop

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES = 30
SHOW_CURSOR = b"\x1b[?25h"
_WITH_BARS = ContextVar("with_bars", default=True)


@functools.cache
def _bars() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    return Progress(
        *columns,
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=3600,  # long enough to take in evaluations and whole runs
    )


def hide_bars() -> None:
    """Hide the bars for the rest of this process."""
    _bars().disable = True


@contextmanager
def without_bars() -> Iterator[None]:
    """Hide the bars during the block, in this thread alone."""
    before = _WITH_BARS.set(False)
    try:
        yield
    finally:
        _WITH_BARS.reset(before)


@contextmanager
def counting(
    title: str, total: int, done: int = 0, bar: bool = True, unit: str = "done"
) -> Iterator[Callable[[int], None]]:
    """Show progress during the block. Yield a function that takes how many of `total` are done."""
    bars, logged_at = _bars(), time.monotonic()
    task = bars.add_task(title, total=total, completed=done)
    shown = bar and _WITH_BARS.get() and bars.console.is_terminal

    def update(done: int) -> None:
        nonlocal logged_at
        bars.update(task, completed=done)
        if not shown and time.monotonic() - logged_at > SECONDS_BETWEEN_LINES and done < total:
            left = next(bar.time_remaining for bar in bars.tasks if bar.id == task)
            estimate = f", about {duration(left)} left" if left else ""
            log.info("%s: %d of %d %s%s", title, done, total, unit, estimate)
            logged_at = time.monotonic()

    if shown:
        bars.start()
    try:
        with on_stop(lambda: shown and os.write(2, SHOW_CURSOR)):
            yield update
    finally:
        bars.remove_task(task)
        if shown and not bars.tasks:
            bars.stop()


def duration(seconds: float) -> str:
    """Format a time as `3.2 s`, `45 s` or `1:02:03`."""
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return str(datetime.timedelta(seconds=round(seconds)))
