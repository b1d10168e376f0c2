"""Keeps the queue of `autosched serve`: the kernels that NNFusion asked to have tuned.

A request waits until its kernel's task has ended with a budget of at least its steps.
"""

from dataclasses import dataclass

from autosched.db import runs
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.machine import Machine
from autosched.measure.records import Status
from autosched.workloads.base import Workload

_OF_MACHINE = """requests JOIN kernels ON kernels.id = requests.kernel_id
    JOIN devices ON devices.id = device_id LEFT JOIN tasks USING (kernel_id)
    WHERE name = ? AND arch = ? AND threads = ?"""
_WAITS = f"""failure = ''
    AND NOT coalesce(status IN ('{Status.COMPLETED}', '{Status.FAILED}') AND budget >= steps, 0)"""


@dataclass(frozen=True)
class Queued:
    kernel: int
    line: str
    expression: str
    steps: int


@dataclass(frozen=True)
class Job:
    """Says how far one kernel has come, whether a request or a `tune` asked for it."""

    steps: int = 0
    is_waiting: bool = False
    is_completed: bool = False
    failure: str = ""


def job_of(connection: Connection, kernel: int) -> Job:
    (row,) = connection.query(
        f"""SELECT steps, failure, status, budget, {_WAITS} AS waits FROM kernels
        LEFT JOIN requests ON requests.kernel_id = id LEFT JOIN tasks ON tasks.kernel_id = id
        WHERE id = ?""",
        (kernel,),
    )
    if row["waits"]:
        return Job(row["steps"], is_waiting=True)
    if row["status"] == Status.COMPLETED:
        return Job(row["budget"], is_completed=True)
    if row["steps"]:
        return Job(row["steps"], failure=row["failure"] or _last_failure(connection, kernel))
    return Job()


def _last_failure(connection: Connection, kernel: int) -> str:
    rows = connection.query(
        """SELECT outcome || ': ' || detail FROM trials
        WHERE kernel_id = ? AND ratio IS NULL ORDER BY id DESC LIMIT 1""",
        (kernel,),
    )
    return f"its schedules failed ({rows[0][0]})" if rows else "its finals failed"


def submit(
    store: Store, run: int, machine: Machine, workload: Workload, expression: str, steps: int
) -> None:
    connection = store.connection
    with connection.transaction():
        kernel = store.add_kernel(machine, workload.line)
        ((most_steps,),) = connection.query(
            """INSERT INTO requests (kernel_id, expression, steps, flops) VALUES (?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET steps = max(steps, excluded.steps) RETURNING steps""",
            (kernel, expression, steps, float(workload.flops)),
        )
        _open_task(connection, run, kernel, most_steps)


def resume(connection: Connection, run: int, machine: Machine) -> None:
    """Takes over the requests that an earlier server left, or failed at."""
    with connection.transaction():
        rows = connection.query(
            f"""SELECT kernel_id, steps FROM {_OF_MACHINE}
            AND (failure != '' OR status = '{Status.FAILED}' OR {_WAITS})""",
            machine.key,
        )
        for kernel, steps in rows:
            connection.query("UPDATE requests SET failure = '' WHERE kernel_id = ?", (kernel,))
            _open_task(connection, run, kernel, steps)


def _open_task(connection: Connection, run: int, kernel: int, steps: int) -> None:
    """Leaves a task that another run is at, since that run's end must not pass for these steps."""
    tasks = connection.query(
        "SELECT * FROM tasks JOIN runs ON runs.id = run_id WHERE kernel_id = ? AND run_id != ?",
        (kernel, run),
    )
    if not any(runs.task_status(task) in runs.OPEN for task in tasks):
        runs.submit_task(connection, run, kernel, 1, steps)


def waiting(connection: Connection, machine: Machine) -> list[Queued]:
    """Returns the queue, with the heaviest kernel first."""
    rows = connection.query(
        f"""SELECT kernel_id, workload, expression, steps FROM {_OF_MACHINE} AND {_WAITS}
        ORDER BY flops DESC, kernel_id""",
        machine.key,
    )
    return [Queued(*row) for row in rows]


def give_up(connection: Connection, run: int, kernel: int, cause: str) -> None:
    with connection.transaction():
        connection.query("UPDATE requests SET failure = ? WHERE kernel_id = ?", (cause, kernel))
        runs.set_status(connection, run, kernel, Status.FAILED)
