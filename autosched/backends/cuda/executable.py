"""Loads a program onto the GPU, and times it in graphs of its launches."""

import math
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any

import numpy as np

from autosched.backends.cuda.cold import GpuColdWeights
from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.cuda.driver import Buffer, Driver
from autosched.measure.builder import Binary

# Events resolve half a microsecond, and starting a graph takes a few.
_GRAPH_MS = 0.5
_MOST_LAUNCHES = 128
_LEAST_MS = 1e-3  # A shorter time counts as this, since it is divided by.
_STAGE_SAMPLE_S = 1e-4

Launch = Callable[[], None]


class GraphTimer:
    """Times a call as graphs of so many of its runs that even one of 5 us is resolved."""

    def __init__(
        self, record: Callable[[int], Any], time_graph: Callable[[Any, int], float]
    ) -> None:
        self._time_graph = time_graph
        self._graph = record(1)
        self._launches = 1
        self._ms = time_graph(self._graph, 1)
        if self._ms < _GRAPH_MS:
            wanted = math.ceil(2 * _GRAPH_MS / max(self._ms, _LEAST_MS))
            self._launches = min(_MOST_LAUNCHES, wanted)
            self._graph = record(self._launches)
            self._ms = time_graph(self._graph, 1) / self._launches

    def __call__(self, seconds: float) -> np.ndarray:
        runs = math.ceil(1e3 * seconds / (max(self._ms, _LEAST_MS) * self._launches))
        self._ms = self._time_graph(self._graph, runs) / (runs * self._launches)
        return np.array([self._ms])


class GpuExecutable:
    def __init__(
        self,
        binary: Binary,
        driver: Driver,
        buffers: Mapping[str, Buffer],
        cold: GpuColdWeights | None,
    ) -> None:
        self.program = binary.program
        self._driver = driver
        self.workspace = {
            name: Buffer(driver, tensor) for name, tensor in self.program.workspace.items()
        }
        counters = {name: Buffer(driver, tensor) for name, tensor in self.program.counters.items()}
        for counter in counters.values():
            driver.fill(counter, 0)
        self._buffers = {**buffers, **self.workspace, **counters}
        self._stretches = cold.stretches(buffers["weights"].tensor) if cold else range(0)
        self.cold_weights = cold if self._stretches else None
        self._functions = []
        for cubin, kernel in zip(binary.stages, kernels_of(self.program), strict=True):
            module, function = driver.load(cubin, kernel.dynamic_shared_bytes)
            weakref.finalize(self, driver.release, "cuModuleUnload", module).atexit = False
            self._functions.append(function)
        self._launches = self._bound()

    def run(self) -> None:
        for launch in self._launches:
            launch()

    def time_stages(self, seconds: float) -> np.ndarray:
        """Times the whole as it will run, and shares that out by what each stage takes alone."""
        timer = self._cold_timer if self.cold_weights else self._warm_timer
        return timer(seconds) * self._shares

    def _bound(self, **pointers: int) -> list[Launch]:
        """Returns a launch for each stage, with `pointers` in the place of those buffers."""
        pointers = {name: buffer.pointer for name, buffer in self._buffers.items()} | pointers
        stages = zip(self.program.stages, kernels_of(self.program), self._functions, strict=True)
        launches: list[Launch] = []
        for stage, kernel, function in stages:
            arguments = [pointers[name] for name in stage.reads + stage.writes]
            launches.append(partial(self._driver.launch, function, kernel, arguments))
        return launches

    @cached_property
    def _warm_timer(self) -> GraphTimer:
        return _timer(self._driver, [self._launches])

    @cached_property
    def _cold_timer(self) -> GraphTimer:
        assert self.cold_weights
        runs = [self._bound(weights=pointer) for pointer in self._stretches[:_MOST_LAUNCHES]]
        return _timer(self._driver, runs, self.cold_weights.flush)

    @cached_property
    def _shares(self) -> np.ndarray:
        if len(self._launches) == 1:
            return np.ones(1)
        timers = (_timer(self._driver, [[launch]]) for launch in self._launches)
        alone = np.concatenate([timer(_STAGE_SAMPLE_S) for timer in timers])
        return alone / alone.sum()


class _Graph:
    def __init__(self, driver: Driver, runs: list[list[Launch]], count: int) -> None:
        def launch_all() -> None:
            for run in islice(cycle(runs), count):
                for launch in run:
                    launch()

        self.handle = driver.record(launch_all)
        weakref.finalize(self, driver.release, "cuGraphExecDestroy", self.handle).atexit = False


def _timer(
    driver: Driver, runs: list[list[Launch]], flush: Callable[[], None] | None = None
) -> GraphTimer:
    """Returns a timer whose graphs take turns among `runs`, each graph after any `flush`."""

    def time_graph(graph: _Graph, repeats: int) -> float:
        if flush:
            return sum(driver.time_graph(graph.handle, 1, flush) for _ in range(repeats))
        return driver.time_graph(graph.handle, repeats)

    return GraphTimer(partial(_Graph, driver, runs), time_graph)
