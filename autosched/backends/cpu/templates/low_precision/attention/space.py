"""Defines the template for attention. Its knobs are those of the product of the scores."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.templates.low_precision.attention.tiling import Tiling
from autosched.backends.cpu.templates.low_precision.blocking import Sizes
from autosched.backends.cpu.templates.low_precision.cost import product_cost
from autosched.backends.cpu.templates.low_precision.space import PanelSpace
from autosched.devices.machine import Machine
from autosched.spaces.program import OUTPUT, ChannelBlocks, Program, Stage
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.workloads.attention import Attention
from autosched.workloads.base import Workload
from autosched.workloads.sizes import round_up
from autosched.workloads.tensor import FLOAT32

_SOFTMAX_CYCLES = 6.0  # For each vector of scores.
_MOST_SCORES_SHARE = 0.25  # Several row tiles of scores take at most this share of L2.


class PanelAttention(PanelSpace):
    template = "cpu.low_precision.attention"
    version = 2
    workload: Attention  # type: ignore[assignment]

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Attention)

    @classmethod
    def serves_range(cls, workload: Workload) -> bool:
        return True

    @property
    def _group_columns(self) -> int:
        return self.workload.scores.columns

    @property
    def _is_batched(self) -> bool:
        return True

    def _takes(self, dot: DotInstruction) -> bool:
        return dot.broadcast in (FLOAT32, self.workload.dtype)

    def _sizes(self, knobs: Columns) -> Sizes:
        batch, rows, depth, length = self.workload.scores.sizes
        step = self._of_instruction(knobs, lambda dot: dot.step)
        return Sizes(batch, points=1, rows=rows, depth=round_up(depth, step), columns=length)

    def _choices(self) -> dict[str, Iterable[int]]:
        # A softmax needs whole rows, and a head's keys and values are soon in a cache.
        return super()._choices() | {"split_filters": [0], "prefetch": [0]}

    def _valid(self, knobs: Columns) -> np.ndarray:
        rows = knobs["tile_span"] * knobs["tile_pixels"]
        scores_bytes = rows * self.workload.scores.columns * FLOAT32.itemsize
        stays_near = scores_bytes <= _MOST_SCORES_SHARE * self.cpu.l2_bytes
        return super()._valid(knobs) & (stays_near | (knobs["tile_span"] == 1))

    @cached_property
    def starting_points(self) -> list[Schedule]:
        return self._likeliest_of_each("instruction")

    def _cost(self, knobs: Columns) -> CpuCost:
        """Counts both products as one that is deeper, which has as many steps."""
        blocking = self._blocking(knobs)
        sizes = blocking.sizes
        depth = sizes.depth + self.workload.value_columns
        both = replace(blocking, sizes=sizes._replace(depth=depth))
        softmax = _SOFTMAX_CYCLES * self.workload.scores.output.size / self.lanes
        copied = 1.0 * sizes.groups * sizes.rows * sizes.depth
        return product_cost(self.workload, self.cpu, both, copied=copied, other_cycles=softmax)

    def executed_work(self, schedule: Schedule) -> tuple[float, float]:
        return self.workload.flops, 0

    def program(self, schedule: Schedule) -> Program:
        return self.ranged_program(schedule, self.workload)

    def ranged_program(self, schedule: Schedule, workload: Attention) -> Program:
        from autosched.backends.cpu.templates.low_precision.attention.code import AttentionCore

        panels = self.panels(schedule)
        tiling = Tiling(
            workload=workload,
            dot=panels.dot,
            tile_rows=panels.tile_rows,
            tile_vectors=panels.tile_vectors,
            chunk_tiles=schedule.knobs["tile_span"],
            unroll=panels.unroll,
            threads=panels.threads,
        )
        core = Stage(
            "core", AttentionCore(tiling), tuple(workload.inputs), (OUTPUT, *tiling.scratch)
        )
        plain = ChannelBlocks()
        return Program((core,), dict.fromkeys(workload.inputs, plain), plain, tiling.scratch)
