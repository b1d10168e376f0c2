"""Writes the loop nest of a Winograd convolution.

for chunk of image tiles:                   divided among the threads
  transform its input                       it stays in L2
  for chunk of filters:                     divided too, if the input came transformed
    for point, filter tile:                 its weights stream past once, and stay in L1
      for group of image tiles:             its sums stay in registers
        for channel:
          sums[tile, vector] += input[tile] * weights[vector]
    transform the sums, through the epilogue
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.emitter import Buffer, Emitter, Expr, load, smaller
from autosched.backends.cpu.epilogue import ResultWriter
from autosched.backends.cpu.microkernel import DepthLoop, RegisterTile
from autosched.backends.cpu.templates.winograd.space import UNROLL
from autosched.backends.cpu.templates.winograd.tiles import Tiles
from autosched.devices.cpu import staggered
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.sizes import ceil_div

# Weights are fetched at least this many elements ahead, which covers the latency of memory.
_LEAST_AHEAD = 2048


@dataclass(frozen=True)
class InputStage:
    """Transforms the whole input at once, for threads that divide the filters."""

    tiles: Tiles
    parallel: bool

    def lower(self) -> Any:
        code, tiles = Emitter(self.tiles.dtype), self.tiles
        data = code.parameter("data", tiles.input_elements)
        target = code.parameter("transformed", tiles.chunks * tiles.chunk_elements)
        with code.tasks(tiles.chunks, tiles.blocks, parallel=self.parallel) as (chunk, block):
            tiles.transform_input(code, data, target, chunk * tiles.chunk_elements, chunk, block)
        return code.function()


@dataclass(frozen=True)
class WinogradCore:
    """Each thread has a part of the scratch buffer: its sums, then any input that it transforms."""

    tiles: Tiles
    dot: DotInstruction
    vectors: int
    tile_vectors: int
    span: int  # Filter tiles in a chunk.
    transforms_input: bool
    prefetch: bool
    threads: int
    epilogue: Epilogue

    @property
    def chunk_vectors(self) -> int:
        return self.span * self.tile_vectors

    @property
    def vector_sums(self) -> int:
        return self.tiles.chunk_groups * self.tiles.group * self.tiles.lanes

    @property
    def point_sums(self) -> int:
        """Returns the size of a point's sums. All lie as [point][vector][group][tile][filter]."""
        return staggered(self.chunk_vectors * self.vector_sums, self.tiles.dtype)

    @property
    def scratch_elements(self) -> int:
        own = self.tiles.side**2 * self.point_sums
        if self.transforms_input:
            own += self.tiles.chunk_elements
        return self.threads * own

    @property
    def output_elements(self) -> int:
        tiles = self.tiles
        return tiles.batch * self.vectors * tiles.out_image[0] * tiles.out_image[1] * tiles.lanes

    def lower(self) -> Any:
        return _CoreWriter(self).write()


