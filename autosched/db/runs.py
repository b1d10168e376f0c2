"""Which run is working on which kernel, and whether it is still alive."""

import json
import socket
import time
from collections.abc import Mapping
from typing import Any

import psutil

from autosched.db.connection import Connection
from autosched.results import Status


def begin_run(connection: Connection, settings: Mapping[str, Any]) -> int:
    process = psutil.Process()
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


def submit_task(connection: Connection, run: int, kernel: int, count: int, budget: int) -> None:
    connection.query(
        "INSERT OR REPLACE INTO tasks (kernel_id, run_id, count, budget, status) "
        "VALUES (?, ?, ?, ?, ?)",
        (kernel, run, count, budget, Status.SUBMITTED.value),
    )


def set_status(connection: Connection, run: int, kernel: int, status: Status) -> None:
    statement = "UPDATE tasks SET status = ?, run_id = ? WHERE kernel_id = ?"
    connection.query(statement, (status.value, run, kernel))


def task_status(task: Mapping[str, Any]) -> Status:
    """Of a row of `tasks` joined to its run. Work that a dead run left open is interrupted."""
    status = Status(task["status"])
    if status in (Status.SUBMITTED, Status.TUNING) and not _is_alive(task):
        return Status.INTERRUPTED
    return status


def _is_alive(run: Mapping[str, Any]) -> bool:
    if run["finished"] is not None or run["host"] != socket.gethostname():
        return False
    try:
        process = psutil.Process(run["pid"])
        # Process ids are reused, so the start time must match too. Clock changes shift it a bit.
        same = abs(process.create_time() - run["process_started"]) < 2
        return bool(same and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
