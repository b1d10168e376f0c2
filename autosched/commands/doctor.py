"""Carries out `autosched doctor`, which tries all that tuning depends on, and names each fix."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from packaging.requirements import Requirement

from autosched.backends.checks import Checks
from autosched.backends.registry import BACKENDS, parse_target
from autosched.db.connection import Connection
from autosched.devices.host import detect_cpu
from autosched.errors import AutoschedError
from autosched.report.mlflow_store import LOCAL_STORE, configured_uri, expect_usable
from autosched.system.storage import temporary_folder_trouble, why_unwritable


@dataclass(frozen=True)
class Diagnosis:
    name: str
    ok: bool
    detail: str


def run_checks(db: Path, target: str = "cpu") -> Iterator[Diagnosis]:
    """Checks each kind of device that is there. The one that `target` names has to be there."""
    wanted, ordinal = parse_target(target)
    checks: Checks = {"packages": _packages, "search": _search}
    for backend in BACKENDS.values():
        checks |= backend.checks(ordinal, required=backend is wanted)
    checks |= {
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


def _search() -> str:
    try:
        import lightgbm  # noqa: F401
    except OSError as error:
        raise AutoschedError(f"LightGBM does not load: {error}; install libgomp") from error
    return "LightGBM loads"


def _linker() -> str:
    from autosched.compile.link import find_linker

    return f"{find_linker(detect_cpu())}, which only `compile` needs"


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
