"""Writes a product of bytes by Strassen's algorithm, which in integers is exact.

Each level halves the rows, the depth and the columns, and takes seven products for eight. A tile
is a few neighbouring rows. Their parts, like those of the weights, are numbered row by row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from autosched.backends.cpu.conversions import to_float32
from autosched.backends.cpu.emitter import Expr, load, smaller, splat
from autosched.backends.cpu.templates.low_precision.panels import PanelWeights
from autosched.backends.cpu.templates.low_precision.points import PointsCore, PointsWriter
from autosched.backends.cpu.templates.low_precision.strassen.formulas import (
    LEFT,
    RESULT,
    RIGHT,
    applied,
    places,
)
from autosched.backends.cpu.templates.low_precision.sweeps import Task
from autosched.backends.cpu.templates.low_precision.windows import WindowCopier


@dataclass(frozen=True)
class CombinedFilters(PanelWeights):
    levels: int

    def _matrices(self, filters: np.ndarray) -> np.ndarray:
        parts = 2**self.levels
        flat = filters.reshape(len(filters), -1)
        padded = np.pad(flat, [(0, 0), (0, parts * self.depth - flat.shape[1])])
        blocks = padded.reshape(parts, -1, parts, self.depth)
        ordered = np.stack([blocks[j, :, i] for i, j in places(self.levels)], axis=1)
        return self._power(RIGHT).astype(np.float32) @ ordered.astype(np.float32)

    def _sums(self, filters: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        ones = self._power(LEFT).sum(axis=1, dtype=np.int32)
        return ones * matrices.sum(axis=2, dtype=np.int32)

    def _power(self, matrix: np.ndarray) -> np.ndarray:
        return reduce(np.kron, [matrix] * self.levels)


@dataclass(frozen=True)
class StrassenCore(PointsCore):
    levels: int

    def lower(self) -> Any:
        return StrassenWriter(self).write()


class StrassenWriter(PointsWriter):
    core: StrassenCore

    @property
    def _rows(self) -> Expr:
        return self.code.size(self.core.workload.output.size // self._columns)

    @property
    def _columns(self) -> int:
        return self.core.tile_windows * self.panels.columns

    def _first_columns(self, column: Expr) -> list[Expr]:
        return [column + part * self.panels.columns for part in range(self.core.tile_windows)]

    def _copy_tile(self, copier: WindowCopier, number: Expr, target: Expr) -> None:
        core, code = self.core, self.code
        with code.loop(code.opaque(core.tile_windows)) as place:
            # The last tile repeats the last row where it has none of its own.
            row = code.let(smaller(number * core.tile_windows + place, self._rows - 1))
            copier.copy(row, 0, self.panel, code.let(target + place * core.windows.length))

    def _transform_input(self, source: Expr, target: Expr) -> None:
        core, lanes = self.core, self.panels.row_vector
        offsets = [i * core.windows.length + j * self.panels.depth for i, j in places(core.levels)]

        def read(part: int) -> Expr:
            return load(self.panel, source + offsets[part], lanes)

        for point, values in enumerate(applied(self.code, LEFT, core.levels, read)):
            self.code.store(self.panel, target + point * core.point_length, values, lanes)

    def _column_starts(self, weights: Expr, width: int) -> Sequence[Expr] | None:
        if not self.dot.is_integer:
            return None
        lacking = splat(self.finisher.lacking(), self.dot.lanes)
        return [lacking * sums for sums in self.sweeper.header(weights, 0, width)]

    def _write_results(self, task: Task, weights: Expr, column: Expr, width: int) -> None:
        core, code, parts = self.core, self.code, self.core.tile_windows
        lanes = self.dot.lanes
        columns = self._first_columns(column)
        stores = [self.finisher.columns(first, width) for first in columns]
        # So many rows of a tile are there for sure.
        whole_rows = 1 if self.panels.ranged_rows else self._rows % parts or parts
        with code.loop(task.rows) as tile:
            first_row = code.let((task.first_row + tile) * parts)
            origin = code.let(self._sums_at(task, tile, 0))

            def read(at: int, point: int) -> Expr:
                return load(self.sums, origin + (point * self.panels.tile_columns + at), lanes)

            readers = (partial(read, at) for at in range(0, width, lanes))
            results = (applied(code, RESULT, core.levels, reader) for reader in readers)
            for (i, j), *sums in zip(places(core.levels), *results, strict=True):
                with code.when(i < whole_rows or first_row + i < self._rows):
                    offset = (first_row + i) * self._columns + columns[j]
                    stores[j](offset, [to_float32(code, v, self.dot.sums, lanes) for v in sums])
