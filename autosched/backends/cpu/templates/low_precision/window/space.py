"""Defines the template for depthwise convolution and pooling in INT8 and BF16."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.backends.cpu.dot_instructions import dot_instruction
from autosched.backends.cpu.templates.low_precision.window.columns import ColumnTiles
from autosched.backends.cpu.templates.streams.space import Streamed
from autosched.devices.machine import Machine
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.quantized import Quantized
from autosched.workloads.tensor import FLOAT32

_MOST_PIXELS = 14
# A tile of several pixels has its taps unrolled, and each tile at an edge has code of its own.
_MOST_UNROLLED_WIDTH = 7
_MOST_EDGE_TILES = 4


class ChannelsLastWindow(Streamed):
    """A tile is `tile_pixels` of a row, by `vectors` of channels."""

    template = "cpu.low_precision.window"
    workload: LowPrecision

    def __init__(self, workload: LowPrecision, machine: Machine) -> None:
        super().__init__(workload, machine)
        assert isinstance(workload.operation, Conv2d | Pool2d)
        self.window = workload.operation
        on_bytes = isinstance(workload, Quantized) and workload.is_max_pool
        self.lanes = self.cpu.lanes(workload.stored if on_bytes else FLOAT32)

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        operation = workload.operation if isinstance(workload, LowPrecision) else None
        is_depthwise = isinstance(operation, Conv2d) and operation.depthwise
        return is_depthwise or isinstance(operation, Pool2d)

    @property
    def _row_vectors(self) -> int:
        return self.window.channels // self.lanes

    def _choices(self) -> dict[str, Iterable[int]]:
        window = self.window
        is_unrolled = window.kernel[1] <= _MOST_UNROLLED_WIDTH
        most = min(_MOST_PIXELS, window.out_image[1]) if is_unrolled else 1
        several = (
            pixels
            for pixels in range(2, most + 1)
            if len(ColumnTiles(window, pixels).edges) <= _MOST_EDGE_TILES
        )
        return super()._choices() | {"tile_pixels": [1, *several]}

    def _valid(self, knobs: Columns) -> np.ndarray:
        return knobs["tile_pixels"] * knobs["vectors"] <= self.cpu.registers - 2

    def _heuristic(self) -> dict[str, int]:
        heights = self.choices["tile_pixels"].tolist()
        # Two vectors narrow to bytes together. A lone pixel needs more to keep the core busy.
        vectors = 4 if heights == [1] else 2
        pixels = min(
            (height for height in heights if height * vectors <= self.cpu.registers - 2),
            key=lambda height: (math.ceil(self.window.out_image[1] / height), height),
        )
        return super()._heuristic() | {"tile_pixels": pixels, "vectors": vectors}

    def _cost(self, knobs: Columns) -> CpuCost:
        cost = super()._cost(knobs)
        pixels = knobs["tile_pixels"]
        return replace(cost, tile_pixels=pixels, tiles=cost.tiles / pixels)

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.low_precision.program import channels_last_program
        from autosched.backends.cpu.templates.low_precision.window.code import FloatTaps, WindowCore

        width, threads = self._width_and_threads(schedule)
        core = WindowCore(
            workload=self.workload,
            dot=dot_instruction(self.cpu, FLOAT32, FLOAT32),
            pixels=schedule.knobs["tile_pixels"],
            width=width,
            threads=threads,
        )
        weights = FloatTaps() if isinstance(self.window, Conv2d) else None
        return channels_last_program(
            self.workload, self.cpu, core, threads=threads, weights=weights, scratch={}
        )
