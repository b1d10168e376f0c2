"""Measures on a GPU of this machine: builds here, and times in a worker."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from autosched.backends.cuda.contention import WORKER, lock_name, rival, throttling
from autosched.backends.cuda.cubins import Cubins
from autosched.backends.cuda.driver import Driver
from autosched.backends.cuda.nnfusion import NNFUSION
from autosched.backends.cuda.template_list import TEMPLATES
from autosched.devices.machine import Machine
from autosched.devices.precision import LOOSEST
from autosched.errors import AutoschedError, BuildError
from autosched.measure.local import LocalRunner, WorkerSpec
from autosched.measure.protocol import Request
from autosched.measure.records import Outcome, Trial, Verdict
from autosched.measure.runner import FinalsError
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space, space_of, spaces_among
from autosched.system.device_lock import device_lock
from autosched.workloads.base import Workload

_MOST_WORKER_BYTES = 8 * 2**30  # PyTorch and its libraries take a few.
_FINALS_SET_UP_S = 180  # The first finals load them, and cuDNN tries every algorithm.
_KEPT_WORKLOADS = 256
_FINALISTS_WITH_COUNTERPARTS = 3

_log = logging.getLogger(__name__)


class CudaRunner(LocalRunner):
    def __init__(
        self,
        machine: Machine,
        ordinal: int,
        cubins: Cubins,
        toolchain: str,
        worker: str = WORKER,
        deadline_s: float = 20,
        cold_bytes: int = 0,
    ) -> None:
        spec = WorkerSpec(
            module=worker,
            arguments={"ordinal": ordinal, "cubins": str(cubins.folder), "cold_bytes": cold_bytes},
            toolchain=toolchain,
            most_bytes=_MOST_WORKER_BYTES + cold_bytes,
            finals_set_up_s=_FINALS_SET_UP_S,
        )
        super().__init__(machine, spec, deadline_s)
        self.cubins = cubins
        self._driver = Driver(ordinal)
        self._spaces = lru_cache(_KEPT_WORKLOADS)(
            lambda workload: spaces_among(TEMPLATES, workload, machine.allowing(LOOSEST))
        )

    def adopt(self, images: Mapping[str, bytes]) -> None:
        self.cubins.adopt(images)

    def request_builds(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        def request(schedule: Schedule) -> None:
            with suppress(BuildError):  # It is reported when the schedule is measured.
                self.cubins.request([self._program(workload, schedule)])

        with ThreadPoolExecutor() as threads:  # TVM is slow to lower a sketch.
            list(threads.map(request, (self._default(workload), *schedules)))

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        self.request_builds(workload, schedules)
        super().prepare(workload, schedules)

    def measure(self, workload: Workload, schedule: Schedule, best_ratio: float | None) -> Trial:
        if cause := self._unbuilt(workload, self._default(workload)):
            raise AutoschedError(f"cannot build the default schedule of {workload.name}: {cause}")
        if cause := self._unbuilt(workload, schedule):
            return Trial(schedule, Outcome.BUILD_ERROR, cause, tvm_version=self._spec.toolchain)
        trial = super().measure(workload, schedule, best_ratio)
        if trial.ratio is None:
            # A fault spoils the context for good, and a wrong kernel may have overwritten its
            # inputs. If no new worker can start, the device is lost: that stops the run here,
            # before the failure is held against the schedule.
            self._drop_worker()
            self._ready_worker()
        return trial

    def finals(self, workload: Workload, finalists: Sequence[Schedule], seconds: float) -> Verdict:
        """Times the finalists, and the first few of them made portable or bounded.

        If that fails, an added schedule may be to blame, so the finalists are timed alone.
        """
        counterparts = (
            NNFUSION.counterpart(self._space(workload, schedule), schedule)
            for schedule in finalists[:_FINALISTS_WITH_COUNTERPARTS]
        )
        extended = list(dict.fromkeys([*finalists, *filter(None, counterparts)]))
        self.request_builds(workload, extended)
        built = [schedule for schedule in extended if not self._unbuilt(workload, schedule)]
        tried = [schedule for schedule in built if schedule in finalists]
        attempts = [built] if built == tried else [built, tried]
        for attempt in attempts:
            try:
                verdict = super().finals(workload, attempt, seconds)
            except FinalsError as error:
                self._drop_worker()
                failure = error
                continue
            other_work = rival(self._driver)
            if cause := other_work or throttling(self._driver):
                _log.warning(
                    "%s: its times on cuda:%d may be too long, since %s",
                    workload.name,
                    self._driver.ordinal,
                    cause,
                )
            return replace(verdict, busy=other_work is not None)
        raise failure

    def _ask(self, request: Request) -> dict[str, Any]:
        with device_lock(lock_name(self._driver.ordinal)):
            return super()._ask(request)

    def _default(self, workload: Workload) -> Schedule:
        return self._spaces(workload)[0].default

    def _space(self, workload: Workload, schedule: Schedule) -> Space:
        space = space_of(schedule, self._spaces(workload))
        assert space
        return space

    def _program(self, workload: Workload, schedule: Schedule) -> Program:
        return self._space(workload, schedule).program(schedule)

    def _unbuilt(self, workload: Workload, schedule: Schedule) -> str | None:
        try:
            return self.cubins.failure(self._program(workload, schedule))
        except BuildError as error:
            return str(error)
