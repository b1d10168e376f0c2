"""Defines the knobs, loop counts and default of the Winograd template for 3x3 convolutions.

docs/schedules.md explains each knob, and program.py turns a schedule into code.
"""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from autosched.backends.cpu.cost import PREFETCH_SHARED, CpuCost
from autosched.backends.cpu.space import CpuSpace
from autosched.backends.cpu.templates.direct.space import DirectConv2d
from autosched.backends.cpu.tile_limits import BUSY_SUMS, fits_registers, may_spill
from autosched.devices.machine import Machine
from autosched.devices.precision import Algorithm
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, columns_of
from autosched.spaces.winograd import (
    TILE_SIZES,
    input_transform,
    output_transform,
    suits_winograd,
)
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.sizes import ceil_div, round_up
from autosched.workloads.tensor import PLAIN

UNROLL = 4
_MOST_TILE_PIXELS = 14
_MOST_TILE_VECTORS = 4
_GROUP_SPANS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_FILTER_SPANS = (1, 2, 3, 4, 6, 8, 11, 16)
# Memory is about this much slower than the last cache.
_MEMORY_PENALTY = 5


class WinogradBlocking:
    """Image tiles go into register groups, and those into chunks that are transformed at once."""

    def __init__(self, conv: Conv2d, machine: Machine, knobs: Columns) -> None:
        lanes = machine.device.lanes(conv.dtype)
        tile = knobs["output_tile"]
        self.points = (tile + 2) ** 2
        self.tiles = conv.batch * math.prod(ceil_div(size, tile) for size in conv.out_image)
        self.groups = ceil_div(self.tiles, knobs["tile_pixels"])
        self.blocks = ceil_div(conv.channels, lanes)
        self.vectors = ceil_div(conv.filters, lanes)
        self.filter_tiles = ceil_div(self.vectors, knobs["tile_vectors"])
        self.filter_chunks = ceil_div(self.filter_tiles, knobs["filter_span"])
        self.threads = np.where(knobs["threaded"], machine.threads, 1)
        chunks = ceil_div(self.groups, knobs["group_span"])
        even = round_up(chunks, self.threads)
        self.chunks = np.minimum(self.groups, np.where(knobs["fuse_input"], even, chunks))
        self.tasks = self.chunks * np.where(knobs["fuse_input"], 1, self.filter_chunks)

    def busiest_share(self) -> np.ndarray:
        """Returns the share of the work that the busiest thread gets."""
        rounding = round_up(self.groups, self.chunks) / self.groups
        return np.minimum(1, (ceil_div(self.tasks, self.threads) + rounding - 1) / self.tasks)


