"""Writes a convolution or a dense layer as a product, whose rows are the windows of its pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from autosched.backends.cpu.conversions import to_float32
from autosched.backends.cpu.dot_instructions import Form
from autosched.backends.cpu.emitter import Emitter, Expr, cast, load, splat
from autosched.backends.cpu.templates.low_precision.finish import Finisher
from autosched.backends.cpu.templates.low_precision.panels import Panels, PanelWeights
from autosched.backends.cpu.templates.low_precision.sweeps import Rows, Sweeper, Task, lane_total
from autosched.backends.cpu.templates.low_precision.windows import WindowCopier, Windows
from autosched.backends.cpu.weight_tiles import ColumnTiles
from autosched.devices.cpu import staggered
from autosched.spaces.program import PackingStep
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.tensor import FLOAT32, INT32, Tensor

_ROW_TERMS = 2  # Each row has room for its crossed term, and for the sum of its values.


@dataclass(frozen=True)
class FlatFilters(PanelWeights):
    def _matrices(self, filters: np.ndarray) -> np.ndarray:
        return filters.reshape(len(filters), 1, -1)

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        is_matrix = len(shape) == 2 and self.dot.vector == FLOAT32
        return ColumnTiles(self.tile_columns).steps(shape) if is_matrix else super().steps(shape)


@dataclass(frozen=True)
class ProductCore:
    workload: LowPrecision
    panels: Panels
    windows: Windows
    copies: bool  # Without a copy, the input's own pixels are the rows.

    @property
    def panel_length(self) -> int:
        rows = self.panels.chunk_rows if self.copies else 0
        return staggered(rows * self.panels.row_stride, self.panels.dot.broadcast)

    @property
    def terms_length(self) -> int:
        return staggered(_ROW_TERMS * self.panels.chunk_rows, INT32)

    @property
    def scratch(self) -> dict[str, Tensor]:
        threads = self.panels.threads
        return {
            "panel": Tensor.flat(threads * self.panel_length, self.panels.dot.broadcast),
            "terms": Tensor.flat(threads * self.terms_length, INT32),
        }

    def lower(self) -> Any:
        return _ProductWriter(self).write()


class _ProductWriter:
    def __init__(self, core: ProductCore) -> None:
        self.core = core
        self.dot = core.panels.dot
        self.code = code = Emitter(FLOAT32)
        self.finisher = Finisher(code, core.workload, core.panels.weights, self.dot)
        self.buffers = self.finisher.buffers
        self.panel, self.terms = (
            code.parameter(name, tensor.size, tensor.dtype) for name, tensor in core.scratch.items()
        )
        self.sweeper = Sweeper(code, core.panels, self.buffers["weights"])

    def write(self) -> Any:
        with self.sweeper.tasks() as task:
            rows = self._rows(task)
            for weights, column, width in self.sweeper.column_tiles(task):
                self._write_column_tile(task, rows, weights, column, width)
        return self.code.function()

    def _rows(self, task: Task) -> Rows:
        """Returns the task's rows, once any copy of them and their own terms are made."""
        core, code, windows = self.core, self.code, self.core.windows
        first_channel = task.group * windows.channels
        if core.copies:
            rows = Rows(self.panel, task.thread * core.panel_length, core.panels.row_stride)
            zero_point = self.finisher.zero_point("data")
            copier = WindowCopier(code, windows, self.buffers["data"], zero_point)
            with code.loop(task.rows) as row:
                target = code.let(rows.origin + row * rows.stride)
                copier.copy(task.first_row + row, first_channel, self.panel, target)
        else:
            origin = task.first_row * windows.all_channels + first_channel
            rows = Rows(self.buffers["data"], origin, windows.all_channels)
        # These have loops of their own, since a vector is slow to read right after its parts.
        if self.dot.form is Form.CROSSED:
            with code.loop(task.rows) as row:
                term = self.sweeper.crossed_term(rows.buffer, rows.origin + row * rows.stride)
                code.store(self.terms, self._terms_at(task, row), term, 1)
        if "weight_zeros" in self.buffers:
            with code.loop(task.rows) as row:
                total = self._row_total(rows, row)
                code.store(self.terms, self._terms_at(task, row) + 1, total, 1)
        return rows

    def _terms_at(self, task: Task, row: Expr) -> Expr:
        return task.thread * self.core.terms_length + _ROW_TERMS * row

    def _row_total(self, rows: Rows, row: Expr) -> Expr:
        """Returns the sum of a row's distances from the zero point."""
        code, lanes = self.code, self.dot.lanes
        depth = int(self.core.workload.terms)
        start = code.let(rows.origin + row * rows.stride)
        sums = code.registers(1, lanes, INT32)
        sums[0] = code.constant(0, lanes, INT32)
        with code.loop(depth // lanes) as vector:
            sums[0] = sums[0] + cast(load(rows.buffer, start + vector * lanes, lanes), INT32, lanes)
        rest = range(depth - depth % lanes, depth)
        tail = [cast(load(rows.buffer, start + at, 1), INT32, 1) for at in rest]
        return sum(tail, lane_total(sums[0])) + depth * self.finisher.lacking()

    def _write_column_tile(
        self, task: Task, rows: Rows, weights: Expr, column: Expr, width: int
    ) -> None:
        code, dot = self.code, self.dot
        store = self.finisher.columns(column, width)
        starts = zeros = None
        if dot.is_integer:
            lacking = code.let(splat(self.finisher.lacking(), dot.lanes))
            starts = [lacking * sums for sums in self.sweeper.header(weights, 0, width)]
        if "weight_zeros" in self.buffers:
            stored = self.finisher.vectors("weight_zeros", column, width)
            zeros = [code.let(cast(values, INT32, dot.lanes)) for values in stored]
        terms = self._terms_at(task, 0)
        panels = self.core.panels
        channels = panels.columns * (1 if panels.batched else panels.groups)
        target = code.let(task.first_row * channels + column)
        for row, vectors in self.sweeper.sweep(
            task,
            rows,
            weights,
            width,
            row_term=lambda row: load(self.terms, row.offset(terms, _ROW_TERMS), 1),
            column_starts=starts,
        ):
            sums = vectors
            if zeros:
                total = splat(load(self.terms, row.offset(terms + 1, _ROW_TERMS), 1), dot.lanes)
                sums = [values - zero * total for values, zero in zip(vectors, zeros, strict=True)]
            floats = [to_float32(code, values, dot.sums, dot.lanes) for values in sums]
            store(code.let(row.offset(target, channels)), floats)
