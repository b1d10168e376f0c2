"""Holds the knobs, the valid points and the cost that every product of panels has.

docs/schedules.md explains each knob.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autosched.backends.cpu.cost import PREFETCH_SHARED, USABLE_CACHE_SHARE, CpuCost
from autosched.backends.cpu.dot_instructions import MATRIX_ROWS, DotInstruction, Form
from autosched.backends.cpu.instruction_check import is_proven, usable_instructions
from autosched.backends.cpu.space import CpuSpace
from autosched.backends.cpu.templates.low_precision.panels import (
    PREFETCH_ROWS,
    PREFETCH_WEIGHTS,
    Panels,
)
from autosched.backends.cpu.tile_limits import fits_registers_with, usual_unroll
from autosched.devices.machine import Machine
from autosched.spaces.cost import Quantity
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, columns_of
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.matmul import BatchMatmul, Matmul
from autosched.workloads.sizes import ceil_div, round_up
from autosched.workloads.tensor import FLOAT32

_MOST_TILE_ROWS = 12
_MOST_TILE_VECTORS = 4
_LEAST_TILE_SHARE = 0.6  # A tile is offered if it has this share of the largest one's sums.
_ROW_SPANS = (1, 2, 4, 8, 16, 32, 64)
_MOST_PANEL_CACHES = 4  # A panel of several row tiles takes at most so many times L2.
_SMALL_FLOPS = 2_000_000  # Below this, waking other threads can cost more than they save.
_FINISH_CYCLES = 2.0  # The cost of turning a vector of sums into results.
_COPY_CYCLES = 1.5  # The cost of copying a vector into the panel.
_COLUMN_TILE_CYCLES = 40  # The cost of working out a column tile's factors.
_LOAD_CYCLES = 0.1  # These loops are short of issue slots, so even a load that hits has a cost.


class Sizes(NamedTuple):
    """Describes the matrices, with one value for each point or one for all."""

    groups: int
    points: Any
    rows: Any
    depth: Any  # It is padded to whole steps.
    columns: Any


def as_convolution(workload: Workload) -> Conv2d | None:
    """Returns an INT8 or BF16 product's operation. That of matrices is over a row of pixels."""
    operation = workload.operation if isinstance(workload, LowPrecision) else None
    if isinstance(operation, Matmul):
        image = (1, operation.batch * operation.rows)
        return Conv2d(1, operation.depth, image, filters=operation.columns, kernel=(1, 1))
    return operation if isinstance(operation, Conv2d) and not operation.depthwise else None


