"""Keeps one workload's buffers on the CPU from trial to trial."""

from collections.abc import Mapping
from functools import lru_cache, partial

import numpy as np

from autosched.backends.cpu.build import LlvmBuilder
from autosched.backends.cpu.cold import CpuColdWeights
from autosched.backends.cpu.executable import CpuExecutable, aligned_copy, aligned_empty
from autosched.backends.cpu.template_list import TEMPLATES
from autosched.devices.machine import Machine
from autosched.measure.builder import Binary
from autosched.measure.harness import Harness
from autosched.spaces.program import OUTPUT, Packing, Program
from autosched.spaces.space import spaces_among
from autosched.workloads.base import Workload

_KEPT_PACKINGS = 6


class CpuHarness(Harness):
    def __init__(
        self, workload: Workload, machine: Machine, cold: CpuColdWeights | None = None
    ) -> None:
        super().__init__(spaces_among(TEMPLATES, workload, machine), LlvmBuilder(machine.device))
        self._cold = cold if workload.constants else None
        self.output = aligned_empty(workload.output)
        self._packed = lru_cache(_KEPT_PACKINGS)(partial(_packed, self.tensors))
        self._workspace: dict[str, np.ndarray] = {}

    def load(self, binary: Binary) -> CpuExecutable:
        """Binds a binary to buffers that schedules share, so that taking turns evicts little."""
        program = binary.program
        executable = CpuExecutable(binary, self._cold.take if self._cold else None)
        inputs = {name: self._packed(name, program.packings[name]) for name in self.tensors}
        executable.bind({OUTPUT: self.output, **inputs, **self._scratch(program)})
        return executable

    def _result(self, executable: CpuExecutable) -> np.ndarray:
        for buffer in (self.output, *self._scratch(executable.program).values()):
            buffer.fill(np.nan)
        executable.run()
        return executable.program.output.unpack(self.output, self.workload.output_shape)

    def _scratch(self, program: Program) -> dict[str, np.ndarray]:
        for name, tensor in program.workspace.items():
            if name not in self._workspace or self._workspace[name].size < tensor.size:
                self._workspace[name] = aligned_empty(tensor)
        return {name: self._workspace[name][: t.size] for name, t in program.workspace.items()}


def _packed(tensors: Mapping[str, np.ndarray], name: str, packing: Packing) -> np.ndarray:
    return aligned_copy(packing.pack(tensors[name]))
