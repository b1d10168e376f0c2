"""Holds what Winograd's and Strassen's algorithms share: a product of its own for each point.

Both turn a tile of the input into points, and turn the points' sums into a tile of results.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autosched.backends.cpu.dot_instructions import Form
from autosched.backends.cpu.emitter import Buffer, Emitter, Expr, load
from autosched.backends.cpu.templates.low_precision.finish import Finisher
from autosched.backends.cpu.templates.low_precision.panels import Panels
from autosched.backends.cpu.templates.low_precision.sweeps import Rows, Stretch, Sweeper, Task
from autosched.backends.cpu.templates.low_precision.windows import WindowCopier, Windows
from autosched.devices.cpu import staggered
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.tensor import FLOAT32, Tensor


@dataclass(frozen=True)
class PointsCore:
    """A thread's panel is [point][tile][depth], and then a copy of the tile at hand.

    Its sums are [tile][point][column] for one column tile, and then any crossed terms.
    """

    workload: LowPrecision
    panels: Panels
    windows: Windows
    tile_windows: int  # So many windows are copied for each tile.

    @property
    def weights(self) -> Tensor:
        return self.panels.weights

    @property
    def point_length(self) -> int:
        panels = self.panels
        return staggered(panels.chunk_rows * panels.row_stride, panels.dot.broadcast)

    @property
    def panel_length(self) -> int:
        length = self.panels.points * self.point_length + self.tile_windows * self.windows.length
        return staggered(length, self.panels.dot.broadcast)

    @property
    def tile_sums(self) -> int:
        return staggered(self.panels.points * self.panels.tile_columns, self.panels.dot.sums)

    @property
    def sums_length(self) -> int:
        panels = self.panels
        return staggered(panels.chunk_rows * (self.tile_sums + panels.points), panels.dot.sums)

    @property
    def scratch(self) -> dict[str, Tensor]:
        threads, dot = self.panels.threads, self.panels.dot
        return {
            "panel": Tensor.flat(threads * self.panel_length, dot.broadcast),
            "sums": Tensor.flat(threads * self.sums_length, dot.sums),
        }


class PointsWriter(ABC):
    def __init__(self, core: PointsCore) -> None:
        self.core = core
        self.panels = core.panels
        self.dot = core.panels.dot
        self.code = code = Emitter(FLOAT32)
        self.finisher = Finisher(code, core.workload, core.weights, self.dot)
        self.scratch = {
            name: code.parameter(name, t.size, t.dtype) for name, t in core.scratch.items()
        }
        self.panel, self.sums = self.scratch["panel"], self.scratch["sums"]
        self.sweeper = Sweeper(code, core.panels, self._multiplied)

    @property
    def _multiplied(self) -> Buffer:
        """Returns the buffer that holds each point's tile of weights."""
        return self.finisher.buffers["weights"]

    @abstractmethod
    def _copy_tile(self, copier: WindowCopier, number: Expr, target: Expr) -> None: ...

    @abstractmethod
    def _transform_input(self, source: Expr, target: Expr) -> None:
        """Turns one vector of each part of a copied tile into one vector of each point."""

    def _column_starts(self, weights: Expr, width: int) -> Sequence[Expr] | None:
        """Returns what the sums of the point with these weights start from, if not from zero."""
        return None

    @abstractmethod
    def _write_results(self, task: Task, weights: Expr, column: Expr, width: int) -> None: ...

    def write(self) -> Any:
        with self.sweeper.tasks() as task:
            self._fill_panel(task)
            for weights, column, width in self.sweeper.column_tiles(task):
                self._multiply(task, weights, width)
                self._write_results(task, weights, column, width)
        return self.code.function()

    def _panel_at(self, task: Task, point: Expr, tile: Expr = 0) -> Expr:
        core = self.core
        origin = task.thread * core.panel_length
        return origin + point * core.point_length + tile * self.panels.row_stride

    def _sums_at(self, task: Task, tile: Expr, point: Expr) -> Expr:
        core = self.core
        origin = task.thread * core.sums_length
        return origin + tile * core.tile_sums + point * self.panels.tile_columns

    def _term_at(self, task: Task, point: Expr, tile: Expr) -> Expr:
        rows = self.panels.chunk_rows
        return self._sums_at(task, rows, 0) + point * rows + tile

    def _fill_panel(self, task: Task) -> None:
        code, panels = self.code, self.panels
        zero_point = self.finisher.zero_point("data")
        copier = WindowCopier(code, self.core.windows, self.finisher.buffers["data"], zero_point)
        copy = code.let(self._panel_at(task, panels.points))
        with code.loop(task.rows) as tile:
            self._copy_tile(copier, task.first_row + tile, copy)
            with code.loop(code.opaque(panels.row_vectors)) as vector:
                place = vector * panels.row_vector
                target = code.let(self._panel_at(task, 0, tile) + place)
                self._transform_input(code.let(copy + place), target)
            if self.dot.form is Form.CROSSED:
                with code.loop(panels.points) as point:
                    term = self.sweeper.crossed_term(self.panel, self._panel_at(task, point, tile))
                    code.store(self.sums, self._term_at(task, point, tile), term, 1)

    def _multiply(self, task: Task, first_weights: Expr, width: int) -> None:
        with self.code.loop(self.panels.points) as point:
            weights = self.code.let(first_weights + point * self.panels.tile_length)
            self._multiply_point(task, point, weights, width)

    def _multiply_point(
        self, task: Task, point: Expr, weights: Expr, width: int, upcoming: Stretch | None = None
    ) -> None:
        code, lanes = self.code, self.dot.lanes
        terms = code.let(self._term_at(task, point, 0))
        for tile, vectors in self.sweeper.sweep(
            task,
            Rows(self.panel, code.let(self._panel_at(task, point)), self.panels.row_stride),
            weights,
            width,
            row_term=lambda tile: load(self.sums, tile.offset(terms, 1), 1),
            column_starts=self._column_starts(weights, width),
            upcoming=upcoming,
        ):
            target = code.let(tile.offset(self._sums_at(task, 0, point), self.core.tile_sums))
            for number, sums in enumerate(vectors):
                code.store(self.sums, target + number * lanes, sums, lanes)
