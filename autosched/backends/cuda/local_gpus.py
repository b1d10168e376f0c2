"""Finds this machine's GPUs, and the ones among them that are free to measure on."""

import logging
from collections.abc import Sequence
from itertools import count

from autosched.backends.cuda import nvrtc
from autosched.backends.cuda.contention import other_work, warn_of_other_work
from autosched.backends.cuda.driver import Driver, DriverError
from autosched.devices.gpu import Gpu
from autosched.devices.host import usable_memory_bytes
from autosched.devices.machine import Machine
from autosched.devices.target import Target
from autosched.errors import AutoschedError
from autosched.measure.local import MEMORY_FACTOR

# A GPU holds our buffers and the library's, with room for the library's workspace.
_GPU_MEMORY_FACTOR = 3

_log = logging.getLogger(__name__)


def detect_gpu(ordinal: int) -> Gpu | None:
    try:
        return Driver(ordinal).describe()
    except DriverError:
        return None


def gpu_count() -> int:
    return next(ordinal for ordinal in count() if detect_gpu(ordinal) is None)


def local_gpu(ordinal: int | None) -> Target:
    try:
        driver = Driver(ordinal or 0)
    except DriverError as error:
        name = "cuda" if ordinal is None else f"cuda:{ordinal}"
        raise AutoschedError(
            f"--target {name} needs a GPU, and {error}. Without one here, `autosched batch` writes "
            "candidates to time on another machine, and `compile --device a100` builds for one"
        ) from None
    room = min(usable_memory_bytes() // MEMORY_FACTOR, driver.memory_bytes // _GPU_MEMORY_FACTOR)
    return Target(
        Machine(driver.describe()), is_local=True, ordinal=ordinal, most_tensor_bytes=room
    )


def free_gpus(ordinals: Sequence[int]) -> list[int]:
    """Returns the GPUs that no other work is using, and warns of each that is left out."""
    free = []
    for ordinal in ordinals:
        if work := other_work(Driver(ordinal)):
            _log.warning("cuda:%d is left out, since other work is using it: %s", ordinal, work)
        else:
            free.append(ordinal)
    return free


def gpus_to_measure_on(target: Target) -> list[int]:
    """Returns the GPU that the user named, or else the free ones that equal the target's."""
    if target.ordinal is not None:
        warn_of_other_work(Driver(target.ordinal))
        return [target.ordinal]
    gpu = target.machine.device
    equal = [ordinal for ordinal in range(gpu_count()) if detect_gpu(ordinal) == gpu]
    if free := free_gpus(equal):
        return free
    raise AutoschedError(
        f"other work is using every {gpu.name}, and would spoil the times; wait "
        "for it to end, or name a GPU to use regardless, as in --target cuda:0"
    )


def expect_to_build_and_run(driver: Driver) -> None:
    nvrtc.expect_buildable(driver.describe().arch)
    driver.expect_to_run(nvrtc.release()[0])
