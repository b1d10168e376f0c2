"""Holds the knobs and the valid points that every product of panels has.

docs/schedules.md explains each knob.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from autosched.backends.cpu.dot_instructions import MATRIX_ROWS, DotInstruction, Form
from autosched.backends.cpu.instruction_check import is_proven, usable_instructions
from autosched.backends.cpu.space import CpuSpace
from autosched.backends.cpu.templates.low_precision.blocking import Blocking, Sizes, of_instruction
from autosched.backends.cpu.templates.low_precision.panels import (
    PREFETCH_ROWS,
    PREFETCH_WEIGHTS,
    Panels,
)
from autosched.backends.cpu.tile_limits import fits_registers_with, usual_unroll
from autosched.devices.cpu import Cpu
from autosched.devices.machine import Machine
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, columns_of
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.low_precision import LowPrecision, operation_of
from autosched.workloads.matmul import BatchMatmul, Matmul
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import FLOAT32

_MOST_TILE_ROWS = 12
_MOST_TILE_VECTORS = 4
_LEAST_TILE_SHARE = 0.6  # A tile is offered if it has this share of the largest one's sums.
_ROW_SPANS = (1, 2, 4, 8, 16, 32, 64)
_SMALL_FLOPS = 2_000_000  # Below this, waking other threads can cost more than they save.


def as_convolution(workload: Workload) -> Conv2d | None:
    """Returns a product's operation. That of matrices is over a row of pixels."""
    operation = operation_of(workload)
    if isinstance(operation, Matmul):
        image = (1, operation.batch * operation.rows)
        return Conv2d(1, operation.depth, image, filters=operation.columns, kernel=(1, 1))
    return operation if isinstance(operation, Conv2d) and not operation.depthwise else None


def shared_tile_vectors(cpu: Cpu) -> int:
    """Returns the one width of tile for weights that all the sizes of a range read."""
    return 4 if cpu.arch == "neon" else 2


