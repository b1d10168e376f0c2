"""Asks Linux whether other work took the cores that a timing needed.

The scheduler counts how long each thread was ready to run and had no core. That is direct
evidence, where a slow sample alone might be the kernel's own doing.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Self

import numpy as np

_TASKS = Path("/proc/self/task")
_STAT = Path("/proc/stat")
_STEAL_COLUMN = 8
_THREAD_SCHEDULER_CLOCK = 6  # The low bits of a clock's id, which give its kind.
# A timing is disturbed once a thread has lost this share of it to other work.
_MOST_LOST = 0.1


@dataclass(frozen=True)
class TimedSample:
    stages_ms: np.ndarray
    lost: float = 0.0  # The share of it in which other work kept some thread waiting.
    waiting: float = 0.0  # The share of it in which the calling thread had no core.
    cores: float = 0.0  # How many it kept at work on average. Zero if that is not known.

    @property
    def disturbed(self) -> bool:
        return disturbed([self])

    @property
    def net_ms(self) -> np.ndarray:
        """Returns the stages' times without the calling thread's wait for a core."""
        return self.stages_ms * (1 - self.waiting)


def disturbed(samples: Iterable[TimedSample]) -> bool:
    """Tells whether other work disturbed these samples, taken together.

    A background task's brief wake-up does not count.
    """
    return fmean(sample.lost for sample in samples) > _MOST_LOST


@dataclass(frozen=True)
class _Reading:
    cpu_s: float  # The total over all the threads.
    waits_s: dict[int, float]


class CoreWatch:
    """Watches this process's threads. Where the system keeps no such count, it sees nothing."""

    def __init__(self, *, enabled: bool = True) -> None:
        self._enabled = enabled
        self._files: dict[int, int] = {}
        self._caller = threading.get_native_id()
        self._cores = len(os.sched_getaffinity(0))

    def __enter__(self) -> Self:
        # The files stay open, since a slow reading would let the thread pools fall asleep.
        for task in _TASKS.iterdir() if self._enabled else ():
            with suppress(OSError):
                self._files[int(task.name)] = os.open(task / "schedstat", os.O_RDONLY)
        return self

    def __exit__(self, *_: object) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def sample(self, take: Callable[[], np.ndarray]) -> TimedSample:
        """Returns the times that `take` gives, and how far other work got in their way."""
        opened = time.perf_counter()
        before = self._read()
        start = time.perf_counter()
        stages_ms = take()
        taken_s = time.perf_counter() - start
        after = self._read()
        watched_s = time.perf_counter() - opened

        waits = {task: wait - before.waits_s[task] for task, wait in after.waits_s.items()}
        # One of our thread pools may wait for another. The cores are then all in our own use.
        cpu_s = after.cpu_s - before.cpu_s
        not_ours_s = self._cores * watched_s - cpu_s
        lost_s = min(max(waits.values(), default=0), not_ours_s)
        # A wait during the readings is in none of the times.
        caller_s = max(0, waits.get(self._caller, 0) - (watched_s - taken_s))
        return TimedSample(
            stages_ms, lost=lost_s / watched_s, waiting=caller_s / taken_s, cores=cpu_s / taken_s
        )

    def caller_wait_s(self) -> float:
        """Returns how long the calling thread has waited for a core since it started."""
        return self._wait_s(self._caller) if self._caller in self._files else 0.0

    def _read(self) -> _Reading:
        cpu_s = 0.0
        waits_s = {}
        for task in self._files:
            with suppress(OSError):  # The thread has ended.
                waits_s[task] = self._wait_s(task)
                cpu_s += time.clock_gettime(_cpu_clock(task))
        return _Reading(cpu_s, waits_s)

    def _wait_s(self, task: int) -> float:
        return int(os.pread(self._files[task], 64, 0).split()[1]) / 1e9


def stolen_seconds() -> np.ndarray:
    """Returns how long a hypervisor has given each of our cores to other guests."""
    names = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split() for line in _STAT.read_text().splitlines())
    ticks = [int(row[_STEAL_COLUMN]) for row in rows if row and row[0] in names]
    return np.array(ticks) / os.sysconf("SC_CLK_TCK")


def _cpu_clock(task: int) -> int:
    """Returns Linux's id for a thread's clock. The process's own clock lags by a tick."""
    return ~task << 3 | _THREAD_SCHEDULER_CLOCK
