"""Notes and warnings of the command line and its workers. The library itself configures nothing."""

import logging
import sys

__all__: list[str] = []


class _ToStandardError(logging.Handler):
    """Looks up `sys.stderr` for each line, which keeps lines above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        print(label + record.getMessage(), file=sys.stderr)


def log_to_standard_error() -> None:
    log = logging.getLogger("datjax")
    log.handlers, log.propagate = [_ToStandardError()], False
    log.setLevel(logging.INFO)
    # Orbax logs a traceback for each error that it then raises, and that is reported in words.
    logging.getLogger("absl").addFilter(_without_traceback)


def _without_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info
