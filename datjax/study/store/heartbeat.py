"""How a run that is training tells `status` that it is alive, how far it is, and how fast it goes.

Records can be many minutes apart. So a thread writes a small file every few seconds, which also
costs the training loop nothing. A process that is stopped leaves the file to age, and one that
hangs goes on writing it without any progress.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pydantic

from datjax.study.store.records import DONE, STOPPED

FILE_NAME = "progress.json"
PARTIAL = ".progress.partial"
WRITE_EVERY = 2  # seconds
SILENT_AFTER = 15  # seconds without a heartbeat, after which a process seems suspended


class Heartbeat(pydantic.BaseModel, frozen=True):
    """The content of the file. Times are seconds since 1970, by the worker's clock."""

    written_at: float
    progress_at: float  # of the last step or batch of an evaluation, or else of the start
    steps_done: int = 0
    seconds: float = 0  # that workers have spent on the run, before any pauses too
    seconds_per_step: float | None = None  # with evaluations, and without compiling
    longest_call: float | None = None  # seconds; None until the run's programs are compiled
    paused: bool = False  # the worker has left the run


def read_heartbeat(folder: Path) -> Heartbeat | None:
    """Return the heartbeat in a run's folder, or None if there is none that can be read."""
    try:
        return Heartbeat.model_validate_json((folder / FILE_NAME).read_bytes())
    except (OSError, ValueError):
        return None


def remove_heartbeat(folder: Path) -> None:
    """Remove the file from the folder of a run that has ended."""
    for name in (FILE_NAME, PARTIAL):
        (folder / name).unlink(missing_ok=True)


class Pulse:
    """A timer of the calls that one worker makes for a run, summed up as a `Heartbeat`."""

    def __init__(
        self, earlier: Heartbeat | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock = clock
        self._began = self._progress_at = self._awake_at = clock()
        self._was_suspended = False  # since the last call
        self._earlier_seconds = earlier.seconds if earlier else 0
        self._steps_done = earlier.steps_done if earlier else 0
        self._interval = 1
        self._compiled: set[bool] = set()  # true for the step, and false for the evaluation
        self._timed_steps, self._stepping, self._evaluating, self._longest = 0, 0.0, 0.0, 0.0

    def _now(self) -> float:
        """Return the time. The thread asks every few seconds, so a long gap is a suspension."""
        now = self._clock()
        if now - self._awake_at > SILENT_AFTER:
            self._was_suspended = True
        self._awake_at = now
        return now

    def start_training(self, steps_done: int, interval: int) -> None:
        """Note where the run takes up, and how many steps lie between its evaluations."""
        self._steps_done, self._interval, self._progress_at = steps_done, interval, self._now()

    def note_call(self, steps_done: int) -> None:
        """Note the end of a call. One that adds no steps is evaluation, or other work between."""
        now, steps = self._now(), steps_done - self._steps_done
        seconds, is_step = now - self._progress_at, steps > 0
        self._progress_at, self._steps_done = now, steps_done
        is_typical = is_step in self._compiled and not self._was_suspended
        self._compiled.add(is_step)  # the first call of each kind compiles
        self._was_suspended = False
        if not is_typical:
            return
        self._longest = max(self._longest, seconds)
        if is_step:
            self._stepping += seconds
            self._timed_steps += steps
        else:
            self._evaluating += seconds

    def heartbeat(self) -> Heartbeat:
        """Return what is known now."""
        now, written_at, steps, per_step = self._now(), time.time(), self._timed_steps, None
        if steps:
            evaluations = 1 + steps // self._interval  # the first follows the first step
            per_step = self._stepping / steps + self._evaluating / evaluations / self._interval
        return Heartbeat(
            written_at=written_at,
            progress_at=written_at - (now - self._progress_at),
            steps_done=self._steps_done,
            seconds=round(self._earlier_seconds + now - self._began, 2),
            seconds_per_step=per_step,
            longest_call=self._longest if steps and len(self._compiled) == 2 else None,
        )


@contextlib.contextmanager
def beating(folder: Path) -> Iterator[Pulse]:
    """Keep the heartbeat of the run in `folder` fresh. The file stays until the run has ended."""
    pulse, ended = Pulse(read_heartbeat(folder)), threading.Event()

    def beat() -> None:
        while not ended.wait(WRITE_EVERY):
            _write(folder, pulse.heartbeat())

    _write(folder, pulse.heartbeat())
    thread = threading.Thread(target=beat, name="datjax-heartbeat", daemon=True)
    thread.start()
    try:
        yield pulse
    finally:
        ended.set()
        thread.join()
        if (folder / DONE).exists() or (folder / STOPPED).exists():
            remove_heartbeat(folder)
        else:
            _write(folder, pulse.heartbeat().model_copy(update={"paused": True}))


def _write(folder: Path, heartbeat: Heartbeat) -> None:
    """Replace the file without waiting for the disk. No result depends on it, so it may fail."""
    temporary = folder / PARTIAL
    with contextlib.suppress(OSError):
        try:
            temporary.write_text(heartbeat.model_dump_json(), encoding="utf-8")
            temporary.replace(folder / FILE_NAME)
        finally:
            temporary.unlink(missing_ok=True)
