"""Works out which machine `--device` and `--threads` mean."""

import os
from contextlib import closing
from pathlib import Path

from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.cpu import Machine
from autosched.devices.described import find_device
from autosched.devices.host import detect_cpu, local_machine
from autosched.errors import InputError


def machine_to_build_for(device: str | None, threads: int | None, db: Path) -> tuple[Machine, bool]:
    """The machine, and whether it is this one, so that the result can be run."""
    if device is None:
        return local_machine(threads), True
    if threads is not None and threads < 1:
        raise InputError(f"cannot use {threads} threads; choose 1 or more")
    tuned: list[Machine] = []
    if db.exists():
        with closing(Connection(db, create=False)) as connection:
            tuned = Store(connection).machines()
    cpu = find_device(device, list(dict.fromkeys([*(m.device for m in tuned), detect_cpu()])))
    if threads is None:
        counts = [
            m.threads for m in tuned if (m.device.name, m.device.arch) == (cpu.name, cpu.arch)
        ]
        threads = max(counts, default=1)
    is_here = cpu == detect_cpu() and threads <= len(os.sched_getaffinity(0))
    return Machine(cpu, threads), is_here
