"""One workload's buffers on the CPU, kept from trial to trial."""

from functools import cached_property

import numpy as np

from autosched.backends.cpu.cold import ColdWeights
from autosched.backends.cpu.executable import Executable, aligned_copy, aligned_empty, output_buffer
from autosched.devices.machine import Machine
from autosched.measure.answer import Answer
from autosched.spaces.program import OUTPUT, Arrangement, Program
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload

_KEPT_ARRANGEMENTS = 6


class Rig(Answer):
    def __init__(
        self, workload: Workload, machine: Machine, cold: ColdWeights | None = None
    ) -> None:
        super().__init__(workload, machine)
        self._cold = cold if workload.constants else None
        self.output = output_buffer(workload.output_shape)
        self._arranged: dict[tuple[str, Arrangement], np.ndarray] = {}
        self._workspace: dict[str, np.ndarray] = {}

    @cached_property
    def anchor(self) -> Executable:
        return self.executable(self.default)

    def executable(self, schedule: Schedule) -> Executable:
        """Schedules share their buffers where they can, so that taking turns evicts little."""
        program = self.program(schedule)
        executable = Executable(
            program, self.machine.device, self._cold.take if self._cold else None
        )
        inputs = {name: self._arrange(name, program.arrangements[name]) for name in self.tensors}
        executable.bind({OUTPUT: self.output, **inputs, **self._scratch(program)})
        return executable

    def fault(self, executable: Executable) -> str | None:
        """Runs it, and says how its result is wrong. NaN shows up whatever it fails to write."""
        for buffer in (self.output, *self._scratch(executable.program).values()):
            buffer.fill(np.nan)
        executable.run()
        return self.mismatch(
            executable.program.output.restore(self.output, self.expected.shape),
            executable.program.tolerance,
        )

    def _arrange(self, name: str, arrangement: Arrangement) -> np.ndarray:
        buffer = self._arranged.pop((name, arrangement), None)
        if buffer is None:
            buffer = aligned_copy(arrangement.arrange(self.tensors[name]))
        self._arranged[name, arrangement] = buffer
        if len(self._arranged) > _KEPT_ARRANGEMENTS:
            del self._arranged[next(iter(self._arranged))]
        return buffer

    def _scratch(self, program: Program) -> dict[str, np.ndarray]:
        for name, elements in program.workspace.items():
            if name not in self._workspace or self._workspace[name].size < elements:
                self._workspace[name] = aligned_empty(elements)
        return {name: self._workspace[name][:size] for name, size in program.workspace.items()}
