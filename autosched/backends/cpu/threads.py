"""Gives TVM's thread pool the size that a kernel was built for."""

import logging
import os
import threading

import tvm

from autosched.devices.host import allowed_cores
from autosched.system.affinity import reserve_for_workers

_ONE_CORE_EACH = -2

_log = logging.getLogger(__name__)
_pool = threading.local()  # TVM keeps a pool for each calling thread.


def use_threads(threads: int) -> None:
    """Sizes and pins the calling thread's pool.

    Left alone, TVM takes half of the CPUs that it sees, whatever the affinity mask says.
    """
    # Kernels for one thread have no parallel loop.
    if threads == 1 or getattr(_pool, "threads", None) == threads:
        return
    allowed = os.sched_getaffinity(0)
    cpus = allowed_cores().cpus
    tvm.get_global_func("runtime.config_threadpool")(_ONE_CORE_EACH, threads, list(map(str, cpus)))
    # TVM also rebinds the calling thread, which is the user's.
    os.sched_setaffinity(0, allowed)
    reserve_for_workers(cpus[1:threads])  # The first is left to the caller.
    _pool.threads = threads
    if (granted := tvm.runtime.num_threads()) != threads:
        _log.warning(
            "this kernel was built for %d threads, but TVM's pool already started with %d; "
            "set TVM_NUM_THREADS=%d before TVM first runs",
            threads,
            granted,
            threads,
        )
