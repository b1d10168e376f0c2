"""Reads and writes trials and verdicts."""

import hashlib
import json
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, astuple
from typing import Any

from autosched.backends.registry import current_versions
from autosched.db.connection import Connection
from autosched.devices.limits import Limits
from autosched.devices.machine import Device, Machine, device_of
from autosched.devices.precision import LOOSEST, Precision
from autosched.measure.records import (
    BUSY,
    COLD,
    WARM,
    LibraryForm,
    Outcome,
    StopReason,
    Trial,
    Verdict,
    anchored_ratio,
)
from autosched.spaces.schedule import Schedule
from autosched.workloads.sizes import ceil_div

MEASURED, IMPORTED, PREDICTED = "measured", "imported", "predicted"

# A search that has only just begun may have found nothing as fast as its anchor.
_BEHIND_THE_DEFAULT = 1.05

_MACHINE_KERNELS = """kernels JOIN devices ON devices.id = device_id
    WHERE name = ? AND arch = ? AND threads = ?"""
_OF_TEMPLATE = "trials WHERE kernel_id = ? AND origin = ? AND template = ? AND template_version = ?"
# A failure has no time, and holds in both cache modes.
_NOT_IN_MODE = "AND (cache_mode != ? OR ratio IS NULL)"
_OTHER_MODE: dict[str | None, str] = {WARM: COLD, COLD: WARM}


def fingerprint(record: str) -> int:
    """Returns a number that tells an imported record from the others of its kernel."""
    return int.from_bytes(hashlib.blake2b(record.encode(), digest_size=8).digest(), signed=True)