class _CoreWriter:
    def __init__(self, core: WinogradCore) -> None:
        self.core = core
        self.tiles = tiles = core.tiles
        self.code = code = Emitter(tiles.dtype)
        self.filter_chunks = ceil_div(core.vectors, core.chunk_vectors)
        self.tile_filters = core.tile_vectors * tiles.lanes
        self.tile_weights = tiles.blocks * tiles.lanes * self.tile_filters
        self.all_weights = self.filter_chunks * tiles.side**2 * core.span * self.tile_weights
        given = (
            tiles.input_elements if core.transforms_input else tiles.chunks * tiles.chunk_elements
        )
        self.data = code.parameter("data", given)
        self.weights = code.parameter("weights", self.all_weights)
        if core.epilogue.bias:
            self.bias = code.parameter("bias", core.vectors * tiles.lanes)
        self.result = ResultWriter(code, core.output_elements, core.epilogue)
        self.scratch = code.parameter("scratch", core.scratch_elements)

    def write(self) -> Any:
        core, tiles, code = self.core, self.tiles, self.code
        with code.loop(core.threads, parallel=True) as thread:
            sums = code.let(thread * (core.scratch_elements // core.threads))
            if core.transforms_input:
                origin = sums + tiles.side**2 * core.point_sums
                with code.loop(*code.share(thread, core.threads, tiles.chunks)) as chunk:
                    with code.loop(tiles.blocks) as block:
                        tiles.transform_input(code, self.data, self.scratch, origin, chunk, block)
                    with code.loop(self.filter_chunks) as filters:
                        self._write_task(self.scratch, origin, sums, chunk, filters)
            else:
                tasks = tiles.chunks * self.filter_chunks
                with code.loop(*code.share(thread, core.threads, tasks)) as task:
                    chunk, filters = code.divmod(task, self.filter_chunks)
                    self._write_task(self.data, chunk * tiles.chunk_elements, sums, chunk, filters)
        return code.function()

    def _write_task(
        self, source: Buffer, origin: Expr, sums: Expr, chunk: Expr, filters: Expr
    ) -> None:
        core, tiles, code = self.core, self.tiles, self.code
        groups, first = code.share(chunk, tiles.chunks, tiles.groups)
        group_elements = tiles.blocks * tiles.group * tiles.lanes
        with (
            code.loop(tiles.side**2) as point,
            code.loop(code.opaque(core.span)) as tile,
            code.loop(code.opaque(groups) if isinstance(groups, int) else groups) as group,
        ):
            weights = code.let(
                ((filters * tiles.side**2 + point) * core.span + tile) * self.tile_weights
            )
            inputs = code.let(origin + point * tiles.point_elements + group * group_elements)
            vector = tile * core.tile_vectors
            target = code.let(
                sums
                + point * core.point_sums
                + vector * core.vector_sums
                + group * tiles.group * tiles.lanes
            )
            for full in code.cases(first + group, tiles.full_groups, tiles.groups):
                count = tiles.group if full else tiles.group - 1
                self._write_products(source, inputs, weights, target, group=group, count=count)
        self._write_results(sums, chunk, filters)

    def _write_products(
        self, source: Buffer, inputs: Expr, weights: Expr, target: Expr, group: Expr, count: int
    ) -> None:
        core, tiles, code, lanes = self.core, self.tiles, self.code, self.tiles.lanes
        sums = RegisterTile(code, core.dot, count, core.tile_vectors)
        sums.clear()
        # Each group fetches its share of the weights to come, so that memory is never idle.
        share = ceil_div(lanes * self.tile_filters, tiles.groups // tiles.chunks)
        ahead = weights + max(self.tile_weights, _LEAST_AHEAD) + group * tiles.blocks * share
        ahead = code.let(smaller(ahead, max(0, self.all_weights - tiles.blocks * share)))

        def operands(block: Expr, channel: Expr) -> tuple[list[Expr], list[Expr]]:
            at = code.let(inputs + block * (tiles.group * lanes) + channel)
            row = code.let(weights + (block * lanes + channel) * self.tile_filters)
            values = [sums.load_broadcast(source, at + i * lanes) for i in range(count)]
            filters = [sums.load_vector(self.weights, row + j * lanes) for j in range(sums.vectors)]
            return values, filters

        depth = DepthLoop(code, lanes, UNROLL)
        with code.loop(code.opaque(tiles.blocks)) as block:
            if core.prefetch:
                for line in code.cache_lines(share):
                    code.prefetch(self.weights, ahead + block * share + line)
            sums.multiply(depth, partial(operands, block))
        sums.store(
            self.scratch, lambda tile, vector: target + (vector * core.vector_sums + tile * lanes)
        )

    def _write_results(self, sums: Expr, chunk: Expr, filters: Expr) -> None:
        core, tiles, code, lanes = self.core, self.tiles, self.code, self.tiles.lanes
        first = code.let(filters * core.chunk_vectors)
        with (
            code.loop(code.let(smaller(core.chunk_vectors, core.vectors - first))) as vector,
            tiles.each(code, chunk) as (group, place, image, row, column),
        ):
            source = code.let(
                sums + vector * core.vector_sums + (group * tiles.group + place) * lanes
            )
            out_h, out_w = tiles.out_image
            plane = code.let((image * core.vectors + first + vector) * (out_h * out_w))
            bias = None
            if core.epilogue.bias:
                bias = code.let(load(self.bias, (first + vector) * lanes, lanes))

            def read(point: Expr) -> Expr:
                return load(self.scratch, source + point * core.point_sums, lanes)

            def write(pixel: Expr, value: Expr) -> None:
                biased = value if bias is None else value + bias
                self.result.store((plane + pixel) * lanes, biased, lanes)

            tiles.transform_output(code, read, write, row, column)
