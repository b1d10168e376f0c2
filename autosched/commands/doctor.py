"""`autosched doctor`: tries each thing that tuning depends on, and names the fix."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from packaging.requirements import Requirement

from autosched.backends.cuda import nvrtc
from autosched.backends.cuda.contention import other_work
from autosched.backends.cuda.driver import Driver, DriverError
from autosched.backends.cuda.extras import needs_cuda_12
from autosched.backends.registry import spaces_for
from autosched.backends.target import (
    expect_to_build_and_run,
    gpu_ordinal,
    local_target,
    open_runner,
)
from autosched.db.connection import Connection
from autosched.devices.host import local_machine, usable_memory_bytes
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError
from autosched.measure.local import LocalRunner
from autosched.measure.records import Verdict
from autosched.report.mlflow_store import LOCAL_STORE, configured_uri, expect_usable
from autosched.system.storage import temporary_folder_trouble, why_unwritable
from autosched.workloads.conv2d import Conv2d

_KERNEL = Conv2d(1, 32, (28, 28), 32, (3, 3), padding=(1, 1, 1, 1))


@dataclass(frozen=True)
class Diagnosis:
    name: str
    ok: bool
    detail: str


def run_checks(db: Path, target: str = "cpu") -> Iterator[Diagnosis]:
    """Checks any GPU that is there. With a CUDA target, a GPU has to be there."""
    ordinal = gpu_ordinal(target)
    checks: dict[str, Callable[[], str]] = {
        "packages": _packages,
        "device": _device,
        "search": _search,
        "kernel": _kernel,
        **_gpu_checks(ordinal or 0, required=ordinal is not None),
        "linker": _linker,
        "kernel DB": lambda: _database(db),
        "MLflow": _tracker,
        "temporary folder": _temporary_folder,
    }
    for name, check in checks.items():
        try:
            yield Diagnosis(name, True, check())
        except (AutoschedError, OSError, ImportError) as error:
            yield Diagnosis(name, False, str(error))


def _packages() -> str:
    found = []
    for needed in map(Requirement, requires("autosched") or []):
        if needed.marker is None:
            try:
                installed = version(needed.name)
            except PackageNotFoundError:
                installed = None
            if installed is None or not needed.specifier.contains(installed, prereleases=True):
                raise AutoschedError(
                    f"{needed.name} is {installed or 'missing'}; run pip install '{needed}'"
                )
            found.append(f"{needed.name} {installed}")
    return ", ".join(found)


def _device() -> str:
    machine = local_machine(None)
    cpu = machine.device
    return (
        f"{machine}; L1 {cpu.l1_bytes >> 10} KiB, L2 {cpu.l2_bytes >> 10} KiB; "
        f"{usable_memory_bytes() / 2**30:.1f} GiB of memory available"
    )


def _search() -> str:
    try:
        import lightgbm  # noqa: F401
    except OSError as error:
        raise AutoschedError(f"LightGBM does not load: {error}; install libgomp") from error
    return "LightGBM loads"


def _kernel() -> str:
    with LocalRunner(local_machine(None)) as runner:
        verdict = _finals(runner)
    return f"{_our_time(verdict)}, beside {_library_time(verdict)}"


def _finals(runner: LocalRunner) -> Verdict:
    return runner.finals(_KERNEL, [spaces_for(_KERNEL, runner.machine)[0].default], seconds=0.3)


def _our_time(verdict: Verdict) -> str:
    return f"built and checked {_KERNEL.name}: {verdict.tuned_ms:.3f} ms"


def _library_time(verdict: Verdict) -> str:
    if verdict.gaps:
        raise AutoschedError("; ".join(verdict.gaps))
    return f"{verdict.library_ms:.3f} ms in {verdict.library} (measured)"


def _gpu_checks(ordinal: int, *, required: bool) -> dict[str, Callable[[], str]]:
    try:
        driver = Driver(ordinal)
    except DriverError as error:
        return {"GPU": partial(_no_gpu, error, required), "NVRTC": partial(_nvrtc, required)}

    @cache
    def finals() -> Verdict:
        with open_runner(local_target(f"cuda:{ordinal}", None)) as runner:
            return _finals(runner)

    return {
        "NVRTC": partial(_nvrtc, True, driver),
        "other GPU work": partial(_other_work, driver),
        "GPU": lambda: f"{Machine(driver.describe())}: {_our_time(finals())} (measured)",
        "cuDNN": lambda: _library_time(finals()),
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


def _linker() -> str:
    from autosched.compile.build import find_linker

    return f"{find_linker(local_machine(None).device)}, which only `compile` needs"


def _database(path: Path) -> str:
    _expect_writable(path)
    if not path.exists():
        return f"{path} will be created"
    with closing(Connection(path, create=True)) as connection:
        return f"{path} is sound; {connection.query('SELECT count(*) FROM trials')[0][0]} trials"


def _tracker() -> str:
    if configured_uri():
        return "runs go to MLFLOW_TRACKING_URI, which was not contacted"
    expect_usable(LOCAL_STORE)
    _expect_writable(LOCAL_STORE)
    return f"runs go to {LOCAL_STORE.resolve()}"


def _temporary_folder() -> str:
    if trouble := temporary_folder_trouble():
        raise AutoschedError(trouble)
    return f"{tempfile.gettempdir()} can be written"


def _expect_writable(path: Path) -> None:
    if cause := why_unwritable(path):
        raise AutoschedError(f"cannot write {path}: {cause}")
