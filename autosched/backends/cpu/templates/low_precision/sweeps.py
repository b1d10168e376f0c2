"""Writes the loops that multiply a panel of rows by tiles of weights.

for thread:                             each has a panel of its own
  for group, chunk of rows, chunk of columns:
    fill the panel                      it stays in L1 or L2
    for column tile, point:             its weights stay in L1
      for row tile:                     its sums stay in registers
        the microkernel
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from autosched.backends.cpu.dot_instructions import Form
from autosched.backends.cpu.emitter import (
    Buffer,
    Emitter,
    Expr,
    larger,
    load,
    reinterpret,
    smaller,
    splat,
)
from autosched.backends.cpu.templates.low_precision.panels import PREFETCH_ROWS, Panels
from autosched.backends.cpu.templates.low_precision.row_tiles import FixedRows, RangedRows
from autosched.backends.cpu.tile_products import (
    TileProduct,
    ask_for_unit,
    crossed_terms,
    using_unit,
)
from autosched.devices.cpu import line_elements
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import INT32

# Weights are fetched at least this many bytes ahead, which covers the latency of memory.
_LEAST_AHEAD_BYTES = 4096


class Task(NamedTuple):
    thread: Expr
    weight_set: Expr
    group: Expr  # It is the part of the channels and the filters that the task has.
    first_tile: Expr
    tiles: Expr
    first_row: Expr  # It counts over all the matrices of a batch.
    rows: Expr
    column_chunk: Expr


class Rows(NamedTuple):
    """Says where a task's rows are."""

    buffer: Buffer
    origin: Expr
    stride: Expr

    def at(self, row: Expr) -> Expr:
        return self.origin + row * self.stride


class Stretch(NamedTuple):
    """Says which weights to fetch ahead, and how long their whole buffer is."""

    buffer: Buffer
    start: Expr
    length: int
    end: int


class RowNumber(NamedTuple):
    """Numbers a row of a task by its tile's first row, and its place in that tile."""

    first: Expr
    place: Expr

    def offset(self, origin: Expr, stride: int) -> Expr:
        """Returns its offset in a form that lets a tile's rows share one address register."""
        return (origin + self.first * stride) + self.place * stride


