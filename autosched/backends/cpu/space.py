"""Holds the base class of the CPU's templates."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.backends.cpu.dot_instructions import DotInstruction, dot_instruction
from autosched.devices.cpu import Cpu
from autosched.devices.machine import Machine
from autosched.spaces.space import Columns, Space
from autosched.workloads.base import Workload


class CpuSpace(Space):
    def __init__(self, workload: Workload, machine: Machine) -> None:
        super().__init__(workload, machine)
        self.cpu: Cpu = machine.device
        self.lanes = self.cpu.lanes(workload.dtype)

    @cached_property
    def dot(self) -> DotInstruction:
        """Returns the instruction that the microkernel multiplies this workload's types with."""
        return dot_instruction(self.cpu, self.workload.dtype, self.workload.dtype)

    @abstractmethod
    def _cost(self, knobs: Columns) -> CpuCost: ...

    def cost(self, points: np.ndarray) -> CpuCost:
        return self._cost(self._columns(points))
