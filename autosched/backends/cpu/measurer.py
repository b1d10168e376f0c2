"""Measures on a CPU, where TVM builds in this process and ONNX Runtime is the library."""

from collections.abc import Sequence

from autosched.backends.cpu.build import LlvmBuilder
from autosched.backends.cpu.cold import CpuColdWeights
from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.roofline import measure_limits
from autosched.backends.cpu.threads import use_threads
from autosched.backends.cpu.vendor import library_call
from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.measure.measurer import LibraryTimers, Measurer
from autosched.measure.records import LibraryForm
from autosched.measure.runner import FinalsError
from autosched.measure.timing import timer_of
from autosched.spaces.program import ChannelBlocks
from autosched.spaces.schedule import Schedule
from autosched.system.onnx_runtime import library_name
from autosched.workloads.base import Workload
from autosched.workloads.half_precision import Bfloat16


class CpuMeasurer(Measurer):
    on_host = True

    def __init__(self, machine: Machine, cold_bytes: int = 0) -> None:
        super().__init__(machine)
        use_threads(machine.threads)
        self._cold = CpuColdWeights(cold_bytes) if cold_bytes else None

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        harness = self._harness(workload)
        programs = map(harness.program, [harness.default, *schedules])
        LlvmBuilder(self.machine.device).request(programs)

    def limits(self) -> Limits:
        return measure_limits(self.machine)

    def _new_harness(self, workload: Workload) -> CpuHarness:
        return CpuHarness(workload, self.machine, self._cold)

    def _library(self, harness: CpuHarness) -> LibraryTimers:
        if not harness.workload.has_library_kernel:
            return {}
        output = harness.output.reshape(harness.expected.shape)
        call = library_call(harness.workload, harness.tensors, output, self.machine.threads)
        harness.spoil_output(ChannelBlocks())
        call()
        if mismatch := harness.mismatch(output):
            raise FinalsError(f"the library {mismatch}")
        # It has no BF16 on a CPU.
        other = " in float32" if isinstance(harness.workload, Bfloat16) else ""
        return {LibraryForm(library_name() + other): timer_of(call)}
