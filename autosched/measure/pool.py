"""Defines the pool of devices that one run measures on."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from autosched.devices.limits import Limits
from autosched.measure.runner import Runner
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload


class Pool(Protocol):
    """Holds devices of one kind. Of several, one whose runner raises `AutoschedError` is lost."""

    # A lone device may be this process's own CPU, so nothing else is done while it measures.
    is_alone: bool
    patience_s: float  # How long to wait for a device when there is none.

    def runners(self) -> Mapping[str, Runner]:
        """Returns the runners of the devices that are there now, by name."""

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        """Hints that some device measures these soon."""

    def limits(self) -> Limits | None: ...


class LoneDevice:
    is_alone = True
    patience_s: float = 0

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def runners(self) -> Mapping[str, Runner]:
        return {str(self._runner.machine): self._runner}

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        self._runner.prepare(workload, schedules)

    def limits(self) -> Limits | None:
        return self._runner.limits()
