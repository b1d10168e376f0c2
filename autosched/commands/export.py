"""Carries out `autosched export`."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from autosched.backends.registry import CUDA
from autosched.commands.inputs import Shapes, read_export_input, read_kernels, refuse_ranges
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.db.stored_kernels import StoredKernel, kernels_with_records
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError, InputError
from autosched.formats.exports.export import export
from autosched.formats.exports.outcome import ExportReport
from autosched.formats.exports.settings import CUDA_FILES, ExportSettings
from autosched.lookup.choose import Lookup
from autosched.lookup.machines import MachineFlags, resolve_target

if TYPE_CHECKING:
    from autosched.formats.exports.metaschedule_db import DatabaseReport


def export_kernels(
    settings: ExportSettings,
    *,
    source: Path | None,
    shapes: Shapes,
    flags: MachineFlags,
    db: Path,
    include_predicted: bool,
    say: Callable[[str], None],
) -> ExportReport:
    """Exports the kernels of a list or a model, or with no `source` all of the device's."""
    refuse_ranges(shapes, "export")
    if flags.device is None and flags.target is None:
        raise InputError(f"--format {settings.format} is for a GPU; name it, as in --device a100")
    with closing(Connection(db, create=False)) as connection:
        machine = resolve_target(flags, db, say, only=CUDA).machine
        lookup = Lookup(Store(connection), machine, predicted=include_predicted)
        if not lookup.records:
            raise AutoschedError(
                f"{db} has no records of {machine}; tune on it, or import its logs. "
                "`autosched status` lists the devices"
            )
        if source is None:
            return export(lookup, lookup.counts(), settings)
        given = read_export_input(source, shapes, machine, nnfusion=settings.format != CUDA_FILES)
        counts = {kernel.workload: kernel.count for kernel in given.listed}
        return export(lookup, counts, settings, given.graph)


def export_metaschedule(
    output: Path,
    *,
    source: Path | None,
    shapes: Shapes,
    flags: MachineFlags,
    db: Path,
    say: Callable[[str], None],
) -> "DatabaseReport":
    from autosched.formats.exports.metaschedule_db import export_database

    refuse_ranges(shapes, "export")

    with closing(Connection(db, create=False)) as connection:
        store = Store(connection)
        machine, kernels = _tuned_kernels(store, source, shapes, flags, say)
        workloads = [kernel.workload for kernel in kernels]
        if source:
            workloads = [kernel.workload for kernel in read_kernels(source, shapes, machine)]
        return export_database(Lookup(store, machine), workloads, output)


def export_studies(
    output: Path,
    *,
    source: Path | None,
    shapes: Shapes,
    flags: MachineFlags,
    db: Path,
    say: Callable[[str], None],
) -> list[str]:
    """Writes a study for each kernel, and returns their names."""
    from autosched.commands.study import write_studies

    with closing(Connection(db, create=False)) as connection:
        store = Store(connection)
        _, kernels = _tuned_kernels(store, source, shapes, flags, say)
        return write_studies(store, kernels, output)


def _tuned_kernels(
    store: Store,
    source: Path | None,
    shapes: Shapes,
    flags: MachineFlags,
    say: Callable[[str], None],
) -> tuple[Machine, list[StoredKernel]]:
    """Returns the machine and its kernels. With no `--threads`, the DB's only count will do."""
    db = store.connection.path
    machine = resolve_target(flags, db, say).machine
    alike = [other for other in store.machines() if other.device.key == machine.device.key]
    if flags.threads is None and len(alike) == 1:
        machine = replace(machine, threads=alike[0].threads)
    kernels = kernels_with_records(store, [machine])
    if not kernels:
        known = "; ".join(map(str, store.machines())) or "none"
        raise AutoschedError(
            f"{db} has no records of {machine}; tune on it, or choose with --device and "
            f"--threads. Its machines: {known}"
        )
    if source:
        listed = {kernel.workload for kernel in read_kernels(source, shapes, machine)}
        kernels = [kernel for kernel in kernels if kernel.workload in listed]
    return machine, kernels
