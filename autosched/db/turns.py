"""Lets processes that share a DB and a device take turns, a batch at a time.

Neither then disturbs the other's timing, and each sees all of the other's trials before it
chooses its own. The system drops the locks of a process that dies.
"""

import fcntl
import hashlib
import logging
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from autosched.devices.machine import Machine
from autosched.errors import AutoschedError

_POLL_S = 0.02
_QUIET_WAIT_S = 15

_log = logging.getLogger(__name__)


@contextmanager
def turn(db: Path, machine: Machine, deadline: float) -> Iterator[bool]:
    """Yields True once it is this process's turn, or False at the monotonic `deadline`."""
    device = hashlib.sha256(f"{socket.gethostname()} {machine.device.name}".encode()).hexdigest()
    stem = f"{db.resolve()}.{device[:8]}"
    with ExitStack() as held:
        # Whoever waits holds the queue, so the one whose turn ends cannot go again at once.
        with _lock(Path(f"{stem}.queue.lock"), deadline) as queued:
            granted = queued and held.enter_context(_lock(Path(f"{stem}.turn.lock"), deadline))
        yield granted


@contextmanager
def _lock(path: Path, deadline: float) -> Iterator[bool]:
    try:
        file = path.open("ab")
    except OSError as error:
        raise AutoschedError(
            f"cannot create {path}: {error.strerror}; put the kernel DB in a folder "
            "that can be written and has space"
        ) from error
    with file:
        warn_at = time.monotonic() + _QUIET_WAIT_S
        granted = False
        while not granted:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                granted = True
            except BlockingIOError:
                if time.monotonic() > deadline:
                    break
                if time.monotonic() > warn_at:
                    _log.warning("waiting for another autosched process, which holds %s", path)
                    warn_at = float("inf")
                time.sleep(_POLL_S)
        yield granted
