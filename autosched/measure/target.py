"""What `--target` means on this machine, and the runner that measures there."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from autosched.devices.gpu import Gpu
from autosched.devices.host import local_machine, usable_cores, usable_memory_bytes
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError, InputError
from autosched.measure.cuda import nvrtc
from autosched.measure.cuda.cubins import CubinBuilder
from autosched.measure.cuda.driver import Driver, DriverError
from autosched.measure.cuda.pool import GpuPool
from autosched.measure.cuda.runner import CudaRunner
from autosched.measure.local import MEMORY_FACTOR, LocalRunner

# A GPU holds our buffers and the library's, with room for the library's workspace.
_GPU_MEMORY_FACTOR = 3


@dataclass(frozen=True)
class Target:
    machine: Machine
    ordinal: int | None  # Of the GPU.
    most_tensor_bytes: int  # Of a workload that can be tuned.
    equal_gpus: tuple[int, ...] = ()  # All that may be used, if there are several.


def gpu_ordinal(target: str) -> int | None:
    """None for the CPU."""
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", target.strip().lower())):
        raise InputError(
            f"unknown target {target!r}; choose cpu, cuda, or a GPU's number as in cuda:1"
        )
    return None if match[0] == "cpu" else int(match[1] or 0)


def refuse_threads(threads: int | None) -> None:
    if threads is not None:
        raise InputError("--threads is for a CPU; leave it out for a GPU")


def detect_gpu(ordinal: int) -> Gpu | None:
    try:
        return Driver(ordinal).describe()
    except DriverError:
        return None


def gpu_count() -> int:
    return next(ordinal for ordinal in count() if detect_gpu(ordinal) is None)


def local_target(target: str, threads: int | None) -> Target:
    room = usable_memory_bytes() // MEMORY_FACTOR
    if (ordinal := gpu_ordinal(target)) is None:
        return Target(local_machine(threads), None, room)
    refuse_threads(threads)
    try:
        driver = Driver(ordinal)
    except DriverError as error:
        raise AutoschedError(
            f"--target {target} needs a GPU, and {error}. Without one here, "
            "`autosched batch` writes "
            "candidates to time on another machine, and `compile --device a100` builds for one"
        ) from None
    gpu, room = driver.describe(), min(room, driver.memory_bytes // _GPU_MEMORY_FACTOR)
    equal = () if ":" in target else tuple(n for n in range(gpu_count()) if detect_gpu(n) == gpu)
    return Target(Machine(gpu), ordinal, room, equal if len(equal) > 1 else ())


@contextmanager
def open_runner(target: Target, cold_bytes: int = 0) -> Iterator[LocalRunner]:
    if target.ordinal is None:
        with LocalRunner(target.machine, cold_bytes=cold_bytes) as runner:
            yield runner
    else:
        with _open_gpus(target.machine, [target.ordinal]) as (runner,):
            yield runner


@contextmanager
def open_gpu_pool(target: Target) -> Iterator[GpuPool]:
    with _open_gpus(target.machine, target.equal_gpus) as runners:
        yield GpuPool({f"cuda:{n}": r for n, r in zip(target.equal_gpus, runners, strict=True)})


@contextmanager
def _open_gpus(machine: Machine, ordinals: Sequence[int]) -> Iterator[list[CudaRunner]]:
    nvrtc.expect_buildable(machine.device.arch)
    with ExitStack() as opened:
        folder = Path(opened.enter_context(tempfile.TemporaryDirectory(prefix="autosched-")))
        # A core is left to each worker, which feeds its GPU.
        cubins = CubinBuilder(folder, machine.device.arch, max(1, usable_cores() - len(ordinals)))
        opened.callback(cubins.close)
        yield [
            opened.enter_context(CudaRunner(machine, n, cubins, nvrtc.toolchain()))
            for n in ordinals
        ]
