"""Holding back a request to stop until the run is saved."""

import signal
import threading
from types import FrameType
from typing import Any

# Slurm's warning of pre-emption comes as SIGUSR2, which Windows lacks.
STOPS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)
]


class HeldSignals:
    """Hold back Ctrl-C and other requests to stop, until `deliver` or the end of the block."""

    def __init__(self) -> None:
        self.waiting: list[int] = []
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "HeldSignals":
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._hold) for number in STOPS}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        while self.waiting:
            signal.raise_signal(self.waiting.pop())

    def deliver(self, number: int) -> None:
        """Pass a signal to its usual handler. It may have come to another of the processes."""
        self._hold(number, None)
        self.__exit__()
        self.__enter__()

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if number not in self.waiting:
            self.waiting.append(number)


class Interruptible(HeldSignals):
    """A signal first unwinds the block, as Ctrl-C does, so that it can stop other processes."""

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._handlers.get(number) != signal.SIG_IGN:
            super()._hold(number, frame)
            raise KeyboardInterrupt
