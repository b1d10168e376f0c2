"""Carries out one `tune`: opens the devices and the DB, runs the search, and reports it."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autosched.backends.registry import backend_of
from autosched.cluster.pool import ClusterPool
from autosched.commands.tune_request import TunePlan, TuneRequest, open_plan
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.db.summary import KernelResult, summarize
from autosched.errors import AutoschedError
from autosched.measure.pool import Pool
from autosched.report.progress import ProgressDisplay
from autosched.report.tracking import expected_seconds, track_run

if TYPE_CHECKING:
    from autosched.search.run import TuningRun

_EXIT_S = 0.5
_SUMMARY_S = 0.001  # To sum up and print one kernel.
_MOST_CLOSING_SHARE = 0.45
_LIMITS_OVERTIME_S = 0.5  # Any later, and the device's limits are left to the next run.


@dataclass(frozen=True)
class TuneResult:
    kernels: list[KernelResult]
    new_trials: int
    search_s: float
    mlflow_run_id: str | None
    sources: dict[str, float]  # How far the cost model ended up trusting each.


def run_request(request: TuneRequest, *, progress: bool, began: float | None = None) -> TuneResult:
    """Tunes. The time budget counts from `began` on the monotonic clock, or from now."""
    clock = began or time.monotonic()
    display = ProgressDisplay(progress)
    started = time.time() - (time.monotonic() - clock)
    with (
        open_plan(request, display.say) as plan,
        closing(Connection(request.db, create=True)) as connection,
    ):
        machine = plan.target.machine
        store = Store(connection)
        if budget_s := request.settings.time_budget_s:
            display.deadline = clock + budget_s - _closing_seconds(budget_s, len(plan.listed))
        ending = "FAILED"
        run = None
        try:
            with open_devices(plan, display.deadline) as devices, display:
                doing = "Retiming" if request.settings.retime else "Tuning"
                display.say(f"{doing} {len(plan.listed)} distinct kernels for {machine}")
                run = _begin(request, plan, store, display)
                _search(devices, run, display)
            ending = "FINISHED"
        except KeyboardInterrupt:
            ending = "KILLED"
            display.say("Interrupted. Finished trials are kept, and the same command resumes.")
            raise
        finally:
            search_s = time.monotonic() - clock
            run_id = _end(run, request, plan, started, ending) if run else None
        kernels = summarize(run.store, list(run.kernel_ids.values()))
        return TuneResult(kernels, len(run.new_trials), search_s, run_id, run.warm_start.trust)


def _closing_seconds(budget_s: float, kernels: int) -> float:
    """Returns what the budget sets aside for after the search. A short one keeps most for it."""
    needed = expected_seconds(kernels) + _EXIT_S + _SUMMARY_S * kernels
    return min(needed, _MOST_CLOSING_SHARE * budget_s)


@contextmanager
def open_devices(plan: TunePlan, deadline: float) -> Iterator[Pool]:
    if plan.cluster:
        yield ClusterPool(plan.cluster, plan.target.machine, plan.cold_bytes)
    else:
        backend = backend_of(plan.target.machine)
        with backend.open_pool(plan.target, plan.cold_bytes, deadline) as devices:
            yield devices


def _begin(
    request: TuneRequest, plan: TunePlan, store: Store, display: ProgressDisplay
) -> "TuningRun":
    # Imported here so that they load while the worker does, and only for good input.
    from autosched.search.run import TuningRun
    from autosched.search.transfer import TransferSources, choose_sources

    machine = plan.target.machine
    counts = {kernel.workload: kernel.count for kernel in plan.listed}
    sources = TransferSources()
    if not request.settings.retime:
        sources = choose_sources(
            store,
            machine,
            list(counts),
            request.prior,
            request.transfer_from,
            request.settings.seed,
        )
        display.say(str(sources))
    plan.input.remember(store.connection, machine)
    return TuningRun(
        counts,
        machine,
        store,
        request.settings,
        display.update,
        sources=sources,
        cold=plan.cold_bytes > 0,
    )


def _search(devices: Pool, run: "TuningRun", display: ProgressDisplay) -> None:
    from autosched.search.loop import tune_on

    if not devices.is_alone:
        display.say(f"Measuring on {', '.join(devices.runners())}")
    tune_on(devices, run, display.deadline)
    # The limits were measured beside the first verdicts, and are as doubtful as those.
    wanted = run.store.limits(run.machine) is None or run.finals.replaced_stale
    in_time = time.monotonic() < display.deadline + _LIMITS_OVERTIME_S
    if wanted and in_time and (limits := devices.limits()):
        run.store.add_limits(run.machine, limits)
    trust = run.warm_start.trust
    if run.new_trials and len(trust) > 1:
        shares = "; ".join(f"{share:.0%} in {name}" for name, share in trust.items())
        display.say(f"Trust at the end: {shares}")


def _end(
    run: "TuningRun", request: TuneRequest, plan: TunePlan, started: float, ending: str
) -> str | None:
    # After a failure, that failure is the one to report.
    with suppress(AutoschedError):
        run.end()
    parameters = {
        "input": plan.input.file.path.name,
        **request.settings.as_dict(),
        "db": str(request.db),
        "cache": request.cache,
        "algorithms": " ".join(run.machine.precision.algorithms),
        "precision": str(run.machine.precision.products),
        "sources": "; ".join(run.warm_start.trust),
    }
    return track_run(
        run.store,
        run.id,
        list(run.kernel_ids.values()),
        run.new_trials,
        run.machine,
        parameters,
        started,
        ending,
    )
