"""Decides which thread runs a call, so that no more threads compute than there are cores.

TVM starts a pool of spinning workers for each thread that calls it, and rebinds that thread. So
a model with several threads never runs on its caller's. It runs in a lane: a thread of ours that
owns one pool. There are as many lanes as fit the cores, and all models of a size share them.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from autosched.devices.host import Cores
from autosched.serving.tvm_runtime import runtime_function

Result = TypeVar("Result")

# These are TVM's ways to bind a pool's workers.
_ONE_CORE_EACH = -2
_ANY_OF_THE_CORES = -3


class Lane(Protocol):
    def run(self, work: Callable[[], Result]) -> Result: ...


class OwnThread:
    """Runs work in the thread that asks for it. That suits kernels with no parallel loop."""

    def run(self, work: Callable[[], Result]) -> Result:
        return work()


class PoolThread:
    """Runs work in a thread that has a pool, and starts that thread when first needed."""

    def __init__(self, threads: int, cpus: tuple[int, ...], *, pinned: bool) -> None:
        self._threads = threads
        self._cpus = cpus
        self._pinned = pinned
        self._requests = SimpleQueue[tuple[Callable[[], Any], SimpleQueue]]()
        self._thread: threading.Thread | None = None

    def run(self, work: Callable[[], Result]) -> Result:
        if self._thread is None:
            thread = threading.Thread(target=self._serve, name="autosched lane", daemon=True)
            thread.start()
            self._thread = thread
        replies: SimpleQueue[tuple[Result, BaseException | None]] = SimpleQueue()
        self._requests.put((work, replies))
        result, error = replies.get()
        if error:
            raise error
        return result

    def _serve(self) -> None:
        is_ready = False
        while True:
            work, replies = self._requests.get()
            try:
                if not is_ready:
                    self._start_pool()
                    is_ready = True
                replies.put((work(), None))
            except BaseException as error:
                replies.put((None, error))
            del work, replies  # An idle lane must keep no model alive.

    def _start_pool(self) -> None:
        configure = runtime_function("runtime.config_threadpool")
        names = list(map(str, self._cpus))
        # The first list of CPUs also decides how many workers TVM starts.
        configure(_ONE_CORE_EACH, self._threads, names[: self._threads])
        if self._pinned:
            os.sched_setaffinity(0, set(self._cpus).difference(self._cpus[1 : self._threads]))
        else:
            configure(_ANY_OF_THE_CORES, self._threads, names)
            os.sched_setaffinity(0, self._cpus)


class Lanes:
    """Gives each call a free lane. Calls that must wait are served in the order of their coming."""

    def __init__(self, lanes: list[Lane]) -> None:
        self._free = lanes  # The last one used is taken first, since its pool is awake.
        self._waiting = deque[SimpleQueue[Lane]]()
        self._lock = threading.Lock()

    def run(self, work: Callable[[], Result]) -> Result:
        lane = self._take()
        try:
            return lane.run(work)
        finally:
            self._pass_on(lane)

    def _take(self) -> Lane:
        with self._lock:
            if self._free:
                return self._free.pop()
            turn: SimpleQueue[Lane] = SimpleQueue()
            self._waiting.append(turn)
        try:
            return turn.get()
        except BaseException:  # After Ctrl-C, no lane may go to a call that has left.
            with self._lock:
                if turn in self._waiting:
                    self._waiting.remove(turn)
            if not turn.empty():
                self._pass_on(turn.get())
            raise

    def _pass_on(self, lane: Lane) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(lane)
            else:
                self._free.append(lane)


@cache
def own_threads(count: int) -> Lanes:
    return Lanes([OwnThread() for _ in range(count)])


@cache
def pool_threads(threads: int, cores: Cores) -> Lanes:
    # With cores to spare, other processes would all pin their workers to the same first ones.
    pinned = threads >= cores.physical
    count = max(1, min(cores.physical, cores.usable) // threads)
    return Lanes([PoolThread(threads, cores.cpus, pinned=pinned) for _ in range(count)])


def _forget_lanes() -> None:
    own_threads.cache_clear()
    pool_threads.cache_clear()


os.register_at_fork(after_in_child=_forget_lanes)  # Their threads stay with the parent.
