"""What `--target` means on this machine, and the runner that measures there."""

import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from autosched.backends.cuda import nvrtc
from autosched.backends.cuda.contention import other_work, warn_of_other_work
from autosched.backends.cuda.cubins import CubinBuilder
from autosched.backends.cuda.driver import Driver, DriverError
from autosched.backends.cuda.pool import GpuPool
from autosched.backends.cuda.runner import CudaRunner
from autosched.devices.gpu import Gpu
from autosched.devices.host import local_machine, usable_cores, usable_memory_bytes
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError, InputError
from autosched.measure.local import MEMORY_FACTOR, LocalRunner
from autosched.measure.pool import LoneDevice, Pool

# A GPU holds our buffers and the library's, with room for the library's workspace.
_GPU_MEMORY_FACTOR = 3

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    machine: Machine
    ordinal: int | None  # Of the GPU.
    most_tensor_bytes: int  # Of a workload that can be tuned.
    equal_gpus: tuple[int, ...] = ()  # All that may be used, unless the user named one.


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
    return Target(Machine(gpu), ordinal, room, equal)


def free_gpus(ordinals: Sequence[int]) -> list[int]:
    """Leaves out, with a warning, each GPU that other work is using."""
    free = []
    for ordinal in ordinals:
        if work := other_work(Driver(ordinal)):
            _log.warning("cuda:%d is left out, since other work is using it: %s", ordinal, work)
        else:
            free.append(ordinal)
    return free


def gpus_to_measure_on(target: Target) -> list[int]:
    """Returns the free ones of the equal GPUs, or the one that the user named."""
    assert target.ordinal is not None
    if not target.equal_gpus:
        warn_of_other_work(Driver(target.ordinal))
        return [target.ordinal]
    if free := free_gpus(target.equal_gpus):
        return free
    raise AutoschedError(
        f"other work is using every {target.machine.device.name}, and would spoil the times; wait "
        f"for it to end, or name a GPU to use regardless, as in --target cuda:{target.ordinal}"
    )


@contextmanager
def open_runner(target: Target, cold_bytes: int = 0) -> Iterator[LocalRunner]:
    if target.ordinal is None:
        with LocalRunner(target.machine, cold_bytes=cold_bytes) as runner:
            yield runner
    else:
        with _open_gpus(target.machine, [target.ordinal], cold_bytes) as (runner,):
            yield runner


@contextmanager
def open_devices(target: Target, cold_bytes: int, deadline: float) -> Iterator[Pool]:
    """Opens the CPU, or every GPU that a tune may measure on."""
    if target.ordinal is None:
        with open_runner(target, cold_bytes) as runner:
            runner.budget_ends = deadline
            yield LoneDevice(runner)
        return
    ordinals = gpus_to_measure_on(target)
    with _open_gpus(target.machine, ordinals, cold_bytes) as runners:
        named = {f"cuda:{n}": runner for n, runner in zip(ordinals, runners, strict=True)}
        if len(runners) == 1:
            runners[0].budget_ends = deadline
        yield GpuPool(named) if len(runners) > 1 else LoneDevice(runners[0])


def expect_to_build_and_run(driver: Driver) -> None:
    nvrtc.expect_buildable(driver.describe().arch)
    driver.expect_to_run(nvrtc.release()[0])


@contextmanager
def _open_gpus(
    machine: Machine, ordinals: Sequence[int], cold_bytes: int
) -> Iterator[list[CudaRunner]]:
    expect_to_build_and_run(Driver(ordinals[0]))
    with ExitStack() as opened:
        folder = Path(opened.enter_context(tempfile.TemporaryDirectory(prefix="autosched-")))
        # A core is left to each worker, which feeds its GPU.
        cubins = CubinBuilder(folder, machine.device.arch, max(1, usable_cores() - len(ordinals)))
        opened.callback(cubins.close)
        yield [
            opened.enter_context(
                CudaRunner(machine, n, cubins, nvrtc.toolchain(), cold_bytes=cold_bytes)
            )
            for n in ordinals
        ]
