"""Lets processes take turns through lock files.

The system drops the locks of a process that dies, but not of one that is stopped, as by Ctrl-Z.
Whoever waits for a stopped process puts a new file in the place of the one that it holds.
"""

import fcntl
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from autosched.errors import AutoschedError
from autosched.system.storage import why_unwritable

_POLL_S = 0.02
_LOOK_FOR_STOPPED_S = 1.0
_QUIET_WAIT_S = 15
_STOPPED = b"T", b"t"  # The states of a process stopped by a signal, or in a debugger.

_log = logging.getLogger(__name__)


@contextmanager
def take_turn(
    lock: Path, queue: Path, deadline: float = math.inf, mode: int = 0o666
) -> Iterator[bool]:
    """Yields True once this thread holds `lock`, or False at the monotonic `deadline`."""
    with ExitStack() as held:
        # Whoever waits holds the queue, so the one whose turn ends cannot go again at once.
        with file_lock(queue, deadline, mode) as queued:
            granted = queued and held.enter_context(file_lock(lock, deadline, mode))
        yield granted


@contextmanager
def file_lock(path: Path, deadline: float = math.inf, mode: int = 0o666) -> Iterator[bool]:
    """Yields True once this thread holds the file, or False at the monotonic `deadline`."""
    look_at = time.monotonic() + _LOOK_FOR_STOPPED_S
    warn_at = time.monotonic() + _QUIET_WAIT_S
    while (descriptor := _try_lock(path, mode)) is None:
        now = time.monotonic()
        if now > deadline:
            yield False
            return
        if now > look_at:
            _take_from_stopped_holder(path)
            look_at = now + _LOOK_FOR_STOPPED_S
        if now > warn_at:
            _log.warning("waiting for another autosched process, which holds %s", path)
            warn_at = math.inf
        time.sleep(_POLL_S)
    try:
        yield True
    finally:
        os.close(descriptor)


def _try_lock(path: Path, mode: int) -> int | None:
    """Returns the locked descriptor. A waiter keeps none, so only a holder has the file open."""
    try:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, mode)
    except OSError as error:
        cause = why_unwritable(path) or error.strerror
        if isinstance(error, FileNotFoundError):
            cause = f"{path.parent} was deleted or moved, with all in it, while it was in use"
        raise AutoschedError(f"cannot create the lock {path}: {cause}") from error
    with ExitStack() as opened, suppress(BlockingIOError, FileNotFoundError):
        opened.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The file may have been replaced since it was opened.
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            opened.pop_all()
            return descriptor
    return None


def _take_from_stopped_holder(path: Path) -> None:
    if holder := stopped_holder(path):
        with suppress(OSError):  # Another waiter was quicker, or the file is another user's.
            path.unlink()
            _log.warning("process %d is stopped, so this one takes its turn", holder)


def stopped_holder(path: Path) -> int | None:
    """Returns the id of a stopped process that has the file open."""
    # This avoids psutil, since a batch's timer has only NumPy.
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if _is_stopped(process) and _has_open(process, path):
                return int(process.name)
    return None


def _is_stopped(process: Path) -> bool:
    after_name = (process / "stat").read_bytes().rpartition(b") ")[2]
    return after_name.startswith(_STOPPED)


def _has_open(process: Path, path: Path) -> bool:
    # Compared by inode: the process may hold an older file of this name.
    return any(descriptor.samefile(path) for descriptor in (process / "fd").iterdir())
