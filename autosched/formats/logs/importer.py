"""`autosched import`: logs into the kernel DB, with an account of every line."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autosched.db.connection import Connection
from autosched.db.merge import is_sqlite, merge
from autosched.db.store import IMPORTED, Store
from autosched.devices.machine import Machine
from autosched.formats.logs.batch_results import BatchResults
from autosched.formats.logs.conversion import Converted, Converter
from autosched.formats.logs.record import SkippedError
from autosched.spaces.cuda.tiled import template_for
from autosched.workloads.base import Workload

_ROWS_AT_ONCE = 5000
_MOST_REASONS = 50
_CACHE_KIB = 32_000
_INSERT = """INSERT OR IGNORE INTO trials (kernel_id, origin, template, template_version, knobs,
    outcome, detail, time_ms, ratio, samples_ms, tvm_version, created, fingerprint,
    anchor_samples_ms, stages_ms, workspace_bytes, cache_mode)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, '[]', '{}', 0, 'unknown')"""

_log = logging.getLogger(__name__)


@dataclass
class ImportReport:
    files: int = 0
    merged_files: int = 0  # Those that were kernel DBs.
    imported: int = 0  # New records, of which the next two are part.
    failures: int = 0
    lossy: Counter[str] = field(default_factory=Counter)
    duplicates: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)  # The file and line of each reason.
    workloads: set[tuple[str, str]] = field(default_factory=set)  # Each with its device's name.


class Importer:
    """`logged_on` is asked for the device only once a line needs it."""

    def __init__(self, connection: Connection, logged_on: Callable[[], Machine]) -> None:
        self.report = ImportReport()
        self._connection, self._logged_on = connection, logged_on
        self._converter = Converter()
        connection.query(f"PRAGMA cache_size = -{_CACHE_KIB}")
        self._batches = BatchResults(Store(connection))
        self._kernels: dict[Workload, tuple[int, str, str, int]] = {}
        self._last: tuple[Workload | None, tuple[Any, ...]] = None, ()
        self._targets: set[str] = set()
        # By what the report counts them as: whether they failed, and how they are lossy.
        self._waiting: dict[tuple[bool, str], list[Sequence[Any]]] = {}
        self._waiting_rows = 0

    def close(self) -> None:
        self._converter.close()

    def read(self, path: Path) -> None:
        self.report.files += 1
        if is_sqlite(path):
            self._merge(path)
            return
        for number, line in self._converter.lines(path):
            try:
                if isinstance(line, Converted):
                    self._add(line, path)
                elif isinstance(line, dict):
                    self._add_batch_result(line)
                else:
                    raise SkippedError(line)
            except SkippedError as skipped:
                self._skip(str(skipped), f"{path}, line {number}")
        self._flush()

    def _merge(self, path: Path) -> None:
        merged = merge(self._connection, path)
        self.report.merged_files += 1
        self.report.imported += merged.records
        self.report.duplicates += merged.duplicates
        self.report.failures += merged.failures
        self.report.workloads |= merged.workloads

    def _add_batch_result(self, row: dict[str, Any]) -> None:
        machine, line, is_new = self._batches.add(row)
        self.report.workloads.add((machine.device.name, line))
        self.report.imported += is_new
        self.report.duplicates += not is_new

    def _add(self, record: Converted, path: Path) -> None:
        workload, lossy = record.task
        if workload is not self._last[0]:  # Records come in runs, and a workload is slow to hash.
            self._last = workload, self._kernels.get(workload) or self._add_kernel(record)
        kernel = self._last[1]
        if record.target not in self._targets:
            self._check_target(record.target, path)
        self._waiting.setdefault((record.failed, lossy), []).append((*kernel, *record.columns))
        self._waiting_rows += 1
        if self._waiting_rows >= _ROWS_AT_ONCE:
            self._flush()

    def _add_kernel(self, record: Converted) -> tuple[int, str, str, int]:
        workload, machine = record.task.workload, self._logged_on()
        template = template_for(workload)
        kernel = Store(self._connection).add_kernel(machine, workload.line)
        self.report.workloads.add((machine.device.name, workload.line))
        self._kernels[workload] = kernel, IMPORTED, template.template, template.version
        return self._kernels[workload]

    def _check_target(self, target: str, path: Path) -> None:
        self._targets.add(target)
        device = self._logged_on().device
        if (named := re.search(r"sm_\d+|gfx\w+", target)) and named[0] != device.arch:
            _log.warning(
                "%s was built for %s, and %s is %s: check --device",
                path,
                named[0],
                device.name,
                device.arch,
            )

    def _flush(self) -> None:
        report = self.report
        with self._connection.transaction():
            for (failed, lossy), rows in self._waiting.items():
                new = self._connection.query_many(_INSERT, rows)
                report.imported += new
                report.duplicates += len(rows) - new
                report.failures += new * failed
                if lossy and new:
                    report.lossy[lossy] += new
        self._waiting, self._waiting_rows = {}, 0

    def _skip(self, reason: str, where: str) -> None:
        report = self.report
        if reason not in report.skipped and len(report.skipped) >= _MOST_REASONS:
            reason = "other reasons"
        report.skipped[reason] += 1
        report.first_skipped.setdefault(reason, where)
