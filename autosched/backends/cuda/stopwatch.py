"""Times the kernels of a running model by the GPU's own clock."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm_ffi

from autosched.backends.cuda.driver import Driver
from autosched.backends.cuda.nvrtc import compile_cubin
from autosched.backends.cuda.source import CudaKernel
from autosched.backends.models import Stopwatch
from autosched.workloads.tensor import FLOAT32

_REPLAY = "vm.builtin.cuda_graph.run_or_capture"
_LEAD_CYCLES = 400_000  # This outlasts the host's work from one event to the next.
_LEAD = CudaKernel(
    sizes=(1,),
    shared=(),
    statements=f"  for (const auto start = clock64(); clock64() - start < {_LEAD_CYCLES};);\n",
    grid=(1, 1, 1),
    block=(1, 1, 1),
    dtype=FLOAT32,
    portable=False,
)


class EventStopwatch(Stopwatch):
    """Puts an event on each side of a kernel, in TVM's stream.

    The GPU first spins, and touches no memory. So the kernel and both events are queued by the
    time that it gets to them, and no wait for the host is counted.
    """

    def __init__(self, ordinal: int, arch: str) -> None:
        self._driver = Driver(ordinal)
        self._driver.open(own_stream=False)
        _, self._spin = self._driver.load(compile_cubin(_LEAD.source(), arch).image)

    def start(self) -> None:
        self._driver.launch(self._spin, _LEAD, [0])
        self._driver.start_timing()

    def stop(self) -> float:
        return self._driver.stop_timing()

    @contextmanager
    def seeing_each_kernel(self) -> Iterator[None]:
        """Has those machines call a graph's function, where they would replay its launches."""
        replay = tvm_ffi.get_global_func(_REPLAY)
        invoke = tvm_ffi.get_global_func("vm.builtin.invoke_closure")

        def call(machine: Any, function: Any, arguments: Any, *_: Any) -> Any:
            return invoke(machine, function, *arguments)

        tvm_ffi.register_global_func(_REPLAY, call, override=True)
        try:
            yield
        finally:
            tvm_ffi.register_global_func(_REPLAY, replay, override=True)
