"""Holds one workload's buffers on the GPU."""

import numpy as np

from autosched.backends.cuda.cold import GpuColdWeights
from autosched.backends.cuda.cubins import Cubins
from autosched.backends.cuda.driver import Buffer, Driver
from autosched.backends.cuda.executable import GpuExecutable
from autosched.backends.cuda.template_list import TEMPLATES
from autosched.devices.machine import Machine
from autosched.measure.builder import Binary
from autosched.measure.harness import Harness
from autosched.spaces.program import OUTPUT, Packing
from autosched.spaces.space import spaces_among
from autosched.workloads.base import Workload
from autosched.workloads.tensor import BUFFER_DTYPES, Tensor

_FURTHER_PACKINGS = 8  # A pipelined product packs its weights in many ways.


class GpuHarness(Harness):
    def __init__(
        self,
        workload: Workload,
        machine: Machine,
        driver: Driver,
        cubins: Cubins,
        cold: GpuColdWeights | None,
    ) -> None:
        super().__init__(spaces_among(TEMPLATES, workload, machine), cubins)
        self._cold = cold if workload.constants else None
        self._driver = driver
        self._output = Buffer(driver, workload.output)
        self._uploaded: dict[tuple[str, Packing], Buffer] = {}

    def load(self, binary: Binary) -> GpuExecutable:
        program = binary.program
        inputs = {name: self._upload(name, program.packings[name]) for name in self.tensors}
        buffers = {OUTPUT: self._output, **inputs}
        return GpuExecutable(binary, self._driver, buffers, self._cold)

    def _upload(self, name: str, packing: Packing) -> Buffer:
        """Returns the packed tensor. Those that were used longest ago make room for it."""
        if (buffer := self._uploaded.pop((name, packing), None)) is None:
            array = np.ascontiguousarray(packing.pack(self.tensors[name]))
            buffer = Buffer(self._driver, Tensor.flat(array.size, BUFFER_DTYPES[array.dtype.name]))
            self._driver.upload(buffer.pointer, array)
        self._uploaded[name, packing] = buffer
        if len(self._uploaded) > len(self.tensors) + _FURTHER_PACKINGS:
            del self._uploaded[next(iter(self._uploaded))]
        return buffer

    def _result(self, executable: GpuExecutable) -> np.ndarray:
        for buffer in (self._output, *executable.workspace.values()):
            self._driver.spoil(buffer)
        executable.run()
        output = self.workload.output
        result = np.empty(output.size, output.dtype.name)
        self._driver.download(self._output.pointer, result)
        return executable.program.output.unpack(result, output.shape)

    def _further_result(self, executable: GpuExecutable, name: str) -> np.ndarray:
        buffer = executable.workspace[name]
        result = np.empty(buffer.tensor.size, buffer.tensor.dtype.name)
        self._driver.download(buffer.pointer, result)
        return result