class PanelSpace(CpuSpace):
    version = 1
    workload: LowPrecision
    _usual_prefetch = PREFETCH_ROWS

    def __init__(self, workload: LowPrecision, machine: Machine) -> None:
        super().__init__(workload, machine)
        self.lanes = self.cpu.lanes(FLOAT32)
        conv = as_convolution(workload)
        assert conv
        self.conv = conv

    @abstractmethod
    def _takes(self, dot: DotInstruction) -> bool:
        """Tells whether the template can use this instruction for the workload."""

    @abstractmethod
    def _sizes(self, knobs: Columns) -> Sizes: ...

    @cached_property
    def instructions(self) -> dict[int, DotInstruction]:
        """Returns the instructions by the value of their knob, without those that cannot win."""
        rows = {n: dot for n, dot in usable_instructions(self.cpu).items() if self._takes(dot)}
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
        """Returns a property of each point's instruction."""
        values = np.array([value(dot) for dot in self.instructions.values()])
        return values[np.searchsorted(list(self.instructions), knobs["instruction"])]

    def _choices(self) -> dict[str, Iterable[int]]:
        has_matrices = any(dot.form is Form.MATRIX for dot in self.instructions.values())
        most_rows = 2 * MATRIX_ROWS if has_matrices else _MOST_TILE_ROWS
        threaded = self.machine.threads > 1
        return {
            "instruction": self.instructions,
            "tile_pixels": range(1, most_rows + 1),
            "tile_vectors": range(1, _MOST_TILE_VECTORS + 1),
            "tile_span": _ROW_SPANS,
            "split_filters": {0, int(threaded)},
            "unroll": {1, 2, 4},
            "prefetch": [0, PREFETCH_WEIGHTS, PREFETCH_ROWS],
            "threaded": {int(threaded), int(threaded and self.workload.flops > _SMALL_FLOPS)},
        }

    def _valid(self, knobs: Columns) -> np.ndarray:
        sizes = self._sizes(knobs)
        tiles = ceil_div(sizes.rows, knobs["tile_pixels"])
        steps = sizes.depth // self._of_instruction(knobs, lambda dot: dot.step)
        span = knobs["tile_span"]
        panel_bytes = np.minimum(span, tiles) * knobs["tile_pixels"] * self._row_bytes(sizes, knobs)
        return (
            # Taller tiles than the rows need would give the same code, as would longer spans.
            (ceil_div(sizes.rows, tiles) == knobs["tile_pixels"])
            & ((span == 1) | (span < 2 * tiles))
            & ((span == 1) | (panel_bytes <= _MOST_PANEL_CACHES * self.cpu.l2_bytes))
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
        vectors = ceil_div(self.conv.group_filters, self.lanes)
        heights = np.arange(4 * MATRIX_ROWS + 1)[:, None]
        widths = np.arange(_MOST_TILE_VECTORS + 1)
        found = np.zeros(np.shape(knobs["instruction"]), bool)
        for number, dot in self.instructions.items():
            fits = fits_registers_with(dot, heights, widths, self.cpu) & (widths <= vectors)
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

    def _row_bytes(self, sizes: Sizes, knobs: Columns) -> Quantity:
        itemsize = self._of_instruction(knobs, lambda dot: dot.broadcast.itemsize)
        return sizes.points * sizes.depth * itemsize

    def _chunks(self, sizes: Sizes, knobs: Columns) -> tuple[Any, Any, Any]:
        """Returns the threads, the chunks of rows and the chunks of columns."""
        threads = np.where(knobs["threaded"], self.machine.threads, 1)
        row_tiles = ceil_div(sizes.rows, knobs["tile_pixels"])
        column_tiles = ceil_div(sizes.columns, knobs["tile_vectors"] * self.lanes)
        column_chunks = np.where(knobs["split_filters"], np.minimum(threads, column_tiles), 1)
        sharing = ceil_div(threads, sizes.groups * column_chunks)
        row_chunks = round_up(ceil_div(row_tiles, knobs["tile_span"]), sharing)
        return threads, np.minimum(row_tiles, row_chunks), column_chunks

    def panels(self, schedule: Schedule) -> Panels:
        knobs = columns_of(schedule)
        sizes = self._sizes(knobs)
        threads, row_chunks, column_chunks = map(int, self._chunks(sizes, knobs))
        return Panels(
            dot=self.instruction(schedule),
            batched=isinstance(self.workload.operation, BatchMatmul),
            **{name: int(size) for name, size in sizes._asdict().items()},
            tile_rows=int(knobs["tile_pixels"]),
            tile_vectors=int(knobs["tile_vectors"]),
            row_chunks=row_chunks,
            column_chunks=column_chunks,
            unroll=int(knobs["unroll"]),
            prefetch=int(knobs["prefetch"]),
            threads=threads,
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

    def _product_cost(self, knobs: Columns, *, copied: Quantity, other_cycles: Quantity) -> CpuCost:
        """Returns the cost, given the elements that go into panels once, and any other work."""
        cpu, lanes = self.cpu, self.lanes
        sizes = self._sizes(knobs)
        threads, row_chunks, column_chunks = self._chunks(sizes, knobs)

        def of(value: Callable[[DotInstruction], Any]) -> Any:
            return self._of_instruction(knobs, value)

        products = sizes.groups * sizes.points
        vectors = ceil_div(sizes.columns, lanes)
        row_tiles = ceil_div(sizes.rows, knobs["tile_pixels"])
        column_tiles = ceil_div(vectors, knobs["tile_vectors"])
        at_once = of(lambda dot: dot.rows_at_once)
        padded_rows = row_tiles * round_up(knobs["tile_pixels"], at_once)
        rows = np.where(at_once > 1, padded_rows, sizes.rows)
        groups = 1.0 * products * sizes.depth / of(lambda dot: dot.depth)
        parts = of(lambda dot: dot.weight_parts)
        loads = groups * (rows * column_tiles + row_tiles * vectors * parts)
        loads = np.where(at_once == MATRIX_ROWS, loads / MATRIX_ROWS, loads)

        itemsize = of(lambda dot: dot.broadcast.itemsize)
        weight_itemsize = parts * of(lambda dot: dot.vector.itemsize)
        column_bytes = sizes.depth * weight_itemsize
        tile_weights = column_bytes * knobs["tile_vectors"] * lanes
        weights = 1.0 * products * column_bytes * vectors * lanes
        chunk_rows = sizes.rows / row_chunks
        panel = chunk_rows * self._row_bytes(sizes, knobs)
        all_panels = panel * sizes.groups * row_chunks
        chunk_output = chunk_rows * sizes.columns * self.workload.output.dtype.itemsize
        l1, l2 = (USABLE_CACHE_SHARE * size for size in (cpu.l1_bytes, cpu.l2_bytes))
        from_l2 = weights * row_chunks
        from_l2 = from_l2 + all_panels * np.where(panel + tile_weights < l1, 0, column_tiles)
        own_weights = weights / (sizes.groups * column_chunks)
        from_l3 = weights * np.where(own_weights + panel < l2, 1, row_chunks)
        from_l3 = from_l3 + all_panels * np.where(panel + 2 * tile_weights < l2, 0, column_tiles)

        copied_vectors = copied * column_chunks * itemsize / (lanes * FLOAT32.itemsize)
        is_crossed = of(lambda dot: dot.form is Form.CROSSED)
        crossed_rows = np.where(is_crossed, products * sizes.rows, 0)
        crossing = crossed_rows * (column_chunks * (4 + sizes.depth / (2 * lanes)) + vectors / 2)
        other_cycles = other_cycles + crossing + _COPY_CYCLES * copied_vectors
        other_cycles += _FINISH_CYCLES * self.workload.output.size / lanes
        other_cycles += _COLUMN_TILE_CYCLES * products * row_chunks * column_tiles
        other_cycles += _LOAD_CYCLES * loads
        # A single vector narrows to bytes with nearly as many instructions as two do.
        lone_vectors = np.where(knobs["tile_vectors"] == 1, self.workload.output.size / lanes, 0)
        other_cycles += _FINISH_CYCLES * lone_vectors
        tasks = sizes.groups * row_chunks * column_chunks
        unevenness = round_up(row_tiles, row_chunks) / row_tiles
        unevenness = unevenness * round_up(column_tiles, column_chunks) / column_tiles
        slots = of(lambda dot: dot.slots)
        steps = sizes.depth / of(lambda dot: dot.step)
        return CpuCost(
            lanes=lanes,
            tile_pixels=knobs["tile_pixels"],
            tile_vectors=knobs["tile_vectors"],
            input_block=sizes.depth,
            input_step_bytes=itemsize * of(lambda dot: dot.step),
            unroll=knobs["unroll"],
            prefetch=np.where(knobs["prefetch"], PREFETCH_SHARED, 0),
            inner_steps=steps,
            tile_steps=steps,
            tiles=products * row_tiles * column_tiles,
            fmas=groups * rows * vectors * slots,
            loads=loads,
            tile_weight_bytes=tile_weights,
            tile_input_bytes=knobs["tile_pixels"] * sizes.depth * itemsize,
            chunk_input_bytes=panel,
            chunk_output_bytes=chunk_output,
            chunk_weight_bytes=own_weights,
            weight_reuse=row_tiles / row_chunks,
            input_reuse=column_tiles / column_chunks,
            l2_traffic_bytes=from_l2,
            l3_traffic_bytes=from_l3,
            tasks=tasks,
            threads=threads,
            busiest_share=np.minimum(1, (ceil_div(tasks, threads) + unevenness - 1) / tasks),
            weight_splits=column_chunks,
            weight_bytes=weights,
            transform_cycles=other_cycles,
            weight_itemsize=weight_itemsize,
            dot_products=of(lambda dot: dot.step * dot.rows_at_once),
        )
