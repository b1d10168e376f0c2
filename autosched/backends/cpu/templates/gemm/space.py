"""Defines the knobs, the valid points and the default that every blocked product has.

docs/schedules.md explains each knob.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from autosched.backends.cpu.cost import PREFETCH_EACH, PREFETCH_SHARED, CpuCost
from autosched.backends.cpu.space import CpuSpace
from autosched.backends.cpu.templates.gemm.blocking import Blocking, Gemm
from autosched.backends.cpu.tile_limits import BUSY_SUMS, fits_registers, may_spill, usual_unroll
from autosched.spaces.space import Columns
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Matmul
from autosched.workloads.sizes import ceil_div

_MOST_TILE_ROWS = 16
_MOST_TILE_VECTORS = 8
_MOST_NARROW_VECTORS = 4  # A tile with more vectors counts as wide.
_USUAL_DEPTH_BLOCK = 16
_LEAST_SPAN = 16
# A tile is offered if it keeps the core busy, or has this share of the largest tile's sums.
_LEAST_TILE_SHARE = 0.7
# Below this, waking other threads can cost more than they save.
_SMALL_FLOPS = 2_000_000
# With more rows than this for each weight, the wait for the weights is lost in the arithmetic.
_WEIGHT_BOUND_ROWS = 1024


class TileShape(NamedTuple):
    flat: int  # The value of the knob `flat`, which picks the length of a strip.
    rows: int
    vectors: int


class GemmSpace(CpuSpace):
    workload: Conv2d | Matmul

    @property
    @abstractmethod
    def gemm(self) -> Gemm: ...

    @abstractmethod
    def _blocking(self, knobs: Columns) -> Blocking: ...

    @abstractmethod
    def _own_choices(self) -> dict[str, Iterable[int]]:
        """Returns the values of `input_block`, `unroll` and `fuse_unpack`."""

    @property
    def _strips(self) -> list[int]:
        """Returns the rows in a strip, for each value of the knob `flat`."""
        return [self.gemm.rows]

    def _choices(self) -> dict[str, Iterable[int]]:
        gemm = self.gemm
        threaded = self.machine.threads > 1
        return self._own_choices() | {
            "flat": range(len(self._strips)),
            "tile_pixels": {tile.rows for tile in self._tiles},
            "tile_vectors": {tile.vectors for tile in self._tiles},
            "channel_span": _spans(_LEAST_SPAN, gemm.depth),
            "pixel_span": [1, *_spans(_LEAST_SPAN, gemm.rows)],
            "filter_span": [1, *_spans(8 * self.lanes, gemm.columns)],
            "prefetch": [0, PREFETCH_EACH, PREFETCH_SHARED],
            "threaded": {int(threaded), int(threaded and self.workload.flops > _SMALL_FLOPS)},
        }

    @cached_property
    def _tiles(self) -> list[TileShape]:
        """Returns the tiles that fit the registers and come near to filling them."""
        most_vectors = min(_MOST_TILE_VECTORS, ceil_div(self.gemm.columns, self.lanes))
        tiles = []
        for flat, strip in enumerate(self._strips):
            heights = range(min(strip, 2), min(strip, _MOST_TILE_ROWS) + 1)
            fitting = [
                TileShape(flat, rows, vectors)
                for rows, vectors in product(heights, range(1, most_vectors + 1))
                # Taller tiles than the strip needs would give the same code.
                if ceil_div(strip, ceil_div(strip, rows)) == rows
                and (vectors <= _MOST_NARROW_VECTORS or rows * 4 < self.cpu.registers - 4)
                and fits_registers(rows, vectors, self.cpu)
            ]
            most_sums = max(tile.rows * tile.vectors for tile in fitting)
            enough = min(BUSY_SUMS, _LEAST_TILE_SHARE * most_sums)
            tiles += [tile for tile in fitting if tile.rows * tile.vectors >= enough]
        return tiles

    def _valid(self, knobs: Columns) -> np.ndarray:
        return self._valid_blocking(self._blocking(knobs))

    def _valid_blocking(self, blocking: Blocking) -> np.ndarray:
        knobs = blocking.knobs
        allowed = np.zeros((len(self._strips), _MOST_TILE_ROWS + 1, _MOST_TILE_VECTORS + 1), bool)
        allowed[tuple(np.transpose(self._tiles))] = True
        most_tasks = self.gemm.count * blocking.row_tiles * blocking.column_tiles
        return (
            allowed[knobs["flat"], knobs["tile_pixels"], knobs["tile_vectors"]]
            & (blocking.depth_block % knobs["unroll"] == 0)
            & (knobs["channel_span"] >= np.minimum(blocking.depth_block, self.gemm.depth))
            & (2 * blocking.tasks > np.minimum(blocking.threads, most_tasks))
        )

    def _heuristic(self) -> dict[str, int]:
        gemm, cpu = self.gemm, self.cpu
        tile = min(self._tiles, key=self._tile_cost)
        # A tile's weights stay in L1 while it sweeps a chunk of input that stays in L2.
        step_weight_bytes = self.itemsize * gemm.taps * tile.vectors * self.lanes
        depth_span = max(_LEAST_SPAN, cpu.l1_bytes // 2 // step_weight_bytes)
        row_span = cpu.l2_bytes // 4 // (self.itemsize * min(gemm.depth, depth_span))
        column_span = cpu.l2_bytes // 2 // (self.itemsize * min(gemm.rows, row_span))
        # Threads divide the larger of the weights and the input, and share the smaller.
        parts = ceil_div(self.machine.threads, gemm.count)
        if gemm.columns * gemm.taps > gemm.rows:
            column_span = min(column_span, gemm.columns // parts)
        else:
            row_span = min(row_span, gemm.rows // parts)
        waits_for_weights = (
            gemm.rows <= _WEIGHT_BOUND_ROWS and self.workload.weights.nbytes > cpu.l1_bytes
        )
        blocks = self.choices["input_block"]
        return {
            "input_block": min(blocks, key=lambda block: abs(block - _USUAL_DEPTH_BLOCK)),
            "fuse_unpack": 0,
            "flat": tile.flat,
            "tile_pixels": tile.rows,
            "tile_vectors": tile.vectors,
            "channel_span": depth_span,
            "pixel_span": row_span,
            "filter_span": column_span,
            "unroll": usual_unroll(cpu),
            "prefetch": PREFETCH_SHARED if waits_for_weights else 0,
            "threaded": int(self.workload.flops > _SMALL_FLOPS / 4),
        }

    def _tile_cost(self, tile: TileShape) -> float:
        """Returns the issue slots for one step of the depth over one row of the output."""
        if may_spill(tile.rows, tile.vectors, self.cpu):
            return math.inf
        strip = self._strips[tile.flat]
        rows = strip / ceil_div(strip, tile.rows)
        # With many taps, each vector of weights crowds the depth out of L1 and so adds passes.
        crowding = 0.75 if self.gemm.taps > 1 and self.gemm.depth >= 16 else 0

        def slots(vectors: int) -> float:
            if not vectors:
                return 0
            busy = max(rows * vectors, rows + vectors, BUSY_SUMS + 1)
            return busy + (rows + vectors) / 4 + crowding * vectors

        whole, rest = divmod(ceil_div(self.gemm.columns, self.lanes), tile.vectors)
        # A wider tile leaves room in L1 for little depth, and is much slower than it looks.
        penalty = 1.1 if tile.vectors > _MOST_NARROW_VECTORS else 1
        return (whole * slots(tile.vectors) + slots(rest)) / rows * penalty

    def _cost(self, knobs: Columns) -> CpuCost:
        return self._blocking(knobs).cost()


def _spans(least: int, size: int) -> list[int]:
    """Returns powers of two from `least`, and then the whole of `size`."""
    return [*(least << n for n in range(10) if least << n < size), size]
