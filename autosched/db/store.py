"""Reads and writes trials and verdicts."""

import json
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from autosched.db.connection import Connection
from autosched.devices.cpu import Cpu, Machine
from autosched.results import Outcome, Trial, Verdict
from autosched.spaces.registry import current_versions
from autosched.spaces.schedule import Schedule

MEASURED = "measured"

_MACHINE_KERNELS = """kernels JOIN devices ON devices.id = device_id
    WHERE name = ? AND arch = ? AND threads = ?"""


class Store:
    """The records of one origin. Only `measured` ones count as tuned."""

    def __init__(self, connection: Connection, origin: str = MEASURED) -> None:
        self.connection = connection
        self.origin = origin

    def add_device(self, device: Cpu) -> int:
        query, key = self.connection.query, (device.name, device.arch)
        query(
            "INSERT OR IGNORE INTO devices (name, arch, description) VALUES (?, ?, ?)",
            (*key, json.dumps(asdict(device))),
        )
        return int(query("SELECT id FROM devices WHERE name = ? AND arch = ?", key)[0][0])

    def machines(self) -> list[Machine]:
        """Each device and thread count that has been tuned for."""
        rows = self.connection.query(
            """SELECT DISTINCT description, threads
            FROM kernels JOIN devices ON devices.id = device_id ORDER BY name, arch, threads"""
        )
        with self._decoding():
            return [Machine(Cpu(**json.loads(row[0])), row[1]) for row in rows]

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
        rows = self.connection.query(statement, (*_key(machine), line))
        return rows[0][0] if rows else None

    def kernels(self, machine: Machine) -> dict[str, int]:
        """The id of each workload line that this machine has tuned, newest first."""
        statement = f"SELECT workload, kernels.id FROM {_MACHINE_KERNELS} ORDER BY kernels.id DESC"
        return {row[0]: row[1] for row in self.connection.query(statement, _key(machine))}

    def add_trial(self, kernel: int, run: int, trial: Trial) -> int:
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
        )

    def trials(self, kernel: int, after: int = 0) -> dict[int, Trial]:
        """The trials of today's template versions by id, oldest first."""
        rows = self._current("SELECT * FROM trials", kernel, "AND id > ? ORDER BY id", after)
        with self._decoding():
            return {row["id"]: _trial(row) for row in rows}

    def trial_count(self, kernel: int, up_to: int = 2**62) -> int:
        return int(self._current("SELECT count(*) FROM trials", kernel, "AND id <= ?", up_to)[0][0])

    def best_trial(self, kernel: int) -> tuple[int, Trial] | None:
        tail = "AND outcome = 'ok' ORDER BY ratio, template, knobs LIMIT 1"
        rows = self._current("SELECT * FROM trials", kernel, tail)
        with self._decoding():
            return (rows[0]["id"], _trial(rows[0])) if rows else None

    def trial_id(self, kernel: int, schedule: Schedule) -> int | None:
        tail = "AND template = ? AND knobs = ?"
        knobs = json.dumps(schedule.knobs)
        rows = self._current("SELECT id FROM trials", kernel, tail, schedule.template, knobs)
        return rows[0][0] if rows else None

    def stale_best(self, kernel: int) -> Schedule | None:
        """The best schedule of the latest template version that is no longer today's."""
        tail = "AND outcome = 'ok' ORDER BY template_version DESC, ratio, template, knobs LIMIT 1"
        rows = self._current("SELECT * FROM trials", kernel, tail, current=False)
        with self._decoding():
            return _schedule(rows[0]) if rows else None

    def add_verdict(self, kernel: int, run: int, verdict: Verdict, trials: int) -> None:
        self.connection.insert(
            "verdicts",
            **self._common_columns(kernel, run, verdict.winner),
            trials=trials,
            tuned_ms=verdict.tuned_ms,
            default_ms=verdict.default_ms,
            library=verdict.library,
            library_ms=verdict.library_ms,
            stages_ms=json.dumps(verdict.stages_ms),
            samples_ms=json.dumps(verdict.samples_ms),
        )

    def verdict(self, kernel: int) -> tuple[Verdict, int] | None:
        """The verdict that weighed the most trials, and how many those were."""
        tail = "ORDER BY trials DESC, created DESC LIMIT 1"
        for row in self._current("SELECT * FROM verdicts", kernel, tail):
            with self._decoding():
                return _verdict(row), row["trials"]
        return None

    def best_schedule(self, kernel: int) -> Schedule | None:
        """The winner of the finals, or the best trial of a search that never got to them."""
        verdict = self.verdict(kernel)
        if verdict and verdict[1]:
            return verdict[0].winner
        best = self.best_trial(kernel)
        return best[1].schedule if best else None

    def _current(
        self, select: str, kernel: int, tail: str, *values: Any, current: bool = True
    ) -> list[sqlite3.Row]:
        versions = current_versions()
        pairs = ", ".join(["(?, ?)"] * len(versions))
        return self.connection.query(
            f"""{select} WHERE kernel_id = ? AND origin = ?
            AND (template, template_version) {"IN" if current else "NOT IN"} (VALUES {pairs})
            {tail}""",
            (kernel, self.origin, *(part for pair in versions.items() for part in pair), *values),
        )

    def _common_columns(self, kernel: int, run: int, schedule: Schedule) -> Mapping[str, Any]:
        return {
            "kernel_id": kernel,
            "run_id": run,
            "origin": self.origin,
            "template": schedule.template,
            "template_version": schedule.version,
            "knobs": json.dumps(schedule.knobs),
            "created": time.time(),
        }

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, AttributeError) as error:
            raise self.connection.damaged(f"a record cannot be read: {error}") from error


def _key(machine: Machine) -> tuple[str, str, int]:
    return machine.device.name, machine.device.arch, machine.threads


def _schedule(row: sqlite3.Row) -> Schedule:
    return Schedule.of(row["template"], row["template_version"], json.loads(row["knobs"]))


def _trial(row: sqlite3.Row) -> Trial:
    return Trial(
        _schedule(row),
        Outcome(row["outcome"]),
        row["detail"],
        tuple(json.loads(row["samples_ms"])),
        tuple(json.loads(row["anchor_samples_ms"])),
        json.loads(row["stages_ms"]),
        row["workspace_bytes"],
        row["cache_mode"],
        row["tvm_version"],
    )


def _verdict(row: sqlite3.Row) -> Verdict:
    return Verdict(
        _schedule(row),
        row["tuned_ms"],
        row["default_ms"],
        row["library"],
        row["library_ms"],
        json.loads(row["stages_ms"]),
        json.loads(row["samples_ms"]),
    )
