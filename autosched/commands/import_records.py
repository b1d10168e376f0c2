"""Carries out `autosched import`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

from autosched.backends.registry import CUDA
from autosched.db.connection import Connection
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.formats.logs.custom_tasks import parse_custom_task
from autosched.formats.logs.files import find_logs
from autosched.formats.logs.importer import Importer, ImportReport
from autosched.lookup.machines import MachineFlags, resolve_target

_log = logging.getLogger(__name__)


def import_records(
    paths: Sequence[Path],
    *,
    device: str | None,
    tasks: Sequence[str],
    db: Path,
    say: Callable[[str], None],
) -> ImportReport:
    """Imports logs, a batch's results and kernel DBs. Only a GPU's logs need the `device`."""
    custom = tuple(map(parse_custom_task, tasks))

    @cache
    def logged_on() -> Machine:
        if device is None:
            raise InputError("TVM's logs rarely name their GPU; pass it, as in --device v100")
        return resolve_target(MachineFlags(device=device), db, lambda _: None, only=CUDA).machine

    files, others = find_logs(paths)
    if others:
        _log.warning(
            "left out %d files that do not look like logs, such as %s", len(others), others[0]
        )
    # A mistyped name is refused before the DB is touched.
    named = resolve_target(MachineFlags(device=device), db, say).machine.device
    with (
        closing(Connection(db, create=True)) as connection,
        closing(Importer(connection, logged_on, custom, named)) as importer,
    ):
        for path in paths:
            if path.samefile(db):
                raise InputError(f"{path} is the DB that is imported into; name another with --db")
        importer.read(*(file for file in files if not file.samefile(db)))
    return importer.report


def expect_records(report: ImportReport, paths: Sequence[Path]) -> None:
    """Fails if nothing could be imported, and else warns of whatever was skipped."""
    if not (report.imported or report.duplicates or report.merged_files):
        fix = "; ".join(report.fixes) or (
            "give GPU logs of convolutions or matrix products, or the folder of a MetaSchedule "
            "database that this TVM wrote"
        )
        raise InputError(f"{', '.join(map(str, paths))}: no record could be imported; {fix}")
    for fix in report.fixes:
        _log.warning("some records were skipped; %s", fix)
