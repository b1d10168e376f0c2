"""The few calls of the CUDA driver that timing needs."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from autosched.devices.catalogue import CARDS
from autosched.devices.gpu import Gpu
from autosched.errors import AutoschedError
from autosched.spaces.cuda.kernel import NAME, CudaKernel

_NAN_BITS = 0x7FC00000
_CORES_PER_SM = {"sm_60": 64, "sm_70": 64, "sm_72": 64, "sm_75": 64, "sm_80": 64}


class DriverError(AutoschedError):
    pass


def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DriverError(
            "the CUDA bindings are missing; run pip install 'autosched[gpu]'"
        ) from None
    return driver


class Driver:
    """One GPU. Nothing is allocated on it until `open`."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._api = ordinal, _bindings()
        try:
            self._call("cuInit", 0)
            count = self._call("cuDeviceGetCount")
        except DriverError as error:
            raise DriverError(f"the NVIDIA driver finds no usable GPU ({error})") from None
        except (RuntimeError, OSError):
            raise DriverError("there is no NVIDIA driver on this machine (libcuda.so.1)") from None
        if ordinal >= count:
            raise DriverError(f"there is no GPU cuda:{ordinal}; the driver finds {count}")
        self._device = self._call("cuDeviceGet", ordinal)

    def describe(self) -> Gpu:
        """The catalogue's entry if this is that card, and otherwise what the driver says."""

        def ask(name: str) -> int:
            attribute = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._call("cuDeviceGetAttribute", attribute, self._device))

        name = self._call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode().strip()
        arch, sms = (
            f"sm_{ask('COMPUTE_CAPABILITY_MAJOR')}{ask('COMPUTE_CAPABILITY_MINOR')}",
            ask("MULTIPROCESSOR_COUNT"),
        )
        for card in CARDS:
            if (card.name, card.arch, card.sms) == (name, arch, sms):
                return card
        return Gpu(
            name=name,
            arch=arch,
            sms=sms,
            cores_per_sm=_CORES_PER_SM.get(arch, 128),
            clock_mhz=max(1, ask("CLOCK_RATE") // 1000),
            # Two transfers a cycle, from kHz and bits.
            memory_gb_per_s=max(
                1, ask("MEMORY_CLOCK_RATE") * ask("GLOBAL_MEMORY_BUS_WIDTH") // 4_000_000
            ),
            l2_bytes=ask("L2_CACHE_SIZE"),
            shared_bytes_per_sm=ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            threads_per_sm=ask("MAX_THREADS_PER_MULTIPROCESSOR"),
            blocks_per_sm=ask("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            registers_per_sm=ask("MAX_REGISTERS_PER_MULTIPROCESSOR"),
            shared_bytes_per_block=ask("MAX_SHARED_MEMORY_PER_BLOCK"),
            lanes=ask("WARP_SIZE"),
        )

    @property
    def memory_bytes(self) -> int:
        return int(self._call("cuDeviceTotalMem", self._device))

    def open(self) -> None:
        """In the primary context, which PyTorch shares when it times the library."""
        self._call("cuCtxSetCurrent", self._call("cuDevicePrimaryCtxRetain", self._device))
        self._stream = self._call("cuStreamCreate", 1)  # One that does not wait for the default.
        self._events = [self._call("cuEventCreate", 0) for _ in range(2)]

    def allocate(self, elements: int) -> int:
        return int(self._call("cuMemAlloc", 4 * elements))

    def upload(self, pointer: int, array: np.ndarray) -> None:
        self._call("cuMemcpyHtoDAsync", pointer, array.ctypes.data, array.nbytes, self._stream)
        self.wait()

    def download(self, pointer: int, array: np.ndarray) -> None:
        self._call("cuMemcpyDtoHAsync", array.ctypes.data, pointer, array.nbytes, self._stream)
        self.wait()

    def fill_with_nan(self, pointer: int, elements: int) -> None:
        self._call("cuMemsetD32Async", pointer, _NAN_BITS, elements, self._stream)

    def load(self, cubin: bytes) -> tuple[Any, Any]:
        """The module, and its kernel."""
        image = np.frombuffer(cubin, np.uint8)
        module = self._call("cuModuleLoadData", image.ctypes.data)
        return module, self._call("cuModuleGetFunction", module, NAME.encode())

    def launch(self, function: Any, kernel: CudaKernel, pointers: Sequence[int]) -> None:
        arguments = tuple(pointers), (ctypes.c_void_p,) * len(pointers)
        self._call(
            "cuLaunchKernel", function, *kernel.grid, *kernel.block, 0, self._stream, arguments, 0
        )

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def record(self, launches: Callable[[], None]) -> Any:
        """As a graph, which the GPU runs without waiting for Python between kernels."""
        mode = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call("cuStreamBeginCapture", self._stream, mode)
        try:
            launches()
        finally:
            graph = self._call("cuStreamEndCapture", self._stream)
        runnable = self._call("cuGraphInstantiate", graph, 0)
        self._call("cuGraphDestroy", graph)
        return runnable

    def time_graph(self, graph: Any, runs: int) -> float:
        """Milliseconds for all the runs, by the device's own clock."""
        start, end = self._events
        # The first run is not timed. It keeps the GPU busy while the others are queued.
        self._call("cuGraphLaunch", graph, self._stream)
        self._call("cuEventRecord", start, self._stream)
        for _ in range(runs):
            self._call("cuGraphLaunch", graph, self._stream)
        self._call("cuEventRecord", end, self._stream)
        self._call("cuEventSynchronize", end)
        return float(self._call("cuEventElapsedTime", start, end))

    def release(self, function: str, handle: Any) -> None:
        """After a fault nothing can be released, and the process is about to end."""
        with suppress(DriverError):
            self._call(function, handle)

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, function)(*arguments)
        if status:
            raise DriverError(f"{function} failed with {status.name}")
        return results[0] if results else None
