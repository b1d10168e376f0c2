"""Defines the Winograd template for 3x3 convolutions in INT8 and BF16."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.templates.low_precision.blocking import Sizes
from autosched.backends.cpu.templates.low_precision.cost import product_cost
from autosched.backends.cpu.templates.low_precision.space import PanelSpace, as_convolution
from autosched.devices.machine import Machine
from autosched.devices.precision import Algorithm
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.spaces.whole_winograd import WHOLE_WINOGRAD
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.quantized import Quantized
from autosched.workloads.sizes import ceil_div, round_up
from autosched.workloads.tensor import FLOAT32, INT16

_LEAST_CHANNELS = 8
# These are the cycles for each point of a tile, and each vector of its channels or filters.
_INPUT_CYCLES = 2.5
_OUTPUT_CYCLES = 2.0


class PanelWinograd(PanelSpace):
    template = "cpu.low_precision.winograd"
    algorithm = Algorithm.WINOGRAD

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        conv = as_convolution(workload) if isinstance(workload, LowPrecision) else None
        if not conv or (isinstance(workload, Quantized) and workload.asymmetric):
            return False
        return (
            conv.kernel == (3, 3)
            and conv.dilation == (1, 1)
            and conv.groups == 1
            and min(conv.channels, conv.filters) >= _LEAST_CHANNELS
            and bool(_output_tiles(workload, conv))
        )

    def _takes(self, dot: DotInstruction) -> bool:
        wanted = INT16 if isinstance(self.workload, Quantized) else FLOAT32
        return dot.broadcast == dot.vector == wanted

    def _choices(self) -> dict[str, Iterable[int]]:
        return super()._choices() | {"output_tile": _output_tiles(self.workload, self.conv)}

    def _sizes(self, knobs: Columns) -> Sizes:
        conv, size = self.conv, knobs["output_tile"]
        return Sizes(
            groups=1,
            points=((size - 1) * conv.stride[0] + conv.kernel[0]) ** 2,
            rows=conv.batch * math.prod(ceil_div(length, size) for length in conv.out_image),
            depth=round_up(conv.channels, self._of_instruction(knobs, lambda dot: dot.step)),
            columns=conv.filters,
        )

    @cached_property
    def starting_points(self) -> list[Schedule]:
        return self._likeliest_of_each("output_tile")

    def _cost(self, knobs: Columns) -> CpuCost:
        blocking = self._blocking(knobs)
        sizes = blocking.sizes
        values = 1.0 * sizes.points * sizes.rows
        row_vector = self.cpu.lanes(INT16 if isinstance(self.workload, Quantized) else FLOAT32)
        inward = _INPUT_CYCLES * blocking.column_chunks * ceil_div(sizes.depth, row_vector)
        outward = _OUTPUT_CYCLES * np.ceil(sizes.columns / self.lanes)
        copied, cycles = values * sizes.depth, values * (inward + outward)
        cost = product_cost(self.workload, self.cpu, blocking, copied=copied, other_cycles=cycles)
        return replace(cost, output_tile=knobs["output_tile"])

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.low_precision.program import channels_last_program
        from autosched.backends.cpu.templates.low_precision.windows import Windows
        from autosched.backends.cpu.templates.low_precision.winograd import code

        conv, panels = self.conv, self.panels(schedule)
        size = schedule.knobs["output_tile"]
        algorithm = WHOLE_WINOGRAD[conv.stride][size]
        tap_length = panels.row_vectors * panels.row_vector
        windows = replace(
            Windows.of(conv, self.workload, panels.dot, length=panels.points * tap_length),
            grid=(ceil_div(conv.out_image[0], size), ceil_div(conv.out_image[1], size)),
            kernel=(algorithm.side, algorithm.side),
            stride=(size * conv.stride[0], size * conv.stride[1]),
            tap_length=tap_length,
        )
        core = code.WinogradCore(
            self.workload, panels, windows, tile_windows=1, algorithm=algorithm
        )
        return channels_last_program(
            self.workload,
            self.cpu,
            core,
            threads=panels.threads,
            weights=code.TransformedFilters(
                panels.dot, 1, panels.depth, panels.tile_columns, algorithm
            ),
            scratch=core.scratch,
        )


def _output_tiles(workload: Workload, conv: Conv2d) -> list[int]:
    """Returns the tile sizes for this stride, without any in which sums of bytes could overflow."""
    return [
        size
        for size, algorithm in WHOLE_WINOGRAD.get(conv.stride, {}).items()
        if not isinstance(workload, Quantized) or workload.terms <= algorithm.most_terms
    ]
