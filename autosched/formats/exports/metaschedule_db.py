"""Writes the winners of TVM's sketches as a MetaSchedule database, which stock TVM applies."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir import meta_schedule

from autosched.backends.registry import spaces_for
from autosched.db.functions import stored_functions
from autosched.errors import AutoschedError, BuildError, InputError
from autosched.formats.logs.metaschedule import RECORD_FILE, WORKLOAD_FILE
from autosched.lookup.choose import Lookup
from autosched.sketches.generator import DesignSpace
from autosched.sketches.space import SketchSpace
from autosched.spaces.schedule import Schedule
from autosched.system.output import write_whole
from autosched.workloads.base import Workload
from autosched.workloads.expression.workload import Expression

_NO_TRACE = (
    "its template is no series of TVM's schedule primitives; serve it with ApplyTunedKernels, "
    "or tune it with templates=False"
)
_NO_FUNCTION = (
    "MetaSchedule matches one exact function, and the DB has none that this TVM reads; "
    "pass the PrimFunc or the IRModule to autosched.tune"
)


@dataclass(frozen=True)
class ExportedKernel:
    workload: str
    name: str
    time_ms: float | None
    entries: int  # It has one for each spelling of its function.
    reason: str = ""  # Why the database does not hold its winner.


@dataclass(frozen=True)
class DatabaseReport:
    device: str
    output: str
    entries: int
    kernels: list[ExportedKernel] = field(default_factory=list)


class _NotHeld(Exception):
    """Says why a kernel gets no record."""


def export_database(lookup: Lookup, workloads: Sequence[Workload], folder: Path) -> DatabaseReport:
    """Writes both files of the database, in the place of any that the folder has."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; name a folder for the database with -o")
    assert lookup.store
    functions = stored_functions(lookup.store.connection)
    records: dict[int, Any] = {}  # By the hash of their function.
    kernels = []
    for workload in workloads:
        before = len(records)
        time_ms, reason = None, ""
        try:
            space, schedule, time_ms, reason = _best_sketch(lookup, workload)
            for record in _records(space, schedule, time_ms, functions.get(workload.line, [])):
                records.setdefault(tvm_ffi.structural_hash(record.workload.mod), record)
            if len(records) == before:
                raise _NotHeld(_NO_FUNCTION)
        except (_NotHeld, BuildError) as cause:
            reason = str(cause)
        entries = len(records) - before
        kernels.append(ExportedKernel(workload.line, workload.name, time_ms, entries, reason))
    if records:
        _write(records.values(), folder)
    return DatabaseReport(str(lookup.machine), str(folder), len(records), kernels)


def _best_sketch(lookup: Lookup, workload: Workload) -> tuple[SketchSpace, Schedule, float, str]:
    """Returns the fastest schedule that is a trace, its time, and why it is not the winner."""
    store, kernel = lookup.store, lookup.records.get(workload)
    assert store
    if kernel is None or not store.best_schedule(kernel):
        raise _NotHeld("it has not been tuned on this machine")
    if not isinstance(workload, Expression):
        raise _NotHeld(_NO_TRACE)
    space = spaces_for(workload, lookup.machine)[0]
    assert isinstance(space, SketchSpace)
    verdict, _ = store.verdict(kernel) or (None, 0)
    if verdict and verdict.winner in space:
        return space, verdict.winner, verdict.tuned_ms, ""
    reason = "the rule of `compile` won, so it has the fastest sketch" if verdict else ""
    for trial in store.fastest_of_each_template(kernel):
        if trial.schedule in space and trial.time_ms:
            return space, trial.schedule, trial.time_ms, reason
    raise _NotHeld("none of TVM's sketches was timed; tune it for more trials")


def _records(
    space: SketchSpace, schedule: Schedule, time_ms: float, modules: Sequence[str]
) -> Iterator[Any]:
    """Yields the schedule's trace on each function that has the same sketch."""
    number = schedule.knobs["sketch"]
    wanted = space.design_space.sketches[number].outline.decisions.values()
    threads = {"num-cores": space.machine.threads} if space.machine.threads else {}
    target = tvm.target.Target(space.machine.device.tvm_target | threads)
    for text in modules:
        try:
            module = tvm.ir.load_json(text)
            own = DesignSpace(module["main"], space.rules())
        except (AutoschedError, RuntimeError, ValueError, LookupError, TypeError):
            continue  # Another TVM wrote it.
        found = [list(sketch.outline.decisions.values()) for sketch in own.sketches]
        if own.reading.expression != space.workload or found[number : number + 1] != [list(wanted)]:
            raise _NotHeld("its loops are not those that were tuned; give each axis one loop")
        yield meta_schedule.database.TuningRecord(
            own.replay(schedule.knobs).trace,
            meta_schedule.database.Workload(module),
            [time_ms / 1e3],
            target,
            meta_schedule.arg_info.ArgInfo.from_prim_func(module["main"]),
        )


def _write(records: Iterable[Any], folder: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="autosched-") as scratch:
        database = meta_schedule.database.JSONDatabase(work_dir=scratch)
        for record in records:
            database.commit_workload(record.workload.mod)
            database.commit_tuning_record(record)
        for name in (WORKLOAD_FILE, RECORD_FILE):
            write_whole(folder / name, Path(scratch, name).read_text())
