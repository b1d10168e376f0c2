"""The equal GPUs of this machine, which share their builds."""

from collections.abc import Mapping, Sequence

from autosched.backends.cuda.runner import CudaRunner
from autosched.devices.limits import Limits
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload


class GpuPool:
    is_alone = False
    patience_s: float = 0

    def __init__(self, runners: Mapping[str, CudaRunner]) -> None:
        self._runners, self._first = runners, next(iter(runners.values()))

    def runners(self) -> Mapping[str, CudaRunner]:
        return self._runners

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        self._first.request_builds(workload, schedules)

    def limits(self) -> Limits:
        return Limits.of_gpu(self._first.machine.device)
