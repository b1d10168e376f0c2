"""The loop counts that follow from a direct convolution's knobs, for many points at once."""

import math

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.devices.cpu import CACHE_LINE_BYTES
from autosched.devices.machine import Machine
from autosched.spaces.space import Columns
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.sizes import ceil_div, round_up
from autosched.workloads.tensor import BLOCKED, PLAIN

# The layout of a matrix product's sides: a row of channels for each pixel.
ROWS = "rows"


def plain_depth(channels: int) -> int:
    """Channels in the innermost loop over NCHW input, which has no blocks to follow."""
    return max(depth for depth in range(1, 9) if channels % depth == 0)


class DirectBlocking:
    """Pixels are cut into runs (rows, or the whole image), and runs into register tiles.

    A run mixes tiles of `tile_pixels` with tiles of one pixel fewer, so no width leaves a
    narrow, slow tail. Filters are cut into tiles of `tile_vectors` vectors, and one shorter tile.
    """

    def __init__(self, conv: Conv2d, machine: Machine, knobs: Columns) -> None:
        self.conv, self.machine, self.knobs = conv, machine, knobs
        self.lanes = machine.device.lanes(conv.dtype)
        out_h, out_w = conv.out_image
        self.images = conv.batch * conv.groups
        self.pixels = out_h * out_w
        self.threads = np.where(knobs["threaded"], machine.threads, 1)

        blocks = {PLAIN: 1, BLOCKED: machine.device.channel_block, ROWS: knobs["input_block"]}
        source_block = blocks[conv.layouts[0]]
        self.reblocks = knobs["input_block"] != source_block
        self.packs = self.reblocks | any(conv.padding)
        # Blocking for a strided 1x1 kernel keeps only the pixels that are used.
        pointwise = conv.kernel == (1, 1) and not any(conv.padding)
        self.compacts = self.reblocks & pointwise
        evenly_spaced = (
            out_h == 1 or conv.padded_image[1] * conv.stride[0] == out_w * conv.stride[1]
        )
        self.gathers = (knobs["flat"] == 1) & ~(self.compacts | evenly_spaced)

        self.run = np.where(knobs["flat"], self.pixels, out_w)
        self.run_tiles = ceil_div(self.run, knobs["tile_pixels"])
        self.pixel_tiles = self.pixels // self.run * self.run_tiles
        self.vectors = ceil_div(conv.group_filters, self.lanes)
        self.filter_tiles = ceil_div(self.vectors, knobs["tile_vectors"])

        block = knobs["input_block"]
        self.depth = np.where(block == 1, plain_depth(conv.group_channels), block)
        self.slabs = ceil_div(conv.group_channels, self.depth)
        self.passes = np.minimum(self.slabs, ceil_div(conv.group_channels, knobs["channel_span"]))
        self.pixel_chunks = self._chunks(self.pixels, knobs["pixel_span"], self.pixel_tiles)
        self.filter_chunks = self._chunks(
            conv.group_filters, knobs["filter_span"], self.filter_tiles
        )
        self.tasks = self.images * self.filter_chunks * self.pixel_chunks

    def _chunks(self, size: int, span: np.ndarray, tiles: np.ndarray) -> np.ndarray:
        chunks = ceil_div(size, span)
        even = round_up(chunks, self.threads)
        return np.minimum(tiles, np.where(chunks > 1, even, 1))

    def cost(self) -> CpuCost:
        conv, knobs, device = self.conv, self.knobs, self.machine.device
        itemsize = conv.dtype.itemsize
        taps = math.prod(conv.kernel)
        channels = self.slabs * self.depth
        pass_channels = channels / self.passes
        steps = float(self.images * taps) * channels
        stride_h, stride_w = (np.where(self.compacts, 1, stride) for stride in conv.stride)
        input_pixels = np.where(self.compacts, self.pixels, math.prod(conv.padded_image))
        blocked = knobs["input_block"] > 1

        tile_width = (knobs["tile_pixels"] - 1) * stride_w + conv.kernel[1]
        # NCHW rows are fetched a whole cache line at a time, however little of it a tile uses.
        row_bytes = itemsize * tile_width + np.where(blocked, 0, CACHE_LINE_BYTES)
        tile_input = pass_channels * conv.kernel[0] * row_bytes
        tile_weights = itemsize * pass_channels * taps * knobs["tile_vectors"] * self.lanes
        chunk_pixels = self.pixels / self.pixel_chunks
        chunk_rows = np.maximum(1, chunk_pixels / conv.out_image[1])
        chunk_width = np.minimum(chunk_pixels, conv.out_image[1]) * stride_w + conv.kernel[1] - 1
        chunk_area = ((chunk_rows - 1) * stride_h + conv.kernel[0]) * chunk_width
        chunk_input = np.maximum(tile_input, itemsize * pass_channels * chunk_area)

        weights = 1.0 * itemsize * channels * taps * self.vectors * self.lanes
        output = 1.0 * itemsize * self.pixels * self.vectors * self.lanes
        chunk_output = output / (self.pixel_chunks * self.filter_chunks)
        chunk_weights = weights / self.filter_chunks
        input_sweep = chunk_input * self.passes * self.pixel_chunks

        def traffic(cache_bytes: int) -> np.ndarray:
            """Bytes fetched into a cache: each operand again for every loop that outgrows it."""
            room = 0.75 * cache_bytes
            sweep = chunk_input + tile_weights
            one_pass = chunk_input + chunk_weights / self.passes + chunk_output
            task = chunk_input * self.passes + chunk_weights + chunk_output
            weight_reads = np.select(
                [task < room, tile_weights + tile_input < room],
                [1, self.pixel_chunks],
                self.pixel_tiles,
            )
            input_reads = np.where(sweep < room, self.filter_chunks, self.filter_tiles)
            output_trips = np.where(one_pass < room, 1, 2 * self.passes - 1)
            moved = weights * weight_reads + input_sweep * input_reads + output * output_trips
            return self.images * moved

        results = float(conv.output.size)
        plain_output = conv.layouts[1] == PLAIN
        rounding = (round_up(self.pixel_tiles, self.pixel_chunks) / self.pixel_tiles) * (
            round_up(self.filter_tiles, self.filter_chunks) / self.filter_tiles
        )
        tasks_each = ceil_div(self.tasks, self.threads)
        return CpuCost(
            lanes=self.lanes,
            tile_pixels=knobs["tile_pixels"],
            tile_vectors=knobs["tile_vectors"],
            pixel_pointers=np.where(self.gathers, knobs["tile_pixels"], 1),
            input_block=knobs["input_block"],
            input_step_bytes=np.where(blocked, itemsize, itemsize * input_pixels),
            unroll=knobs["unroll"],
            prefetch=knobs["prefetch"],
            inner_steps=self.depth,
            tile_steps=pass_channels * taps,
            passes=self.passes,
            tiles=self.images * self.pixel_tiles * self.filter_tiles * self.passes,
            fmas=steps * self.pixels * self.vectors,
            loads=steps * (self.pixels * self.filter_tiles + self.pixel_tiles * self.vectors),
            tile_weight_bytes=tile_weights,
            tile_input_bytes=tile_input,
            chunk_input_bytes=chunk_input,
            chunk_output_bytes=chunk_output,
            chunk_weight_bytes=chunk_weights,
            weight_reuse=self.pixel_tiles / self.pixel_chunks,
            input_reuse=self.filter_tiles / self.filter_chunks,
            l2_traffic_bytes=traffic(device.l1_bytes),
            l3_traffic_bytes=traffic(device.l2_bytes),
            packed_elements=self.packs * self.images * channels * input_pixels,
            unpacked_elements=results * plain_output * (1 - knobs["fuse_unpack"]),
            transposed_elements=results * knobs["fuse_unpack"],
            tasks=self.tasks,
            threads=self.threads,
            # Chunks differ by a tile at most, which evens out over a thread's tasks.
            busiest_share=np.minimum(1, (tasks_each + rounding - 1) / self.tasks),
            weight_splits=self.filter_chunks,
            weight_bytes=conv.groups * weights,
        )
