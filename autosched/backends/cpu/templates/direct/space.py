"""Defines what the direct convolution template adds to the knobs of a blocked product."""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from autosched.backends.cpu.templates.direct.blocking import (
    DirectBlocking,
    gemm_of,
    plain_depth,
    reads_single_pixels,
)
from autosched.backends.cpu.templates.gemm.blocking import Gemm
from autosched.backends.cpu.templates.gemm.space import GemmSpace, TileShape
from autosched.devices.machine import Machine
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, columns_of
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.tensor import BLOCKED, PLAIN

_MOST_INPUT_BLOCK = 32
_MOST_UNROLL = 4
# Pixels of a tile that crosses rows each take an address register, and x86 has few.
_MOST_GATHERED_PIXELS = 8
_GATHERING_PENALTY = 1.01


class DirectConv2d(GemmSpace):
    template = "cpu.conv2d.direct"
    version = 1
    workload: Conv2d

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        if not isinstance(workload, Conv2d) or workload.depthwise:
            return False
        sizes = (workload.group_channels, workload.group_filters)
        sides = zip(workload.layouts, sizes, strict=True)
        block = machine.device.channel_block
        return all(layout == PLAIN or size % block == 0 for layout, size in sides)

    @cached_property
    def gemm(self) -> Gemm:
        return gemm_of(self.workload)

    @property
    def _strips(self) -> list[int]:
        height, width = self.workload.out_image
        return [width, height * width] if height > 1 else [width]

    def _own_choices(self) -> dict[str, Iterable[int]]:
        conv = self.workload
        depth = plain_depth(conv)
        return {
            "input_block": self._input_blocks(),
            "unroll": {1, 2, 4, depth} if depth <= _MOST_UNROLL else {1, 2, 4},
            "fuse_unpack": [0, 1] if conv.output.layout == PLAIN else [0],
        }

    def _input_blocks(self) -> list[int]:
        if self.workload.data.layout == BLOCKED:
            return [self.cpu.channel_block]
        channels = self.workload.group_channels
        blocks = (self.lanes * vectors for vectors in (1, 2, 4))
        # Blocks that would be padded by more than a quarter cannot win.
        return [1, *(b for b in blocks if b <= _MOST_INPUT_BLOCK and -channels % b <= channels / 4)]

    def _blocking(self, knobs: Columns) -> DirectBlocking:
        return DirectBlocking(self.workload, self.dot, self.machine, knobs)

    def _valid(self, knobs: Columns) -> np.ndarray:
        blocking = self._blocking(knobs)
        gathers_too_many = blocking.gathers & (knobs["tile_pixels"] > _MOST_GATHERED_PIXELS)
        return self._valid_blocking(blocking) & ~gathers_too_many

    def _heuristic(self) -> dict[str, int]:
        knobs = super()._heuristic()
        # Storing NCHW from the registers saves a large output a trip through memory, unless each
        # store fills so little of a vector that its cache lines are fetched many times over.
        if self.itemsize * self.gemm.columns * self.gemm.rows > self.cpu.l2_bytes:
            fuse_unpack = 2 * knobs["tile_pixels"] >= self.lanes
        else:
            fuse_unpack = self.gemm.depth <= knobs["channel_span"]
        return knobs | {"fuse_unpack": int(fuse_unpack)}

    def _tile_cost(self, tile: TileShape) -> float:
        if not tile.flat or reads_single_pixels(self.workload):
            return super()._tile_cost(tile)
        if tile.rows > _MOST_GATHERED_PIXELS:
            return math.inf
        return _GATHERING_PENALTY * super()._tile_cost(tile)

    def program(self, schedule: Schedule) -> Program:
        # Imported here because it loads TVM, which the search itself does not need.
        from autosched.backends.cpu.templates.direct.code import direct_program

        return direct_program(self._blocking(columns_of(schedule)))
