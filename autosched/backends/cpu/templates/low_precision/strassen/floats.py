"""Writes a float32 dense layer by Strassen's algorithm, with its weights packed as for any other.

The weights are combined as the kernel runs, once for each chunk of rows. So they take no more
memory, and other sizes of a range can read the same copy. The parts of the columns are
neighbouring tiles, whose weights lie end to end.
"""

from dataclasses import dataclass
from typing import Any

from autosched.backends.cpu.emitter import Buffer, Expr, load, smaller
from autosched.backends.cpu.templates.low_precision.strassen.code import (
    StrassenCore,
    StrassenWriter,
)
from autosched.backends.cpu.templates.low_precision.strassen.formulas import (
    LEFT,
    RIGHT,
    applied,
    combined,
    places,
)
from autosched.backends.cpu.templates.low_precision.sweeps import Stretch, Task
from autosched.devices.cpu import staggered
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import FLOAT32, Tensor


@dataclass(frozen=True)
class FloatStrassenCore(StrassenCore):
    @property
    def weights(self) -> Tensor:
        return Tensor.flat(self.workload.constants["weights"].size, FLOAT32)

    @property
    def point_weights(self) -> int:
        return staggered(self.panels.tile_length, FLOAT32)

    @property
    def scratch(self) -> dict[str, Tensor]:
        length = self.panels.threads * self.panels.points * self.point_weights
        return super().scratch | {"combined": Tensor.flat(length, FLOAT32)}

    def lower(self) -> Any:
        return _FloatWriter(self).write()


class _FloatWriter(StrassenWriter):
    core: FloatStrassenCore

    @property
    def _multiplied(self) -> Buffer:
        return self.scratch["combined"]

    def _fill_panel(self, task: Task) -> None:
        """Combines the rows straight from the input, which has their type already."""
        core, code, panels = self.core, self.code, self.panels
        parts = core.tile_windows
        with code.loop(task.rows) as tile:
            # The last tile repeats the last row where it has none of its own.
            first = (task.first_row + tile) * parts
            rows = [code.let(smaller(first + i, self._rows - 1)) for i in range(parts)]
            starts = [(rows[i] * parts + j) * panels.depth for i, j in places(core.levels)]
            # A core keeps up with seven streams of stores, and not with 49.
            passes = LEFT.tolist() if core.levels > 1 else [None]
            for number, factors in enumerate(passes):
                target = self._panel_at(task, number * len(LEFT), tile)
                self._fill_points(starts, factors, code.let(target))

    def _fill_points(self, starts: list[Expr], factors: list[int] | None, target: Expr) -> None:
        """Writes seven points of a tile. With two levels, `factors` is a row of the outer one."""
        code, lanes, data = self.code, self.dot.lanes, self.finisher.buffers["data"]
        with code.loop(code.opaque(self.panels.depth // lanes)) as vector:
            at = vector * lanes

            def part(number: int) -> Expr:
                return load(data, starts[number] + at, lanes)

            read = combined(code, factors, self.core.levels, part) if factors else part
            for point, values in enumerate(applied(code, LEFT, 1, read)):
                code.store(self.panel, target + at + point * self.core.point_length, values, lanes)

    def _multiply(self, task: Task, first_weights: Expr, width: int) -> None:
        core, code, panels, lanes = self.core, self.code, self.panels, self.dot.lanes
        weights, parts = self.finisher.buffers["weights"], core.tile_windows
        block = parts * parts * panels.tile_length
        source = code.let(code.divmod(first_weights, panels.points)[0] * (parts * parts))
        starts = [source + (j * parts + i) * panels.tile_length for i, j in places(core.levels)]
        own = task.thread * (panels.points * core.point_weights)
        with code.loop(code.opaque(panels.tile_length // lanes)) as vector:
            at = vector * lanes
            points = applied(
                code, RIGHT, core.levels, lambda n: load(weights, starts[n] + at, lanes)
            )
            for point, values in enumerate(points):
                code.store(self._multiplied, own + point * core.point_weights + at, values, lanes)
        share = ceil_div(block, panels.points)
        with code.loop(panels.points) as point:
            upcoming = Stretch(weights, source + block + point * share, share, core.weights.size)
            self._multiply_point(task, point, own + point * core.point_weights, width, upcoming)

    def _first_columns(self, column: Expr) -> list[Expr]:
        parts = self.core.tile_windows
        return [column * parts + part * self.panels.tile_columns for part in range(parts)]
