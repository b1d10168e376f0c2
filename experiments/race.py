"""Times contenders in turns, each in a process of its own that is suspended between its turns.

So every library keeps its own way of spinning and of placing threads, and disturbs no other.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, Self

import numpy as np
import psutil

from autosched.measure.timing import timer_of
from autosched.system.contention import CoreWatch, TimedSample

# A race is discarded unless the FMA peak shows this share of a core for each thread.
LEAST_CORE_SHARE = 0.85
# It is also discarded if a contender waited for a core in more than this share of its turns.
MOST_DISTURBED = 1 / 3
FLOAT32 = "float32"
ONE_CORE = "one core"
ALL_CORES = "all cores"

_FLOAT32_ERROR = 1e-3
_LOW_PRECISION_ERROR = 0.5
_ATTEMPTS = 4
_LEAST_ROUNDS = 7
_MOST_SAMPLES = 5
_TURN_S = 0.012
_NEEDS_NO_WARM_UP_MS = 40  # A run this long has outlived whatever was in the caches.


class CoreMissingError(Exception):
    """Other work took a core in every attempt at a race."""


@dataclass(frozen=True)
class Entry:
    """Holds a contender that is ready to run. Its call returns a tensor, or several."""

    call: Callable[[], Any]
    precision: str = FLOAT32


@dataclass(frozen=True)
class ContenderOutput:
    output: np.ndarray
    precision: str


class Track:
    """Holds the contenders' processes, and two that measure the FMA peak in the same rounds."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._lanes: dict[str, _Lane] = {}
        self._operations: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for lane in self._lanes.values():
            lane.close()

    def enter(self, name: str, build: Callable[..., Entry], *arguments: Any) -> ContenderOutput:
        """Builds a contender in the process of that name, and returns its first output."""
        if name not in self._lanes:
            self._lanes[name] = _Lane()
        return self._lanes[name].ask((build, arguments))

    def race(self, names: Sequence[str], seconds: float) -> dict[str, Any]:
        """Returns the milliseconds and the peak of each round, from a race that had its cores."""
        for probe, threads in ((ONE_CORE, 1), (ALL_CORES, self._threads)):
            if probe not in self._operations:
                self._operations[probe] = float(self.enter(probe, _peak_probe, threads).output)
        for discarded in range(_ATTEMPTS):
            turns = self._rounds([*names, ONE_CORE, ALL_CORES], seconds)
            ms = {name: [float(turn.stages_ms[0]) for turn in turns[name]] for name in turns}
            peaks = {
                probe: [operations / each / 1e6 for each in ms.pop(probe)]
                for probe, operations in self._operations.items()
            }
            cores = cores_seen(peaks[ALL_CORES], peaks[ONE_CORE])
            # Work that takes the same share of every core would not show in `cores`.
            disturbed = {name: sum(turn.disturbed for turn in turns[name]) for name in turns}
            quiet = max(disturbed.values()) <= MOST_DISTURBED * len(turns[ALL_CORES])
            if quiet and cores >= LEAST_CORE_SHARE * self._threads:
                return {"ms": ms, "peak_gflops": peaks, "discarded_races": discarded}
            print(f"Discarded: {cores:.2f} cores, disturbed turns {disturbed}", file=sys.stderr)
        raise CoreMissingError(f"a core was missing in {_ATTEMPTS} races; stop other work")

    def _rounds(self, names: Sequence[str], seconds: float) -> dict[str, list[TimedSample]]:
        rng = np.random.default_rng(0)
        turns: dict[str, list[TimedSample]] = {name: [] for name in names}
        end = time.perf_counter() + seconds
        while len(turns[names[0]]) < _LEAST_ROUNDS or time.perf_counter() < end:
            for number in rng.permutation(len(names)):
                turns[names[number]].append(self._lanes[names[number]].ask(_TURN_S))
        return turns


def cores_seen(all_cores_gflops: Sequence[float], one_core_gflops: Sequence[float]) -> float:
    """Returns the median peak of all the threads, in units of one core's peak at its best."""
    return median(all_cores_gflops) / float(np.percentile(one_core_gflops, 90))


def check_answers(outputs: Mapping[str, ContenderOutput], expected: np.ndarray) -> dict[str, Any]:
    """Returns each contender's precision, and its largest error over the largest expected value.

    A wrong output raises, since its time would mean nothing.
    """
    errors = {}
    for name, given in outputs.items():
        difference = np.abs(given.output.astype(np.float64).reshape(expected.shape) - expected)
        errors[name] = float(difference.max() / np.abs(expected).max())
        allowed = _FLOAT32_ERROR if given.precision == FLOAT32 else _LOW_PRECISION_ERROR
        if not errors[name] <= allowed:
            raise ValueError(f"{name} is wrong: its relative error is {errors[name]:.2g}")
    precisions = {name: given.precision for name, given in outputs.items()}
    return {"precision": precisions, "error": errors}


def hide_pytorch() -> None:
    """Keeps TVM from importing PyTorch, which costs seconds at every start."""
    sys.modules["torch"] = None  # type: ignore[assignment]


class _Lane:
    """Holds one contender's process, which runs only while it is asked something."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs,))
        self._child.start()
        theirs.close()
        self._process = psutil.Process(self._child.pid)

    def ask(self, request: Any) -> Any:
        self._process.resume()
        self._pipe.send(request)
        reply = self._pipe.recv()
        self._process.suspend()
        return reply

    def close(self) -> None:
        self._child.kill()
        self._child.join()
        self._pipe.close()


def _serve(pipe: Connection) -> None:
    """Answers a builder with its contender's output, and a number of seconds with a turn."""
    while True:
        request = pipe.recv()
        if isinstance(request, tuple):
            build, arguments = request
            entry = build(*arguments)
            pipe.send(ContenderOutput(_first_output(entry.call()), entry.precision))
        else:
            pipe.send(_turn(entry, request))


def _turn(entry: Entry, seconds: float) -> TimedSample:
    """Returns a warm sample. Threads that woke on one core get some time to move apart."""
    allowed = os.sched_getaffinity(0)
    # Thread pools leave the first CPU to their caller, which may have woken on any.
    os.sched_setaffinity(0, {min(allowed)})
    os.sched_setaffinity(0, allowed)
    take = partial(timer_of(entry.call), seconds)
    with CoreWatch() as watch:
        for taken in range(_MOST_SAMPLES):
            sample = watch.sample(take)
            warm = taken > 0 or sample.stages_ms[0] > _NEEDS_NO_WARM_UP_MS
            if warm and not sample.disturbed:
                break
    return sample


def _first_output(result: Any) -> np.ndarray:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, Sequence):
        result = result[0]
    return np.array(result.numpy() if hasattr(result, "numpy") else result)


def _peak_probe(threads: int) -> Entry:
    """Returns a contender that multiplies in registers, and outputs its count of operations."""
    hide_pytorch()
    from autosched.backends.cpu.roofline import limit_timers
    from autosched.backends.cpu.threads import use_threads
    from autosched.devices.host import local_machine

    use_threads(threads)
    timer, operations = limit_timers(local_machine(threads))["gflops"]

    def call() -> float:
        timer(0)
        return operations

    return Entry(call)
