"""Writes a Winograd convolution as one product for each point, whose rows are tiles of the image.

Bytes are transformed and multiplied as 16-bit integers, exactly. BF16 is widened to float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosched.backends.cpu.conversions import to_float32
from autosched.backends.cpu.emitter import Expr, Vectors, load, smaller, splat
from autosched.backends.cpu.templates.low_precision.panels import PanelWeights
from autosched.backends.cpu.templates.low_precision.points import PointsCore, PointsWriter
from autosched.backends.cpu.templates.low_precision.sweeps import Task
from autosched.backends.cpu.templates.low_precision.windows import WindowCopier
from autosched.backends.cpu.transforms import transformed
from autosched.spaces.whole_winograd import WholeWinograd
from autosched.workloads.tensor import INT32


@dataclass(frozen=True)
class TransformedFilters(PanelWeights):
    algorithm: WholeWinograd

    def _matrices(self, filters: np.ndarray) -> np.ndarray:
        matrix = self.algorithm.both_axes / (1 if self.dot.is_integer else self.algorithm.scale**2)
        # Float32 holds the transforms of bytes exactly.
        taps = filters.reshape(len(filters), -1, filters.shape[-1]).astype(np.float32)
        return matrix.astype(np.float32) @ taps


@dataclass(frozen=True)
class WinogradCore(PointsCore):
    algorithm: WholeWinograd

    def lower(self) -> Any:
        return _WinogradWriter(self).write()


class _WinogradWriter(PointsWriter):
    core: WinogradCore

    def _copy_tile(self, copier: WindowCopier, number: Expr, target: Expr) -> None:
        copier.copy(number, 0, self.panel, target)

    def _transform_input(self, source: Expr, target: Expr) -> None:
        code, lanes, dtype = self.code, self.panels.row_vector, self.dot.broadcast
        side, transform = self.core.algorithm.side, self.core.algorithm.input
        tap, point = self.core.windows.tap_length, self.core.point_length
        halfway = code.registers(side * side, lanes, dtype)
        with code.loop(code.opaque(side)) as j:
            values = [load(self.panel, source + (j + i * side) * tap, lanes) for i in range(side)]
            for i, value in enumerate(transformed(code, transform, values, lanes, dtype)):
                halfway[j + i * side] = value
        with code.loop(code.opaque(side)) as i:
            values = [halfway[i * side + j] for j in range(side)]
            for j, value in enumerate(transformed(code, transform, values, lanes, dtype)):
                code.store(self.panel, target + (i * side + j) * point, value, lanes)

    def _write_results(self, task: Task, weights: Expr, column: Expr, width: int) -> None:
        code, algorithm, lanes = self.code, self.core.algorithm, self.dot.lanes
        side, size = algorithm.side, algorithm.size
        _, channels, out_h, out_w = self.core.workload.output_shape
        grid = self.core.windows.grid
        store = self.finisher.columns(column, width)
        as_floats = self._converter(weights, width)
        halfway = [
            code.registers(size * side, lanes, self.dot.sums) for _ in range(0, width, lanes)
        ]
        with code.loop(task.rows) as tile:
            rest, across = code.divmod(task.first_row + tile, grid[1])
            image, down = code.divmod(rest, grid[0])
            top, left = code.let(down * size), code.let(across * size)
            with code.loop(code.opaque(side)) as j:
                offsets = [self._sums_at(task, tile, j + i * side) for i in range(side)]
                for vector, half in enumerate(halfway):
                    values = [load(self.sums, at + vector * lanes, lanes) for at in offsets]
                    for i, value in enumerate(self._transformed_sums(values)):
                        half[j + i * side] = value
            with code.loop(code.let(smaller(code.opaque(size), out_h - top))) as i:
                first = code.let(((image * out_h + top + i) * out_w + left) * channels + column)
                rows = [[half[i * side + j] for j in range(side)] for half in halfway]
                for j, sums in enumerate(zip(*map(self._transformed_sums, rows), strict=True)):
                    with code.when(j < (out_w % size or size) or left + j < out_w):
                        store(first + j * channels, as_floats(sums))

    def _transformed_sums(self, values: Sequence[Expr]) -> list[Expr]:
        dot = self.dot
        return transformed(self.code, self.core.algorithm.output, values, dot.lanes, dot.sums)

    def _converter(self, weights: Expr, width: int) -> Callable[[Vectors], Vectors]:
        """Returns what turns the transform's results into the true sums, in float32."""
        code, algorithm, lanes = self.code, self.core.algorithm, self.dot.lanes
        if not self.dot.is_integer:
            return list
        # Bytes were centred, and not taken from their zero. Only such a sum is sure to fit the
        # algorithm's range, so what it lacks is added last.
        lacking = splat(self.finisher.lacking(), lanes)
        corrections = [code.let(lacking * sums) for sums in self.sweeper.header(weights, 0, width)]

        def converted(sums: Expr, correction: Expr) -> Expr:
            if algorithm.inverse != 1:
                sums = sums * code.constant(algorithm.inverse, lanes, INT32)
            unscaled = sums >> code.constant(algorithm.shift, lanes, INT32)
            return to_float32(code, unscaled + correction, INT32, lanes)

        return lambda vectors: list(map(converted, vectors, corrections))
