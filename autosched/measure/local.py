"""Measures on this machine, in a worker that is replaced when a candidate takes it down."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, Self

from autosched.devices.cpu import Machine
from autosched.errors import AutoschedError
from autosched.measure.process import WorkerLostError, WorkerProcess
from autosched.measure.runner import FinalsError
from autosched.results import Outcome, Trial, Verdict
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload

# Measuring keeps about this many copies of a workload's tensors: packed, float64 and so on.
MEMORY_FACTOR = 8

_START_S = 180
_SLOWEST_FLOPS = 1e8  # For a whole trial: the reference, and every sample.
_SLOWEST_BYTES_PER_S = 1e7
# LLVM does not give back all that a build takes.
_REPLACE_ABOVE_BYTES = 1100 * 2**20

_log = logging.getLogger(__name__)


class LocalRunner:
    origin = "measured"

    def __init__(
        self, machine: Machine, worker: str = "autosched.measure.worker", deadline_s: float = 20
    ) -> None:
        self.machine = machine
        self._module = worker
        self._deadline_s = deadline_s
        self._worker: WorkerProcess | None = None
        self._greeted = False

    def __enter__(self) -> Self:
        # Started now, it loads TVM while the parent loads the search.
        self._worker = WorkerProcess(self._module)
        return self

    def __exit__(self, *_: object) -> None:
        self._drop_worker()

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        limit = _REPLACE_ABOVE_BYTES + MEMORY_FACTOR * workload.tensor_bytes
        if self._worker and self._worker.alive and self._worker.memory_bytes > limit:
            self._drop_worker()
        try:
            self._ask("prepare", workload, schedules)
        except WorkerLostError as lost:
            # If a schedule is to blame, it fails again when it is measured alone.
            _log.warning("%s: building a batch failed, and is tried again: %s", workload.name, lost)

    def measure(self, workload: Workload, schedule: Schedule, best_ratio: float | None) -> Trial:
        try:
            reply = self._ask("measure", workload, [schedule], best_ratio=best_ratio)
        except WorkerLostError as lost:
            return Trial(schedule, lost.outcome, str(lost), tvm_version=version("apache-tvm"))
        if "error" in reply:
            raise AutoschedError(f"cannot set up {workload.name} for measuring: {reply['error']}")
        reply |= {name: tuple(reply[name]) for name in ("samples_ms", "anchor_samples_ms")}
        reply.update(schedule=schedule, outcome=Outcome(reply["outcome"]))
        return Trial(**reply)

    def finals(self, workload: Workload, finalists: Sequence[Schedule], seconds: float) -> Verdict:
        # Each finalist has run before, so a lost worker deserves a second try.
        for _ in range(2):
            try:
                reply = self._ask("finals", workload, finalists, seconds=seconds)
                break
            except WorkerLostError as lost:
                reply = {"error": str(lost)}
        if "error" in reply:
            raise FinalsError(reply["error"])
        return Verdict(Schedule.of(**reply.pop("winner")), **reply)

    def _ask(
        self, action: str, workload: Workload, schedules: Sequence[Schedule], **details: Any
    ) -> dict[str, Any]:
        worker = self._ready_worker()
        each_s = workload.flops / _SLOWEST_FLOPS + workload.tensor_bytes / _SLOWEST_BYTES_PER_S
        runs = len(schedules) + 2 if action == "finals" else 1
        listed = [schedule.as_dict() for schedule in schedules]
        try:
            worker.send({"do": action, "workload": workload.line, "schedules": listed, **details})
            return worker.receive(self._deadline_s + runs * each_s + details.get("seconds", 0))
        except BaseException:
            self._drop_worker()
            raise

    def _ready_worker(self, attempts: int = 2) -> WorkerProcess:
        if self._worker and self._greeted and not self._worker.alive:
            _log.warning("the worker was killed between two trials, and is replaced")
            self._drop_worker()
        self._worker = worker = self._worker or WorkerProcess(self._module)
        if not self._greeted:
            try:
                worker.send(asdict(self.machine))
                worker.receive(_START_S)
            except WorkerLostError as lost:
                self._drop_worker()
                if attempts > 1:
                    return self._ready_worker(attempts - 1)
                raise AutoschedError(
                    f"cannot start measuring: {lost}. Run `autosched doctor`"
                ) from lost
            self._greeted = True
        return worker

    def _drop_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker, self._greeted = None, False
