"""Makes weights as cold as they are inside a model, where other layers evict them."""

from typing import Any

import tvm_ffi

from autosched.backends.cpu.executable import aligned_empty
from autosched.devices.cpu import line_elements
from autosched.workloads.sizes import round_up
from autosched.workloads.tensor import FLOAT32, Tensor


class CpuColdWeights:
    """Each timed run reads its weights from the next stretch of one large buffer.

    A kernel's time does not depend on their values. It is checked on the real ones.
    """

    def __init__(self, size_bytes: int) -> None:
        self._buffer = aligned_empty(Tensor.flat(size_bytes // FLOAT32.itemsize, FLOAT32))
        self._buffer.fill(0.01)
        self._next = 0

    def take(self, elements: int) -> Any | None:
        """Returns the next stretch, or None for weights so large that they evict themselves."""
        if 2 * elements > self._buffer.size:
            return None
        start = self._next if self._next + elements <= self._buffer.size else 0
        self._next = start + round_up(elements, line_elements(FLOAT32))
        return tvm_ffi.from_dlpack(self._buffer[start : start + elements])