class WinogradConv2d(CpuSpace):
    template = "cpu.conv2d.winograd"
    version = 1
    algorithm = Algorithm.WINOGRAD
    workload: Conv2d

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return suits_winograd(workload) and DirectConv2d.serves(workload, machine)

    def _choices(self) -> dict[str, Iterable[int]]:
        conv = self.workload
        vectors = ceil_div(conv.filters, self.lanes)
        tiles = conv.batch * math.prod(ceil_div(size, 2) for size in conv.out_image)
        return {
            "output_tile": [tile for tile in TILE_SIZES if tile < 2 + max(conv.out_image)],
            "tile_pixels": range(1, min(tiles, _MOST_TILE_PIXELS) + 1),
            "tile_vectors": range(1, min(vectors, _MOST_TILE_VECTORS) + 1),
            "group_span": [span for span in _GROUP_SPANS if span == 1 or span < tiles],
            "filter_span": [span for span in _FILTER_SPANS if span <= vectors],
            "fuse_input": [0, 1],
            "prefetch": [0, 1],
            "threaded": [int(self.machine.threads > 1)],
        }

    def _valid(self, knobs: Columns) -> np.ndarray:
        blocking = WinogradBlocking(self.workload, self.machine, knobs)
        pixels, vectors = knobs["tile_pixels"], knobs["tile_vectors"]
        possible = np.minimum(blocking.tiles, 8) * min(blocking.vectors, _MOST_TILE_VECTORS)
        shorter = np.array([0, *_GROUP_SPANS])[np.searchsorted(_GROUP_SPANS, knobs["group_span"])]
        return (
            (ceil_div(blocking.tiles, blocking.groups) == pixels)
            & fits_registers(pixels, vectors, self.cpu)
            & (pixels * vectors >= np.minimum(BUSY_SUMS, possible // 2))
            & (blocking.filter_tiles % knobs["filter_span"] == 0)
            # A shorter span would give the same code if it held every group.
            & (shorter < blocking.groups)
        )

    @cached_property
    def starting_points(self) -> list[Schedule]:
        """Returns the likeliest schedule of each tile size, the likeliest of all first."""
        best: dict[int, np.ndarray] = {}
        points = self._likeliest_first(self._every_point)
        for size, point in zip(self._columns(points)["output_tile"], points, strict=True):
            best.setdefault(size, point)
        return [self.schedule(point) for point in best.values()]

    def tolerance(self, schedule: Schedule) -> float:
        return self.precision.kernel_tolerance(schedule.knobs["output_tile"])

    def executed_work(self, schedule: Schedule) -> tuple[float, float]:
        cost = self.cost(self.points([schedule]))
        return 2 * self.lanes * float(np.max(cost.fmas)), float(np.max(cost.weight_bytes))

    def retiled(self, schedule: Schedule) -> Schedule:
        # The estimate underrates what a larger tile's weights cost, so the measured size stays.
        kept = {knob: schedule.knobs[knob] for knob in ("output_tile", "prefetch")}
        return self.schedule(self._likeliest_first(self._points_with(kept))[0])

    def _likeliest_first(self, points: np.ndarray) -> np.ndarray:
        points = points[np.lexsort(points.T)]
        knobs = self._columns(points)
        risky = may_spill(knobs["tile_pixels"], knobs["tile_vectors"], self.cpu)
        cycles = self.cost(points).cycles * np.where(risky, 2, 1)
        return points[np.argsort(cycles, kind="stable")]

    def _heuristic(self) -> dict[str, int]:
        return self.starting_points[0].knobs

    def _cost(self, knobs: Columns) -> CpuCost:
        conv, lanes = self.workload, self.lanes
        blocking = WinogradBlocking(conv, self.machine, knobs)
        channels = blocking.blocks * lanes
        vectors = blocking.filter_tiles * knobs["tile_vectors"]
        steps = 1.0 * blocking.points * channels
        chunk_tiles = blocking.tiles / blocking.chunks
        packed = conv.batch * channels * math.prod(conv.image) if conv.data.layout == PLAIN else 0

        # These are sizes in bytes. `transformed` and `sums` are those of one chunk.
        weights = self.itemsize * steps * vectors * lanes
        tile_weights = self.itemsize * channels * knobs["tile_vectors"] * lanes
        transformed = self.itemsize * steps * chunk_tiles
        filter_sums = self.itemsize * blocking.points * chunk_tiles
        sums = filter_sums * knobs["filter_span"] * knobs["tile_vectors"] * lanes
        l2_traffic, l3_traffic = self._traffic(
            blocking,
            knobs,
            weights=weights,
            tile_weights=tile_weights,
            transformed=transformed,
            sums=sums,
        )
        return CpuCost(
            lanes=self.lanes,
            tile_pixels=knobs["tile_pixels"],
            tile_vectors=knobs["tile_vectors"],
            input_block=lanes,
            input_step_bytes=self.itemsize,
            unroll=UNROLL,
            prefetch=np.where(knobs["prefetch"], PREFETCH_SHARED, 0),
            inner_steps=lanes,
            tile_steps=channels,
            tiles=blocking.points * blocking.groups * blocking.filter_tiles,
            fmas=steps * blocking.tiles * vectors,
            loads=steps * (blocking.tiles * blocking.filter_tiles + blocking.groups * vectors),
            tile_weight_bytes=tile_weights,
            tile_input_bytes=self.itemsize * channels * knobs["tile_pixels"],
            chunk_input_bytes=transformed,
            chunk_output_bytes=sums,
            chunk_weight_bytes=weights / blocking.filter_chunks,
            weight_reuse=blocking.groups / blocking.chunks,
            input_reuse=knobs["filter_span"],
            l2_traffic_bytes=l2_traffic,
            l3_traffic_bytes=l3_traffic,
            packed_elements=packed,
            unpacked_elements=conv.output.size if conv.output.layout == PLAIN else 0,
            tasks=blocking.tasks,
            threads=blocking.threads,
            busiest_share=blocking.busiest_share(),
            weight_splits=np.where(knobs["fuse_input"], 1, blocking.filter_chunks),
            weight_bytes=weights,
            output_tile=knobs["output_tile"],
            transform_cycles=_transform_cycles(blocking, knobs["output_tile"]),
        )

    def _traffic(
        self,
        blocking: WinogradBlocking,
        knobs: Columns,
        *,
        weights: np.ndarray,
        tile_weights: np.ndarray,
        transformed: np.ndarray,
        sums: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bytes that come from L2, and those from L3, given the operands' bytes."""
        cpu = self.cpu
        chunks, filter_chunks = blocking.chunks, blocking.filter_chunks
        beyond_l1 = _outgrown(transformed / blocking.points + tile_weights, cpu.l1_bytes)
        input_reads = filter_chunks + beyond_l1 * (blocking.filter_tiles - filter_chunks)
        from_l2 = chunks * (weights + transformed * input_reads + 2 * sums * filter_chunks)

        beyond_l2 = _outgrown(transformed + sums, cpu.l2_bytes)
        spilled = beyond_l2 * (transformed + 2 * sums) * filter_chunks
        # A separate stage writes all of the transformed input, and the core reads it back.
        apart = np.where(knobs["fuse_input"], 0, 2 * transformed * chunks)
        slow = 1 + _MEMORY_PENALTY * _outgrown(weights + apart / 2, cpu.l3_bytes)
        slow = np.where(knobs["prefetch"], slow / 2, slow)
        from_l3 = chunks * (weights * slow + spilled) + 3 * apart * slow
        return from_l2, from_l3

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.winograd.program import winograd_program

        blocking = WinogradBlocking(self.workload, self.machine, columns_of(schedule))
        return winograd_program(self.workload, self.cpu, self.dot, schedule.knobs, blocking)


def _outgrown(size_bytes: np.ndarray, cache_bytes: int) -> np.ndarray:
    """Returns 0 for data that fills up to half of a cache, rising to 1 as it fills all of it."""
    return np.clip(2 * size_bytes / cache_bytes - 1, 0, 1)


def _transform_cycles(blocking: WinogradBlocking, tile: np.ndarray) -> np.ndarray:
    """Estimates the time to transform every image tile in, and its sums out."""

    def cycles(operations: list[int], passes: np.ndarray) -> np.ndarray:
        return passes * (np.array(operations)[tile // 2 - 1] / 3 + tile + 4)

    inward = cycles([input_transform(size).operations for size in TILE_SIZES], 2 * tile + 4)
    outward = cycles([output_transform(size).operations for size in TILE_SIZES], 2 * tile + 2)
    return blocking.tiles * (blocking.blocks * inward + blocking.vectors * outward)
