"""Carries out `autosched import`: reads logs into the kernel DB, and accounts for every line."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from autosched.backends.registry import CUDA, backend_of
from autosched.db.connection import Connection
from autosched.db.merge import is_sqlite, merge
from autosched.db.store import IMPORTED, Store
from autosched.devices.machine import Device, Machine, smallest_machine
from autosched.formats.logs.batch_results import BatchResults
from autosched.formats.logs.cards import Card, card_of
from autosched.formats.logs.conversion import Converted, Converter
from autosched.formats.logs.custom_tasks import EXAMPLE, CustomTasks
from autosched.formats.logs.files import read_rows
from autosched.formats.logs.metaschedule import recognizes
from autosched.formats.logs.metaschedule_db import read_functions, read_trial
from autosched.formats.logs.readers import malformed_is_skipped
from autosched.formats.logs.record import UNKNOWN_TASK, SkippedError
from autosched.sketches.reading import Reading
from autosched.workloads.base import Workload
from autosched.workloads.expression.workload import Expression

OTHER_CARD = "measured on another card"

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
    imported: int = 0  # New records, of which the next three are part.
    failures: int = 0
    lossy: Counter[str] = field(default_factory=Counter)
    assumed_float32: int = 0  # Those whose log names no dtype.
    duplicates: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)  # The file and line of each reason.
    workloads: set[tuple[str, str]] = field(default_factory=set)  # As (device's name, line).

    @property
    def fixes(self) -> list[str]:
        """Says what would import the lines that were skipped."""
        fixes = {
            UNKNOWN_TASK: f"say what an unknown task and its arguments are, as in {EXAMPLE}",
            OTHER_CARD: "import the log again with --device for each other card that it names",
        }
        return [fix for why, fix in fixes.items() if any(r.startswith(why) for r in self.skipped)]


class Importer:
    """Reads files into the DB. It asks `logged_on` for the device only once a line needs it."""

    def __init__(
        self,
        connection: Connection,
        logged_on: Callable[[], Machine],
        custom: CustomTasks = (),
        device: Device | None = None,
    ) -> None:
        """Takes the `device` of the records that become points of TVM's sketches."""
        self._device = device
        self.report = ImportReport()
        self._connection = connection
        self._logged_on = logged_on
        self._converter = Converter(custom)
        connection.query(f"PRAGMA cache_size = -{_CACHE_KIB}")
        self._batches = BatchResults(Store(connection))
        self._kernels: dict[Workload, tuple[int, str, str, int]] = {}
        self._last: tuple[Workload | None, tuple[Any, ...]] = None, ()
        # Each target's card, and whether that may be ours.
        self._cards: dict[str, tuple[Card, bool]] = {}
        # Records that name another card wait, with their places, until all cards are known.
        self._strangers: list[tuple[Converted, Path, int]] = []
        # Rows wait under what the report counts them as: (failed, how they are lossy, typed).
        self._waiting: dict[tuple[bool, str, bool], list[Sequence[Any]]] = {}
        self._waiting_rows = 0

    def close(self) -> None:
        self._converter.close()

    def read(self, *paths: Path) -> None:
        for path in paths:
            self._read_file(path)
        self._settle_strangers()
        if assumed := self.report.assumed_float32:
            _log.warning(
                "%s records do not tell their dtype, and were taken to be float32", f"{assumed:,}"
            )

    def _read_file(self, path: Path) -> None:
        self.report.files += 1
        if is_sqlite(path):
            self._merge(path)
            return
        sketched = self._read_sketches(path)
        for number, line in self._converter.lines(path):
            if number in sketched:
                continue
            try:
                if isinstance(line, Converted):
                    self._offer(line, path, number)
                elif isinstance(line, dict):
                    self._add_batch_result(line)
                else:
                    raise SkippedError(line)
            except SkippedError as skipped:
                self._skip(str(skipped), f"{path}, line {number}")
        self._flush()

    def _read_sketches(self, path: Path) -> set[int]:
        """Adds MetaSchedule's records that no template takes, and returns their lines."""
        functions = read_functions(path)
        lines = set()
        with self._connection.transaction():
            for number, row in read_rows(path) if functions else ():
                try:
                    with malformed_is_skipped():
                        if recognizes(row) and self._add_sketch(row, functions.get(row[0])):
                            lines.add(number)
                except SkippedError as skipped:
                    self._skip(str(skipped), f"{path}, line {number}")
                    lines.add(number)
        return lines

    def _add_sketch(self, row: list[Any], reading: Reading | str | None) -> bool:
        target = row[1][2]
        if isinstance(reading, str):
            raise SkippedError(reading)
        if not reading or not self._device:
            return False
        machine = smallest_machine(self._device)
        backend = backend_of(machine)
        if target["kind"] != backend.tvm_kind:
            return False
        if backend.imports_products and _is_product(reading.expression):
            return False
        if machine.threads:
            machine = replace(machine, threads=max(1, int(target.get("num-cores", 1))))
        trial, mark = read_trial(row, reading, machine)
        store = Store(self._connection, IMPORTED)
        kernel = store.add_kernel(machine, reading.expression.line)
        self.report.workloads.add((machine.device.name, reading.expression.line))
        if store.has_trial(kernel, mark):
            self.report.duplicates += 1
        else:
            store.add_trial(kernel, None, trial, mark)
            self.report.imported += 1
            self.report.failures += trial.ratio is None
        return True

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

    def _offer(self, record: Converted, path: Path, number: int) -> None:
        if record.target not in self._cards:
            card = card_of(record.target)
            self._cards[record.target] = card, card.could_be(self._logged_on().device)
        if self._cards[record.target][1]:
            self._add(record)
        else:
            self._strangers.append((record, path, number))

    def _settle_strangers(self) -> None:
        """Skips the records that name another card, unless the logs name that one alone.

        Such logs may just be mislabelled, so `--device` then prevails.
        """
        strangers, self._strangers = self._strangers, []
        if not strangers:
            return
        cards = {card for card, _ in self._cards.values()}
        named = [card for card in cards if card.is_named()]
        some_are_unnamed = len(named) < len(cards)
        if len(set(map(str, named))) > 1 or (named[0].model and some_are_unnamed):
            for record, path, number in strangers:
                card, _ = self._cards[record.target]
                self._skip(f"{OTHER_CARD}: {card}", f"{path}, line {number}")
            if some_are_unnamed:
                _log.warning("the records that name no card were taken to be of --device")
            return
        device = self._logged_on().device
        _, first_path, _ = strangers[0]
        _log.warning(
            "%s was built for %s, and is stored as %s (%s): check --device",
            first_path,
            named[0],
            device.name,
            device.arch,
        )
        for record, _, _ in strangers:
            self._add(record)
        self._flush()

    def _add(self, record: Converted) -> None:
        workload, lossy, typed = record.task
        # Records come in stretches of one workload, which is slow to hash.
        if workload is not self._last[0]:
            self._last = workload, self._kernels.get(workload) or self._add_kernel(record)
        kernel = self._last[1]
        rows = self._waiting.setdefault((record.failed, lossy, typed), [])
        rows.append((*kernel, *record.columns))
        self._waiting_rows += 1
        if self._waiting_rows >= _ROWS_AT_ONCE:
            self._flush()

    def _add_kernel(self, record: Converted) -> tuple[int, str, str, int]:
        workload = record.task.workload
        machine = self._logged_on()
        template = CUDA.tiled_template(workload)
        kernel = Store(self._connection).add_kernel(machine, workload.line)
        self.report.workloads.add((machine.device.name, workload.line))
        self._kernels[workload] = kernel, IMPORTED, template.template, template.version
        return self._kernels[workload]

    def _flush(self) -> None:
        report = self.report
        with self._connection.transaction():
            for (failed, lossy, typed), rows in self._waiting.items():
                new = self._connection.query_many(_INSERT, rows)
                report.imported += new
                report.duplicates += len(rows) - new
                report.failures += new if failed else 0
                report.assumed_float32 += 0 if typed else new
                if lossy and new:
                    report.lossy[lossy] += new
        self._waiting = {}
        self._waiting_rows = 0

    def _skip(self, reason: str, where: str) -> None:
        report = self.report
        if reason not in report.skipped and len(report.skipped) >= _MOST_REASONS:
            reason = "other reasons"
        report.skipped[reason] += 1
        report.first_skipped.setdefault(reason, where)


@lru_cache(maxsize=256)
def _is_product(expression: Expression) -> bool:
    from autosched.graph.raising import is_product

    return is_product(expression)
