"""`autosched.tune`: reads the input, runs the search, and reports it."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from autosched.db.connection import Connection, db_path
from autosched.db.store import Store
from autosched.db.summary import KernelResult, summarize
from autosched.devices.cpu import Machine
from autosched.devices.host import local_machine, usable_memory_bytes
from autosched.errors import AutoschedError, InputError
from autosched.measure.local import MEMORY_FACTOR, LocalRunner
from autosched.report.progress import ProgressDisplay
from autosched.report.tracking import expected_seconds, track_run
from autosched.search.settings import Settings, parse_duration
from autosched.spaces.registry import spaces_for
from autosched.workloads.kernel_list import ListedKernel, read_kernel_list


@dataclass(frozen=True)
class TuneResult:
    kernels: list[KernelResult]
    new_trials: int
    search_s: float
    mlflow_run_id: str | None


def tune(
    source: str | os.PathLike[str],
    /,
    trials: int = 1000,
    *,
    db: str | os.PathLike[str] | None = None,
    time_budget: str | float | None = None,
    early_stop: bool = True,
    target: str = "cpu",
    threads: int | None = None,
    sampler: str = "costmodel",
    seed: int = 0,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    progress: bool = False,
) -> TuneResult:
    """Tunes every kernel of a list or an ONNX model on this machine, as `autosched tune` does."""
    started, clock = time.time(), time.monotonic()
    budget_s = None if time_budget is None else parse_duration(time_budget)
    settings = Settings(trials, budget_s, early_stop, sampler, seed)
    expect_cpu(target)
    machine, path = local_machine(threads), Path(source)
    listed = read_kernels(path, shapes or {}, machine)
    _refuse_impossible(listed, machine)
    deadline = (
        clock + budget_s - min(expected_seconds(len(listed)), budget_s / 4)
        if budget_s
        else math.inf
    )

    with closing(Connection(db_path(db), create=True)) as connection:
        store = Store(connection)
        ending, tuner, display = "FAILED", None, ProgressDisplay(progress, deadline)
        try:
            with LocalRunner(machine) as runner, display:
                display.say(f"Tuning {len(listed)} distinct kernels for {machine}")
                # Imported here so that it loads while the worker does, and only for good input.
                from autosched.search.loop import Tuner

                counts = {kernel.workload: kernel.count for kernel in listed}
                tuner = Tuner(counts, runner, store, settings, display.update)
                tuner.run(deadline)
            ending = "FINISHED"
        except KeyboardInterrupt:
            ending = "KILLED"
            display.say("Interrupted. Finished trials are kept, and the same command resumes.")
            raise
        finally:
            search_s, run_id = time.monotonic() - clock, None
            # After a failure, that failure is the one to report.
            with suppress(AutoschedError):
                if tuner:
                    tuner.end()
            if tuner:
                kernels = list(tuner.kernel_ids.values())
                parameters = {"input": path.name, **asdict(settings), "db": str(connection.path)}
                run_id = track_run(
                    store, kernels, tuner.new_trials, machine, parameters, started, ending
                )
        assert tuner
        return TuneResult(summarize(store, kernels), len(tuner.new_trials), search_s, run_id)


def expect_cpu(target: str) -> None:
    if target != "cpu":
        raise InputError(f"cannot tune or compile for {target!r}: the only target so far is cpu")


def read_kernels(
    path: Path, shapes: Mapping[str, int | Sequence[int]], machine: Machine
) -> list[ListedKernel]:
    if path.suffix.lower() != ".onnx":
        if shapes:
            raise InputError(f"--shape is for an ONNX model, and {path} does not end in .onnx")
        return read_kernel_list(path)
    from autosched.graph.extract import extract_kernels

    if not (kernels := extract_kernels(path, shapes, machine)):
        raise InputError(f"{path} has no float32 operator that a template serves")
    return kernels


def _refuse_impossible(listed: Sequence[ListedKernel], machine: Machine) -> None:
    available = usable_memory_bytes()
    for kernel in listed:
        needed = MEMORY_FACTOR * kernel.workload.tensor_bytes
        if needed > available:
            raise InputError(
                f"{kernel.where}: this kernel cannot fit in memory: tuning it takes about "
                f"{needed / 2**30:,.1f} GiB, and {available / 2**30:.1f} GiB are available; "
                "make it smaller, or use a larger machine"
            )
        try:
            spaces_for(kernel.workload, machine)
        except InputError as error:
            raise InputError(f"{kernel.where}: {error}") from None
