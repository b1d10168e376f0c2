"""Keeps this user's runs and cluster workers on one machine from timing on one device at once."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autosched.system.locks import take_turn

_held: set[tuple[int, str]] = set()  # Each thread's id, with its device.


@contextmanager
def device_lock(device: str) -> Iterator[None]:
    """Locks the device of this name. A thread may take its own lock again."""
    holder = (threading.get_ident(), device)
    if holder in _held:
        yield
        return
    name = f"autosched-{os.getuid()}-{device.replace('/', '-')}"
    stem = Path(tempfile.gettempdir(), name)
    with take_turn(Path(f"{stem}.lock"), Path(f"{stem}.queue.lock"), mode=0o600):
        try:
            _held.add(holder)
            yield
        finally:
            _held.discard(holder)
