"""One workload's buffers on the CPU, kept from trial to trial."""

from functools import cached_property

import numpy as np

from autosched.backends.cpu.cold import CpuColdWeights
from autosched.backends.cpu.executable import CpuExecutable, aligned_copy, aligned_empty
from autosched.devices.machine import Machine
from autosched.measure.reference import ReferenceData
from autosched.spaces.program import OUTPUT, Packing, Program
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload

_KEPT_PACKINGS = 6


class CpuHarness(ReferenceData):
    def __init__(
        self, workload: Workload, machine: Machine, cold: CpuColdWeights | None = None
    ) -> None:
        super().__init__(workload, machine)
        self._cold = cold if workload.constants else None
        self.output = aligned_empty(workload.output)
        self._packed: dict[tuple[str, Packing], np.ndarray] = {}
        self._workspace: dict[str, np.ndarray] = {}

    @cached_property
    def anchor(self) -> CpuExecutable:
        return self.executable(self.default)

    def executable(self, schedule: Schedule) -> CpuExecutable:
        """Schedules share their buffers where they can, so that taking turns evicts little."""
        program = self.program(schedule)
        executable = CpuExecutable(
            program, self.machine.device, self._cold.take if self._cold else None
        )
        inputs = {name: self._pack(name, program.packings[name]) for name in self.tensors}
        executable.bind({OUTPUT: self.output, **inputs, **self._scratch(program)})
        return executable

    def fault(self, executable: CpuExecutable, tolerance: float) -> str | None:
        """Runs it, and says how its result is wrong. NaN shows up whatever it fails to write."""
        for buffer in (self.output, *self._scratch(executable.program).values()):
            buffer.fill(np.nan)
        executable.run()
        return self.mismatch(
            executable.program.output.unpack(self.output, self.expected.shape),
            tolerance,
        )

    def _pack(self, name: str, packing: Packing) -> np.ndarray:
        buffer = self._packed.pop((name, packing), None)
        if buffer is None:
            buffer = aligned_copy(packing.pack(self.tensors[name]))
        self._packed[name, packing] = buffer
        if len(self._packed) > _KEPT_PACKINGS:
            del self._packed[next(iter(self._packed))]
        return buffer

    def _scratch(self, program: Program) -> dict[str, np.ndarray]:
        for name, tensor in program.workspace.items():
            if name not in self._workspace or self._workspace[name].size < tensor.size:
                self._workspace[name] = aligned_empty(tensor)
        return {name: self._workspace[name][: t.size] for name, t in program.workspace.items()}
