"""Turns a log's lines into the columns of trials. A long log is shared out among the cores."""

import json
import multiprocessing
import signal
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from autosched.db.store import fingerprint
from autosched.devices.host import usable_cores
from autosched.formats.logs.batch_results import is_batch_result
from autosched.formats.logs.custom_tasks import CustomTasks
from autosched.formats.logs.files import parse_row, read_lines
from autosched.formats.logs.metaschedule import is_workload_line
from autosched.formats.logs.readers import read_timed
from autosched.formats.logs.record import SkippedError, Task
from autosched.measure.records import Outcome
from autosched.system.children import end_with_parent

_LINES_AT_ONCE = 128
_WAITING_CHUNKS = 4  # Each helper may be this far ahead of the writer.
_MOST_HELPERS = 4  # More would outrun the one process that writes.


class Converted(NamedTuple):
    task: Task
    target: str
    failed: bool
    columns: tuple[Any, ...]  # From `knobs` to `fingerprint`, in the importer's order.


# A record, a batch's result as it is, or why the line was skipped.
Line = tuple[int, Converted | dict[str, Any] | str]


class Converter:
    def __init__(self, custom: CustomTasks) -> None:
        self._custom = custom
        self._helpers = min(_MOST_HELPERS, usable_cores())
        self._pool: ProcessPoolExecutor | None = None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def lines(self, path: Path) -> Iterator[Line]:
        """Yields the converted lines in order, with a bounded number of them on their way."""
        texts = read_lines(path)
        waiting: deque[Future[list[Line]]] = deque()
        while chunk := list(islice(texts, _LINES_AT_ONCE)):
            if self._helpers == 1 or (len(chunk) < _LINES_AT_ONCE and not waiting):
                yield from _convert(chunk, self._custom)
                continue
            fork = multiprocessing.get_context("fork")
            self._pool = self._pool or ProcessPoolExecutor(self._helpers, fork, _begin_helper)
            waiting.append(self._pool.submit(_convert, chunk, self._custom))
            if len(waiting) > _WAITING_CHUNKS * self._helpers:
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()


def _begin_helper() -> None:
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _convert(chunk: list[tuple[int, str]], custom: CustomTasks) -> list[Line]:
    lines: list[Line] = []
    for number, text in chunk:
        row = parse_row(text)
        try:
            if is_batch_result(row):
                lines.append((number, row))
            elif not is_workload_line(row):
                lines.append((number, _converted(row, custom)))
        except SkippedError as skipped:
            lines.append((number, str(skipped)))
    return lines


def _converted(row: Any, custom: CustomTasks) -> Converted:
    record, timing = read_timed(row, custom)
    # The same text as json.dumps gives, in a fraction of its time.
    knobs = _knob_form(tuple(record.knobs)) % tuple(record.knobs.values())
    samples = repr(timing.samples_ms)
    failed = timing.outcome is not Outcome.OK
    lossy = record.task.lossy
    time_ms = None if failed else median(timing.samples_ms)
    detail = f"error {timing.error} in the log" if failed else lossy and f"lossy: {lossy}"
    mark = fingerprint(f"{knobs}{samples}{timing.error} {timing.created}")
    measured = timing.outcome.value, detail, time_ms, time_ms, samples, timing.toolchain
    return Converted(record.task, record.target, failed, (knobs, *measured, timing.created, mark))


@cache
def _knob_form(names: tuple[str, ...]) -> str:
    return json.dumps(dict.fromkeys(names, 0)).replace(": 0", ": %d")
