"""`autosched doctor`: tries each thing that tuning depends on, and names the fix."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from packaging.requirements import Requirement

from autosched.db.connection import Connection
from autosched.devices.host import local_machine, usable_memory_bytes
from autosched.errors import AutoschedError
from autosched.measure.cuda.driver import Driver, DriverError
from autosched.measure.local import LocalRunner
from autosched.measure.target import local_target, open_runner
from autosched.report.tracking import LOCAL_STORE, configured_uri
from autosched.spaces.registry import spaces_for
from autosched.workloads.conv2d import Conv2d


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


def run_checks(db: Path) -> Iterator[Check]:
    checks: dict[str, Callable[[], str]] = {
        "packages": _packages,
        "device": _device,
        "search": _search,
        "kernel": _kernel,
        "GPU": _gpu,
        "linker": _linker,
        "kernel DB": lambda: _database(db),
        "MLflow": _tracker,
    }
    for name, check in checks.items():
        try:
            yield Check(name, True, check())
        except (AutoschedError, OSError, ImportError) as error:
            yield Check(name, False, str(error))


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
        return _try_kernel(runner)


def _try_kernel(runner: LocalRunner) -> str:
    workload = Conv2d(1, 32, (28, 28), 32, (3, 3), padding=(1, 1, 1, 1))
    default = spaces_for(workload, runner.machine)[0].default
    verdict = runner.finals(workload, [default], seconds=0.3)
    if verdict.library_ms is None:
        raise AutoschedError(f"the library was {verdict.library}")
    return (
        f"built and checked {workload.name}: {verdict.tuned_ms:.3f} ms, "
        f"beside {verdict.library_ms:.3f} ms in {verdict.library} (measured)"
    )


def _gpu() -> str:
    try:
        Driver(0)
    except DriverError as error:
        return f"none, which only `tune --target cuda` needs: {error}"
    with open_runner(local_target("cuda", None)) as runner:
        return f"{runner.machine}: {_try_kernel(runner)}"


def _linker() -> str:
    from autosched.compile.library import find_linker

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
    _expect_writable(LOCAL_STORE)
    return f"runs go to {LOCAL_STORE.resolve()}"


def _expect_writable(path: Path) -> None:
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise AutoschedError(f"cannot write {path}: {folder} is not a writable folder")
