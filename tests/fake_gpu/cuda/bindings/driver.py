"""Stands in for the CUDA driver. Kernels run in the emulator, and their times are made up.

$FAKE_GPU_FAULTS gives a fault for the digest of a kernel's text. $FAKE_GPU_NAME renames the card,
and $FAKE_GPU_COUNT says how many there are. Once the file `gpu-lost` exists, there are none.
$FAKE_GPU_DRIVER and $FAKE_GPU_BINDINGS give their CUDA versions, and $FAKE_GPU_ARCH the card's.
With $FAKE_GPU_TORCH, a CPU build of PyTorch stands in for the vendor libraries.
"""

import ctypes
import hashlib
import json
import math
import os
import time
from enum import IntEnum
from functools import cache, wraps
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.emulator import Emulated

Status = IntEnum(
    "Status",
    [
        "SUCCESS",
        "ERROR_NO_DEVICE",
        "ERROR_ILLEGAL_ADDRESS",
        "ERROR_LAUNCH_OUT_OF_RESOURCES",
        "ERROR_COMPILATION",
    ],
    start=0,
)
OK = Status.SUCCESS
CUDA_VERSION = int(os.environ.get("FAKE_GPU_BINDINGS", 12090))
GRAPH_OVERHEAD_MS = 0.004
COLD_WEIGHTS_MS = 0.002
_OPTIMIZED_THREADS = 2048  # A larger launch repays the time that gcc takes to optimize.
_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": int(os.environ.get("FAKE_GPU_ARCH", 80)) // 10,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 108,
    "CLOCK_RATE": 1_410_000,
    "MEMORY_CLOCK_RATE": 1_215_000,
    "GLOBAL_MEMORY_BUS_WIDTH": 5120,
    "L2_CACHE_SIZE": 40 * 2**20,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 164 * 2**10,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
    "MAX_SHARED_MEMORY_PER_BLOCK": 49152,
    "WARP_SIZE": 32,
}
CUdevice_attribute = SimpleNamespace(
    **{f"CU_DEVICE_ATTRIBUTE_{name}": name for name in _ATTRIBUTES}
)
CUfunction_attribute = SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8)
CUstream = type("CUstream", (), {})  # TVM looks it up.
CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=2)

_gpu = SimpleNamespace(sticky=OK, clock_ms=0.0, capture=None, memory={}, l2=set(), shared_limits={})
_emulated = cache(lambda text, optimize: Emulated(text.decode(), optimize))


def planted(text):
    faults = json.loads(os.environ.get("FAKE_GPU_FAULTS", "{}"))
    return faults.get(hashlib.sha256(text).hexdigest()[:24])


def kernel_ms(block):
    return 0.005 * (1 + abs(math.log2(math.prod(block) / 64)) / 4)


def pass_time(ms):
    _gpu.clock_ms += ms


def _call(function):
    """Wraps a driver call so that, after a fault, it fails until the process ends."""

    @wraps(function)
    def checked(*arguments):
        result = None if _gpu.sticky else function(*arguments)
        return (result, None) if isinstance(result, Status) else (_gpu.sticky, result)

    return checked


def _giving(value):
    return _call(lambda *_: value)


cuCtxSetCurrent = cuStreamCreate = _giving(0)
cuStreamSynchronize = cuEventSynchronize = cuModuleUnload = _giving(0)
cuGraphDestroy = cuGraphExecDestroy = _giving(0)
cuDeviceGet = _call(lambda ordinal: ordinal)
cuDeviceGetPCIBusId = _call(lambda _, ordinal: f"0000:{ordinal:02x}:00.0\0 ".encode())
cuDriverGetVersion = _call(lambda: int(os.environ.get("FAKE_GPU_DRIVER", 13000)))
cuDeviceTotalMem = _giving(2**30)
cuInit = _call(lambda _: Status.ERROR_NO_DEVICE if Path("gpu-lost").exists() else None)
cuDeviceGetCount = _call(lambda: int(os.environ.get("FAKE_GPU_COUNT", 1)))
cuDeviceGetAttribute = _call(lambda name, _: _ATTRIBUTES[name])
cuDeviceGetName = _call(
    lambda *_: os.environ.get("FAKE_GPU_NAME", "NVIDIA A100-SXM4-40GB").encode() + b"\0  "
)
cuEventCreate = _call(lambda _: SimpleNamespace())
cuEventRecord = _call(lambda event, _: setattr(event, "ms", round(_gpu.clock_ms * 2000) / 2000))
cuEventElapsedTime = _call(lambda start, end: end.ms - start.ms)
cuMemFree = _call(lambda pointer: _gpu.memory.pop(pointer))
cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = _call(
    lambda to, source, size, _: ctypes.memmove(to, source, size)
)
cuModuleLoadData = _call(ctypes.string_at)
cuModuleGetFunction = _call(
    lambda module, name: module if name in module else Status.ERROR_COMPILATION
)
cuFuncSetAttribute = _call(lambda text, _, size: _gpu.shared_limits.update({text: size}))
cuStreamBeginCapture = _call(lambda *_: setattr(_gpu, "capture", []))
cuGraphInstantiate = _call(lambda graph, _: graph)


@_call
def cuDevicePrimaryCtxRetain(_):
    if "FAKE_GPU_TORCH" in os.environ:
        from tests.fake_gpu.torch_on_cpu import pose_as_gpu

        pose_as_gpu()
    return 0


@_call
def cuMemsetD32Async(pointer, bits, count, _):
    _gpu.memory[pointer][:count].fill(bits)
    if 4 * count >= _ATTRIBUTES["L2_CACHE_SIZE"]:
        _gpu.l2.clear()


@_call
def cuMemsetD8Async(pointer, bits, count, _):
    _gpu.memory[pointer].view(np.uint8)[:count].fill(bits)


@_call
def cuMemAlloc(size):
    array = np.zeros(-(-size // 4), np.uint32)
    _gpu.memory[array.ctypes.data] = array
    return array.ctypes.data


@_call
def cuStreamEndCapture(_):
    graph, _gpu.capture = _gpu.capture, None
    return graph


@_call
def cuGraphLaunch(graph, _):
    _gpu.clock_ms += GRAPH_OVERHEAD_MS
    for ms, weights in graph:
        _gpu.clock_ms += ms + COLD_WEIGHTS_MS * (weights not in _gpu.l2)
        _gpu.l2.add(weights)


@_call
def cuLaunchKernel(text, *details):
    grid, block, (pointers, _), fault = details[:3], details[3:6], details[8], planted(text)
    shared_bytes = details[6]
    if _gpu.capture is not None:
        _gpu.capture.append((kernel_ms(block), pointers[min(1, len(pointers) - 1)]))
    elif fault == "refused" or shared_bytes > _gpu.shared_limits.get(text, 48 * 2**10):
        return Status.ERROR_LAUNCH_OUT_OF_RESOURCES
    elif fault == "timeout":
        time.sleep(600)
    elif fault == "overwrites":
        _gpu.memory[pointers[0]].fill(0)
    elif fault in ("sticky", "lost"):
        _gpu.sticky = Status.ERROR_ILLEGAL_ADDRESS
        if fault == "lost":
            Path("gpu-lost").touch()
    else:
        emulated = _emulated(text, math.prod(grid + block) > _OPTIMIZED_THREADS)
        emulated.launch(grid, block, pointers, dynamic_bytes=shared_bytes)
    return None
