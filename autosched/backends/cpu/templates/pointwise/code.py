"""The loop nest of a 1x1 convolution whose vectors hold pixels.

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

from autosched.backends.cpu.emitter import Buffer, Emitter, Expr, load, smaller, splat
from autosched.backends.cpu.epilogue import ResultWriter
from autosched.backends.cpu.microkernel import write_products
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.sizes import ceil_div

# Prefetches are this many channels apart at most, so that they never come in a burst.
_STRETCH = 16


@dataclass(frozen=True)
class PointwiseCore:
    conv: Conv2d
    lanes: int
    panels: int  # Each is `tile_vectors` wide, or one less.
    tile_filters: int
    tile_vectors: int
    filter_chunks: int
    pack: int
    prefetch: int
    unroll: int
    threaded: int

    def lower(self) -> Any:
        return _CoreWriter(self).write()


@dataclass(frozen=True)
class _Panel:
    image: Expr  # Each group of each image counts as one.
    columns: list[Expr]  # The first pixel of each vector.
    read: Callable[[Expr, int], Expr]  # A channel's vector.


class _CoreWriter:
    def __init__(self, core: PointwiseCore) -> None:
        self.core, conv = core, core.conv
        self.code = code = Emitter(conv.dtype)
        self.images, self.pixels = conv.batch * conv.groups, math.prod(conv.image)
        self.channels, self.filters = conv.group_channels, conv.group_filters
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
            own = code.share(chunk, core.filter_chunks, self.filter_tiles)
            width, first = code.share(number, core.panels, vectors)
            for wide in code.cases(core.tile_vectors - width, 1, 2 if vectors % core.panels else 1):
                panel = self._panel(image, first, core.tile_vectors - (not wide))
                with code.loop(*own) as tile:
                    for whole in code.cases(tile, whole_tiles, self.filter_tiles):
                        height = core.tile_filters if whole else last_filters
                        self._write_tile(panel, tile, height, tile - own[1])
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
        core, code, lanes, width = self.core, self.code, self.core.lanes, len(panel.columns)
        group = code.divmod(panel.image, core.conv.groups)[1]
        packed_filter = code.let((group * self.filter_tiles + tile) * core.tile_filters)
        plane = code.let(panel.image * self.filters + tile * core.tile_filters)
        sums = code.registers(height * width, lanes)
        for row in range(height):
            has_bias = core.conv.epilogue.bias
            bias = load(self.bias, packed_filter + row, 1) if has_bias else code.constant(0.0, 1)
            for vector in range(width):
                sums[vector * height + row] = splat(bias, lanes)

        lengths = range(core.unroll, _STRETCH + 1, core.unroll)
        length = max(n for n in lengths if self.channels % n == 0)
        stretches = self.channels // length
        turns = code.opaque(length // core.unroll)
        with code.loop(code.opaque(stretches)) as stretch:
            if core.prefetch:
                # The chunk's tiles fetch the next panel between them.
                shares = self.filter_tiles // core.filter_chunks * stretches
                start = smaller(panel.columns[0] + width * lanes, self.pixels - width * lanes)
                share = place_in_chunk * stretches + stretch
                rows = panel.image * self.channels, self.channels
                self._prefetch(self.data, *rows, share, shares, start, width)
                # Each fetches the lines that it is about to store to.
                start = smaller(panel.columns[0], self.pixels - width * lanes)
                self._prefetch(self.result.buffer, plane, height, stretch, stretches, start, width)
            with code.loop(turns) as turn, code.loop(core.unroll, unroll=True) as step:
                channel = code.let(stretch * length + turn * core.unroll + step)
                at = code.let(packed_filter * self.channels + channel * core.tile_filters)
                weights = [splat(load(self.weights, at + row, 1), lanes) for row in range(height)]
                write_products(code, sums, weights, [panel.read(channel, v) for v in range(width)])

        for row in range(height):
            for vector, column in enumerate(panel.columns):
                at = (plane + row) * self.pixels + column
                self.result.store(at, sums[vector * height + row], lanes)

    def _prefetch(
        self,
        buffer: Buffer,
        plane: Expr,
        planes: int,
        share: Expr,
        shares: int,
        start: Expr,
        width: int,
    ) -> None:
        """One share of a panel. The hardware does not see so many short runs coming."""
        each = ceil_div(planes, shares)
        with self.code.loop(each, share * each) as row:
            origin = self.code.let((plane + smaller(row, planes - 1)) * self.pixels + start)
            for line in self.code.cache_lines(width * self.core.lanes):
                self.code.prefetch(buffer, origin + line)
