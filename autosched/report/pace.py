"""Gauges how slowly this machine runs Python, so a time budget can leave enough for logging."""

import time
import timeit
from pathlib import Path

# Compiling Python is a fair sample of logging, most of which is loading MLflow.
_SAMPLE = "def f(a, b):\n    return {c: a + b for c in range(a)}\n" * 100
_SAMPLES = 15
# One sample takes this long on a fast core. It errs low, since a shared core may slow down later.
_FAST_CORE_S = 0.004


def slowdown() -> float:
    """Returns how many times longer work takes here than on a fast, idle core."""
    return max(1.0, _sample_seconds() / _FAST_CORE_S) * _waiting_factor()


def _sample_seconds() -> float:
    timer = timeit.Timer(lambda: compile(_SAMPLE, "sample", "exec"), timer=time.thread_time)
    return timer.timeit(_SAMPLES) / _SAMPLES


def _waiting_factor() -> float:
    """Returns how many times longer this process has taken so far by waiting for a core."""
    try:
        running, waiting = map(int, Path("/proc/self/schedstat").read_text().split()[:2])
    except OSError:
        return 1.0
    return 1 + waiting / running if running else 1.0
