"""Keeps the thread that calls a kernel off the cores that its pool's workers are pinned to.

Linux sometimes moves it onto one. The two then share that core for tens of milliseconds while
another idles, which doubles a sample and looks like a busy machine.
"""

import os
import threading
from collections.abc import Iterable

_pool = threading.local()  # TVM keeps a pool for each calling thread.


def reserve_for_workers(cpus: Iterable[int]) -> None:
    _pool.cpus = frozenset(cpus)


def leave_workers_cores() -> None:
    """Moves the calling thread if it is on such a core. Its affinity ends as it began."""
    allowed = os.sched_getaffinity(0)
    free = allowed.difference(getattr(_pool, "cpus", ()))
    if free and free != allowed:
        os.sched_setaffinity(0, free)
        os.sched_setaffinity(0, allowed)
