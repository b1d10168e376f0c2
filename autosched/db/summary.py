"""Where each kernel stands, as `tune` and `status` report it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autosched.db.runs import task_status
from autosched.db.store import Store
from autosched.results import Status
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


def summarize(store: Store, kernels: Sequence[int] | None = None) -> list[KernelResult]:
    """The given kernels in order, or all that were ever submitted."""
    with store.connection.transaction("DEFERRED"):
        rows = store.connection.query(
            """SELECT * FROM tasks JOIN runs ON runs.id = run_id
            JOIN kernels ON kernels.id = kernel_id JOIN devices ON devices.id = device_id
            ORDER BY name, arch, threads, kernel_id"""
        )
        tasks = {row["kernel_id"]: dict(row) for row in rows}
        return [_result(store, tasks[kernel]) for kernel in (tasks if kernels is None else kernels)]


def _result(store: Store, task: dict[str, Any]) -> KernelResult:
    kernel, workload = task["kernel_id"], parse_line(task["workload"])
    trials = store.trial_count(kernel)
    verdict, weighed = store.verdict(kernel) or (None, 0)
    best = store.best_trial(kernel)
    if verdict and (weighed or not best):
        schedule, best_ms, stages = verdict.winner, verdict.tuned_ms, verdict.stages_ms
        default_ms, best_id = verdict.default_ms, store.trial_id(kernel, verdict.winner)
    elif best:
        verdict, (best_id, trial) = None, best
        schedule, best_ms, stages = trial.schedule, trial.time_ms or 0.0, trial.stages_ms
        default_ms = trial.anchor_ms
    else:
        schedule, best_ms, stages, default_ms, best_id = None, 0.0, {}, None, None
    return KernelResult(
        workload=task["workload"],
        op=workload.op,
        name=workload.name,
        device=task["name"],
        threads=task["threads"],
        count=task["count"],
        status=task_status(task),
        trials=trials,
        budget=task["budget"],
        best_trial=store.trial_count(kernel, up_to=best_id) if best_id else None,
        best_ms=best_ms or None,
        default_ms=default_ms,
        library=verdict.library if verdict else None,
        library_ms=verdict.library_ms if verdict else None,
        gflops=workload.flops / best_ms / 1e6 if best_ms else None,
        stages_ms=dict(stages),
        schedule=schedule.as_dict() if schedule else None,
        origin=store.origin,
    )
