"""Lets processes that share a DB and a device take turns, a batch at a time.

Neither then disturbs the other's timing, and each sees all of the other's trials before it
chooses its own. The system drops the locks of a process that dies.
"""

import hashlib
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autosched.devices.machine import Machine
from autosched.system.locks import take_turn


@contextmanager
def turn(db: Path, machine: Machine, deadline: float) -> Iterator[bool]:
    """Yields True once it is this process's turn, or False at the monotonic `deadline`."""
    device = hashlib.sha256(f"{socket.gethostname()} {machine.device.name}".encode()).hexdigest()
    stem = f"{db.resolve()}.{device[:8]}"
    with take_turn(Path(f"{stem}.turn.lock"), Path(f"{stem}.queue.lock"), deadline) as granted:
        yield granted
