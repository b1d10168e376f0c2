"""Carries out `autosched export`."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from autosched.backends.registry import CUDA
from autosched.commands.inputs import Shapes, read_export_input
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.errors import AutoschedError
from autosched.formats.exports.export import export
from autosched.formats.exports.outcome import ExportReport
from autosched.formats.exports.settings import CUDA_FILES, ExportSettings
from autosched.lookup.choose import Lookup
from autosched.lookup.machines import MachineFlags, resolve_target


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
