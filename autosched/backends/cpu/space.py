"""The base of the CPU's templates."""

from abc import abstractmethod

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.devices.cpu import Cpu
from autosched.devices.machine import Machine
from autosched.spaces.space import Columns, Space
from autosched.workloads.base import Workload


class CpuSpace(Space):
    def __init__(self, workload: Workload, machine: Machine) -> None:
        super().__init__(workload, machine)
        self.cpu: Cpu = machine.device
        self.lanes = self.cpu.lanes(workload.dtype)

    @abstractmethod
    def _cost(self, knobs: Columns) -> CpuCost: ...

    def cost(self, points: np.ndarray) -> CpuCost:
        return self._cost(self._columns(points))
