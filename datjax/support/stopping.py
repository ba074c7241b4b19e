"""How a command ends on Ctrl-C or SIGTERM: from the signal's handler, with 128 + its number.

An exception would be raised in whatever code is running. The garbage collector's callbacks ignore
it, and a library that is being imported turns it into another, or crashes.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_LAST_ACTS: dict[object, Callable[[], object]] = {}


def exit_on_signals() -> None:
    """End a command's own process on either signal, which the engine delays until it has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as in a shell's background job
            signal.signal(number, _exit)


@contextmanager
def on_stop(act: Callable[[], object]) -> Iterator[None]:
    """Call `act` if a signal ends the process in the block, since that skips every `finally`.

    `act` must not wait for a thread's lock.
    """
    key = object()
    _LAST_ACTS[key] = act
    try:
        yield
    finally:
        _LAST_ACTS.pop(key, None)


def _exit(number: int, frame: FrameType | None) -> None:
    while _LAST_ACTS:
        with suppress(Exception):
            _LAST_ACTS.popitem()[1]()
    os._exit(128 + number)