class Store:
    """Gives the records of one origin, and of the allowed algorithms.

    Only `measured` records count as tuned. Warm and cold times cannot be compared, so each kernel
    is read in one cache mode.
    """

    def __init__(
        self,
        connection: Connection,
        origin: str = MEASURED,
        precision: Precision = LOOSEST,
        chosen_mode: Callable[[int], str | None] = lambda _: None,
    ) -> None:
        self.connection = connection
        self.origin = origin
        self._precision = precision
        self._chosen_mode = chosen_mode

    def of_origin(self, origin: str) -> "Store":
        return Store(self.connection, origin, self._precision)

    def allowed_on(self, machine: Machine) -> "Store":
        return Store(self.connection, self.origin, machine.precision, self._chosen_mode)

    def in_mode(self, cache_mode: str | None) -> "Store":
        """Returns a view of that cache mode. With None, each kernel is in its latest one."""
        return Store(self.connection, self.origin, self._precision, lambda _: cache_mode)

    def in_modes(self, by_kernel: Mapping[int, str]) -> "Store":
        return Store(self.connection, self.origin, self._precision, by_kernel.get)

    def cache_mode_of(self, kernel: int) -> str | None:
        """Returns the chosen mode, else that of the newest verdict, else of the newest trial."""
        chosen = self._chosen_mode(kernel)
        if chosen or self.origin == IMPORTED:
            return chosen
        for row in self._verdicts(kernel, "created DESC"):
            if row["trials"] and row["cache_mode"]:
                return str(row["cache_mode"])
        rows = self.connection.query(
            """SELECT cache_mode, max(id) FROM trials
            WHERE kernel_id = ? AND origin = ? AND outcome = 'ok'""",
            (kernel, self.origin),
        )
        return rows[0][0] or None

    def add_device(self, device: Device) -> int:
        self.connection.query(
            "INSERT OR IGNORE INTO devices (name, arch, description) VALUES (?, ?, ?)",
            (*device.key, json.dumps(device.description)),
        )
        statement = "SELECT id, description FROM devices WHERE name = ? AND arch = ?"
        ((number, text),) = self.connection.query(statement, device.key)
        if features := device.description.get("features"):
            self._add_features(number, text, features)
        return int(number)

    def _add_features(self, device_id: int, description: str, features: list[str]) -> None:
        """Completes a CPU's description that was stored before descriptions listed features."""
        with self._decoding():
            stored = json.loads(description)
        if "features" not in stored:
            completed = json.dumps(stored | {"features": features})
            statement = "UPDATE devices SET description = ? WHERE id = ?"
            self.connection.query(statement, (completed, device_id))

    def machines(self) -> list[Machine]:
        """Returns each device and thread count that has been tuned for."""
        rows = self.connection.query(
            """SELECT DISTINCT description, threads
            FROM kernels JOIN devices ON devices.id = device_id ORDER BY name, arch, threads"""
        )
        with self._decoding():
            return [Machine(device_of(json.loads(row[0])), row[1]) for row in rows]

    def add_kernel(self, machine: Machine, line: str) -> int:
        self.connection.query(
            "INSERT OR IGNORE INTO kernels (device_id, threads, workload) VALUES (?, ?, ?)",
            (self.add_device(machine.device), machine.threads, line),
        )
        kernel = self.find_kernel(machine, line)
        assert kernel is not None
        return kernel

    def find_kernel(self, machine: Machine, line: str) -> int | None:
        statement = f"SELECT kernels.id FROM {_MACHINE_KERNELS} AND workload = ?"
        rows = self.connection.query(statement, (*machine.key, line))
        return rows[0][0] if rows else None

    def kernels(self, machine: Machine, prefix: str = "") -> dict[str, int]:
        """Returns the id of each of the machine's lines that starts with `prefix`, newest first."""
        rows = self.connection.query(
            f"""SELECT workload, kernels.id FROM {_MACHINE_KERNELS}
            AND workload >= ? AND workload < ? ORDER BY kernels.id DESC""",
            (*machine.key, prefix, f"{prefix}\x7f"),
        )
        return {row[0]: row[1] for row in rows}

    def budget(self, kernel: int) -> int:
        """Returns the most trials that its last tune allowed."""
        rows = self.connection.query("SELECT budget FROM tasks WHERE kernel_id = ?", (kernel,))
        return rows[0][0] if rows else 0

    def add_limits(self, machine: Machine, limits: Limits) -> None:
        values = self.add_device(machine.device), machine.threads, *astuple(limits)
        self.connection.query("INSERT OR REPLACE INTO limits VALUES (?, ?, ?, ?, ?)", values)

    def limits(self, machine: Machine) -> Limits | None:
        rows = self.connection.query(
            """SELECT gflops, memory_gb_per_s, cache_gb_per_s FROM limits
            JOIN devices ON devices.id = device_id WHERE name = ? AND arch = ? AND threads = ?""",
            machine.key,
        )
        return Limits(*rows[0]) if rows else None

    def add_trial(
        self, kernel: int, run: int | None, trial: Trial, fingerprint: int | None = None
    ) -> int:
        return self.connection.insert(
            "trials",
            **self._common_columns(kernel, run, trial.schedule),
            outcome=trial.outcome.value,
            detail=trial.detail,
            time_ms=trial.time_ms,
            anchor_ms=trial.anchor_ms,
            ratio=trial.ratio,
            samples_ms=json.dumps(trial.samples_ms),
            anchor_samples_ms=json.dumps(trial.anchor_samples_ms),
            stages_ms=json.dumps(trial.stages_ms),
            workspace_bytes=trial.workspace_bytes,
            cache_mode=trial.cache_mode,
            tvm_version=trial.tvm_version,
            fingerprint=fingerprint,
            predicted_ratio=trial.predicted_ratio,
        )

    def has_trial(self, kernel: int, fingerprint: int) -> bool:
        statement = "SELECT 1 FROM trials WHERE kernel_id = ? AND fingerprint = ?"
        return bool(self.connection.query(statement, (kernel, fingerprint)))

    def trials(self, kernel: int, after: int = 0) -> dict[int, Trial]:
        """Returns the trials of today's template versions by id, oldest first."""
        rows = sorted(self.select("*", kernel, "AND id > ?", after), key=lambda row: row["id"])
        with self._decoding():
            return {row["id"]: _trial(row) for row in rows}

    def ratios(self, kernel: int, most: int) -> list[tuple[Schedule, float | None]]:
        """Returns the schedule and ratio of an even spread of up to about `most` trials."""
        step = ceil_div(self.trial_count(kernel), most) or 1
        columns = """id, template, template_version, knobs, ratio, outcome, detail,
            samples_ms, anchor_samples_ms"""
        rows = self.select(columns, kernel, "AND id % ? = 0", step)
        rows.sort(key=lambda row: row["id"])
        busy = sum(row["detail"] == BUSY for row in rows)
        if 2 * busy <= len(rows):  # Enough is left without them.
            rows = [row for row in rows if row["detail"] != BUSY]
        with self._decoding():
            return [(_schedule(row), _ratio(row)) for row in rows]

    def trial_count(self, kernel: int) -> int:
        return sum(row[0] for row in self.select("count(*)", kernel))

    def step_and_count(self, kernel: int, trial_id: int) -> tuple[int, int]:
        """Returns which of the kernel's trials that one is, and how many it has, in one pass."""
        rows = self.select(f"sum(id <= {trial_id:d}), count(*)", kernel)
        return sum(row[0] for row in rows), sum(row[1] for row in rows)

    def trial_created(self, trial_id: int) -> float:
        rows = self.connection.query("SELECT created FROM trials WHERE id = ?", (trial_id,))
        return float(rows[0][0])

    def best_trial(self, kernel: int) -> tuple[int, Trial] | None:
        with self._decoding():
            return next(((row["id"], _trial(row)) for row in self._fastest(kernel, 1)), None)

    def fastest(self, kernel: int, count: int) -> list[Trial]:
        with self._decoding():
            return list(map(_trial, self._fastest(kernel, count)[:count]))

    def fastest_of_each_template(self, kernel: int) -> list[Trial]:
        with self._decoding():
            return list(map(_trial, self._fastest(kernel, 1)))

    def _fastest(self, kernel: int, count: int) -> list[sqlite3.Row]:
        """Returns so many of each template, the fastest first. Busy ones are a last resort."""
        tail = "AND outcome = 'ok' AND ratio > 0 AND (detail = ?) = ? ORDER BY ratio, knobs LIMIT ?"
        rows = self.select("*", kernel, tail, BUSY, False, count)
        rows = rows or self.select("*", kernel, tail, BUSY, True, count)
        return sorted(rows, key=lambda row: (row["ratio"], row["template"], row["knobs"]))

    def winning_trial(self, kernel: int, schedule: Schedule) -> int | None:
        """Returns the id of a winner's trial. It is among the fastest, so those are read first."""
        template = kernel, self.origin, schedule.template, schedule.version
        rows = self.connection.query(
            f"""SELECT id FROM {_OF_TEMPLATE} {_NOT_IN_MODE}
            AND outcome = 'ok' AND knobs = ? ORDER BY ratio LIMIT 1""",
            (*template, self._other_mode(kernel), json.dumps(schedule.knobs)),
        )
        return rows[0][0] if rows else None

    def stale_best(self, kernel: int) -> Schedule | None:
        """Returns the best schedule of the latest template version that is no longer today's."""
        stale = set(self._templates(kernel)) - current_versions().items()
        for template in sorted(stale, key=lambda pair: (-pair[1], pair[0])):
            for row in self.connection.query(
                f"""SELECT * FROM {_OF_TEMPLATE} {_NOT_IN_MODE}
                AND outcome = 'ok' ORDER BY ratio, knobs LIMIT 1""",
                (kernel, self.origin, *template, self._other_mode(kernel)),
            ):
                with self._decoding():
                    return _schedule(row)
        return None

    def forget(self, kernel: int) -> None:
        self.connection.query(
            "DELETE FROM trials WHERE kernel_id = ? AND origin = ?", (kernel, self.origin)
        )

    def has_verdict(self, kernel: int, created: float) -> bool:
        statement = "SELECT 1 FROM verdicts WHERE kernel_id = ? AND created = ?"
        return bool(self.connection.query(statement, (kernel, created)))

    def add_verdict(
        self, kernel: int, run: int, verdict: Verdict, trials: int, created: float | None = None
    ) -> None:
        self.connection.insert(
            "verdicts",
            **self._common_columns(kernel, run, verdict.winner, created),
            trials=trials,
            tuned_ms=verdict.tuned_ms,
            default_ms=verdict.default_ms,
            library=verdict.library,
            library_ms=verdict.library_ms,
            stages_ms=json.dumps(verdict.stages_ms),
            samples_ms=json.dumps(verdict.samples_ms),
            portable=verdict.portable and json.dumps(verdict.portable.as_dict()),
            portable_ms=verdict.portable_ms,
            bounded=verdict.bounded and json.dumps(verdict.bounded.as_dict()),
            bounded_ms=verdict.bounded_ms,
            library_forms=json.dumps(list(map(asdict, verdict.library_forms))),
            cache_mode=verdict.cache_mode,
            tvm_version=verdict.tvm_version,
            busy=verdict.busy,
            stop_reason=verdict.stop_reason or "",
        )

    def set_stop_reason(self, kernel: int, verdict: Verdict, reason: StopReason) -> None:
        self.connection.query(
            "UPDATE verdicts SET stop_reason = ? WHERE kernel_id = ? AND created = ?",
            (reason.value, kernel, verdict.created),
        )

    def verdict(self, kernel: int) -> tuple[Verdict, int] | None:
        """Returns the newest of the verdicts that weighed the most trials, and that number.

        A busy one never takes the place of a quiet one that weighed as many.
        """
        return self._first_verdict(kernel, "trials DESC, busy, created DESC")

    def portable_verdict(self, kernel: int) -> tuple[Verdict, int] | None:
        """Returns the latest verdict that set a portable schedule against the library."""
        order = "portable IS NULL, library_ms IS NULL, busy, created DESC"
        return self._first_verdict(kernel, order)

    def _first_verdict(self, kernel: int, order: str) -> tuple[Verdict, int] | None:
        other_mode = self._other_mode(kernel)
        for row in self._verdicts(kernel, order):
            if row["cache_mode"] != other_mode:
                with self._decoding():
                    return _verdict(row), row["trials"]
        return None

    def _verdicts(self, kernel: int, order: str) -> Iterator[sqlite3.Row]:
        """Yields those of today's template versions, in both cache modes."""
        statement = f"SELECT * FROM verdicts WHERE kernel_id = ? AND origin = ? ORDER BY {order}"
        for row in self.connection.query(statement, (kernel, self.origin)):
            if current_versions(self._precision).get(row["template"]) == row["template_version"]:
                yield row

    def _other_mode(self, kernel: int) -> str:
        """Returns the mode to leave out. A record whose mode is unknown counts in both."""
        return _OTHER_MODE.get(self.cache_mode_of(kernel), "none")

    def best_schedule(self, kernel: int) -> Schedule | None:
        """Returns the finals' winner, or the best trial of a search that never got to them."""
        verdict, weighed = self.verdict(kernel) or (None, 0)
        if verdict and weighed:
            return verdict.winner
        for trial in self.fastest(kernel, 1):
            if not trial.anchor_ms or (trial.ratio or 0) <= _BEHIND_THE_DEFAULT:
                return trial.schedule
        return None

    def best_or_imported(self, kernel: int) -> Schedule | None:
        return self.best_schedule(kernel) or self.of_origin(IMPORTED).best_schedule(kernel)

    def select(self, columns: str, kernel: int, tail: str = "", *values: Any) -> list[sqlite3.Row]:
        """Selects from each current template's trials in turn, so the index gives the order."""
        templates = [
            (name, version)
            for name, version in self._templates(kernel)
            if current_versions(self._precision).get(name) == version
        ]
        if not templates:
            return []
        statement = f"SELECT {columns} FROM {_OF_TEMPLATE} {_NOT_IN_MODE} {tail}"
        values = self._other_mode(kernel), *values
        return [
            row
            for template in templates
            for row in self.connection.query(statement, (kernel, self.origin, *template, *values))
        ]

    def _templates(self, kernel: int) -> Iterator[tuple[str, int]]:
        """Yields each name and version among the kernel's trials, with one index seek for each."""
        template, version = "", -1
        while rows := self.connection.query(
            """SELECT template, template_version FROM trials WHERE kernel_id = ? AND origin = ?
            AND (template, template_version) >= (?, ?) ORDER BY 1, 2 LIMIT 1""",
            (kernel, self.origin, template, version + 1),
        ):
            template, version = rows[0]
            yield template, version

    def _common_columns(
        self, kernel: int, run: int | None, schedule: Schedule, created: float | None = None
    ) -> Mapping[str, Any]:
        return {
            "kernel_id": kernel,
            "run_id": run,
            "origin": self.origin,
            "template": schedule.template,
            "template_version": schedule.version,
            "knobs": json.dumps(schedule.knobs),
            "created": created or time.time(),
        }

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, AttributeError) as error:
            raise self.connection.damaged(f"a record cannot be read: {error}") from error


