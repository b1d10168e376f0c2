"""The direct convolution template: its knobs, which points are valid, and its default.

docs/schedules.md explains each knob. conv2d_tiling.py derives the loop counts, and
conv2d_program.py turns a schedule into code.
"""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.backends.cpu.space import CpuSpace
from autosched.backends.cpu.templates.direct.blocking import DirectBlocking, plain_depth
from autosched.devices.machine import Machine
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import BLOCKED, PLAIN

# Two FMA units with four cycles of latency need this many independent sums.
_BUSY_ACCUMULATORS = 8
# Pixels of a tile that crosses rows each take an address register, and x86 has few.
_MOST_GATHERED_PIXELS = 8
# Below this, waking other threads can cost more than they save.
_SMALL_FLOPS = 2_000_000
# With more pixels than this for each weight, the wait for the weights is lost in the arithmetic.
_WEIGHT_BOUND_PIXELS = 1024


class DirectConv2d(CpuSpace):
    template = "cpu.conv2d.direct"
    version = 1

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        if not isinstance(workload, Conv2d) or workload.depthwise:
            return False
        sides = zip(
            workload.layouts, (workload.group_channels, workload.group_filters), strict=True
        )
        return all(
            layout == PLAIN or size % machine.device.channel_block == 0 for layout, size in sides
        )

    @cached_property
    def conv(self) -> Conv2d:
        assert isinstance(self.workload, Conv2d)
        return self.workload

    def _choices(self) -> dict[str, Iterable[int]]:
        conv = self.conv
        pixels = math.prod(conv.out_image)
        channels = conv.group_channels
        # Blocks that would be padded by more than a quarter cannot win.
        blocks = [self.lanes * vectors for vectors in (1, 2, 4) if self.lanes * vectors <= 32]
        blocks = [block for block in blocks if -channels % block <= channels / 4]
        threaded = self.machine.threads > 1
        return {
            "input_block": [self.lanes] if conv.layouts[0] == BLOCKED else [1, *blocks],
            "fuse_unpack": [0, 1] if conv.layouts[1] == PLAIN else [0],
            "flat": [0, 1] if conv.out_image[0] > 1 else [0],
            "tile_pixels": {pixels for _, pixels, _ in self._tiles},
            "tile_vectors": {vectors for _, _, vectors in self._tiles},
            "channel_span": _spans(16, channels),
            "pixel_span": [1, *_spans(16, pixels)],
            "filter_span": [1, *_spans(8 * self.lanes, conv.group_filters)],
            "unroll": {1, 2, 4, plain_depth(channels)} - {5, 6, 7, 8},
            "prefetch": [0, 1, 2],
            "threaded": {int(threaded), int(threaded and conv.flops > _SMALL_FLOPS)},
        }

    @cached_property
    def _tiles(self) -> list[tuple[int, int, int]]:
        """The (flat, pixels, vectors) that fit the registers and come near to filling them."""
        conv, device = self.conv, self.machine.device
        out_h, out_w = conv.out_image
        most_vectors = min(8, ceil_div(conv.group_filters, self.lanes))
        tiles = []
        for flat, run in enumerate([out_w, out_h * out_w][: 1 + (out_h > 1)]):
            fitting = [
                (flat, pixels, vectors)
                for pixels in range(min(run, 2), min(run, 16) + 1)
                for vectors in range(1, most_vectors + 1)
                # Wider tiles than the run needs would give the same code.
                if ceil_div(run, ceil_div(run, pixels)) == pixels
                # One side of the tile stays in registers while the other streams past it.
                and pixels * vectors + min(pixels, vectors) + 1 <= device.registers
                and (vectors <= 4 or pixels * 4 < device.registers - 4)
            ]
            enough = min(_BUSY_ACCUMULATORS, 0.7 * max(p * v for _, p, v in fitting))
            tiles += [(f, p, v) for f, p, v in fitting if p * v >= enough]
        return tiles

    def _valid(self, knobs: Columns) -> np.ndarray:
        tiling = DirectBlocking(self.conv, self.machine, knobs)
        allowed = np.zeros((2, 17, 9), dtype=bool)
        allowed[tuple(np.transpose(self._tiles))] = True
        most_tasks = tiling.images * tiling.pixel_tiles * tiling.filter_tiles
        return (
            allowed[knobs["flat"], knobs["tile_pixels"], knobs["tile_vectors"]]
            & ~(tiling.gathers & (knobs["tile_pixels"] > _MOST_GATHERED_PIXELS))
            & (tiling.depth % knobs["unroll"] == 0)
            & (knobs["channel_span"] >= np.minimum(tiling.depth, self.conv.group_channels))
            & (2 * tiling.tasks > np.minimum(tiling.threads, most_tasks))
        )

    def _heuristic(self) -> dict[str, int]:
        conv, device, threads = self.conv, self.machine.device, self.machine.threads
        pixels, taps = math.prod(conv.out_image), math.prod(conv.kernel)
        channels, filters = conv.group_channels, conv.group_filters
        pointwise = taps == 1 and not any(conv.padding)
        block = min(self.choices["input_block"], key=lambda block: abs(block - 16))
        flat, tile_pixels, tile_vectors = min(
            self._tiles, key=lambda tile: self._tile_cost(*tile, gathers=not pointwise)
        )
        # A tile's weights stay in L1 while it sweeps a chunk of input that stays in L2.
        channel_span = max(
            16, device.l1_bytes // 2 // (self.itemsize * taps * tile_vectors * self.lanes)
        )
        pixel_span = device.l2_bytes // 4 // (self.itemsize * min(channels, channel_span))
        filter_span = device.l2_bytes // 2 // (self.itemsize * min(pixels, pixel_span))
        # Threads divide the larger of the weights and the image, and share the smaller.
        parts = ceil_div(threads, conv.batch * conv.groups)
        if filters * taps > pixels:
            filter_span = min(filter_span, filters // parts)
        else:
            pixel_span = min(pixel_span, pixels // parts)
        # Storing NCHW from the registers saves a large output a trip through memory, unless each
        # store fills so little of a vector that its cache lines are fetched many times over.
        large = self.itemsize * filters * pixels > device.l2_bytes
        fuse_unpack = 2 * tile_pixels >= self.lanes if large else channels <= channel_span
        return {
            "input_block": block,
            "fuse_unpack": int(fuse_unpack),
            "flat": flat,
            "tile_pixels": tile_pixels,
            "tile_vectors": tile_vectors,
            "channel_span": channel_span,
            "pixel_span": pixel_span,
            "filter_span": filter_span,
            # For NEON, LLVM merges the loads of unrolled steps and then runs out of registers.
            "unroll": 1 if device.arch == "neon" else 4,
            "prefetch": 2
            * (
                pixels <= _WEIGHT_BOUND_PIXELS
                and self.itemsize * conv.weights.size > device.l1_bytes
            ),
            "threaded": int(conv.flops > _SMALL_FLOPS / 4),
        }

    def _tile_cost(self, flat: int, pixels: int, vectors: int, *, gathers: bool) -> float:
        """Issue slots for one step of the reduction over one output pixel."""
        conv, device = self.conv, self.machine.device
        # A tile that takes nearly every register can be the fastest, but it can also spill.
        if pixels * vectors > 0.75 * device.registers:
            return math.inf
        if flat and gathers and pixels > _MOST_GATHERED_PIXELS:
            return math.inf
        run = math.prod(conv.out_image) if flat else conv.out_image[1]
        width = run / ceil_div(run, pixels)
        # With many taps, each vector of filters crowds channels out of L1 and so adds passes.
        crowding = 0.75 if conv.kernel != (1, 1) and conv.group_channels >= 16 else 0

        def slots(count: int) -> float:
            busy = max(width * count, width + count, _BUSY_ACCUMULATORS + 1)
            return busy + (width + count) / 4 + crowding * count if count else 0

        whole, rest = divmod(ceil_div(conv.group_filters, self.lanes), vectors)
        # A wider tile leaves room in L1 for few channels, and is much slower than it looks.
        penalty = (1.01 if flat and gathers else 1) * (1.1 if vectors > 4 else 1)
        return (whole * slots(vectors) + slots(rest)) / width * penalty

    def _cost(self, knobs: Columns) -> CpuCost:
        return DirectBlocking(self.conv, self.machine, knobs).cost()

    def program(self, schedule: Schedule) -> Program:
        # Imported here because it loads TVM, which the search itself does not need.
        from autosched.backends.cpu.templates.direct.program import direct_program

        return direct_program(self._tiling(schedule))

    def _tiling(self, schedule: Schedule) -> DirectBlocking:
        knobs = {name: np.array(value) for name, value in schedule.settings}
        return DirectBlocking(self.conv, self.machine, knobs)


def _spans(least: int, size: int) -> list[int]:
    """Powers of two from `least`, and then the whole of `size`."""
    return [*(least << n for n in range(10) if least << n < size), size]
