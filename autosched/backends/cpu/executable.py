"""A built program, bound to its buffers."""

import math
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np
import tvm_ffi

from autosched.backends.cpu.build import build_stage
from autosched.devices.cpu import Cpu
from autosched.spaces.program import Program

_ALIGNMENT = 64


def aligned_empty(elements: int) -> np.ndarray:
    """Starts on a cache line, so that no vector straddles two."""
    raw = np.empty(elements + _ALIGNMENT // 4, dtype=np.float32)
    start = -raw.ctypes.data % _ALIGNMENT // 4
    return raw[start : start + elements]


def aligned_copy(flat: np.ndarray) -> np.ndarray:
    copy = aligned_empty(flat.size)
    copy[:] = flat
    return copy


class CpuExecutable:
    def __init__(
        self, program: Program, device: Cpu, cold_weights: Callable[[int], Any] | None = None
    ) -> None:
        """`cold_weights` gives a stand-in of so many elements for one timed run, or None."""
        self.program, self.cold_weights = program, cold_weights
        self._calls: list[tuple[Any, tuple[str, ...]]] = []
        self._sizes: list[tuple[str, int]] = []
        for stage in program.stages:
            built, names = build_stage(stage.code, device), stage.reads + stage.writes
            self._calls.append((built.function, names))
            self._sizes += zip(names, built.sizes, strict=True)
        self._tensors: dict[str, Any] = {}

    def bind(self, buffers: Mapping[str, np.ndarray]) -> None:
        """Shares the memory of flat, contiguous float32 arrays."""
        for name, size in self._sizes:
            if (array := buffers.get(name)) is not None:
                if (array.shape, array.flags.c_contiguous, array.dtype) != (
                    (size,),
                    True,
                    "float32",
                ):
                    raise ValueError(f"{name} must be {size} contiguous float32 values")
                self._tensors[name] = tvm_ffi.from_dlpack(array)

    def run(self) -> None:
        for function, names in self._calls:
            function(*[self._tensors[name] for name in names])

    def time_stages(self, seconds: float) -> np.ndarray:
        """Mean milliseconds of each stage, over whole runs that last at least `seconds`."""
        totals, runs, start = [0.0] * len(self._calls), 0, perf_counter()
        while not runs or perf_counter() - start < seconds:
            tensors = self._tensors
            if (
                self.cold_weights
                and (cold := self.cold_weights(tensors["weights"].shape[0])) is not None
            ):
                tensors = tensors | {"weights": cold}
            for stage, (function, names) in enumerate(self._calls):
                arguments, before = [tensors[name] for name in names], perf_counter()
                function(*arguments)
                totals[stage] += perf_counter() - before
            runs += 1
        return np.array(totals) * 1e3 / runs


def output_buffer(shape: tuple[int, ...]) -> np.ndarray:
    return aligned_empty(math.prod(shape))
