"""Wraps the few calls of the CUDA driver that timing needs."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from autosched.backends.cuda.extras import CUDA_13, EITHER_EXTRA, install_command
from autosched.backends.cuda.source import NAME, CudaKernel
from autosched.devices.catalogue import CARDS
from autosched.devices.gpu import Gpu
from autosched.errors import AutoschedError
from autosched.workloads.tensor import Tensor

_BYTE_BITS = 8
_ALL_BITS = 0xFF
_OLDEST_DRIVER_OF_BINDINGS_13 = 12080  # They time events by a call that came with CUDA 12.8.
_CORES_PER_SM = {"sm_60": 64, "sm_70": 64, "sm_72": 64, "sm_75": 64, "sm_80": 64}
_USUAL_CORES_PER_SM = 128
_NAME_BYTES = 256
_BUS_ID_BYTES = 32
_NON_BLOCKING_STREAM = 1  # Such a stream does not wait for the default one.


class DriverError(AutoschedError):
    pass


def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DriverError(f"the CUDA bindings are missing; {EITHER_EXTRA}") from None
    return driver


def _text(buffer: bytes) -> str:
    return buffer.split(b"\0")[0].decode().strip()


class Driver:
    """Drives one GPU. Nothing is allocated on it until `open`."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._api = _bindings()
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
        """Returns the catalogue's entry if this is that card, and else what the driver says."""

        def ask(name: str) -> int:
            attribute = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._call("cuDeviceGetAttribute", attribute, self._device))

        name = _text(self._call("cuDeviceGetName", _NAME_BYTES, self._device))
        arch = f"sm_{ask('COMPUTE_CAPABILITY_MAJOR')}{ask('COMPUTE_CAPABILITY_MINOR')}"
        sms = ask("MULTIPROCESSOR_COUNT")
        for card in CARDS:
            if (card.name, card.arch, card.sms) == (name, arch, sms):
                return card
        return Gpu(
            name=name,
            arch=arch,
            sms=sms,
            cores_per_sm=_CORES_PER_SM.get(arch, _USUAL_CORES_PER_SM),
            clock_mhz=max(1, ask("CLOCK_RATE") // 1000),
            # The driver gives kHz and bits, and the memory makes two transfers a cycle.
            memory_gb_per_s=max(
                1, ask("MEMORY_CLOCK_RATE") * ask("GLOBAL_MEMORY_BUS_WIDTH") // 4_000_000
            ),
            l2_bytes=ask("L2_CACHE_SIZE"),
            shared_bytes_per_sm=ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            threads_per_sm=ask("MAX_THREADS_PER_MULTIPROCESSOR"),
            blocks_per_sm=ask("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            registers_per_sm=ask("MAX_REGISTERS_PER_MULTIPROCESSOR"),
            shared_bytes_per_block=ask("MAX_SHARED_MEMORY_PER_BLOCK"),
            warp_size=ask("WARP_SIZE"),
        )

    @property
    def memory_bytes(self) -> int:
        return int(self._call("cuDeviceTotalMem", self._device))

    @property
    def version(self) -> int:
        """Returns the newest CUDA that the driver serves, such as 12080 for 12.8."""
        return int(self._call("cuDriverGetVersion"))

    @property
    def cuda_release(self) -> str:
        return f"CUDA {self.version // 1000}.{self.version % 1000 // 10}"

    @property
    def pci_bus_id(self) -> str:
        return _text(self._call("cuDeviceGetPCIBusId", _BUS_ID_BYTES, self._device))

    @property
    def install_command(self) -> str:
        return install_command(self.describe().capability, self.version)

    def expect_to_run(self, nvrtc_major: int, fix: str | None = None) -> None:
        """Refuses a driver that is too old for the bindings, or for what that NVRTC builds."""
        if self._api.CUDA_VERSION >= CUDA_13 and self.version < _OLDEST_DRIVER_OF_BINDINGS_13:
            needing = "cuda-bindings 13"
        elif self.version < 1000 * nvrtc_major:
            needing = f"kernels built by NVRTC {nvrtc_major}"
        else:
            return
        if fix is None:
            fix = f"run {self.install_command}"
        raise AutoschedError(
            f"the NVIDIA driver serves {self.cuda_release}, which is too old for {needing}; "
            f"upgrade the driver, or {fix}"
        )

    def open(self, *, own_stream: bool = True) -> None:
        """Enters the primary context, which PyTorch and TVM share. TVM uses the default stream."""
        self._call("cuCtxSetCurrent", self._call("cuDevicePrimaryCtxRetain", self._device))
        self._stream = self._call("cuStreamCreate", _NON_BLOCKING_STREAM) if own_stream else 0
        self._events = [self._call("cuEventCreate", 0) for _ in range(2)]

    def allocate(self, size_bytes: int) -> int:
        return int(self._call("cuMemAlloc", size_bytes))

    def upload(self, pointer: int, array: np.ndarray) -> None:
        self._call("cuMemcpyHtoDAsync", pointer, array.ctypes.data, array.nbytes, self._stream)
        self.wait()

    def download(self, pointer: int, array: np.ndarray) -> None:
        self._call("cuMemcpyDtoHAsync", array.ctypes.data, pointer, array.nbytes, self._stream)
        self.wait()

    def fill(self, buffer: "Buffer", value: float) -> None:
        dtype = buffer.tensor.dtype
        pattern = int.from_bytes(np.array(value, dtype.name).tobytes(), "little")
        memset = f"cuMemsetD{dtype.itemsize * _BYTE_BITS}Async"
        self._call(memset, buffer.pointer, pattern, buffer.tensor.size, self._stream)

    def spoil(self, buffer: "Buffer") -> None:
        """Sets every bit, which is a NaN in every type of float."""
        self._call("cuMemsetD8Async", buffer.pointer, _ALL_BITS, buffer.tensor.nbytes, self._stream)

    def load(self, cubin: bytes, dynamic_shared_bytes: int = 0) -> tuple[Any, Any]:
        """Loads a cubin, and returns the module and its kernel."""
        image = np.frombuffer(cubin, np.uint8)
        module = self._call("cuModuleLoadData", image.ctypes.data)
        function = self._call("cuModuleGetFunction", module, NAME.encode())
        if dynamic_shared_bytes:  # A kernel gets more than 48 KiB only if it asks.
            limit = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", function, limit, dynamic_shared_bytes)
        return module, function

    def launch(self, function: Any, kernel: CudaKernel, pointers: Sequence[int]) -> None:
        arguments = tuple(pointers), (ctypes.c_void_p,) * len(pointers)
        sizes = *kernel.grid, *kernel.block, kernel.dynamic_shared_bytes
        self._call("cuLaunchKernel", function, *sizes, self._stream, arguments, 0)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def record(self, launches: Callable[[], None]) -> Any:
        """Records launches as a graph, which the GPU runs with no wait for Python between them."""
        mode = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call("cuStreamBeginCapture", self._stream, mode)
        try:
            launches()
        finally:
            graph = self._call("cuStreamEndCapture", self._stream)
        runnable = self._call("cuGraphInstantiate", graph, 0)
        self._call("cuGraphDestroy", graph)
        return runnable

    def time_graph(self, graph: Any, runs: int, lead: Callable[[], None] | None = None) -> float:
        """Returns the milliseconds of all the runs, by the device's own clock.

        Untimed work keeps the GPU busy while they are queued. It is `lead`, or one more run.
        """
        if lead:
            lead()
        else:
            self._call("cuGraphLaunch", graph, self._stream)
        self.start_timing()
        for _ in range(runs):
            self._call("cuGraphLaunch", graph, self._stream)
        return self.stop_timing()

    def start_timing(self) -> None:
        self._call("cuEventRecord", self._events[0], self._stream)

    def stop_timing(self) -> float:
        """Waits for the work since `start_timing`, and returns its milliseconds."""
        start, end = self._events
        self._call("cuEventRecord", end, self._stream)
        self._call("cuEventSynchronize", end)
        return float(self._call("cuEventElapsedTime", start, end))

    def release(self, function: str, handle: Any) -> None:
        """Frees a handle if it can. After a fault it cannot, and the process is about to end."""
        with suppress(DriverError):
            self._call(function, handle)

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, function)(*arguments)
        if status:
            raise DriverError(f"{function} failed with {status.name}")
        return results[0] if results else None


class Buffer:
    """Holds a tensor in device memory, which is freed with this object."""

    def __init__(self, driver: Driver, tensor: Tensor) -> None:
        self.tensor = tensor
        self.pointer = driver.allocate(tensor.nbytes)
        weakref.finalize(self, driver.release, "cuMemFree", self.pointer).atexit = False
