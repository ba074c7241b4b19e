"""Where a study's time goes. Outside `timed`, and in other threads, a phase costs nothing."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

from datjax.support.progress import duration

Phase = Literal[
    "starting",
    "features",
    "growing trees",
    "compiling",
    "steps",
    "evaluation",
    "adapting",
    "combining",
    "baselines",
    "saving",
    "waiting",
]
# These are named only where they took a second.
RARE = ("features", "growing trees", "adapting", "combining", "baselines", "waiting")


class Stopwatch:
    """The seconds of each phase, counted for the innermost. Loading and checks are `starting`."""

    def __init__(self, since: float) -> None:
        self.seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        self._phase: Phase = "starting"
        self._since = since

    def switch(self, phase: Phase) -> Phase:
        """Begin `phase`, and return the one that has ended."""
        ended, now = self._phase, time.time()
        self.seconds[ended] += now - self._since
        self._phase, self._since = phase, now
        return ended


_running: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextmanager
def timed(since: float) -> Iterator[dict[str, float]]:
    """Yield the seconds of each phase from the time `since`. They are complete after the block."""
    watch = Stopwatch(since)
    token = _running.set(watch)
    try:
        yield watch.seconds
    finally:
        watch.switch("starting")
        _running.reset(token)


@contextmanager
def phase(name: Phase) -> Iterator[None]:
    """Count the block's time under `name`, if a stopwatch is running."""
    if (watch := _running.get()) is None:
        yield
        return
    outer = watch.switch(name)
    try:
        yield
    finally:
        watch.switch(outer)


def summary(seconds: Mapping[str, float]) -> str:
    """Return the closing line, which says how long a study took and on what."""
    spent = {name: seconds.get(name, 0) for name in get_args(Phase)}
    parts = (f"{name} {duration(s)}" for name, s in spent.items() if name not in RARE or s >= 1)
    return f"Took {duration(sum(spent.values()))}: {', '.join(parts)}."
