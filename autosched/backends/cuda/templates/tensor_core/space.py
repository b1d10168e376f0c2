"""Convolutions and matrix products on TF32 tensor cores, from sm_80 on: knobs and default."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property, partial

import numpy as np

from autosched.backends.cuda.cost import GpuCost
from autosched.backends.cuda.templates.split_sums import product_program
from autosched.backends.cuda.templates.tensor_core.code import Blocks, GemmShape, tensor_core_kernel
from autosched.devices.gpu import MOST_BLOCK_REGISTERS, MOST_GRID
from autosched.devices.machine import Machine
from autosched.devices.precision import Algorithm
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, Space
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Matmul

_MOST_REGISTERS = 200
_DEFAULT_REGISTERS = 128
_TENSOR_CORE_GAIN = 6  # Roughly, over the float32 units.


class TensorCores(Space):
    template = "cuda.tf32"
    version = 1
    algorithm = Algorithm.TF32
    workload: Conv2d | Matmul

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        if "tf32" not in machine.device.features:
            return False
        if isinstance(workload, Conv2d) and (workload.groups > 1 or not workload.is_plain):
            return False
        return (
            isinstance(workload, Conv2d | Matmul) and GemmShape.of(workload).batch <= MOST_GRID[2]
        )

    @cached_property
    def _product(self) -> GemmShape:
        return GemmShape.of(self.workload)

    def _choices(self) -> Mapping[str, Iterable[int]]:
        small = self.workload.output.size < 4096 * self.machine.device.sms
        return {
            "m_warps": (1, 2, 4),
            "n_warps": (1, 2, 4),
            "m_tiles": (1, 2, 4),
            "n_tiles": (1, 2, 4, 7, 8),
            "depth": (8, 16, 32),
            "split": (1, 2, 3, 4, 6, 8, 16) if small else (1,),
        }

    def _valid(self, knobs: Columns) -> np.ndarray:
        b, product = Blocks(self._product, knobs), self._product
        return np.asarray(
            (b.registers <= np.minimum(_MOST_REGISTERS, MOST_BLOCK_REGISTERS // b.threads))
            & (self.itemsize * sum(b.shared.values()) <= self.machine.device.shared_bytes_per_block)
            & (b.rows <= max(16, 2 * product.rows - 1))
            & (b.columns <= max(8, 2 * product.columns - 1))
            & (b.steps * (knobs["split"] - 1) * knobs["depth"] < product.depth)
        )

    def _heuristic(self) -> dict[str, int]:
        points = self._every_point
        cost = self._cost(self._columns(points))
        cycles = np.round(cost.cycles) * np.where(cost.registers <= _DEFAULT_REGISTERS, 1, 10)
        return dict(zip(self.choices, points[np.argmin(cycles)].tolist(), strict=True))

    def _cost(self, knobs: Columns) -> GpuCost:
        b = Blocks(self._product, knobs)
        fetched = self.itemsize * knobs["depth"] * (b.rows + b.columns)
        loads = knobs["depth"] // 8 * (4 * knobs["m_tiles"] + 2 * knobs["n_tiles"])
        fmas = b.sums * knobs["depth"] / _TENSOR_CORE_GAIN
        return GpuCost(
            gpu=self.machine.device,
            threads=b.threads,
            blocks=math.prod(b.grid),
            steps=b.steps,
            accumulators=b.sums,
            registers=b.registers,
            shared_bytes=self.itemsize * sum(b.shared.values()),
            fmas=fmas,
            shared_loads=loads,
            shared_cycles=loads,
            fetches=sum(b.rounds.values()),
            fetched_bytes=fetched,
            useful_fetched_bytes=fetched,
            stored_bytes=self.itemsize * b.rows * b.columns,
            unrolled=fmas,
            prefetch=1,
            split=knobs["split"],
            portable=0,
        )

    def program(self, schedule: Schedule) -> Program:
        blocks = Blocks(self._product, schedule.knobs)
        kernel_with = partial(tensor_core_kernel, self.workload, blocks)
        return product_program(self.workload, schedule.knobs["split"], kernel_with)
