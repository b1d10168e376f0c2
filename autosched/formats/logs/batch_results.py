"""Stores the results of a batch that was timed on another machine. They count as measured."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from autosched.backends.registry import spaces_for
from autosched.db import runs
from autosched.db.store import Store, fingerprint
from autosched.devices.described import checked_device
from autosched.devices.machine import Machine
from autosched.devices.precision import LOOSEST
from autosched.formats.logs.readers import malformed_is_skipped
from autosched.formats.logs.record import SkippedError
from autosched.measure.records import BATCH_RESULT_FORMAT, WARM, Status, Trial, Verdict
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space
from autosched.workloads.lines import parse_line

# These keep a damaged row's numbers within SQLite's integers.
_COUNT_LIMIT = 2**31
_NUMBER_LIMIT = 2**62


def is_batch_result(row: Any) -> bool:
    return isinstance(row, dict) and "autosched" in row


class BatchResults:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._run: int | None = None

    def add(self, row: Mapping[str, Any]) -> tuple[Machine, str, bool]:
        """Stores the row if it is new. Returns its machine, its workload, and whether it was."""
        if row["autosched"] != BATCH_RESULT_FORMAT:
            raise SkippedError("written by a newer autosched")
        with malformed_is_skipped():
            spaces = _spaces(json.dumps(row["device"]), row["workload"])
            count = max(1, int(row["count"])) % _COUNT_LIMIT
            created = float(row["created"])
            result = (
                Trial.from_dict(row["trial"])
                if "trial" in row
                else Verdict.from_dict(row["verdict"])
            )
            _check(result, spaces, created)
        machine = spaces[0].machine
        line = spaces[0].workload.line
        store = self._store.in_mode(WARM)  # The batch timer has no other mode.
        with store.connection.transaction():
            kernel = store.add_kernel(machine, line)
            mark = fingerprint(json.dumps(row, sort_keys=True))
            if isinstance(result, Trial):
                is_known = store.has_trial(kernel, mark)
            else:
                is_known = store.has_verdict(kernel, created)
            if is_known:
                return machine, line, False
            if self._run is None:
                self._run = runs.begin_run(store.connection, {"imported": "batch"})
                runs.end_run(store.connection, self._run)
            if isinstance(result, Trial):
                store.add_trial(kernel, self._run, result, mark)
            else:
                store.add_verdict(kernel, self._run, result, store.trial_count(kernel), created)
            runs.submit_task(store.connection, self._run, kernel, count, store.trial_count(kernel))
            if isinstance(result, Verdict):
                runs.set_status(store.connection, self._run, kernel, Status.COMPLETED)
        return machine, line, True


@lru_cache(maxsize=64)
def _spaces(device: str, line: str) -> list[Space]:
    workload = parse_line(line)
    checked = checked_device(json.loads(device), "the device")
    return spaces_for(workload, Machine(checked, threads=0, precision=LOOSEST))


def _check(result: Trial | Verdict, spaces: list[Space], created: float) -> None:
    schedules: list[Schedule | None]
    if isinstance(result, Trial):
        schedules = [result.schedule]
        texts = [result.detail, result.cache_mode, result.tvm_version]
        times = [
            *result.samples_ms,
            *result.anchor_samples_ms,
            result.ratio,
            result.workspace_bytes + 1,  # Unlike a time, it may be zero.
        ]
    else:
        schedules = [result.winner, result.portable, result.bounded]
        texts = [result.library, result.cache_mode, result.tvm_version]
        if not isinstance(result.busy, bool) or result.stop_reason is not None:
            raise ValueError("a field has no possible value")
        # Adding zero refuses None, which the other times may be.
        times = [result.tuned_ms + 0, result.default_ms, result.library_ms]
        times += [result.portable_ms, result.bounded_ms]
        for form in result.library_forms:
            texts += [form.library, form.precision, form.layout, form.failure]
            times.append(form.ms)
    times += [created, *result.stages_ms.values()]
    times_are_possible = all(time is None or 0 < time < _NUMBER_LIMIT for time in times)
    if not (times_are_possible and all(isinstance(text, str) for text in texts)):
        raise ValueError("a field has no possible value")
    if not all(any(schedule in space for space in spaces) for schedule in schedules if schedule):
        raise SkippedError("of another template version")
