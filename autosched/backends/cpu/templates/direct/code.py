"""The loop nest of a direct convolution over padded input.

for image, chunk of filters, chunk of pixels:       divided among the threads
  for pass over a span of channels:
    for filter tile:                                its weights stay in L1
      for pixel tile:                               its sums stay in registers
        for slab of channels, row, column, channel:
          sums[pixel, vector] += input[pixel] * weights[vector]
"""

from dataclasses import dataclass
from typing import Any

from autosched.backends.cpu.emitter import (
    Emitter,
    Expr,
    Registers,
    larger,
    load,
    resized,
    smaller,
    splat,
)
from autosched.backends.cpu.epilogue import ResultWriter
from autosched.backends.cpu.microkernel import write_products
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import DType


@dataclass(frozen=True)
class DirectCore:
    images: int  # Each group of each image counts as one.
    groups: int
    image: tuple[int, int]
    input_block: int
    slabs: int
    depth: int  # Channels in a slab.
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    out_image: tuple[int, int]
    filters: int
    plain_output: bool
    epilogue: Epilogue
    dtype: DType
    lanes: int
    run: int
    gathers: bool
    tile_pixels: int
    tile_vectors: int
    passes: int
    pixel_chunks: int
    filter_chunks: int
    unroll: int
    prefetch: int  # 1: every pixel tile fetches the next weights. 2: they share that.
    parallel: bool
    channels_last: bool = False  # Input and output are matrices of pixels by channels.

    @property
    def pixels(self) -> int:
        return self.out_image[0] * self.out_image[1]

    @property
    def vectors(self) -> int:
        return ceil_div(self.filters, self.lanes)

    @property
    def blocked_elements(self) -> int:
        return self.images * self.vectors * self.pixels * self.lanes

    @property
    def keeps_partial_sums(self) -> bool:
        """Whether sums need a buffer of their own between passes, as unblocked output does."""
        return (self.plain_output or self.channels_last) and self.passes > 1

    def lower(self) -> Any:
        return _CoreWriter(self).write()


@dataclass(frozen=True)
class _Tile:
    """Where a register tile is: expressions of the loops around it."""

    image: Expr
    weights: Expr  # Counts filter tiles over all groups.
    first_vector: Expr
    vectors: int
    run: Expr
    start: Expr  # Within the run.
    pixels: int
    place_in_chunk: Expr  # Among the pixel tiles that use the same weights.
    next_weights: Expr  # The filter tile that comes next, and its first slab.
    next_slab: Expr


