"""Picks the reader for each line, so that one file may mix several tuners."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from autosched.formats.logs import ansor, autotvm, metaschedule
from autosched.formats.logs.custom_tasks import CustomTasks
from autosched.formats.logs.files import Unreadable
from autosched.formats.logs.record import LogRecord, SkippedError, Timing

MALFORMED = "a malformed record"
NOT_A_RECORD = "not a tuning record"


def read_record(row: Any, custom: CustomTasks = ()) -> LogRecord:
    """Returns the row's record, and never looks at its timing."""
    with malformed_is_skipped():
        return _reader(row).read_record(row, custom)


def read_timed(row: Any, custom: CustomTasks = ()) -> tuple[LogRecord, Timing]:
    with malformed_is_skipped():
        reader = _reader(row)
        return reader.read_record(row, custom), reader.read_timing(row)


@contextmanager
def malformed_is_skipped() -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise SkippedError(MALFORMED) from error


def _reader(row: Any) -> ModuleType:
    if isinstance(row, Unreadable):
        raise SkippedError(str(row))
    for reader in (ansor, autotvm, metaschedule):
        if reader.recognizes(row):
            return reader
    raise SkippedError(NOT_A_RECORD)
