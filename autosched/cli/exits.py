"""Turns warnings and failures into one line on standard error and an exit status."""

import errno
import io
import logging
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from autosched.errors import AutoschedError, InputError
from autosched.system.output import printable
from autosched.system.storage import cannot_write, temporary_folder_trouble

_UNWRITABLE = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG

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
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file's name that is not UTF-8 is printed as the bytes that it is.
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        command()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if _tracebacks:
            traceback.print_exc()
        explained = _explained(error)
        print(f"error: {explained}", file=sys.stderr)
        sys.exit(2 if isinstance(explained, InputError) else 1)


def _explained(error: Exception) -> AutoschedError:
    """Returns the error, or the likely cause of one that no command foresaw."""
    if isinstance(error, AutoschedError):
        return error
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        if isinstance(error.filename, str | Path):
            return AutoschedError(cannot_write(Path(error.filename), error))
        return AutoschedError(
            temporary_folder_trouble() or f"cannot write the output: {error.strerror}"
        )
    if isinstance(error, TypeError | UnicodeError):
        # Libraries in C++, such as ONNX's, take a path only as UTF-8.
        for argument in sys.argv[1:]:
            if printable(argument) != argument:
                return InputError(f"the name {printable(argument)} is not UTF-8; rename it")
    message = f"{type(error).__name__}: {error} (--debug shows where)"
    trouble = temporary_folder_trouble()
    return AutoschedError(f"{trouble}. That may be the cause of {message}" if trouble else message)
