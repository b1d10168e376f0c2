"""Works out where each kernel stands, as `tune` and `status` report it."""

import json
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from autosched.backends.registry import BACKENDS
from autosched.db.runs import task_status
from autosched.db.store import IMPORTED, MEASURED, Store
from autosched.devices.machine import device_of
from autosched.measure.records import Status, StopReason, Verdict
from autosched.spaces.schedule import Schedule
from autosched.workloads.lines import parse_line


@dataclass(frozen=True)
class KernelResult:
    """Describes where one kernel stands. A time is None where it was not measured."""

    workload: str
    op: str
    name: str
    device: str
    threads: int
    count: int
    status: Status
    trials: int
    budget: int
    best_trial: int | None
    best_ms: float | None
    default_ms: float | None
    library: str | None
    library_ms: float | None
    gflops: float | None
    stages_ms: dict[str, float]
    schedule: dict[str, Any] | None
    origin: str
    library_default_ms: float | None = None
    library_forms: list[dict[str, Any]] = field(default_factory=list)
    portable_ms: float | None = None
    replaced_ms: float | None = None
    stop_reason: StopReason | None = None
    converged: bool = False
    busy: bool = False  # Other work disturbed its finals, so its times are provisional.
    cache_mode: str | None = None
    tvm_version: str | None = None
    other_tvm: str | None = None  # That version, if it is not the installed one.
    timed: float | None = None  # When it was timed, in Unix time.


def summarize(store: Store, kernels: Sequence[int] | None = None) -> list[KernelResult]:
    """Returns the results of the given kernels in order, or of all.

    A kernel that was never submitted is left out, unless it has imported trials.
    """
    with store.connection.transaction("DEFERRED"):
        rows = store.connection.query(
            """SELECT kernels.id AS kernel, * FROM kernels JOIN devices ON devices.id = device_id
            LEFT JOIN tasks ON kernel_id = kernels.id LEFT JOIN runs ON runs.id = run_id
            ORDER BY name, arch, threads, kernel"""
        )
        tasks = {row["kernel"]: row for row in rows}
        logs = store.of_origin(IMPORTED)
        results = []
        for kernel in tasks if kernels is None else kernels:
            task = tasks[kernel]
            result = _result(store if task["status"] else logs, task)
            if task["status"] or result.trials:
                results.append(result)
        return results


@dataclass(frozen=True, kw_only=True)
class _Best:
    """Holds the figures of a kernel's verdict or of its best trial. It is empty with neither."""

    verdict: Verdict | None = None
    trial_id: int | None = None
    schedule: Schedule | None = None
    time_ms: float | None = None
    default_ms: float | None = None
    stages_ms: Mapping[str, float] = field(default_factory=dict)
    cache_mode: str | None = None
    tvm_version: str = ""
    timed: float | None = None


def _best(store: Store, kernel: int, cache_mode: str | None) -> _Best:
    """Takes the verdict, unless that weighed no trial and there is a timed one."""
    verdict, weighed = store.verdict(kernel) or (None, 0)
    if not weighed and (fastest := store.best_trial(kernel)):
        trial_id, trial = fastest
        return _Best(
            trial_id=trial_id,
            schedule=trial.schedule,
            time_ms=trial.time_ms,
            default_ms=trial.anchor_ms,
            stages_ms=trial.stages_ms,
            cache_mode=cache_mode,
            tvm_version=trial.tvm_version,
            timed=store.trial_created(trial_id),
        )
    if not verdict:
        return _Best()
    return _Best(
        verdict=verdict,
        trial_id=store.winning_trial(kernel, verdict.winner),
        schedule=verdict.winner,
        time_ms=verdict.tuned_ms,
        default_ms=verdict.default_ms,
        stages_ms=verdict.stages_ms,
        cache_mode=cache_mode or verdict.cache_mode,
        tvm_version=verdict.tvm_version,
        timed=verdict.created,
    )


def _result(store: Store, task: sqlite3.Row) -> KernelResult:
    kernel = task["kernel"]
    workload = parse_line(task["workload"])
    cache_mode = store.cache_mode_of(kernel)
    store = store.in_mode(cache_mode)
    best = _best(store, kernel, cache_mode)
    verdict = best.verdict
    status = task_status(task) if task["status"] else Status.IMPORTED
    step, trials = store.step_and_count(kernel, best.trial_id or 0)
    stop_reason = _stop_reason(status, verdict, trials)
    device = device_of(json.loads(task["description"]))
    measured_by = best.tvm_version if store.origin == MEASURED else None
    return KernelResult(
        workload=task["workload"],
        op=workload.op,
        name=workload.name,
        device=task["name"],
        threads=task["threads"],
        count=task["count"] or 1,
        status=status,
        trials=trials,
        budget=task["budget"] or 0,
        best_trial=step or None,
        best_ms=best.time_ms or None,
        default_ms=best.default_ms,
        library=verdict.library if verdict else None,
        library_ms=verdict.library_ms if verdict else None,
        gflops=workload.flops / best.time_ms / 1e6 if best.time_ms else None,
        stages_ms=dict(best.stages_ms),
        schedule=best.schedule.as_dict() if best.schedule else None,
        origin=store.origin,
        library_default_ms=verdict.library_default_ms if verdict else None,
        library_forms=list(map(asdict, verdict.library_forms)) if verdict else [],
        portable_ms=verdict.portable_ms if verdict else None,
        replaced_ms=verdict.replaced_ms if verdict else None,
        stop_reason=stop_reason,
        converged=stop_reason in (StopReason.CONVERGED, StopReason.EXHAUSTED),
        busy=bool(verdict and verdict.busy),
        cache_mode=best.cache_mode or None,
        tvm_version=best.tvm_version or None,
        other_tvm=BACKENDS[device.kind].other_tvm(measured_by),
        timed=best.timed,
    )


def _stop_reason(status: Status, verdict: Verdict | None, trials: int) -> StopReason | None:
    if verdict:
        return verdict.stop_reason
    if status is Status.COMPLETED:  # No time was left for its finals.
        return StopReason.TIME
    return StopReason.UNREACHED if status is Status.INTERRUPTED and not trials else None
