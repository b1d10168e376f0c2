"""Lists the kernels that the DB holds records of."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from autosched.db.store import Store
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.workloads.base import Workload
from autosched.workloads.lines import parse_line


@dataclass(frozen=True)
class StoredKernel:
    id: int
    workload: Workload
    machine: Machine


def kernels_with_records(store: Store, machines: Sequence[Machine]) -> list[StoredKernel]:
    rows = store.connection.query(
        """SELECT id FROM kernels WHERE id IN (SELECT kernel_id FROM tasks)
        OR EXISTS (SELECT 1 FROM trials WHERE kernel_id = kernels.id)
        OR EXISTS (SELECT 1 FROM verdicts WHERE kernel_id = kernels.id)"""
    )
    with_records = {row["id"] for row in rows}
    kernels = []
    for machine in machines:
        for line, kernel in reversed(store.kernels(machine).items()):
            if kernel in with_records:
                with suppress(InputError):  # A later release may know more operators.
                    kernels.append(StoredKernel(kernel, parse_line(line), machine))
    return kernels
