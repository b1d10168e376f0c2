"""Defines the templates that use Strassen's algorithm: for INT8 products, and for dense layers."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.backends.cpu.dot_instructions import DotInstruction, instructions_of
from autosched.backends.cpu.templates.low_precision.blocking import Sizes
from autosched.backends.cpu.templates.low_precision.cost import product_cost
from autosched.backends.cpu.templates.low_precision.panels import Panels
from autosched.backends.cpu.templates.low_precision.space import (
    PanelSpace,
    as_convolution,
    shared_tile_vectors,
)
from autosched.devices.machine import Machine
from autosched.devices.precision import Algorithm
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.matmul import Dense
from autosched.workloads.quantized import Quantized
from autosched.workloads.sizes import ceil_div, round_up
from autosched.workloads.tensor import FLOAT32, INT16

_MOST_LEVELS = 2
_PRODUCTS = 7
# Each product keeps at least these sizes, or adding them up costs more than the level saves.
_LEAST_ROWS = 12
_LEAST_DEPTH = 64
_LEAST_COLUMNS = 32
_COMBINING_CYCLES = 2.0  # For each vector of a point's weights.
_OUTPUT_CYCLES = 1.5  # For each vector of a product's sums.


class PanelStrassen(PanelSpace):
    """Serves INT8 products, on a CPU that multiplies bytes no faster than words."""

    template = "cpu.low_precision.strassen"

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        if not isinstance(workload, Quantized) or workload.asymmetric:
            return False
        conv = as_convolution(workload)
        costs = {dot: dot.slots / dot.depth for dot in instructions_of(machine.device).values()}
        fastest = min((dot for dot in costs if dot.is_integer), key=costs.__getitem__)
        return conv is not None and bool(_levels(conv)) and fastest.broadcast == INT16

    def _takes(self, dot: DotInstruction) -> bool:
        return dot.broadcast == dot.vector == INT16

    def _choices(self) -> dict[str, Iterable[int]]:
        return super()._choices() | {"levels": _levels(self.conv)}

    def _sizes(self, knobs: Columns) -> Sizes:
        conv, parts = self.conv, 2 ** knobs["levels"]
        return Sizes(
            groups=1,
            points=_PRODUCTS ** knobs["levels"],
            rows=ceil_div(conv.batch * math.prod(conv.out_image), parts),
            depth=round_up(ceil_div(int(conv.terms), parts), self.cpu.lanes(INT16)),
            columns=conv.filters // parts,
        )

    @cached_property
    def starting_points(self) -> list[Schedule]:
        return self._likeliest_of_each("levels")

    def _cost(self, knobs: Columns) -> CpuCost:
        blocking = self._blocking(knobs)
        sizes = blocking.sizes
        parts = sizes.points + 4 ** knobs["levels"]  # A tile is copied, and then combined.
        vectors = 1.0 * sizes.points * sizes.rows * np.ceil(sizes.columns / self.lanes)
        copied = 1.0 * parts * sizes.rows * sizes.depth
        combining = _OUTPUT_CYCLES * vectors
        return product_cost(
            self.workload, self.cpu, blocking, copied=copied, other_cycles=combining
        )

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.low_precision.program import channels_last_program
        from autosched.backends.cpu.templates.low_precision.strassen import code
        from autosched.backends.cpu.templates.low_precision.windows import Windows

        panels, levels = self.panels(schedule), schedule.knobs["levels"]
        parts = 2**levels
        windows = Windows.of(self.conv, self.workload, panels.dot, length=parts * panels.depth)
        core = code.StrassenCore(self.workload, panels, windows, tile_windows=parts, levels=levels)
        return channels_last_program(
            self.workload,
            self.cpu,
            core,
            threads=panels.threads,
            weights=code.CombinedFilters(panels.dot, 1, panels.depth, panels.tile_columns, levels),
            scratch=core.scratch,
        )


class DenseStrassen(PanelStrassen):
    """Rounds more than a plain sum, and so is forbidden wherever Winograd's algorithm is."""

    template = "cpu.matmul.strassen"
    algorithm = Algorithm.WINOGRAD
    takes_any_rows = True
    _most_panel_caches = 16  # Each chunk of rows combines all the weights again.

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Dense) and bool(_dense_levels(workload, machine))

    def _takes(self, dot: DotInstruction) -> bool:
        return dot.vector == FLOAT32

    @property
    def _tile_widths(self) -> Iterable[int]:
        return [shared_tile_vectors(self.cpu)]

    def _choices(self) -> dict[str, Iterable[int]]:
        return super()._choices() | {"levels": _dense_levels(self.workload, self.machine)}

    def _sizes(self, knobs: Columns) -> Sizes:
        return super()._sizes(knobs)._replace(depth=self.conv.channels // 2 ** knobs["levels"])

    def _cost(self, knobs: Columns) -> CpuCost:
        cost, blocking = super()._cost(knobs), self._blocking(knobs)
        sizes = blocking.sizes
        vectors = (
            1.0 * blocking.row_chunks * sizes.points * sizes.depth * sizes.columns / self.lanes
        )
        return replace(cost, transform_cycles=cost.transform_cycles + _COMBINING_CYCLES * vectors)

    def executed_work(self, schedule: Schedule) -> tuple[float, float]:
        return super().executed_work(schedule)[0], self.workload.constant_bytes

    def program(self, schedule: Schedule) -> Program:
        return self._program(self.workload, schedule, self.panels(schedule))

    def ranged_program(self, schedule: Schedule, workload: LowPrecision) -> Program:
        rows, parts = workload.output_shape[0], 2 ** schedule.knobs["levels"]
        panels = replace(self.panels(schedule), ranged_rows=rows, joined_rows=parts)
        return self._program(workload, schedule, panels)

    def _program(self, workload: LowPrecision, schedule: Schedule, panels: Panels) -> Program:
        from autosched.backends.cpu.templates.low_precision.product.code import FlatFilters
        from autosched.backends.cpu.templates.low_precision.program import channels_last_program
        from autosched.backends.cpu.templates.low_precision.strassen.floats import FloatStrassenCore
        from autosched.backends.cpu.templates.low_precision.windows import Windows

        levels, depth = schedule.knobs["levels"], self.conv.channels
        windows = Windows.of(self.conv, workload, panels.dot, length=depth)
        core = FloatStrassenCore(workload, panels, windows, tile_windows=2**levels, levels=levels)
        weights = FlatFilters(panels.dot, 1, depth, panels.tile_columns)
        return channels_last_program(
            workload, self.cpu, core, threads=panels.threads, weights=weights, scratch=core.scratch
        )


def _dense_levels(dense: Workload, machine: Machine) -> list[int]:
    """Returns the levels whose parts are whole vectors deep, and whole tiles wide."""
    conv, lanes = as_convolution(dense), machine.device.lanes(FLOAT32)
    assert conv
    tile = shared_tile_vectors(machine.device) * lanes
    return [
        levels
        for levels in _levels(conv)
        if conv.channels % (lanes << levels) == conv.filters % (tile << levels) == 0
    ]


def _levels(conv: Conv2d) -> list[int]:
    rows = conv.batch * math.prod(conv.out_image)
    most_parts = min(rows / _LEAST_ROWS, conv.terms / _LEAST_DEPTH, conv.filters / _LEAST_COLUMNS)
    return [
        levels
        for levels in range(1, _MOST_LEVELS + 1)
        if conv.groups == 1 and 2**levels <= most_parts and conv.filters % 2**levels == 0
    ]