class PanelSpace(CpuSpace):
    version = 1
    workload: LowPrecision
    _usual_prefetch = PREFETCH_ROWS
    _most_panel_caches = 4  # A panel of several row tiles takes at most so many times L2.

    def __init__(self, workload: LowPrecision, machine: Machine) -> None:
        super().__init__(workload, machine)
        self.lanes = self.cpu.lanes(FLOAT32)

    @cached_property
    def conv(self) -> Conv2d:
        conv = as_convolution(self.workload)
        assert conv
        return conv

    @property
    def _group_columns(self) -> int:
        return self.conv.group_filters

    @property
    def _is_batched(self) -> bool:
        return isinstance(operation_of(self.workload), BatchMatmul)

    @abstractmethod
    def _takes(self, dot: DotInstruction) -> bool:
        """Tells whether the template can use this instruction for the workload."""

    @abstractmethod
    def _sizes(self, knobs: Columns) -> Sizes: ...

    @cached_property
    def instructions(self) -> dict[int, DotInstruction]:
        """Returns the instructions by the value of their knob, without those that cannot win."""
        rows = usable_instructions(self.cpu, self._takes)
        # AMX can lose on a few rows, so it rules nothing out.
        proven = [dot for dot in rows.values() if is_proven(dot) and dot.form is not Form.MATRIX]
        fastest = min((dot.slots / dot.depth for dot in proven), default=np.inf)
        return {n: dot for n, dot in rows.items() if dot.slots / dot.depth <= 2 * fastest}

    @property
    def withheld(self) -> list[str]:
        return [dot.name for dot in self.instructions.values() if not is_proven(dot)]

    def instruction(self, schedule: Schedule) -> DotInstruction:
        return self.instructions[schedule.knobs["instruction"]]

    def _of_instruction(self, knobs: Columns, value: Callable[[DotInstruction], Any]) -> Any:
        return of_instruction(self.instructions, knobs, value)

    def _choices(self) -> dict[str, Iterable[int]]:
        has_matrices = any(dot.form is Form.MATRIX for dot in self.instructions.values())
        most_rows = 2 * MATRIX_ROWS if has_matrices else _MOST_TILE_ROWS
        threaded = self.machine.threads > 1
        return {
            "instruction": self.instructions,
            "tile_pixels": range(1, most_rows + 1),
            "tile_vectors": self._tile_widths,
            "tile_span": _ROW_SPANS,
            "split_filters": {0, int(threaded)},
            "unroll": {1, 2, 4},
            "prefetch": [0, PREFETCH_WEIGHTS, PREFETCH_ROWS],
            "threaded": {int(threaded), int(threaded and self.workload.flops > _SMALL_FLOPS)},
        }

    @property
    def _tile_widths(self) -> Iterable[int]:
        if not self.workload.any_rows:
            return range(1, _MOST_TILE_VECTORS + 1)
        return [min(shared_tile_vectors(self.cpu), ceil_div(self._group_columns, self.lanes))]

    def _valid(self, knobs: Columns) -> np.ndarray:
        blocking = self._blocking(knobs)
        sizes, tiles = blocking.sizes, blocking.row_tiles
        steps = sizes.depth // self._of_instruction(knobs, lambda dot: dot.step)
        span = knobs["tile_span"]
        panel_bytes = np.minimum(span, tiles) * knobs["tile_pixels"] * blocking.row_bytes
        return (
            # Taller tiles than the rows need would give the same code, as would longer spans.
            (ceil_div(sizes.rows, tiles) == knobs["tile_pixels"])
            & ((span == 1) | (span < 2 * tiles))
            & ((span == 1) | (panel_bytes <= self._most_panel_caches * self.cpu.l2_bytes))
            & (knobs["tile_vectors"] <= ceil_div(sizes.columns, self.lanes))
            & self._is_good_tile(sizes, knobs)
            & (steps % knobs["unroll"] == 0)
            # With no loop left, LLVM would lift every load of weights out, and spill them.
            & ((steps > knobs["unroll"]) | (steps == 1))
            & (knobs["split_filters"] <= knobs["threaded"])
        )

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        # So little of a small product's grid is valid that random draws can miss all of it.
        drawn = super().sample(rng, count)
        return drawn if len(drawn) == count else rng.permutation(self._every_point)[:count]

    def _is_good_tile(self, sizes: Sizes, knobs: Columns) -> np.ndarray:
        """Tells whether the tile fits the registers, and comes near to the largest that does."""
        vectors = ceil_div(self._group_columns, self.lanes)
        heights = np.arange(4 * MATRIX_ROWS + 1)[:, None]
        widths = np.arange(_MOST_TILE_VECTORS + 1)
        found = np.zeros(np.shape(knobs["instruction"]), bool)
        for number, dot in self.instructions.items():
            fits = fits_registers_with(dot, heights, widths, self.cpu) & (widths <= vectors)
            fits &= np.isin(widths, self.choices["tile_vectors"])
            if dot.form is not Form.MATRIX:
                fits &= heights <= _MOST_TILE_ROWS
            # For each count of rows, this is the largest tile that so many can fill.
            most_sums = np.maximum.accumulate(np.where(fits, heights * widths, 0).max(axis=1))
            enough = _LEAST_TILE_SHARE * most_sums[np.minimum(sizes.rows, len(heights) - 1)]
            height, width = knobs["tile_pixels"], knobs["tile_vectors"]
            # Dividing the rows evenly can halve a tile.
            is_tallest = ~fits[np.minimum(2 * height - 1, len(heights) - 1), width]
            is_large = (height * width >= enough) | (is_tallest & (2 * height * width >= enough))
            found |= (knobs["instruction"] == number) & fits[height, width] & is_large
        return found

    def _blocking(self, knobs: Columns) -> Blocking:
        return Blocking(
            self._sizes(knobs), knobs, self.instructions, self.lanes, self.machine.threads
        )

    def panels(self, schedule: Schedule) -> Panels:
        knobs = columns_of(schedule)
        blocking = self._blocking(knobs)
        sizes: dict[str, Any] = {name: int(n) for name, n in blocking.sizes._asdict().items()}
        return Panels(
            dot=self.instruction(schedule),
            batched=self._is_batched,
            **sizes,
            tile_rows=int(knobs["tile_pixels"]),
            tile_vectors=int(knobs["tile_vectors"]),
            row_chunks=int(blocking.row_chunks),
            column_chunks=int(blocking.column_chunks),
            unroll=int(knobs["unroll"]),
            prefetch=int(knobs["prefetch"]),
            threads=int(blocking.threads),
        )

    def peak_gain(self, schedule: Schedule) -> float:
        return self.instruction(schedule).peak_gain

    def executed_work(self, schedule: Schedule) -> tuple[float, float]:
        panels = self.panels(schedule)
        products = panels.groups * panels.points * panels.rows * panels.depth * panels.columns
        return 2 * products, panels.weights.nbytes

    @cached_property
    def _likeliest_first(self) -> np.ndarray:
        """Returns the points that may be a default, in the order of the estimate."""
        is_large = self.workload.constant_bytes > self.cpu.l2_bytes // 4
        points = self._points_with({"prefetch": self._usual_prefetch if is_large else 0})
        knobs = self._columns(points)
        proven = self._of_instruction(knobs, is_proven)
        # The estimate does not see the unrolling. Steps of several instructions need less of it.
        is_long = self._of_instruction(knobs, lambda dot: dot.has_surplus)
        wanted = np.where(is_long, 2, usual_unroll(self.cpu))
        cycles = np.asarray(self.cost(points).cycles)
        order = np.lexsort([*points.T, np.abs(knobs["unroll"] - wanted), cycles])
        return points[order[proven[order]]]

    def _likeliest_of_each(self, knob: str) -> list[Schedule]:
        points = self._likeliest_first
        _, firsts = np.unique(self._columns(points)[knob], return_index=True)
        return [self.schedule(point) for point in points[np.sort(firsts)]]

    def refit(self, knobs: Mapping[str, int]) -> Schedule:
        """Refits a schedule, but never onto another instruction that is not known to work."""
        schedule = super().refit(knobs)
        is_kept = schedule.knobs["instruction"] == knobs.get("instruction")
        return schedule if is_kept or is_proven(self.instruction(schedule)) else self.default

    def _heuristic(self) -> dict[str, int]:
        return self.schedule(self._likeliest_first[0]).knobs