def _schedule(row: sqlite3.Row) -> Schedule:
    return Schedule.of(row["template"], row["template_version"], json.loads(row["knobs"]))


def _ratio(row: sqlite3.Row) -> float | None:
    """Returns a trial's ratio, which for a cut trial is worked out again from its samples.

    In an older file, the column of a cut trial may rest on one slow sample of its anchor.
    """
    if row["outcome"] == Outcome.CUT and (anchor := json.loads(row["anchor_samples_ms"])):
        return anchored_ratio(json.loads(row["samples_ms"]), anchor)
    return row["ratio"] and float(row["ratio"])


def _trial(row: sqlite3.Row) -> Trial:
    return Trial(
        schedule=_schedule(row),
        outcome=Outcome(row["outcome"]),
        detail=row["detail"],
        samples_ms=tuple(json.loads(row["samples_ms"])),
        anchor_samples_ms=tuple(json.loads(row["anchor_samples_ms"])),
        stages_ms=json.loads(row["stages_ms"]),
        workspace_bytes=row["workspace_bytes"],
        cache_mode=row["cache_mode"],
        tvm_version=row["tvm_version"],
        predicted_ratio=row["predicted_ratio"],
    )


def _verdict(row: sqlite3.Row) -> Verdict:
    return Verdict(
        winner=_schedule(row),
        tuned_ms=row["tuned_ms"],
        default_ms=row["default_ms"],
        library=row["library"],
        library_ms=row["library_ms"],
        stages_ms=json.loads(row["stages_ms"]),
        samples_ms=json.loads(row["samples_ms"]),
        portable=Schedule.of(**json.loads(row["portable"])) if row["portable"] else None,
        portable_ms=row["portable_ms"],
        bounded=Schedule.of(**json.loads(row["bounded"])) if row["bounded"] else None,
        bounded_ms=row["bounded_ms"],
        library_forms=tuple(LibraryForm(**form) for form in json.loads(row["library_forms"])),
        cache_mode=row["cache_mode"],
        tvm_version=row["tvm_version"],
        busy=bool(row["busy"]),
        stop_reason=StopReason(row["stop_reason"]) if row["stop_reason"] else None,
        created=row["created"],
    )
