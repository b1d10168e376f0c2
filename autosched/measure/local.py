"""Measures on this machine, in a worker that is replaced when a candidate takes it down."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError
from autosched.measure.process import WorkerLostError, WorkerProcess
from autosched.measure.protocol import Action, Request
from autosched.measure.records import Outcome, Trial, Verdict
from autosched.measure.runner import FinalsError, OutOfTimeError
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload

# Measuring keeps about this many copies of a workload's tensors: packed, float64 and so on.
MEMORY_FACTOR = 8

_START_S = 180
_OVERTIME_S = 2.5  # Work that is under way when the time budget ends gets this much longer.
# These rates bound the time of a whole trial: the reference, and every sample.
_SLOWEST_FLOPS = 1e8
_SLOWEST_BYTES_PER_S = 1e7

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """Describes a back end's worker process."""

    module: str
    arguments: Mapping[str, Any]  # The keyword arguments of its measurer.
    toolchain: str  # The version of what builds its candidates.
    most_bytes: int  # A worker that has grown past this, beside its tensors, is replaced.
    finals_set_up_s: float = 0


class LocalRunner:
    origin = "measured"

    def __init__(self, machine: Machine, spec: WorkerSpec, deadline_s: float = 20) -> None:
        self.machine = machine
        self.budget_ends = math.inf  # A time on the monotonic clock.
        self._spec = spec
        self._deadline_s = deadline_s
        self._worker: WorkerProcess | None = None
        self._greeted = False

    def __enter__(self) -> Self:
        # Started now, it loads TVM while the parent loads the search.
        self._worker = WorkerProcess(self._spec.module)
        return self

    def __exit__(self, *_: object) -> None:
        self._drop_worker()

    def adopt(self, images: Mapping[str, bytes]) -> None:
        """Takes machine code that a `RemoteBuilder` made. Most runners build their own."""

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        limit = self._spec.most_bytes + MEMORY_FACTOR * workload.tensor_bytes
        if self._worker and self._worker.alive and self._worker.memory_bytes > limit:
            self._drop_worker()
        try:
            self._ask(Request(Action.PREPARE, workload, schedules))
        except WorkerLostError as lost:
            # If a schedule is to blame, it fails again when it is measured alone.
            _log.warning("%s: building a batch failed, and is tried again: %s", workload.name, lost)

    def measure(self, workload: Workload, schedule: Schedule, best_ratio: float | None) -> Trial:
        try:
            reply = self._ask(Request(Action.MEASURE, workload, [schedule], best_ratio=best_ratio))
        except WorkerLostError as lost:
            return Trial(schedule, lost.outcome, str(lost), tvm_version=self._spec.toolchain)
        if "error" in reply:
            raise AutoschedError(f"cannot set up {workload.name} for measuring: {reply['error']}")
        return replace(Trial.from_dict(reply), tvm_version=self._spec.toolchain)

    def finals(self, workload: Workload, finalists: Sequence[Schedule], seconds: float) -> Verdict:
        # Each finalist has run before, so a lost worker deserves a second try.
        for _ in range(2):
            try:
                reply = self._ask(Request(Action.FINALS, workload, finalists, seconds=seconds))
                break
            except WorkerLostError as lost:
                reply = {"error": str(lost)}
        if "error" in reply:
            raise FinalsError(reply["error"])
        return replace(Verdict.from_dict(reply), tvm_version=self._spec.toolchain)

    def limits(self) -> Limits | None:
        """Returns the device's stated or measured limits.

        It returns None if they cannot be measured, which only costs the report its roof.
        """
        if stated := self.machine.device.stated_limits:
            return stated
        try:
            worker = self._ready_worker()
            worker.send(Request(Action.LIMITS).as_dict())
            reply = worker.receive(self._deadline_s)
        except WorkerLostError:
            self._drop_worker()
            return None
        return None if "error" in reply else Limits(**reply)

    def _ask(self, request: Request) -> dict[str, Any]:
        worker = self._ready_worker()
        workload = request.workload
        assert workload
        each_s = workload.flops / _SLOWEST_FLOPS + workload.tensor_bytes / _SLOWEST_BYTES_PER_S
        limit_s = self._deadline_s + each_s
        budget_s = max(0, self.budget_ends - time.monotonic()) + _OVERTIME_S
        if request.action is Action.FINALS:
            set_up_s = self._spec.finals_set_up_s
            budget_s += set_up_s
            limit_s += (len(request.schedules) + 1) * each_s + request.seconds + set_up_s
        try:
            worker.send(request.as_dict())
            return worker.receive(min(limit_s, budget_s))
        except BaseException as error:
            self._drop_worker()
            timed_out = isinstance(error, WorkerLostError) and error.outcome is Outcome.TIMEOUT
            if timed_out and budget_s < limit_s:
                raise OutOfTimeError from None
            raise

    def _ready_worker(self, attempts: int = 2) -> WorkerProcess:
        if self._worker and self._greeted and not self._worker.alive:
            _log.warning("the worker was killed between two trials, and is replaced")
            self._drop_worker()
        if not self._worker:
            self._worker = WorkerProcess(self._spec.module)
        worker = self._worker
        if not self._greeted:
            greeting = {
                "device": self.machine.device.description,
                "threads": self.machine.threads,
                "arguments": self._spec.arguments,
            }
            try:
                worker.send(greeting)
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
        self._worker = None
        self._greeted = False
