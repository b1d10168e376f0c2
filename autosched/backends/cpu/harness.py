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
from autosched.workloads.tensor import DType

_KEPT_PACKINGS = 6
_TOP_BIT = 0x80


class CpuHarness(Harness):
    def __init__(
        self, workload: Workload, machine: Machine, cold: CpuColdWeights | None = None
    ) -> None:
        super().__init__(spaces_among(TEMPLATES, workload, machine), LlvmBuilder(machine.device))
        self._cold = cold if "weights" in workload.constants else None
        self.output = aligned_empty(workload.output)
        self._packed = lru_cache(max(_KEPT_PACKINGS, len(self.tensors) + 2))(
            partial(_packed, self.tensors)
        )
        self._workspace: dict[tuple[str, DType], np.ndarray] = {}

    def load(self, binary: Binary) -> CpuExecutable:
        """Binds a binary to buffers that schedules share, so that taking turns evicts little."""
        program = binary.program
        executable = CpuExecutable(binary, self._cold.take if self._cold else None)
        inputs = {name: self._packed(name, program.packings[name]) for name in self.tensors}
        executable.bind({OUTPUT: self.output, **inputs, **self._scratch(program)})
        return executable

    def _result(self, executable: CpuExecutable) -> np.ndarray:
        for buffer in self._scratch(executable.program).values():
            _spoil(buffer)
        self.spoil_output(executable.program.output)
        executable.run()
        return executable.program.output.unpack(self.output, self.workload.output_shape)

    def _further_result(self, executable: CpuExecutable, name: str) -> np.ndarray:
        return self._scratch(executable.program)[name]

    def spoil_output(self, packing: Packing) -> None:
        """Makes every element of the output wrong, so that an unwritten one shows."""
        if self.output.itemsize > 1:
            _spoil(self.output)
        else:  # Bytes have no NaN, so each gets the value that is half their range away.
            self.output.view(np.uint8)[:] = packing.pack(self.expected).view(np.uint8) ^ _TOP_BIT

    def _scratch(self, program: Program) -> dict[str, np.ndarray]:
        buffers = {}
        for name, tensor in program.workspace.items():
            key = name, tensor.dtype
            if key not in self._workspace or self._workspace[key].size < tensor.size:
                self._workspace[key] = aligned_empty(tensor)
            buffers[name] = self._workspace[key][: tensor.size]
        return buffers


def _spoil(buffer: np.ndarray) -> None:
    """Sets every bit, which is a NaN in float32 and in BF16."""
    buffer.view(np.int8).fill(-1)


def _packed(tensors: Mapping[str, np.ndarray], name: str, packing: Packing) -> np.ndarray:
    return aligned_copy(packing.pack(tensors[name]))
