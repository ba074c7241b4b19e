"""Notes and warnings of the command line and its workers. The library itself configures nothing."""

import logging
import sys


class _ToStandardError(logging.Handler):
    """Looks up `sys.stderr` for each line, which keeps lines above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        print(label + record.getMessage(), file=sys.stderr)


def log_to_standard_error() -> None:
    log = logging.getLogger("datjax")
    log.handlers, log.propagate = [_ToStandardError()], False
    log.setLevel(logging.INFO)
    _quieten_orbax()


def _quieten_orbax() -> None:
    """A failed read of a checkpoint of format 1 is reported once, in words.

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