class _CoreWriter:
    def __init__(self, core: DirectCore) -> None:
        self.core = core
        self.code = code = Emitter(core.dtype)
        self.filter_tiles = ceil_div(core.vectors, core.tile_vectors)
        self.pixel_tiles = core.pixels // core.run * ceil_div(core.run, core.tile_pixels)
        self.tile_filters = core.tile_vectors * core.lanes
        self.slab_weights = core.kernel[0] * core.kernel[1] * core.depth * self.tile_filters
        self.image_input = core.image[0] * core.image[1] * core.slabs * core.depth
        self.slab_step, self.pixel_step = self.image_input // core.slabs, core.input_block
        if core.channels_last:
            self.slab_step, self.pixel_step = core.depth, core.slabs * core.depth

        all_tiles = core.groups * self.filter_tiles
        self.data = code.parameter("data", core.images * self.image_input)
        self.weights = code.parameter("weights", all_tiles * core.slabs * self.slab_weights)
        if core.epilogue.bias:
            self.bias = code.parameter("bias", all_tiles * self.tile_filters)
        self.result = ResultWriter(code, core.images * core.filters * core.pixels, core.epilogue)
        self.partial = self.result.buffer
        if core.keeps_partial_sums:
            self.partial = code.parameter("partial", core.blocked_elements)

    def write(self) -> Any:
        core, code = self.core, self.code
        run_tiles = ceil_div(core.run, core.tile_pixels)
        wide_tiles = core.run - run_tiles * (core.tile_pixels - 1)
        whole_tiles, last_vectors = divmod(core.vectors, core.tile_vectors)
        chunks = (core.images, core.filter_chunks, core.pixel_chunks)
        with (
            code.tasks(*chunks, parallel=core.parallel) as (image, filter_chunk, pixel_chunk),
            code.loop(core.passes) as sweep,
            code.loop(
                *(own := code.share(filter_chunk, core.filter_chunks, self.filter_tiles))
            ) as filters,
            code.loop(
                *(swept := code.share(pixel_chunk, core.pixel_chunks, self.pixel_tiles))
            ) as pixel_tile,
        ):
            weights = code.divmod(image, core.groups)[1] * self.filter_tiles + filters
            # After a chunk's last filter tile comes its first again, unless the passes are over.
            wraps = smaller(larger(filters + 2 - own[0] - own[1], 0), core.passes - 1 - sweep)
            next_slab = code.share(sweep + wraps, core.passes, core.slabs)[1]
            one_run = core.run == core.pixels
            run, place = (0, pixel_tile) if one_run else code.divmod(pixel_tile, run_tiles)
            for whole in code.cases(filters, whole_tiles, self.filter_tiles):
                for wide in code.cases(place, wide_tiles, run_tiles):
                    pixels = core.tile_pixels if wide else core.tile_pixels - 1
                    tile = _Tile(
                        image=image,
                        weights=weights,
                        first_vector=filters * core.tile_vectors,
                        vectors=core.tile_vectors if whole else last_vectors,
                        run=run,
                        start=code.let(place * pixels + (0 if wide else wide_tiles)),
                        pixels=pixels,
                        place_in_chunk=pixel_tile - swept[1],
                        next_weights=weights + 1 - wraps * own[0],
                        next_slab=next_slab,
                    )
                    self._write_tile(tile, sweep)
        return code.function()

    def _write_tile(self, tile: _Tile, sweep: Expr) -> None:
        core, code, lanes = self.core, self.code, self.core.lanes
        sums = code.registers(tile.pixels * tile.vectors, lanes)
        pixel = tile.run * core.run + tile.start
        origin = code.let(
            ((tile.image * core.vectors + tile.first_vector) * core.pixels + pixel) * lanes
        )
        # Each sum's place in a blocked buffer; sums are numbered by vector and then by pixel.
        places = [
            origin + (vector * core.pixels + i) * lanes
            for vector in range(tile.vectors)
            for i in range(tile.pixels)
        ]
        for first_pass in code.cases(sweep, 1, core.passes):
            for number, place in enumerate(places):
                if not first_pass:
                    sums[number] = load(self.partial, place, lanes)
                elif core.epilogue.bias:
                    at = tile.weights * self.tile_filters + number // tile.pixels * lanes
                    sums[number] = load(self.bias, at, lanes)
                else:
                    sums[number] = code.constant(0.0, lanes)

        self._write_reduction(tile, sweep, sums)

        for unfinished in code.cases(sweep, core.passes - 1, core.passes):
            if unfinished:
                for number, place in enumerate(places):
                    code.store(self.partial, place, sums[number], lanes)
            elif core.channels_last:
                self._store_rows(tile, pixel, sums)
            elif core.plain_output:
                for vector in range(tile.vectors):
                    first = (tile.first_vector + vector) * lanes
                    self.result.store_planes(
                        code.let((tile.image * core.filters + first) * core.pixels + pixel),
                        [sums[vector * tile.pixels + i] for i in range(tile.pixels)],
                        lanes,
                        core.pixels,
                        core.filters - first if core.filters % lanes else lanes,
                    )
            else:
                for number, place in enumerate(places):
                    self.result.store(place, sums[number], lanes)

    def _store_rows(self, tile: _Tile, pixel: Expr, sums: Registers) -> None:
        core, lanes = self.core, self.core.lanes
        origin = (tile.image * core.pixels + pixel) * core.filters + tile.first_vector * lanes
        for vector in range(tile.vectors):
            # Only the last vector of all can be short, and only a tile's last can be that one.
            ragged = vector == tile.vectors - 1 and core.filters % lanes != 0
            whole_vectors = core.vectors - 1 if ragged else core.vectors
            for whole in self.code.cases(tile.first_vector + vector, whole_vectors, core.vectors):
                width = lanes if whole else core.filters % lanes
                for i in range(tile.pixels):
                    value = resized(sums[vector * tile.pixels + i], lanes, width)
                    self.result.store(origin + (i * core.filters + vector * lanes), value, width)

    def _write_reduction(self, tile: _Tile, sweep: Expr, sums: Registers) -> None:
        core, code = self.core, self.code
        row_step = core.image[1] * self.pixel_step
        plain = core.input_block == 1 and not core.channels_last
        channel_step = core.image[0] * core.image[1] if plain else 1
        corners = self._window_corners(tile)
        rows, columns, turns = map(code.opaque, (*core.kernel, core.depth // core.unroll))
        # The next filter tile, if there is one: a prefetch from an unmapped page is very slow.
        tiles_ahead = smaller(1, core.groups * self.filter_tiles - 1 - tile.weights)
        ahead = code.let(tiles_ahead * (core.slabs * self.slab_weights))
        slabs = code.share(sweep, core.passes, core.slabs)
        upcoming, share = self._upcoming_weights(tile, *slabs)
        with (
            code.loop(*slabs) as slab,
            code.loop(rows) as row,
            code.loop(columns) as column,
            code.loop(turns) as outer,
        ):
            if core.prefetch == 2:
                turn = ((slab * core.kernel[0] + row) * core.kernel[1] + column) * (
                    core.depth // core.unroll
                ) + outer
                for line in code.cache_lines(share):
                    code.prefetch(self.weights, upcoming + turn * share + line)
            with code.loop(core.unroll, unroll=True) as inner:
                channel = outer * core.unroll + inner
                tap = code.let(
                    slab * self.slab_step
                    + row * (core.dilation[0] * row_step)
                    + column * (core.dilation[1] * self.pixel_step)
                    + channel * channel_step
                )
                weights = code.let(
                    (tile.weights * core.slabs + slab) * self.slab_weights
                    + ((row * core.kernel[1] + column) * core.depth + channel) * self.tile_filters
                )
                if core.prefetch == 1:
                    for line in code.cache_lines(self.tile_filters):
                        code.prefetch(self.weights, weights + ahead + line)
                inputs = [splat(load(self.data, at + tap, 1), core.lanes) for at in corners]
                filters = [
                    load(self.weights, weights + vector * core.lanes, core.lanes)
                    for vector in range(tile.vectors)
                ]
                write_products(code, sums, inputs, filters)

    def _upcoming_weights(self, tile: _Tile, slabs: Expr, first_slab: Expr) -> tuple[Expr, int]:
        """Where this tile's share of the next weights starts, and how long it is for each turn.

        The pixel tiles that use one tile of weights fetch the next between them, so that memory
        is never idle.
        """
        core, turn_weights = self.core, self.core.unroll * self.tile_filters
        share = ceil_div(turn_weights, self.pixel_tiles // core.pixel_chunks)
        length = slabs * (self.slab_weights // turn_weights * share)
        start = (
            tile.next_weights * (core.slabs * self.slab_weights)
            + tile.next_slab * self.slab_weights
        )
        # A prefetch from an unmapped page is very slow.
        end = core.groups * self.filter_tiles * core.slabs * self.slab_weights
        start = smaller(start + tile.place_in_chunk * length, end - length)
        return self.code.let(
            start - first_slab * (self.slab_weights // turn_weights * share)
        ), share

    def _window_corners(self, tile: _Tile) -> list[Expr]:
        """Where in the input each pixel's window starts."""
        core, code = self.core, self.code
        across = core.stride[1] * self.pixel_step
        down = core.stride[0] * core.image[1] * self.pixel_step
        image = tile.image * self.image_input
        if not core.gathers:
            first = code.let(image + tile.run * down + tile.start * across)
            return [first + i * across for i in range(tile.pixels)]
        places = (code.divmod(tile.start + i, core.out_image[1]) for i in range(tile.pixels))
        return [code.let(image + row * down + column * across) for row, column in places]
