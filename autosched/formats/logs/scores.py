"""Scores each record of a log with a prior, for `autosched model score`. Timings are ignored."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from autosched.backends.registry import spaces_for
from autosched.costmodel.features import featurize
from autosched.costmodel.prior import Prior
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.formats.logs.custom_tasks import CustomTasks
from autosched.formats.logs.files import read_rows
from autosched.formats.logs.readers import read_record
from autosched.formats.logs.record import LogRecord, SkippedError

_RECORDS_AT_ONCE = 20_000
_MOST_REASONS = 5

_log = logging.getLogger(__name__)
_spaces_for = lru_cache(maxsize=1024)(spaces_for)


def score_log(
    path: Path, machine: Machine, prior: Prior, custom: CustomTasks = ()
) -> Iterator[tuple[int, float]]:
    """Yields the line number and the score of each record, in the log's order."""
    skipped = Counter[str]()
    scored = 0

    def readable() -> Iterator[tuple[int, LogRecord]]:
        for number, row in read_rows(path):
            try:
                yield number, read_record(row, custom)
            except SkippedError as reason:
                skipped[str(reason)] += 1

    records = readable()
    while chunk := list(islice(records, _RECORDS_AT_ONCE)):
        scored += len(chunk)
        yield from sorted(_scores(chunk, machine, prior))
    commonest = skipped.most_common(_MOST_REASONS)
    reasons = "; ".join(f"{count:,}: {reason}" for reason, count in commonest)
    if not scored:
        raise InputError(
            f"{path} has no GPU record of a convolution or a matrix product "
            f"({reasons or 'it is empty'})"
        )
    if skipped:
        _log.warning("%s lines have no score (%s)", f"{skipped.total():,}", reasons)


def _scores(
    records: Sequence[tuple[int, LogRecord]], machine: Machine, prior: Prior
) -> Iterator[tuple[int, float]]:
    by_workload = defaultdict(list)
    for number, record in records:
        by_workload[record.task.workload].append((number, list(record.knobs.values())))
    for workload, rows in by_workload.items():
        numbers, points = zip(*rows, strict=True)
        features = featurize(_spaces_for(workload, machine)[0], np.array(points))
        yield from zip(numbers, prior.scores(features).tolist(), strict=True)
