"""Assembles a program from a core, the stages that prepare its operands, and any that unpacks."""

from collections.abc import Mapping

from autosched.backends.cpu.relayout import Unpack
from autosched.devices.cpu import Cpu
from autosched.spaces.program import (
    OUTPUT,
    ChannelBlocks,
    Packing,
    Program,
    Stage,
    StageCode,
    packings_of,
)
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Matmul
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.tensor import Tensor


class ProgramBuilder:
    def __init__(self, workload: Conv2d | Matmul | Pool2d, cpu: Cpu) -> None:
        self._workload = workload
        self._cpu = cpu
        self._stages: list[Stage] = []
        self._workspace: dict[str, Tensor] = {}
        # The buffer that the core reads for each of its operands, in the order of its parameters.
        self._sources: dict[str, str] = {
            name: name for name in ("data", "weights", "bias") if name in workload.operands
        }

    def prepare(self, name: str, code: StageCode, *, operand: str, buffer: str, size: int) -> None:
        """Adds a stage that turns an operand into a buffer, which later stages read instead."""
        self._stages.append(Stage(name, code, (self._sources[operand],), (buffer,)))
        self._sources[operand] = buffer
        self._allocate(buffer, size)

    def finish(
        self,
        core: StageCode,
        *,
        constants: Mapping[str, Packing],
        scratch: Mapping[str, int] | None = None,
        unpack: Unpack | None = None,
    ) -> Program:
        """Returns the program. Any `unpack` stage applies the epilogue after the bias."""
        workload = self._workload
        scratch = scratch or {}
        for name, size in scratch.items():
            self._allocate(name, size)
        reads = tuple(self._sources.values())
        late_operands = tuple(name for name in workload.operands if name not in self._sources)
        if unpack:
            self._allocate("blocked", unpack.blocked_elements)
            self._stages.append(Stage("core", core, reads, ("blocked", *scratch)))
            self._stages.append(Stage("unpack", unpack, ("blocked", *late_operands), (OUTPUT,)))
        else:
            self._stages.append(Stage("core", core, reads + late_operands, (OUTPUT, *scratch)))
        inputs = packings_of(workload.inputs, self._cpu)
        output = ChannelBlocks.of(workload.output, self._cpu)
        return Program(tuple(self._stages), {**constants, **inputs}, output, self._workspace)

    def _allocate(self, name: str, size: int) -> None:
        self._workspace[name] = Tensor.flat(size, self._workload.dtype)
