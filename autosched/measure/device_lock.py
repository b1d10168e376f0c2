"""Keeps this user's cluster workers on one machine from timing on one device at once."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def device_lock(gpu: int | None) -> Iterator[None]:
    """Of a GPU by its number, or with None of the CPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    device = (
        "cpu" if gpu is None else f"gpu{visible[gpu] if visible[0] and gpu < len(visible) else gpu}"
    )
    path = Path(tempfile.gettempdir(), f"autosched-{os.getuid()}-{device.replace('/', '-')}.lock")
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
