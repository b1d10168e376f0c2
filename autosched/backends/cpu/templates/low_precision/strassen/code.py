"""Writes a product of bytes by Strassen's algorithm, which in integers is exact.

Each level halves the rows, the depth and the columns, and takes seven products for eight. A tile
is a few neighbouring rows. Their parts, like those of the weights, are numbered row by row.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import product
from typing import Any

import numpy as np

from autosched.backends.cpu.conversions import to_float32
from autosched.backends.cpu.emitter import Emitter, Expr, load, smaller, splat
from autosched.backends.cpu.templates.low_precision.panels import PanelWeights
from autosched.backends.cpu.templates.low_precision.points import PointsCore, PointsWriter
from autosched.backends.cpu.templates.low_precision.sweeps import Task
from autosched.backends.cpu.templates.low_precision.windows import WindowCopier
from autosched.workloads.tensor import INT32

# Each of the seven products has a row in these two, with its factor for each quarter of a matrix.
_LEFT = np.array(
    [
        [1, 0, 0, 1],
        [0, 0, 1, 1],
        [1, 0, 0, 0],
        [0, 0, 0, 1],
        [1, 1, 0, 0],
        [-1, 0, 1, 0],
        [0, 1, 0, -1],
    ]
)
_RIGHT = np.array(
    [
        [1, 0, 0, 1],
        [1, 0, 0, 0],
        [0, 1, 0, -1],
        [-1, 0, 1, 0],
        [0, 0, 0, 1],
        [1, 1, 0, 0],
        [0, 0, 1, 1],
    ]
)
# Each quarter of the result has a row here, with its factor for each product.
_RESULT = np.array(
    [[1, 0, 0, 1, -1, 0, 1], [0, 0, 1, 0, 1, 0, 0], [0, 1, 0, 1, 0, 0, 0], [1, -1, 1, 0, 0, 1, 0]]
)


def _places(levels: int) -> list[tuple[int, int]]:
    """Returns the row and the column of each part: the quarters of the first quarter come first."""
    places = [(0, 0)]
    for _ in range(levels):
        places = [(2 * i + a, 2 * j + b) for i, j in places for a, b in product((0, 1), repeat=2)]
    return places


def _applied(
    code: Emitter, matrix: np.ndarray, levels: int, read: Callable[[int], Expr]
) -> Iterator[Expr]:
    """Yields each result of the matrix's Kronecker power. `read` gives the input of a number."""
    if not levels:
        yield read(0)
        return
    inner = matrix.shape[1] ** (levels - 1)
    for factors in matrix.tolist():

        def combined(number: int, factors: list[int] = factors) -> Expr:
            terms = [
                (factor, read(n * inner + number)) for n, factor in enumerate(factors) if factor
            ]
            (_, total), *others = sorted(terms, key=lambda term: -term[0])
            for factor, value in others:
                total = total + value if factor > 0 else total - value
            return code.let(total)

        yield from _applied(code, matrix, levels - 1, cache(combined))


@dataclass(frozen=True)
class CombinedFilters(PanelWeights):
    levels: int

    def _matrices(self, filters: np.ndarray) -> np.ndarray:
        parts = 2**self.levels
        flat = filters.reshape(len(filters), -1)
        padded = np.pad(flat, [(0, 0), (0, parts * self.depth - flat.shape[1])])
        blocks = padded.reshape(parts, -1, parts, self.depth)
        ordered = np.stack([blocks[j, :, i] for i, j in _places(self.levels)], axis=1)
        return self._power(_RIGHT).astype(np.float32) @ ordered.astype(np.float32)

    def _sums(self, filters: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        ones = self._power(_LEFT).sum(axis=1, dtype=np.int32)
        return ones * matrices.sum(axis=2, dtype=np.int32)

    def _power(self, matrix: np.ndarray) -> np.ndarray:
        return reduce(np.kron, [matrix] * self.levels)


@dataclass(frozen=True)
class StrassenCore(PointsCore):
    levels: int

    def lower(self) -> Any:
        return _StrassenWriter(self).write()


class _StrassenWriter(PointsWriter):
    core: StrassenCore

    @property
    def _rows(self) -> int:
        workload = self.core.workload
        return math.prod(workload.output_shape) // workload.output_channels

    def _copy_tile(self, copier: WindowCopier, number: Expr, target: Expr) -> None:
        core, code = self.core, self.code
        with code.loop(code.opaque(core.tile_windows)) as place:
            # The last tile repeats the last row where it has none of its own.
            row = code.let(smaller(number * core.tile_windows + place, self._rows - 1))
            copier.copy(row, 0, self.panel, code.let(target + place * core.windows.length))

    def _transform_input(self, source: Expr, target: Expr) -> None:
        core, lanes = self.core, self.panels.row_vector
        offsets = [i * core.windows.length + j * self.panels.depth for i, j in _places(core.levels)]

        def read(part: int) -> Expr:
            return load(self.panel, source + offsets[part], lanes)

        for point, values in enumerate(_applied(self.code, _LEFT, core.levels, read)):
            self.code.store(self.panel, target + point * core.point_length, values, lanes)

    def _column_starts(self, weights: Expr, width: int) -> Sequence[Expr]:
        lacking = splat(self.finisher.lacking(), self.dot.lanes)
        return [lacking * sums for sums in self.sweeper.header(weights, 0, width)]

    def _write_results(self, task: Task, weights: Expr, column: Expr, width: int) -> None:
        core, code, parts = self.core, self.code, self.core.tile_windows
        lanes = self.dot.lanes
        columns = [column + part * self.panels.columns for part in range(parts)]
        stores = [self.finisher.columns(first, width) for first in columns]
        with code.loop(task.rows) as tile:
            first_row = code.let((task.first_row + tile) * parts)
            origin = code.let(self._sums_at(task, tile, 0))

            def read(at: int, point: int) -> Expr:
                return load(self.sums, origin + (point * self.panels.tile_columns + at), lanes)

            readers = (partial(read, at) for at in range(0, width, lanes))
            results = (_applied(code, _RESULT, core.levels, reader) for reader in readers)
            for (i, j), *sums in zip(_places(core.levels), *results, strict=True):
                with code.when(i < (self._rows % parts or parts) or first_row + i < self._rows):
                    offset = (first_row + i) * core.workload.output_channels + columns[j]
                    stores[j](offset, [to_float32(code, values, INT32, lanes) for values in sums])