class Sweeper:
    def __init__(self, code: Emitter, panels: Panels, weights: Buffer) -> None:
        self._code = code
        self._panels = panels
        self._weights = weights
        self._tiling = (RangedRows if panels.ranged_rows else FixedRows)(code, panels)

    @contextmanager
    def tasks(self) -> Iterator[Task]:
        code, panels, tiling = self._code, self._panels, self._tiling
        count = panels.groups * tiling.chunks * panels.column_chunks
        ask_for_unit(code, panels.dot)
        with (
            code.loop(panels.threads, parallel=True) as thread,
            using_unit(code, panels.dot),
            code.loop(*code.share(thread, panels.threads, count)) as task,
        ):
            # Threads that divide the columns each keep to their own weights.
            rest, row_chunk = code.divmod(task, tiling.chunks)
            group, column_chunk = code.divmod(rest, panels.column_chunks)
            tiles, first_tile = code.share(row_chunk, tiling.chunks, tiling.tiles)
            first_row = tiling.first_row(first_tile)
            rows = code.let(tiling.first_row(first_tile + tiles) - first_row)
            yield Task(
                thread=thread,
                weight_set=group,
                group=0 if panels.batched else group,
                first_tile=first_tile,
                tiles=tiles,
                first_row=first_row + group * tiling.rows if panels.batched else first_row,
                rows=rows,
                column_chunk=column_chunk,
            )

    def column_tiles(self, task: Task) -> Iterator[tuple[Expr, Expr, int]]:
        """Emits the loop body for the first weights, first column and width of each column tile."""
        code, panels = self._code, self._panels
        whole_tiles, last_width = divmod(panels.columns, panels.tile_columns)
        own = code.share(task.column_chunk, panels.column_chunks, panels.column_tiles)
        with code.loop(*own) as tile:
            number = task.weight_set * panels.column_tiles + tile
            weights = code.let(number * (panels.points * panels.tile_length))
            column = code.let(task.group * panels.columns + tile * panels.tile_columns)
            for whole in code.cases(tile, whole_tiles, panels.column_tiles):
                yield weights, column, panels.tile_columns if whole else last_width

    def header(self, weights: Expr, number: int, width: int) -> list[Expr]:
        """Returns the vectors of one of the headers that come before a tile's weights."""
        panels = self._panels
        length = panels.header_length // panels.tile_vectors
        first = weights + number * panels.header_length
        return [
            reinterpret(load(self._weights, first + n * length, length), INT32, panels.dot.lanes)
            for n in range(ceil_div(width, panels.dot.lanes))
        ]

    def crossed_term(self, buffer: Buffer, row: Expr) -> Expr:
        """Returns what the crossed form adds for the row at this offset, whatever the column."""
        code, panels = self._code, self._panels
        sums = code.registers(1, panels.dot.lanes, INT32)
        sums[0] = code.constant(0, panels.dot.lanes, INT32)
        with code.loop(panels.row_vectors) as vector:
            values = code.let(load(buffer, row + vector * panels.row_vector, panels.row_vector))
            sums[0] = crossed_terms(code, panels.dot, values, sums[0])
        return lane_total(sums[0])

    def sweep(
        self,
        task: Task,
        rows: Rows,
        weights: Expr,
        width: int,
        *,
        row_term: Callable[[RowNumber], Expr] | None = None,
        column_starts: Sequence[Expr] | None = None,
        upcoming: Stretch | None = None,
    ) -> Iterator[tuple[RowNumber, Sequence[Expr]]]:
        """Emits the loop body for each of a task's rows, with its sums for one tile of weights.

        `row_term` gives the `crossed_term` of a row of the task, and only that form calls it.
        The weights that are fetched meanwhile are the next tile's, unless `upcoming` names others.
        """
        code, panels, dot = self._code, self._panels, self._panels.dot
        vectors = ceil_div(width, dot.lanes)
        starts = column_starts or [code.constant(0, dot.lanes, dot.sums)] * vectors
        if dot.has_surplus:
            terms = self.header(weights, 1, width)
            starts = [start - term for start, term in zip(starts, terms, strict=True)]
        starts = [code.let(start) for start in starts]
        top = self._tiling.first_row(task.first_tile)
        with code.loop(task.tiles) as place:
            tile = code.let(task.first_tile + place)
            first = code.let(self._tiling.first_row(tile) - top)

            def start(row: Expr, vector: int) -> Expr:
                if dot.form is not Form.CROSSED:
                    return starts[vector]
                assert row_term
                return starts[vector] - splat(row_term(RowNumber(first, row)), dot.lanes)

            for height in self._tiling.heights(tile):
                product = TileProduct(
                    code=code,
                    dot=dot,
                    rows=height,
                    vectors=vectors,
                    left=rows.buffer,
                    first_row=code.let(rows.origin + first * rows.stride),
                    row_stride=rows.stride,
                    weights=self._weights,
                    first_weight=weights + panels.headers * panels.header_length,
                    tile_columns=panels.tile_columns,
                    steps=panels.depth // dot.step,
                    unroll=panels.unroll,
                    spreads=panels.spreads,
                    start=start,
                    before_turn=self._fetcher(
                        task, upcoming or self._after(weights), place, rows, first
                    ),
                )
                for row, sums in product.sums():
                    yield RowNumber(first, row), sums

    def _after(self, weights: Expr) -> Stretch:
        panels = self._panels
        ahead = max(panels.tile_length, _LEAST_AHEAD_BYTES // panels.dot.vector.itemsize)
        return Stretch(self._weights, weights + ahead, panels.tile_length, panels.weights.size)

    def _fetcher(
        self, task: Task, upcoming: Stretch, place: Expr, rows: Rows, first_row: Expr
    ) -> Callable[[Expr], None] | None:
        """Returns what fetches, a little in each turn, what the tiles after this one will read.

        The row tiles fetch the next weights between them, so that memory is never idle.
        """
        code, panels = self._code, self._panels
        if not panels.prefetch:
            return None
        turns = panels.depth // (panels.dot.step * panels.unroll)
        tiles = panels.row_tiles // panels.row_chunks
        if panels.ranged_rows:  # A run may have half as many tiles to share the fetching.
            tiles = ceil_div(tiles, 2)
        share = ceil_div(upcoming.length, turns * tiles)
        step = code.ceil_div(upcoming.length, turns * task.tiles) if panels.ranged_rows else share
        # A prefetch from an unmapped page is very slow.
        last = larger(0, upcoming.end - turns * step)
        first = code.let(smaller(upcoming.start + place * (turns * step), last))
        streams = [(upcoming.buffer, first, step, share, panels.dot.vector)]
        if panels.prefetch == PREFETCH_ROWS:
            length = panels.tile_rows * rows.stride
            next_rows = rows.origin + first_row * rows.stride + length
            part = ceil_div(length, turns)
            streams.append((rows.buffer, next_rows, part, part, panels.dot.broadcast))

        def fetch(turn: Expr) -> None:
            for buffer, start, distance, fetched, dtype in streams:
                for line in range(0, fetched, line_elements(dtype)):
                    code.prefetch(buffer, start + turn * distance + line)

        return fetch


def lane_total(integers: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(INT32.name, "llvm.vector.reduce.add", integers)
