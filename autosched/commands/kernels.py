"""Carries out `autosched show` and `autosched forget`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from autosched.db.connection import Connection
from autosched.db.forget import Records, forget_kernels, records_to_forget
from autosched.db.store import Store
from autosched.lookup.kernel_names import find_kernels
from autosched.report.kernel_details import KernelDetails, kernel_details


def show(name: str, *, device: str | None, threads: int | None, db: Path) -> list[KernelDetails]:
    """Returns what the DB holds of a kernel, on each machine that has records of it."""
    with closing(Connection(db, create=False)) as connection:
        store = Store(connection)
        return [kernel_details(store, k) for k in find_kernels(store, [name], device, threads)]


def forget(
    names: Sequence[str],
    *,
    device: str | None,
    threads: int | None,
    db: Path,
    confirm: Callable[[Sequence[Records]], None] | None,
) -> list[Records]:
    """Removes the kernels' records. `confirm` is shown them first, and raises to keep them."""
    with closing(Connection(db, create=False)) as connection:
        store = Store(connection)
        kernels = find_kernels(store, names, device, threads)
        if confirm:
            confirm(records_to_forget(store, kernels))
        return forget_kernels(store, kernels)
