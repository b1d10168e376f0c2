"""Turns warnings and failures into one line on standard error and an exit status."""

import logging
import signal
import sys
import traceback
from collections.abc import Callable

from autosched.errors import AutoschedError, InputError

_tracebacks = False


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks the stream up each time: progress bars replace it while they are drawn.
        print(f"warning: {record.getMessage()}", file=sys.stderr)


def show_tracebacks(wanted: bool) -> None:
    global _tracebacks
    _tracebacks |= wanted


def run_guarded(command: Callable[[], object]) -> None:
    logger = logging.getLogger("autosched")
    logger.addHandler(_Warnings(logging.WARNING))
    logger.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if _tracebacks:
            traceback.print_exc()
        message = str(error)
        if not isinstance(error, AutoschedError):
            message = f"{type(error).__name__}: {error} (--debug shows where)"
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
