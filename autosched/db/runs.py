"""Tracks which run is working on which kernel, and whether it is still alive."""

import json
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from autosched.db.connection import Connection
from autosched.devices.machine import Machine
from autosched.measure.records import Status

OPEN = Status.SUBMITTED, Status.TUNING

_POLL_S = 0.1
_CLOCK_SHIFT_S = 2


@dataclass(frozen=True)
class Run:
    settings: Mapping[str, Any]
    pid: int
    alive: bool


@dataclass(frozen=True)
class LoggedRun:
    id: str  # The id that MLflow gave it.
    store: Mapping[str, Any]  # Its `paths` or its `server`. Empty for a run of the first release.


def begin_run(connection: Connection, settings: Mapping[str, Any], pid: int | None = None) -> int:
    """Stores a new run of this process, or of the job with that `pid`, and returns its id."""
    process = psutil.Process(pid)
    return connection.insert(
        "runs",
        settings=json.dumps(settings),
        host=socket.gethostname(),
        pid=process.pid,
        process_started=process.create_time(),
        started=time.time(),
    )


def end_run(connection: Connection, run: int) -> None:
    connection.query("UPDATE runs SET finished = ? WHERE id = ?", (time.time(), run))


def samplers(connection: Connection) -> dict[int, str]:
    """Returns the sampler of each run, or for an import what it came from."""
    rows = connection.query(
        """SELECT id, coalesce(json_extract(settings, '$.sampler'),
        json_extract(settings, '$.imported')) AS sampler FROM runs WHERE sampler IS NOT NULL"""
    )
    return {row["id"]: row["sampler"] for row in rows}


def set_mlflow_run(
    connection: Connection, run: int, mlflow_run: str | None, store: str | None = None
) -> None:
    statement = "UPDATE runs SET mlflow_run = ?, mlflow_store = ? WHERE id = ?"
    connection.query(statement, (mlflow_run, store, run))


def logged_runs(connection: Connection) -> list[LoggedRun]:
    """Returns the runs that went to MLflow, newest first."""
    rows = connection.query(
        """SELECT mlflow_run, mlflow_store FROM runs WHERE mlflow_run IS NOT NULL
        ORDER BY started DESC"""
    )
    return [LoggedRun(run, json.loads(store or "{}")) for run, store in rows]


def jobs(connection: Connection) -> list[Run]:
    """Returns the runs that `--detach` started, oldest first."""
    rows = connection.query(
        "SELECT * FROM runs WHERE json_extract(settings, '$.job') IS NOT NULL ORDER BY id"
    )
    return [Run(json.loads(row["settings"]), row["pid"], is_alive(row)) for row in rows]


def statuses(connection: Connection, machine: Machine | None = None) -> dict[int, Status]:
    """Returns the status of each kernel by its id, for one machine or for all."""
    rows = connection.query(
        """SELECT * FROM tasks JOIN runs ON runs.id = run_id
        JOIN kernels ON kernels.id = kernel_id JOIN devices ON devices.id = device_id"""
    )
    wanted = (
        row
        for row in rows
        if not machine or (row["name"], row["arch"], row["threads"]) == machine.key
    )
    return {row["kernel_id"]: task_status(row) for row in wanted}


def open_tasks(connection: Connection, machine: Machine | None = None) -> int:
    """Counts the kernels that a live run has still to finish."""
    return sum(status in OPEN for status in statuses(connection, machine).values())


def ends_within(process: psutil.Process, seconds: float) -> bool:
    """Tells whether the process ends in time. A zombie counts, since a job's parent is gone."""
    end = time.monotonic() + seconds
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > end:
                return False
            time.sleep(_POLL_S)
    return True


def submit_task(connection: Connection, run: int, kernel: int, count: int, budget: int) -> None:
    connection.query(
        "INSERT OR REPLACE INTO tasks (kernel_id, run_id, count, budget, status) "
        "VALUES (?, ?, ?, ?, ?)",
        (kernel, run, count, budget, Status.SUBMITTED.value),
    )


def set_status(connection: Connection, run: int, kernel: int, status: Status) -> None:
    statement = "UPDATE tasks SET status = ?, run_id = ? WHERE kernel_id = ?"
    connection.query(statement, (status.value, run, kernel))


def task_status(task: Any) -> Status:
    """Returns the status of a row of `tasks` that is joined to its run.

    Work that a dead run left open is interrupted.
    """
    status = Status(task["status"])
    if status in OPEN and not is_alive(task):
        return Status.INTERRUPTED
    return status


def is_alive(run: Any) -> bool:
    if run["finished"] is not None or run["host"] != socket.gethostname():
        return False
    try:
        process = psutil.Process(run["pid"])
        # Process ids are reused, so the start time must match too. Clock changes shift it a bit.
        same = abs(process.create_time() - run["process_started"]) < _CLOCK_SHIFT_S
        return bool(same and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
