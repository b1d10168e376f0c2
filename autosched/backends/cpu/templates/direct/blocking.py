"""Treats a direct convolution as a blocked product, with pixels as rows and filters as columns."""

import math
from dataclasses import replace

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.templates.gemm.blocking import Blocking, Gemm
from autosched.devices.machine import Machine
from autosched.spaces.cost import Quantity
from autosched.spaces.program import ChannelBlocks
from autosched.spaces.space import Columns
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.sizes import largest_divisor
from autosched.workloads.tensor import PLAIN

_MOST_PLAIN_DEPTH = 8


def gemm_of(conv: Conv2d) -> Gemm:
    return Gemm(
        count=conv.batch * conv.groups,
        weight_sets=conv.groups,
        rows=math.prod(conv.out_image),
        depth=conv.group_channels,
        columns=conv.group_filters,
        taps=math.prod(conv.kernel),
    )


def plain_depth(conv: Conv2d) -> int:
    """Returns the channels in the innermost loop over NCHW input, which has no blocks to follow."""
    return largest_divisor(conv.group_channels, _MOST_PLAIN_DEPTH)


def reads_single_pixels(conv: Conv2d) -> bool:
    return conv.kernel == (1, 1) and not any(conv.padding)


class DirectBlocking(Blocking):
    """A strip is one row of the output image, or with the knob `flat` the whole of it."""

    def __init__(self, conv: Conv2d, dot: DotInstruction, machine: Machine, knobs: Columns) -> None:
        height, width = conv.out_image
        block = knobs["input_block"]
        super().__init__(
            gemm_of(conv),
            dot,
            machine,
            knobs,
            strip=np.where(knobs["flat"], height * width, width),
            depth_block=np.where(block == 1, plain_depth(conv), block),
        )
        self.conv = conv
        self.source_block = ChannelBlocks.of(conv.data, machine.device).block
        reblocks = block != self.source_block
        self.packs = reblocks | any(conv.padding)
        # Blocking for a strided 1x1 kernel keeps only the pixels that are used.
        self.compacts = reblocks & reads_single_pixels(conv)
        rows_join_up = conv.padded_image[1] * conv.stride[0] == width * conv.stride[1]
        evenly_spaced = self.compacts | (height == 1 or rows_join_up)
        self.gathers = (knobs["flat"] == 1) & ~evenly_spaced

    def _stride(self, axis: int) -> np.ndarray:
        return np.where(self.compacts, 1, self.conv.stride[axis])

    def _input_rows(self) -> Quantity:
        return np.where(self.compacts, self.gemm.rows, math.prod(self.conv.padded_image))

    def _tile_reads(self) -> tuple[Quantity, Quantity]:
        height, width = self.conv.kernel
        return height, (self.knobs["tile_pixels"] - 1) * self._stride(1) + width

    def _chunk_reads(self) -> Quantity:
        conv = self.conv
        pixels = self.gemm.rows / self.row_chunks
        image_rows = np.maximum(1, pixels / conv.out_image[1])
        height = (image_rows - 1) * self._stride(0) + conv.kernel[0]
        width = np.minimum(pixels, conv.out_image[1]) * self._stride(1) + conv.kernel[1] - 1
        return height * width

    def cost(self) -> CpuCost:
        output = self.conv.output
        fused = self.knobs["fuse_unpack"]
        channels = self.gemm.count * self.depth_blocks * self.depth_block
        unpacks = (output.layout == PLAIN) & (fused == 0)
        return replace(
            super().cost(),
            pixel_pointers=np.where(self.gathers, self.knobs["tile_pixels"], 1),
            packed_elements=np.where(self.packs, channels * self._input_rows(), 0),
            unpacked_elements=np.where(unpacks, float(output.size), 0),
            transposed_elements=np.where(fused, float(output.size), 0),
        )
