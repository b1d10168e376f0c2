"""Checks and times kernels on a GPU. They come already built."""

from collections.abc import Sequence
from pathlib import Path

from autosched.backends.cuda.cold import GpuColdWeights
from autosched.backends.cuda.cubins import Cubins
from autosched.backends.cuda.driver import Driver
from autosched.backends.cuda.harness import GpuHarness
from autosched.backends.cuda.nnfusion import NNFUSION
from autosched.backends.cuda.vendor import library_timers
from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.measure.measurer import LibraryTimers, Measurer
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload


class GpuMeasurer(Measurer):
    on_host = False
    constraint = NNFUSION

    def __init__(self, machine: Machine, ordinal: int, cubins: str, cold_bytes: int) -> None:
        super().__init__(machine)
        self._driver = Driver(ordinal)
        self._cubins = Cubins(Path(cubins))
        self._driver.open()
        self._cold = GpuColdWeights(self._driver, cold_bytes) if cold_bytes else None

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        """Works out the reference while the parent builds."""
        _ = self._harness(workload).expected

    def limits(self) -> Limits:
        return self.machine.device.stated_limits

    def _new_harness(self, workload: Workload) -> GpuHarness:
        return GpuHarness(workload, self.machine, self._driver, self._cubins, self._cold)

    def _library(self, harness: GpuHarness) -> LibraryTimers:
        return library_timers(harness, self.machine.device, self._driver)
