"""Makes weights as cold as they are inside a model, where other layers evict them."""

from typing import Any

import numpy as np
import tvm_ffi

from autosched.backends.cpu.executable import aligned_empty
from autosched.devices.cpu import CACHE_LINE_BYTES
from autosched.workloads.sizes import round_up
from autosched.workloads.tensor import FLOAT32, Tensor


class CpuColdWeights:
    """Each timed run reads its weights from the next stretch of one large buffer.

    A kernel's time does not depend on their values. It is checked on the real ones.
    """

    def __init__(self, size_bytes: int) -> None:
        numbers = aligned_empty(Tensor.flat(size_bytes // FLOAT32.itemsize, FLOAT32))
        numbers.fill(0.01)
        self._buffer = numbers.view(np.uint8)
        self._next = 0

    def take(self, weights: Tensor) -> Any | None:
        """Returns the next stretch, or None for weights so large that they evict themselves."""
        if 2 * weights.nbytes > self._buffer.size:
            return None
        start = self._next if self._next + weights.nbytes <= self._buffer.size else 0
        self._next = start + round_up(weights.nbytes, CACHE_LINE_BYTES)
        stretch = self._buffer[start : start + weights.nbytes]
        return tvm_ffi.from_dlpack(stretch.view(weights.dtype.name))
