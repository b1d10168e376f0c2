"""Reads every record of one kernel, of any origin and template version, with its date."""

import json
import sqlite3
from dataclasses import dataclass
from typing import Any

from autosched.backends.registry import current_versions
from autosched.db.connection import Connection
from autosched.spaces.schedule import Schedule


@dataclass(frozen=True)
class Record:
    created: float
    run: int | None
    origin: str
    schedule: dict[str, Any]
    stale: bool  # Its template has changed since.
    cache_mode: str
    tvm_version: str


@dataclass(frozen=True)
class TrialRecord(Record):
    sampler: str | None
    outcome: str
    detail: str
    time_ms: float | None
    ratio: float | None


@dataclass(frozen=True)
class VerdictRecord(Record):
    trials: int
    tuned_ms: float
    default_ms: float | None
    library: str
    library_ms: float | None
    busy: bool


def trial_records(connection: Connection, kernel: int) -> list[TrialRecord]:
    """Returns the kernel's trials, oldest first."""
    rows = connection.query(
        """SELECT trials.*, json_extract(settings, '$.sampler') AS sampler
        FROM trials LEFT JOIN runs ON runs.id = run_id WHERE kernel_id = ? ORDER BY created""",
        (kernel,),
    )
    return [
        TrialRecord(
            **_common_fields(connection, row),
            sampler=row["sampler"],
            outcome=row["outcome"],
            detail=row["detail"],
            time_ms=row["time_ms"],
            ratio=row["ratio"],
        )
        for row in rows
    ]


def verdict_records(connection: Connection, kernel: int) -> list[VerdictRecord]:
    """Returns the kernel's verdicts, oldest first."""
    statement = "SELECT * FROM verdicts WHERE kernel_id = ? ORDER BY created"
    return [
        VerdictRecord(
            **_common_fields(connection, row),
            trials=row["trials"],
            tuned_ms=row["tuned_ms"],
            default_ms=row["default_ms"],
            library=row["library"],
            library_ms=row["library_ms"],
            busy=bool(row["busy"]),
        )
        for row in connection.query(statement, (kernel,))
    ]


def _common_fields(connection: Connection, row: sqlite3.Row) -> dict[str, Any]:
    try:
        schedule = Schedule.of(row["template"], row["template_version"], json.loads(row["knobs"]))
    except (ValueError, TypeError, AttributeError) as error:
        raise connection.damaged(f"a record cannot be read: {error}") from error
    return {
        "created": row["created"],
        "run": row["run_id"],
        "origin": row["origin"],
        "schedule": schedule.as_dict(),
        "stale": current_versions().get(schedule.template) != schedule.version,
        "cache_mode": row["cache_mode"],
        "tvm_version": row["tvm_version"],
    }
