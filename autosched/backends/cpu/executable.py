"""Binds a built program to its buffers, and runs it."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np
import tvm_ffi

from autosched.devices.cpu import CACHE_LINE_BYTES
from autosched.measure.builder import Binary
from autosched.workloads.tensor import BUFFER_DTYPES, Tensor


def aligned_empty(tensor: Tensor) -> np.ndarray:
    """Returns a flat array that starts on a cache line, so that no vector straddles two."""
    raw = np.empty(tensor.nbytes + CACHE_LINE_BYTES, dtype=np.uint8)
    start = -raw.ctypes.data % CACHE_LINE_BYTES
    return raw[start : start + tensor.nbytes].view(tensor.dtype.name)


def aligned_copy(flat: np.ndarray) -> np.ndarray:
    copy = aligned_empty(Tensor.flat(flat.size, BUFFER_DTYPES[flat.dtype.name]))
    copy[:] = flat
    return copy


class CpuExecutable:
    def __init__(self, binary: Binary, cold_weights: Callable[[Tensor], Any] | None = None) -> None:
        """Takes `cold_weights`, which gives one timed run a stand-in for its weights, or None."""
        self.program = binary.program
        self.cold_weights = cold_weights
        self._calls: list[tuple[Any, tuple[str, ...]]] = []
        self._parameters: list[tuple[str, Tensor]] = []
        for stage, built in zip(binary.program.stages, binary.stages, strict=True):
            names = stage.reads + stage.writes
            self._calls.append((built.function, names))
            self._parameters += zip(names, built.parameters, strict=True)
        self._tensors: dict[str, Any] = {}

    def bind(self, buffers: Mapping[str, np.ndarray]) -> None:
        """Shares the memory of flat, contiguous arrays."""
        for name, tensor in self._parameters:
            if (array := buffers.get(name)) is not None:
                fits = array.shape == tensor.shape and array.dtype == tensor.dtype.name
                if not (fits and array.flags.c_contiguous):
                    raise ValueError(
                        f"{name} must be {tensor.size} contiguous {tensor.dtype.name} values"
                    )
                self._tensors[name] = tvm_ffi.from_dlpack(array)

    def run(self) -> None:
        for function, names in self._calls:
            function(*[self._tensors[name] for name in names])

    def time_stages(self, seconds: float) -> np.ndarray:
        """Returns each stage's mean milliseconds, over whole runs that last at least `seconds`."""
        totals = [0.0] * len(self._calls)
        parameters = dict(self._parameters)
        runs = 0
        start = perf_counter()
        while not runs or perf_counter() - start < seconds:
            tensors = self._tensors
            if self.cold_weights:
                cold = self.cold_weights(parameters["weights"])
                if cold is not None:
                    tensors = tensors | {"weights": cold}
            for stage, (function, names) in enumerate(self._calls):
                arguments = [tensors[name] for name in names]
                before = perf_counter()
                function(*arguments)
                totals[stage] += perf_counter() - before
            runs += 1
        return np.array(totals) * 1e3 / runs
