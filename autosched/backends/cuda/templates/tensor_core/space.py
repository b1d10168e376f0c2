"""Defines the space of convolutions and matrix products on TF32 tensor cores, from sm_80 on."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property, partial

import numpy as np

from autosched.backends.cuda.cost import GpuCost
from autosched.backends.cuda.templates.pipelined.instructions import MMA_COLUMNS, MMA_ROWS
from autosched.backends.cuda.templates.split_sums import product_program
from autosched.backends.cuda.templates.tensor_core.code import (
    MMA_DEPTH,
    Blocks,
    GemmShape,
    tensor_core_kernel,
)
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
_REGISTER_PENALTY = 10  # The default counts a point with more registers as so many times slower.
_TENSOR_CORE_GAIN = 6  # They are roughly so many times as fast as the float32 units.
_OUTPUTS_THAT_FILL_AN_SM = 4096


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
        small = self.workload.output.size < _OUTPUTS_THAT_FILL_AN_SM * self.machine.device.sms
        return {
            "m_warps": (1, 2, 4),
            "n_warps": (1, 2, 4),
            "m_tiles": (1, 2, 4),
            "n_tiles": (1, 2, 4, 7, 8),
            "depth": (8, 16, 32),
            "split": (1, 2, 3, 4, 6, 8, 16) if small else (1,),
        }

    def _valid(self, knobs: Columns) -> np.ndarray:
        product = self._product
        blocks = Blocks(product, knobs)
        most_registers = np.minimum(_MOST_REGISTERS, MOST_BLOCK_REGISTERS // blocks.threads)
        shared_bytes = self.itemsize * sum(blocks.shared.values())
        return np.asarray(
            (blocks.registers <= most_registers)
            & (shared_bytes <= self.machine.device.shared_bytes_per_block)
            & (blocks.rows <= max(MMA_ROWS, 2 * product.rows - 1))
            & (blocks.columns <= max(MMA_COLUMNS, 2 * product.columns - 1))
            & (blocks.steps * (knobs["split"] - 1) * knobs["depth"] < product.depth)
        )

    def _heuristic(self) -> dict[str, int]:
        points = self._every_point
        cost = self._cost(self._columns(points))
        penalty = np.where(cost.registers <= _DEFAULT_REGISTERS, 1, _REGISTER_PENALTY)
        cycles = np.round(cost.cycles) * penalty
        return dict(zip(self.choices, points[np.argmin(cycles)].tolist(), strict=True))

    def _cost(self, knobs: Columns) -> GpuCost:
        blocks = Blocks(self._product, knobs)
        fetched = self.itemsize * knobs["depth"] * (blocks.rows + blocks.columns)
        loads = knobs["depth"] // MMA_DEPTH * blocks.held
        fmas = blocks.sums * knobs["depth"] / _TENSOR_CORE_GAIN
        return GpuCost(
            gpu=self.machine.device,
            threads=blocks.threads,
            blocks=math.prod(blocks.grid),
            steps=blocks.steps,
            accumulators=blocks.sums,
            registers=blocks.registers,
            shared_bytes=self.itemsize * sum(blocks.shared.values()),
            fmas=fmas,
            shared_loads=loads,
            shared_cycles=loads,
            fetches=sum(blocks.rounds.values()),
            fetched_bytes=fetched,
            useful_fetched_bytes=fetched,
            stored_bytes=self.itemsize * blocks.rows * blocks.columns,
            unrolled=fmas,
            prefetch=1,
            split=knobs["split"],
            portable=0,
        )

    def program(self, schedule: Schedule) -> Program:
        blocks = Blocks(self._product, schedule.knobs)
        kernel_with = partial(tensor_core_kernel, self.workload, blocks)
        return product_program(self.workload, schedule.knobs["split"], kernel_with)
