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
        combined = self.panels.threads * self.panels.points * self.point_weights
        return super().scratch | {"combined": Tensor.flat(combined, FLOAT32)}

    def lower(self) -> Any:
        return _FloatWriter(self).write()


class _FloatWriter(StrassenWriter):
    core: FloatStrassenCore

    @property
    def _multiplied(self) -> Buffer:
        return self.scratch["combined"]

    def _fill_panel(self, task: Task) -> None:
        """Combines the rows straight from the input, which has their type already."""
        core, code, panels, lanes = self.core, self.code, self.panels, self.dot.lanes
        parts, data = core.tile_windows, self.finisher.buffers["data"]
        with code.loop(task.rows) as tile:
            # The last tile repeats the last row where it has none of its own.
            first = (task.first_row + tile) * parts
            rows = [code.let(smaller(first + i, self._rows - 1)) for i in range(parts)]
            starts = [(rows[i] * parts + j) * panels.depth for i, j in places(core.levels)]
            with code.loop(code.opaque(panels.depth // lanes)) as vector:
                at = vector * lanes
                target = code.let(self._panel_at(task, 0, tile) + at)
                points = applied(
                    code, LEFT, core.levels, lambda n: load(data, starts[n] + at, lanes)
                )
                for point, values in enumerate(points):
                    code.store(self.panel, target + point * core.point_length, values, lanes)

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
