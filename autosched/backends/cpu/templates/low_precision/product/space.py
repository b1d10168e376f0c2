"""Defines the templates that do a convolution or a dense layer as one product of panels."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.backends.cpu.dot_instructions import DotInstruction, Form
from autosched.backends.cpu.templates.low_precision.blocking import Sizes
from autosched.backends.cpu.templates.low_precision.cost import product_cost
from autosched.backends.cpu.templates.low_precision.panels import PREFETCH_WEIGHTS, Panels
from autosched.backends.cpu.templates.low_precision.space import PanelSpace, as_convolution
from autosched.devices.machine import Machine
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.workloads.base import Workload
from autosched.workloads.low_precision import LowPrecision, operation_of
from autosched.workloads.matmul import BatchMatmul, Dense, Matmul
from autosched.workloads.quantized import Quantized
from autosched.workloads.ranges import is_fixed
from autosched.workloads.sizes import round_up
from autosched.workloads.tensor import FLOAT32

_FEW_ROWS = 4  # With any instruction, so many fit in a tile of the width that ranges share.


class PanelProduct(PanelSpace):
    template = "cpu.low_precision.product"
    takes_any_rows = True
    _usual_prefetch = PREFETCH_WEIGHTS  # Its rows are long enough for the hardware to fetch ahead.

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, LowPrecision) and as_convolution(workload) is not None

    @classmethod
    def serves_range(cls, workload: Workload) -> bool:
        product = operation_of(workload)
        return isinstance(product, Matmul) and is_fixed(product.depth, product.columns)

    def _takes(self, dot: DotInstruction) -> bool:
        return dot.is_integer == isinstance(self.workload, Quantized)

    def _sizes(self, knobs: Columns) -> Sizes:
        conv = self.conv
        step = self._of_instruction(knobs, lambda dot: dot.step)
        operation = operation_of(self.workload)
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
        return self._program(self.workload, schedule, self.panels(schedule))

    def ranged_program(self, schedule: Schedule, workload: LowPrecision) -> Program:
        panels = replace(self.panels(schedule), ranged_rows=workload.output_shape[-2])
        if panels.row_tiles == 1:  # A few more rows should not take a pass over the weights each.
            panels = replace(panels, tile_rows=max(panels.tile_rows, _FEW_ROWS))
        return self._program(workload, schedule, panels)

    def _program(self, workload: LowPrecision, schedule: Schedule, panels: Panels) -> Program:
        from autosched.backends.cpu.templates.low_precision.product import code
        from autosched.backends.cpu.templates.low_precision.product.batches import packing_weights
        from autosched.backends.cpu.templates.low_precision.program import channels_last_program
        from autosched.backends.cpu.templates.low_precision.windows import Windows

        is_crossed = panels.dot.form is Form.CROSSED
        length = panels.row_vectors * panels.row_vector if is_crossed else panels.depth
        windows = Windows.of(self.conv, workload, panels.dot, length=length)
        core = code.ProductCore(workload, panels, windows, bool(schedule.knobs["copy_input"]))
        program = channels_last_program(
            workload,
            self.cpu,
            core,
            threads=panels.threads,
            weights=code.FlatFilters(panels.dot, panels.groups, panels.depth, panels.tile_columns),
            scratch=core.scratch,
        )
        return packing_weights(program, workload, panels) if panels.batched else program


class PanelMatmul(PanelProduct):
    """Multiplies float32 matrices through their whole depth at once, with no partial sums."""

    template = "cpu.matmul.panels"

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Dense) or (isinstance(workload, Matmul) and workload.any_rows)

    def _takes(self, dot: DotInstruction) -> bool:
        return dot.vector == FLOAT32

    @property
    def _usual_prefetch(self) -> int:  # type: ignore[override]
        return PREFETCH_WEIGHTS if self.conv.image[1] > _FEW_ROWS else 0

    def panels(self, schedule: Schedule) -> Panels:
        """Has a lone row tile, which only waits for its weights, read them in several streams."""
        panels = super().panels(schedule)
        return replace(panels, spreads=panels.row_tiles == 1 and not panels.prefetch)
