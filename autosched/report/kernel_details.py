"""Gathers what `show` tells about a kernel on one machine."""

from dataclasses import dataclass
from typing import Any

from autosched.backends.registry import backend_of, spaces_for
from autosched.db.history import TrialRecord, VerdictRecord, trial_records, verdict_records
from autosched.db.inputs import nodes_served, stored_inputs
from autosched.db.store import IMPORTED, MEASURED, PREDICTED, Store
from autosched.db.stored_kernels import StoredKernel
from autosched.db.summary import KernelResult, summarize
from autosched.devices.precision import LOOSEST
from autosched.spaces.schedule import Schedule

STALE = "stale"


@dataclass(frozen=True)
class Listing:
    """Describes an input that lists the kernel."""

    input: int
    name: str
    count: int
    nodes: list[str]


@dataclass(frozen=True)
class StageSource:
    stage: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    language: str
    source: str
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None


@dataclass(frozen=True)
class KernelDetails:
    workload: str
    name: str
    machine: str
    result: KernelResult | None
    schedule: dict[str, Any] | None
    origin: str | None  # Where the schedule comes from, or `stale`.
    inputs: list[Listing]
    trials: list[TrialRecord]
    verdicts: list[VerdictRecord]
    code: list[StageSource]


def kernel_details(store: Store, kernel: StoredKernel) -> KernelDetails:
    result = next(iter(summarize(store, [kernel.id])), None)
    schedule, origin = _schedule(store, kernel.id, result)
    return KernelDetails(
        workload=kernel.workload.line,
        name=kernel.workload.name,
        machine=str(kernel.machine),
        result=result,
        schedule=schedule.as_dict() if schedule else None,
        origin=origin,
        inputs=_uses(store, kernel),
        trials=trial_records(store.connection, kernel.id),
        verdicts=verdict_records(store.connection, kernel.id),
        code=_code(kernel, schedule) if schedule else [],
    )


def _schedule(
    store: Store, kernel: int, result: KernelResult | None
) -> tuple[Schedule | None, str | None]:
    """Returns the schedule that has the best evidence, and where it comes from."""
    if result and result.schedule:
        return Schedule.of(**result.schedule), result.origin
    for origin in (MEASURED, IMPORTED):
        if best := store.of_origin(origin).best_schedule(kernel):
            return best, origin
    for trial in store.of_origin(PREDICTED).trials(kernel).values():
        return trial.schedule, PREDICTED
    if stale := store.stale_best(kernel):
        return stale, STALE
    return None, None


def _uses(store: Store, kernel: StoredKernel) -> list[Listing]:
    line = kernel.workload.line
    nodes = nodes_served(store.connection, line)
    return [
        Listing(stored.id, stored.title, stored.counts[line], nodes[stored.id])
        for stored in stored_inputs(store.connection)
        if stored.id in nodes and stored.machine.key == kernel.machine.key
    ]


def _code(kernel: StoredKernel, schedule: Schedule) -> list[StageSource]:
    """Returns each stage's source, or none for a schedule that today's templates cannot build."""
    for space in spaces_for(kernel.workload, kernel.machine.allowing(LOOSEST)):
        if schedule in space:
            listing = backend_of(kernel.machine).listing
            return [
                StageSource(stage.name, stage.reads, stage.writes, *listing(stage.code))
                for stage in space.program(schedule).stages
            ]
    return []
