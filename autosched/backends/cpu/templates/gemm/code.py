"""Writes the loop nest of a blocked product.

for product, chunk of columns, chunk of rows:       divided among the threads
  for pass over a span of the depth:
    for column tile:                                its weights stay in L1
      for row tile:                                 its sums stay in registers
        for block of the depth, tap:
          the microkernel

Weights are packed as [set][column tile][block of the depth][tap][step][column].
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from autosched.backends.cpu.cost import PREFETCH_EACH, PREFETCH_SHARED
from autosched.backends.cpu.emitter import Emitter, Expr, larger, load, smaller
from autosched.backends.cpu.epilogue import ResultWriter
from autosched.backends.cpu.microkernel import DepthLoop, RegisterTile
from autosched.backends.cpu.templates.gemm.blocking import Loops
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.sizes import ceil_div

# Gives the offset of a tile's row and vector in a buffer of [product][vector][row][lane].
BlockedOffset = Callable[[int, int], Expr]


class TapAxis(NamedTuple):
    extent: int
    stride: int


@dataclass(frozen=True, kw_only=True)
class InputStrides:
    """Holds the distances in the left-hand operand, in elements."""

    product: int
    depth_block: int
    depth: int  # The distance between two steps within a block.
    taps: tuple[TapAxis, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TilePlace:
    """Says where a register tile is, as expressions of the loops around it."""

    product: Expr
    weights: Expr  # Counts column tiles over all sets of weights.
    first_vector: Expr
    strip: Expr
    start: Expr  # Its first row within the strip.
    place_in_chunk: Expr  # Its number among the row tiles that use the same weights.
    next_weights: Expr  # The column tile that comes next, and its first block of the depth.
    next_block: Expr


class GemmWriter(ABC):
    """A subclass says where a tile's rows are read, and how its finished sums are stored.

    With `own_partial_sums`, the sums wait between passes in a buffer that follows the output.
    """

    def __init__(
        self, loops: Loops, strides: InputStrides, epilogue: Epilogue, *, own_partial_sums: bool
    ) -> None:
        gemm = loops.gemm
        self.loops = loops
        self.strides = strides
        self.lanes = loops.dot.lanes
        self.column_tiles = ceil_div(loops.vectors, loops.tile_vectors)
        self.strip_tiles = ceil_div(loops.strip, loops.tile_rows)
        self.row_tiles = gemm.rows // loops.strip * self.strip_tiles
        self.weight_tiles = gemm.weight_sets * self.column_tiles
        self.block_weights = gemm.taps * loops.depth_block * loops.tile_columns
        self.tile_weights = loops.depth_blocks * self.block_weights

        self.code = code = Emitter(loops.dot.sums)
        self.data = code.parameter("data", gemm.count * strides.product, loops.dot.broadcast)
        all_weights = self.weight_tiles * self.tile_weights
        self.weights = code.parameter("weights", all_weights, loops.dot.vector)
        self.bias = None
        if epilogue.bias:
            self.bias = code.parameter("bias", self.weight_tiles * loops.tile_columns)
        self.result = ResultWriter(code, gemm.count * gemm.columns * gemm.rows, epilogue)
        self.partial = self.result.buffer
        if own_partial_sums:
            self.partial = code.parameter("partial", loops.blocked_elements)

    @abstractmethod
    def _row_starts(self, place: TilePlace, rows: int) -> list[Expr]:
        """Returns where in the input each of a tile's rows starts."""

    @abstractmethod
    def _store(
        self, sums: RegisterTile, place: TilePlace, first_row: Expr, blocked: BlockedOffset
    ) -> None:
        """Stores a tile's finished sums through `self.result`."""

    def write(self) -> Any:
        loops, code = self.loops, self.code
        chunks = (loops.gemm.count, loops.column_chunks, loops.row_chunks)
        with (
            code.tasks(*chunks, parallel=loops.parallel) as (product, column_chunk, row_chunk),
            code.loop(loops.passes) as sweep,
        ):
            self._write_pass(product, sweep, column_chunk, row_chunk)
        return code.function()

    def _write_pass(self, product: Expr, sweep: Expr, column_chunk: Expr, row_chunk: Expr) -> None:
        loops, code = self.loops, self.code
        tall_tiles = loops.strip - self.strip_tiles * (loops.tile_rows - 1)
        whole_tiles, last_vectors = divmod(loops.vectors, loops.tile_vectors)
        own_tiles, first_tile = code.share(column_chunk, loops.column_chunks, self.column_tiles)
        with ExitStack() as nest:
            column_tile = nest.enter_context(code.loop(own_tiles, first_tile))
            row_tiles, first_row_tile = code.share(row_chunk, loops.row_chunks, self.row_tiles)
            row_tile = nest.enter_context(code.loop(row_tiles, first_row_tile))

            weight_set = code.divmod(product, loops.gemm.weight_sets)[1]
            weights = weight_set * self.column_tiles + column_tile
            # After a chunk's last column tile comes its first again, unless the passes are over.
            is_last = larger(column_tile + 2 - own_tiles - first_tile, 0)
            wraps = smaller(is_last, loops.passes - 1 - sweep)
            next_block = code.share(sweep + wraps, loops.passes, loops.depth_blocks)[1]
            if loops.strip == loops.gemm.rows:
                strip, number = 0, row_tile
            else:
                strip, number = code.divmod(row_tile, self.strip_tiles)
            for whole in code.cases(column_tile, whole_tiles, self.column_tiles):
                for tall in code.cases(number, tall_tiles, self.strip_tiles):
                    rows = loops.tile_rows if tall else loops.tile_rows - 1
                    place = TilePlace(
                        product=product,
                        weights=weights,
                        first_vector=column_tile * loops.tile_vectors,
                        strip=strip,
                        start=code.let(number * rows + (0 if tall else tall_tiles)),
                        place_in_chunk=row_tile - first_row_tile,
                        next_weights=weights + 1 - wraps * own_tiles,
                        next_block=next_block,
                    )
                    vectors = loops.tile_vectors if whole else last_vectors
                    self._write_tile(RegisterTile(code, loops.dot, rows, vectors), place, sweep)

    def _write_tile(self, sums: RegisterTile, place: TilePlace, sweep: Expr) -> None:
        loops, code, lanes = self.loops, self.code, self.lanes
        first_row = place.strip * loops.strip + place.start
        plane = place.product * loops.vectors + place.first_vector
        origin = code.let((plane * loops.gemm.rows + first_row) * lanes)

        def blocked(row: int, vector: int) -> Expr:
            return origin + (vector * loops.gemm.rows + row) * lanes

        def bias(row: int, vector: int) -> Expr:
            return load(self.bias, place.weights * loops.tile_columns + vector * lanes, lanes)

        for first_pass in code.cases(sweep, 1, loops.passes):
            if not first_pass:
                sums.fill(lambda row, vector: load(self.partial, blocked(row, vector), lanes))
            elif self.bias is not None:
                sums.fill(bias)
            else:
                sums.clear()
        self._write_products(sums, place, sweep)
        for unfinished in code.cases(sweep, loops.passes - 1, loops.passes):
            if unfinished:
                sums.store(self.partial, blocked)
            else:
                self._store(sums, place, first_row, blocked)

    def _write_products(self, sums: RegisterTile, place: TilePlace, sweep: Expr) -> None:
        loops, code, strides = self.loops, self.code, self.strides
        row_starts = self._row_starts(place, sums.rows)
        tap_extents = [code.opaque(axis.extent) for axis in strides.taps]
        depth = DepthLoop(code, loops.depth_block, loops.unroll)
        # This is the next column tile, if there is one: a prefetch from an unmapped page is slow.
        ahead = code.let(smaller(1, self.weight_tiles - 1 - place.weights) * self.tile_weights)
        blocks, first_block = code.share(sweep, loops.passes, loops.depth_blocks)
        upcoming, share = self._upcoming_weights(place, blocks, first_block)

        with ExitStack() as nest:
            block = nest.enter_context(code.loop(blocks, first_block))
            input_offset = block * strides.depth_block
            tap = 0
            batch_number = block  # Counts the taps of all blocks.
            for axis, extent in zip(strides.taps, tap_extents, strict=True):
                index = nest.enter_context(code.loop(extent))
                input_offset = input_offset + index * axis.stride
                tap = tap * axis.extent + index
                batch_number = batch_number * axis.extent + index

            def fetch_share(turn: Expr) -> None:
                number = batch_number * (loops.depth_block // loops.unroll) + turn
                for line in code.cache_lines(share):
                    code.prefetch(self.weights, upcoming + number * share + line)

            def operands(step: Expr) -> tuple[list[Expr], list[Expr]]:
                at = code.let(input_offset + step * strides.depth)
                weights = code.let(
                    (place.weights * loops.depth_blocks + block) * self.block_weights
                    + (tap * loops.depth_block + step) * loops.tile_columns
                )
                if loops.prefetch == PREFETCH_EACH:
                    for line in code.cache_lines(loops.tile_columns):
                        code.prefetch(self.weights, weights + ahead + line)
                columns = (weights + vector * self.lanes for vector in range(sums.vectors))
                return (
                    [sums.load_broadcast(self.data, start + at) for start in row_starts],
                    [sums.load_vector(self.weights, column) for column in columns],
                )

            before_turn = fetch_share if loops.prefetch == PREFETCH_SHARED else None
            sums.multiply(depth, operands, before_turn=before_turn)

    def _upcoming_weights(
        self, place: TilePlace, blocks: Expr, first_block: Expr
    ) -> tuple[Expr, int]:
        """Returns where this tile's share of the next weights starts, and its length in a turn.

        The row tiles that use one tile of weights fetch the next between them, so that memory
        is never idle.
        """
        turn_weights = self.loops.unroll * self.loops.tile_columns
        share = ceil_div(turn_weights, self.row_tiles // self.loops.row_chunks)
        block_share = self.block_weights // turn_weights * share
        length = blocks * block_share
        start = place.next_weights * self.tile_weights + place.next_block * self.block_weights
        # A prefetch from an unmapped page is very slow.
        end = self.weight_tiles * self.tile_weights
        start = smaller(start + place.place_in_chunk * length, end - length)
        return self.code.let(start - first_block * block_share), share
