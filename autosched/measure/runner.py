"""Defines what the search needs from whatever does the measuring."""

from collections.abc import Sequence
from typing import Protocol

from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError
from autosched.measure.records import Trial, Verdict
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload


class FinalsError(AutoschedError):
    """A kernel's finalists could not be timed. The other kernels go on."""


class OutOfTimeError(Exception):
    """The time budget ended during a measurement. That is no fault of the schedule."""


class Runner(Protocol):
    machine: Machine
    origin: str  # Stored with each record: `measured`, or `replayed`.

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        """Hints that these are measured next, so that they can be built side by side."""

    def measure(self, workload: Workload, schedule: Schedule, best_ratio: float | None) -> Trial:
        """Builds, checks and times a schedule, with less care the further it is from the best."""

    def finals(self, workload: Workload, finalists: Sequence[Schedule], seconds: float) -> Verdict:
        """Times the finalists, which include the default schedule, beside the library."""

    def limits(self) -> Limits | None:
        """Returns the most that the device can do, or None if that cannot be found out."""
