"""Removes all that the DB has learned about a kernel."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from autosched.db.connection import Connection
from autosched.db.decisions import decision_key
from autosched.db.runs import is_alive
from autosched.db.store import Store
from autosched.db.stored_kernels import StoredKernel, kernels_with_records
from autosched.errors import AutoschedError
from autosched.spaces.schedule import Schedule


@dataclass(frozen=True)
class Records:
    """Counts what the DB holds of one kernel on one machine."""

    workload: str
    name: str
    machine: str
    trials: int
    verdicts: int
    # The lines of its tuned variants. They stay, and compile uses their schedules for it.
    tuned_variants: list[str]


def records_to_forget(store: Store, kernels: Sequence[StoredKernel]) -> list[Records]:
    """Returns what `forget_kernels` would remove, unless a tune is using it."""
    _refuse_if_in_use(store.connection, kernels)
    return [
        Records(
            workload=kernel.workload.line,
            name=kernel.workload.name,
            machine=str(kernel.machine),
            trials=_count(store.connection, "trials", kernel),
            verdicts=_count(store.connection, "verdicts", kernel),
            tuned_variants=_tuned_variants(store, kernel, kernels),
        )
        for kernel in kernels
    ]


def forget_kernels(store: Store, kernels: Sequence[StoredKernel]) -> list[Records]:
    """Removes the kernels' records of every origin and version, and returns what they were.

    A kernel's own row stays, so that its id, which another process may hold, is never reused.
    """
    connection = store.connection
    with connection.transaction():
        records = records_to_forget(store, kernels)
        for kernel in kernels:
            _forget_decisions(store, kernel)
            for table in ("trials", "verdicts", "tasks", "requests"):
                connection.query(f"DELETE FROM {table} WHERE kernel_id = ?", (kernel.id,))
    return records


def _refuse_if_in_use(connection: Connection, kernels: Sequence[StoredKernel]) -> None:
    live_runs = filter(is_alive, connection.query("SELECT * FROM runs WHERE finished IS NULL"))
    for run in live_runs:
        for kernel in kernels:
            # A task names only its latest run, which may have taken it from the live one.
            if connection.query(
                """SELECT 1 FROM tasks JOIN runs ON runs.id = run_id
                WHERE kernel_id = ? AND coalesce(finished, started) >= ?""",
                (kernel.id, run["started"]),
            ):
                raise AutoschedError(
                    f"a tune with process id {run['pid']} is using {kernel.workload.name}, so "
                    "nothing was removed. Wait for it, or end it with Ctrl-C or `autosched stop`"
                )


def _count(connection: Connection, table: str, kernel: StoredKernel) -> int:
    statement = f"SELECT count(*) FROM {table} WHERE kernel_id = ?"
    return int(connection.query(statement, (kernel.id,))[0][0])


def _tuned_variants(
    store: Store, kernel: StoredKernel, leaving: Sequence[StoredKernel]
) -> list[str]:
    return [
        other.workload.line
        for other in kernels_with_records(store, [kernel.machine])
        if other.workload.base_op == kernel.workload.base_op
        and other not in leaving
        and store.best_schedule(other.id)
    ]


def _forget_decisions(store: Store, kernel: StoredKernel) -> None:
    """Removes what compile's guard decided about fusing it. A key holds one of its schedules."""
    rows = store.connection.query(
        """SELECT template, template_version, knobs FROM trials WHERE kernel_id = ?
        UNION SELECT template, template_version, knobs FROM verdicts WHERE kernel_id = ?""",
        (kernel.id, kernel.id),
    )
    device = store.add_device(kernel.machine.device)
    for template, version, knobs in rows:
        schedule = Schedule.of(template, version, json.loads(knobs))
        key = decision_key("drop fusion", kernel.workload.line, schedule.as_dict())
        store.connection.query(
            "DELETE FROM decisions WHERE device_id = ? AND threads = ? AND key = ?",
            (device, kernel.machine.threads, key),
        )
