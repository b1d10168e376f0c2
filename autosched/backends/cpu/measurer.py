"""The bench for a CPU, where TVM builds in this process and ONNX Runtime is the library."""

from collections.abc import Sequence

import numpy as np

from autosched.backends.cpu.build import build_stages
from autosched.backends.cpu.cold import ColdWeights
from autosched.backends.cpu.harness import Rig
from autosched.backends.cpu.roofline import measure_limits
from autosched.backends.cpu.threads import use_threads
from autosched.backends.cpu.vendor import library_call, library_name
from autosched.devices.machine import Machine
from autosched.measure.bench import Bench, LibraryTimers
from autosched.measure.records import LibraryForm, Limits
from autosched.measure.runner import FinalsError
from autosched.measure.timing import timer_of
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload


class CpuBench(Bench):
    def __init__(self, machine: Machine, cold_bytes: int = 0) -> None:
        super().__init__(machine)
        use_threads(machine.threads)
        self._cold = ColdWeights(cold_bytes) if cold_bytes else None

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        build_stages(map(self._rig(workload).program, schedules), self.machine.device)

    def limits(self) -> Limits:
        return measure_limits(self.machine)

    def _new_rig(self, workload: Workload) -> Rig:
        return Rig(workload, self.machine, self._cold)

    def _library(self, rig: Rig) -> LibraryTimers:
        output = rig.output.reshape(rig.expected.shape)
        call = library_call(rig.workload, rig.tensors, output, self.machine.threads)
        output.fill(np.nan)
        call()
        if mismatch := rig.mismatch(output):
            raise FinalsError(f"the library {mismatch}")
        return {LibraryForm(library_name()): timer_of(call)}
