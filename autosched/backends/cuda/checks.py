"""Tries what tuning on a GPU depends on."""

from functools import cache, partial

from autosched.backends.checks import Checks, library_time, our_time, trial_finals
from autosched.backends.cuda import nvrtc
from autosched.backends.cuda.contention import other_work
from autosched.backends.cuda.driver import Driver, DriverError
from autosched.backends.cuda.extras import needs_cuda_12
from autosched.backends.cuda.local_gpus import expect_to_build_and_run
from autosched.backends.cuda.pool import open_runners
from autosched.backends.cuda.template_list import TEMPLATES
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError
from autosched.measure.records import Verdict


def gpu_checks(ordinal: int, *, required: bool) -> Checks:
    try:
        driver = Driver(ordinal)
    except DriverError as error:
        return {"GPU": partial(_no_gpu, error, required), "NVRTC": partial(_nvrtc, required)}

    @cache
    def finals() -> Verdict:
        with open_runners(Machine(driver.describe()), [ordinal], cold_bytes=0) as runners:
            (runner,) = runners.values()
            return trial_finals(runner, TEMPLATES)

    return {
        "NVRTC": partial(_nvrtc, required=True, driver=driver),
        "other GPU work": partial(_other_work, driver),
        "GPU": lambda: f"{Machine(driver.describe())}: {our_time(finals())} (measured)",
        "cuDNN": lambda: library_time(finals()),
        "TVM's CUDA runtime": partial(_cuda_runtime, driver),
    }


def _no_gpu(error: DriverError, required: bool) -> str:
    if required:
        raise error
    return f"none, which only `tune --target cuda` needs: {error}"


def _nvrtc(required: bool, driver: Driver | None = None) -> str:
    try:
        toolchain = nvrtc.toolchain()
    except AutoschedError as error:
        if required:
            raise
        return f"none, which only a build for a GPU needs: {error}"
    if driver is None:
        return toolchain
    expect_to_build_and_run(driver)
    return f"{toolchain} builds for this GPU, whose driver serves {driver.cuda_release}"


def _other_work(driver: Driver) -> str:
    if work := other_work(driver):
        raise AutoschedError(f"{work}; wait for that to end, or use another GPU")
    return "none was seen"


def _cuda_runtime(driver: Driver) -> str:
    from autosched.backends.cuda.tvm_runtime import cuda_device

    use = "which only `profile` and a compiled model need"
    if needs_cuda_12(driver.describe().capability, driver.version):
        return f"none, {use}: it takes a card from sm_75 on, and a driver from 580 on"
    cuda_device(driver.ordinal)
    return f"it loads, {use}"
