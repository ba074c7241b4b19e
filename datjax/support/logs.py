"""Notes and warnings of the command line and its workers. The library itself configures nothing."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_LOGGED: set[str] = set()


class _ToStandardError(logging.Handler):
    """A handler that looks up `sys.stderr` for each line, so lines stay above progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        print(label + record.getMessage(), file=sys.stderr)


def log_to_standard_error() -> None:
    """Print datjax's notes and warnings, and quieten the libraries that would add noise."""
    log = logging.getLogger("datjax")
    log.handlers, log.propagate = [_ToStandardError()], False
    log.setLevel(logging.INFO)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # its notes on odd tags name no file
    _quieten_orbax()


@contextmanager
def without_repeats() -> Iterator[None]:
    """Drop the lines that an earlier such block has logged: a search fits on like data often."""
    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("datjax.")]
    for name in names:  # a logger's filter does not see its children's records
        logging.getLogger(name).addFilter(_is_new)
    try:
        yield
    finally:
        for name in names:
            logging.getLogger(name).removeFilter(_is_new)


def _is_new(record: logging.LogRecord) -> bool:
    new = record.getMessage() not in _LOGGED
    _LOGGED.add(record.getMessage())
    return new


def _quieten_orbax() -> None:
    """Keep Orbax quiet about a failed read or write, which datjax reports once, in words.

    Orbax also logs its traceback, and closes the event loop under the other arrays' transfers.
    Each of those then complains from another thread, at any later moment.
    """
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_without_traceback)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _unless_loop_closed


def _unless_loop_closed(unraisable: "sys.UnraisableHookArgs") -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _without_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info
