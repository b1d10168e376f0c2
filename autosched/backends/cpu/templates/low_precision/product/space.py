"""Defines the template that does an INT8 or BF16 convolution or dense layer as one product."""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.backends.cpu.dot_instructions import DotInstruction, Form
from autosched.backends.cpu.templates.low_precision.blocking import Sizes
from autosched.backends.cpu.templates.low_precision.cost import product_cost
from autosched.backends.cpu.templates.low_precision.panels import PREFETCH_WEIGHTS
from autosched.backends.cpu.templates.low_precision.space import PanelSpace, as_convolution
from autosched.devices.machine import Machine
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.workloads.base import Workload
from autosched.workloads.matmul import BatchMatmul
from autosched.workloads.quantized import Quantized
from autosched.workloads.sizes import round_up


class PanelProduct(PanelSpace):
    template = "cpu.low_precision.product"
    _usual_prefetch = PREFETCH_WEIGHTS  # Its rows are long enough for the hardware to fetch ahead.

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return as_convolution(workload) is not None

    def _takes(self, dot: DotInstruction) -> bool:
        return dot.is_integer == isinstance(self.workload, Quantized)

    def _sizes(self, knobs: Columns) -> Sizes:
        conv = self.conv
        step = self._of_instruction(knobs, lambda dot: dot.step)
        operation = self.workload.operation
        matrices = operation.batch if isinstance(operation, BatchMatmul) else 1
        return Sizes(
            groups=conv.groups * matrices,
            points=1,
            rows=conv.batch * math.prod(conv.out_image) // matrices,
            depth=round_up(conv.group_channels * math.prod(conv.kernel), step),
            columns=conv.group_filters,
        )

    def _reads_in_place(self, dot: DotInstruction) -> bool:
        """Tells whether the instruction can take the input's own pixels as its rows."""
        conv = self.conv
        return (
            conv.kernel == conv.stride == (1, 1)
            and not any(conv.padding)
            and dot.form in (Form.VECTOR, Form.MAGNITUDES)
            and dot.broadcast == self.workload.inputs["data"].dtype
            and conv.group_channels % dot.step == 0
        )

    def _choices(self) -> dict[str, Iterable[int]]:
        must_copy = not any(map(self._reads_in_place, self.instructions.values()))
        return super()._choices() | {"copy_input": {1, int(must_copy)}}

    def _valid(self, knobs: Columns) -> np.ndarray:
        in_place = self._of_instruction(knobs, self._reads_in_place)
        return super()._valid(knobs) & (in_place | (knobs["copy_input"] == 1))

    @cached_property
    def starting_points(self) -> list[Schedule]:
        return self._likeliest_of_each("instruction")

    def _cost(self, knobs: Columns) -> CpuCost:
        blocking = self._blocking(knobs)
        sizes = blocking.sizes
        copied = 1.0 * knobs["copy_input"] * sizes.groups * sizes.rows * sizes.depth
        return product_cost(self.workload, self.cpu, blocking, copied=copied, other_cycles=0)

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.low_precision.product import code
        from autosched.backends.cpu.templates.low_precision.product.batches import packing_weights
        from autosched.backends.cpu.templates.low_precision.program import channels_last_program
        from autosched.backends.cpu.templates.low_precision.windows import Windows

        conv, panels = self.conv, self.panels(schedule)
        is_crossed = panels.dot.form is Form.CROSSED
        length = panels.row_vectors * panels.row_vector if is_crossed else panels.depth
        windows = Windows.of(conv, self.workload, panels.dot, length=length)
        core = code.ProductCore(self.workload, panels, windows, bool(schedule.knobs["copy_input"]))
        program = channels_last_program(
            self.workload,
            self.cpu,
            core,
            threads=panels.threads,
            weights=code.FlatFilters(panels.dot, panels.groups, panels.depth, panels.tile_columns),
            scratch=core.scratch,
        )
        return packing_weights(program, self.workload, panels) if panels.batched else program
