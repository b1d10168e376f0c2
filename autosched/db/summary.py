"""Where each kernel stands, as `tune` and `status` report it."""

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from autosched.backends.registry import BACKENDS
from autosched.db.runs import task_status
from autosched.db.store import IMPORTED, MEASURED, Store
from autosched.devices.machine import device_of
from autosched.measure.records import Status, StopReason, Verdict
from autosched.workloads.lines import parse_line


@dataclass(frozen=True)
class KernelResult:
    """A time is None where it was not measured."""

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
    timed: float | None = None  # When, in Unix time.


def summarize(store: Store, kernels: Sequence[int] | None = None) -> list[KernelResult]:
    """The given kernels in order, or all. One that was never submitted needs imported trials."""
    with store.connection.transaction("DEFERRED"):
        rows = store.connection.query(
            """SELECT kernels.id AS kernel, * FROM kernels JOIN devices ON devices.id = device_id
            LEFT JOIN tasks ON kernel_id = kernels.id LEFT JOIN runs ON runs.id = run_id
            ORDER BY name, arch, threads, kernel"""
        )
        tasks, logs, results = {row["kernel"]: row for row in rows}, store.of_origin(IMPORTED), []
        for task in map(tasks.__getitem__, tasks if kernels is None else kernels):
            result = _result(store if task["status"] else logs, task)
            if task["status"] or result.trials:
                results.append(result)
        return results


def _result(store: Store, task: sqlite3.Row) -> KernelResult:
    kernel, workload = task["kernel"], parse_line(task["workload"])
    store = store.in_mode(cache_mode := store.cache_mode_of(kernel))
    verdict, weighed = store.verdict(kernel) or (None, 0)
    best = None if weighed else store.best_trial(kernel)
    if verdict and (weighed or not best):
        schedule, best_ms, stages = verdict.winner, verdict.tuned_ms, verdict.stages_ms
        default_ms, best_id = verdict.default_ms, store.winning_trial(kernel, verdict.winner)
        tvm_version, timed = verdict.tvm_version, verdict.created
        cache_mode = cache_mode or verdict.cache_mode
    elif best:
        verdict, (best_id, trial) = None, best
        schedule, best_ms, stages = trial.schedule, trial.time_ms or 0.0, trial.stages_ms
        default_ms = trial.anchor_ms
        tvm_version, timed = trial.tvm_version, store.trial_created(best_id)
    else:
        schedule, best_ms, stages, default_ms, best_id = None, 0.0, {}, None, None
        tvm_version, timed, cache_mode = "", None, None
    status = task_status(task) if task["status"] else Status.IMPORTED
    step, trials = store.step_and_count(kernel, best_id or 0)
    stop_reason = _stop_reason(status, verdict, trials)
    device = device_of(json.loads(task["description"]))
    measured_by = tvm_version if store.origin == MEASURED else None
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
        best_ms=best_ms or None,
        default_ms=default_ms,
        library=verdict.library if verdict else None,
        library_ms=verdict.library_ms if verdict else None,
        gflops=workload.flops / best_ms / 1e6 if best_ms else None,
        stages_ms=dict(stages),
        schedule=schedule.as_dict() if schedule else None,
        origin=store.origin,
        library_default_ms=verdict.library_default_ms if verdict else None,
        library_forms=list(map(asdict, verdict.library_forms)) if verdict else [],
        portable_ms=verdict.portable_ms if verdict else None,
        replaced_ms=verdict.replaced_ms if verdict else None,
        stop_reason=stop_reason,
        converged=stop_reason in (StopReason.CONVERGED, StopReason.EXHAUSTED),
        busy=bool(verdict and verdict.busy),
        cache_mode=cache_mode or None,
        tvm_version=tvm_version or None,
        other_tvm=BACKENDS[device.kind].other_tvm(measured_by),
        timed=timed,
    )


def _stop_reason(status: Status, verdict: Verdict | None, trials: int) -> StopReason | None:
    if verdict:
        return verdict.stop_reason
    if status is Status.COMPLETED:  # No time was left for its finals.
        return StopReason.TIME
    return StopReason.UNREACHED if status is Status.INTERRUPTED and not trials else None
