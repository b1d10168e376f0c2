"""A built program, bound to its buffers."""

import math
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np
import tvm_ffi

from autosched.devices.cpu import Cpu
from autosched.measure.build import build_stage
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


class Executable:
    def __init__(self, program: Program, device: Cpu) -> None:
        self.program = program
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
        calls = [(f, [self._tensors[name] for name in names]) for f, names in self._calls]
        totals, runs = [0.0] * len(calls), 0
        start = now = perf_counter()
        while not runs or now - start < seconds:
            for stage, (function, arguments) in enumerate(calls):
                before = now
                function(*arguments)
                now = perf_counter()
                totals[stage] += now - before
            runs += 1
        return np.array(totals) * 1e3 / runs


def output_buffer(shape: tuple[int, ...]) -> np.ndarray:
    return aligned_empty(math.prod(shape))
