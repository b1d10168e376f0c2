"""Tunes in the background. A job is the same command in a process of its own, noted in the DB."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from autosched.commands.tune_request import TunePlan, TuneRequest, open_plan
from autosched.db import runs
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.db.summary import KernelResult, summarize
from autosched.errors import AutoschedError
from autosched.measure.records import Status
from autosched.search.settings import AUTO, NONE

_STOP_S = 120  # A job logs its run to MLflow before it ends.


@dataclass(frozen=True)
class Detached:
    job: runs.Run
    is_new: bool
    kernels: list[KernelResult]


def detach(request: TuneRequest, arguments: Sequence[str], say: Callable[[str], None]) -> Detached:
    """Starts `autosched ARGUMENTS`, unless a job is on these kernels or has finished them."""
    with (
        open_plan(request, say) as plan,
        closing(Connection(request.db, create=True)) as connection,
    ):
        machine = plan.target.machine
        store = Store(connection).allowed_on(machine)
        _check_sources(request, plan, store)
        plan.input.remember(connection, machine)
        work = [machine.key, sorted(kernel.workload.line for kernel in plan.listed)]
        settings = request.settings.as_dict() | {"algorithms": machine.precision.algorithms}
        settings["cold"] = plan.cold_bytes > 0
        settings["job"] = hashlib.sha256(json.dumps(work).encode()).hexdigest()[:16]
        # One transaction, so that two commands at once cannot both find no job.
        with connection.transaction():
            kernels = [store.add_kernel(machine, kernel.workload.line) for kernel in plan.listed]
            earlier = [
                job for job in runs.jobs(connection) if job.settings["job"] == settings["job"]
            ]
            is_new = not (earlier and _stands(earlier[-1], settings, store, kernels))
            if is_new:
                log = Path(f"{request.db.absolute()}.{settings['job'][:8]}.log")
                run = runs.begin_run(
                    connection, settings | {"log": str(log)}, _start(arguments, log)
                )
                for kernel, listed in zip(kernels, plan.listed, strict=True):
                    runs.submit_task(connection, run, kernel, listed.count, request.settings.trials)
        job = [job for job in runs.jobs(connection) if job.settings["job"] == settings["job"]][-1]
        return Detached(job, is_new, summarize(store, kernels))


def _check_sources(request: TuneRequest, plan: TunePlan, store: Store) -> None:
    """Reports a mistyped prior or device here, and not in the job's log."""
    if {request.prior, request.transfer_from} - {AUTO, NONE}:
        from autosched.search.transfer import open_prior, source_machines

        source_machines(store, plan.target.machine, request.transfer_from)
        if request.prior != NONE:
            open_prior(request.prior, plan.target.machine)


def _stands(job: runs.Run, settings: dict[str, object], store: Store, kernels: list[int]) -> bool:
    if job.alive:
        return True
    if settings["retime"] or not settings.items() <= job.settings.items():
        return False
    statuses = runs.statuses(store.connection)
    for kernel in kernels:
        verdict, _ = store.verdict(kernel) or (None, 0)
        if statuses.get(kernel) is not Status.COMPLETED or not verdict or verdict.busy:
            return False
    return True


def _start(arguments: Sequence[str], log: Path) -> int:
    try:
        with log.open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "autosched", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            ).pid
    except OSError as error:
        raise AutoschedError(f"cannot start a job that logs to {log}: {error.strerror}") from None


def stop_jobs(db: Path) -> list[runs.Run]:
    """Ends each job as Ctrl-C would, or else kills it. Returns those that were running."""
    with closing(Connection(db, create=False)) as connection:
        running = [job for job in runs.jobs(connection) if job.alive]
    processes = []
    for job in running:
        try:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(job.pid)
                process.terminate()
                processes.append(process)
        except psutil.AccessDenied:
            raise AutoschedError(f"the job with process id {job.pid} is another user's") from None
    for process in processes:
        if not runs.ends_within(process, _STOP_S):
            process.kill()
            runs.ends_within(process, _STOP_S)
    return running
