"""Writes the loop nest of a 1x1 convolution whose vectors hold pixels.

for image, chunk of filters, panel of pixels:       divided among the threads
  copy the panel, with all of its channels          it then stays in the nearest cache
  for filter tile:                                  its sums stay in registers
    for channel:
      sums[filter, vector] += weights[filter] * panel[vector]
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.emitter import Buffer, Emitter, Expr, load, smaller, splat
from autosched.backends.cpu.epilogue import ResultWriter
from autosched.backends.cpu.microkernel import DepthLoop, RegisterTile
from autosched.backends.cpu.stages import ProgramBuilder
from autosched.backends.cpu.weight_tiles import FilterTiles
from autosched.devices.cpu import Cpu
from autosched.spaces.program import Program
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.sizes import ceil_div

# Prefetches are this many channels apart at most, so that they never come in a burst.
_STRETCH = 16


@dataclass(frozen=True)
class PointwiseCore:
    conv: Conv2d
    dot: DotInstruction
    panels: int  # Each is `tile_vectors` wide, or one less.
    tile_filters: int
    tile_vectors: int
    filter_chunks: int
    pack: int
    prefetch: int
    unroll: int
    threaded: int

    @property
    def lanes(self) -> int:
        return self.dot.lanes

    def lower(self) -> Any:
        return _CoreWriter(self).write()


def pointwise_program(core: PointwiseCore, cpu: Cpu) -> Program:
    conv = core.conv
    constants = dict.fromkeys(conv.constants, FilterTiles(conv.groups, core.tile_filters))
    return ProgramBuilder(conv, cpu).finish(core, constants=constants)


@dataclass(frozen=True)
class _Panel:
    image: Expr  # Each group of each image counts as one.
    columns: list[Expr]  # The first pixel of each vector.
    read: Callable[[Expr, int], Expr]  # Loads a vector, given its channel and its number.


class _CoreWriter:
    def __init__(self, core: PointwiseCore) -> None:
        self.core = core
        conv = core.conv
        self.code = code = Emitter(conv.dtype)
        self.images = conv.batch * conv.groups
        self.pixels = math.prod(conv.image)
        self.channels = conv.group_channels
        self.filters = conv.group_filters
        self.filter_tiles = ceil_div(self.filters, core.tile_filters)
        padded_filters = conv.groups * self.filter_tiles * core.tile_filters
        self.data = code.parameter("data", self.images * self.channels * self.pixels)
        self.weights = code.parameter("weights", padded_filters * self.channels)
        if conv.epilogue.bias:
            self.bias = code.parameter("bias", padded_filters)
        self.result = ResultWriter(code, self.images * self.filters * self.pixels, conv.epilogue)

    def write(self) -> Any:
        core, code = self.core, self.code
        vectors = ceil_div(self.pixels, core.lanes)
        whole_tiles, last_filters = divmod(self.filters, core.tile_filters)
        tasks = self.images, core.filter_chunks, core.panels
        with code.tasks(*tasks, parallel=bool(core.threaded)) as (image, chunk, number):
            own_tiles, first_tile = code.share(chunk, core.filter_chunks, self.filter_tiles)
            width, first = code.share(number, core.panels, vectors)
            distinct_widths = 2 if vectors % core.panels else 1
            for wide in code.cases(core.tile_vectors - width, 1, distinct_widths):
                panel_vectors = core.tile_vectors if wide else core.tile_vectors - 1
                panel = self._panel(image, first, panel_vectors)
                with code.loop(own_tiles, first_tile) as tile:
                    for whole in code.cases(tile, whole_tiles, self.filter_tiles):
                        height = core.tile_filters if whole else last_filters
                        self._write_tile(panel, tile, height, tile - first_tile)
        return code.function()

    def _panel(self, image: Expr, first_vector: Expr, width: int) -> _Panel:
        code, lanes = self.code, self.core.lanes
        first = code.let(first_vector * lanes)
        columns = [first + vector * lanes for vector in range(width)]
        if self.pixels % lanes:
            # The image's last vector overlaps the one before it, and both store the same values.
            columns[-1] = code.let(smaller(columns[-1], self.pixels - lanes))

        def in_place(channel: Expr, vector: int) -> Expr:
            row = (image * self.channels + channel) * self.pixels
            return load(self.data, row + columns[vector], lanes)

        if not self.core.pack:
            return _Panel(image, columns, in_place)
        packed = code.registers(self.channels * width, lanes)
        with code.loop(code.opaque(self.channels)) as channel:
            for vector in range(width):
                packed[channel * width + vector] = in_place(channel, vector)
        return _Panel(image, columns, lambda channel, vector: packed[channel * width + vector])

    def _write_tile(self, panel: _Panel, tile: Expr, height: int, place_in_chunk: Expr) -> None:
        core, code, lanes = self.core, self.code, self.core.lanes
        width = len(panel.columns)
        group = code.divmod(panel.image, core.conv.groups)[1]
        packed_filter = code.let((group * self.filter_tiles + tile) * core.tile_filters)
        plane = code.let(panel.image * self.filters + tile * core.tile_filters)
        sums = RegisterTile(code, core.dot, height, width, by_row=True)
        if core.conv.epilogue.bias:
            sums.fill(lambda row, _: splat(load(self.bias, packed_filter + row, 1), lanes))
        else:
            sums.clear()

        def operands(step: Expr) -> tuple[list[Expr], list[Expr]]:
            channel = code.let(step)
            at = code.let(packed_filter * self.channels + channel * core.tile_filters)
            weights = [sums.load_broadcast(self.weights, at + row) for row in range(height)]
            return weights, [panel.read(channel, vector) for vector in range(width)]

        lengths = range(core.unroll, _STRETCH + 1, core.unroll)
        length = max(n for n in lengths if self.channels % n == 0)
        stretches = self.channels // length
        depth = DepthLoop(code, length, core.unroll)
        with code.loop(code.opaque(stretches)) as stretch:
            if core.prefetch:
                # The chunk's tiles fetch the next panel between them.
                self._prefetch(
                    self.data,
                    first_plane=panel.image * self.channels,
                    planes=self.channels,
                    share=place_in_chunk * stretches + stretch,
                    shares=self.filter_tiles // core.filter_chunks * stretches,
                    first_pixel=panel.columns[0] + width * lanes,
                    pixels=width * lanes,
                )
                # Each fetches the lines that it is about to store to.
                self._prefetch(
                    self.result.buffer,
                    first_plane=plane,
                    planes=height,
                    share=stretch,
                    shares=stretches,
                    first_pixel=panel.columns[0],
                    pixels=width * lanes,
                )
            sums.multiply(depth, operands, first_step=stretch * length)

        for row, vector in sums:
            at = (plane + row) * self.pixels + panel.columns[vector]
            self.result.store(at, sums[row, vector], lanes)

    def _prefetch(
        self,
        buffer: Buffer,
        *,
        first_plane: Expr,
        planes: int,
        share: Expr,
        shares: int,
        first_pixel: Expr,
        pixels: int,
    ) -> None:
        """Fetches one share of a panel. The hardware does not see so many short reads coming."""
        code = self.code
        start = smaller(first_pixel, self.pixels - pixels)
        each = ceil_div(planes, shares)
        with code.loop(each, share * each) as plane:
            origin = code.let((first_plane + smaller(plane, planes - 1)) * self.pixels + start)
            for line in code.cache_lines(pixels):
                code.prefetch(buffer, origin + line)
