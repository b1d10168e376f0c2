"""Writes attention for one chunk of queries at a time, whose scores never leave the cache.

for thread, head:
  pack the head's keys and values
  for chunk of queries:
    scores = scale * queries @ keys, and the masks    up to the last key that is not hidden
    powers = exp(scores - their row's maximum)        rounded to what the instruction takes
    output = powers @ values / their row's sum
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autosched.backends.cpu.emitter import Emitter, Expr, load, resized, smaller, splat
from autosched.backends.cpu.templates.low_precision.attention.factors import FactorCopier, narrowed
from autosched.backends.cpu.templates.low_precision.attention.softmax import Softmax
from autosched.backends.cpu.templates.low_precision.attention.tiling import Tiling
from autosched.backends.cpu.templates.low_precision.sweeps import RowNumber, Rows
from autosched.backends.cpu.templates.streams.code import parts_of_a_row
from autosched.backends.cpu.tile_products import TileProduct, ask_for_unit, using_unit
from autosched.workloads.attention import STORED
from autosched.workloads.ranges import largest
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import FLOAT32


@dataclass(frozen=True)
class AttentionCore:
    tiling: Tiling

    def lower(self) -> Any:
        return _AttentionWriter(self.tiling).write()


class _AttentionWriter:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.workload = workload = tiling.workload
        self.dot = tiling.dot
        self.code = code = Emitter(FLOAT32)
        tensors = workload.inputs | {"output": workload.output} | tiling.scratch
        self.buffers = {name: code.parameter(name, t.size, t.dtype) for name, t in tensors.items()}
        self.rows: dict[str, Rows] = {}

    def write(self) -> Any:
        code, tiling, workload = self.code, self.tiling, self.workload
        heads = math.prod(workload.heads)
        most_tiles = ceil_div(largest(workload.rows), tiling.tile_rows)
        parts = parts_of_a_row(heads, tiling.threads, most_tiles)
        ask_for_unit(code, self.dot)
        with (
            code.loop(tiling.threads, parallel=True) as thread,
            using_unit(code, self.dot),
            code.loop(*code.share(thread, tiling.threads, code.size(heads) * parts)) as task,
        ):
            head, part = code.divmod(task, parts)
            self.rows = self._rows_of_head(head) | self._own_rows(thread)
            self._write_head(part, parts)
        return code.function()

    def _rows_of_head(self, head: Expr) -> dict[str, Rows]:
        code, workload = self.code, self.workload
        indices: list[Expr] = []
        for extent in workload.heads[:0:-1]:
            head, inner = code.divmod(head, code.size(extent))
            indices.insert(0, inner)
        rows = {}
        for name in (*STORED, *workload.mask_names):
            view = workload.view(name)
            *strides, row_stride = map(code.size, view.strides)
            steps = (n * stride for n, stride in zip([head, *indices], strides, strict=True))
            origin = code.let(sum(steps, code.size(view.offset)))
            rows[name] = Rows(self.buffers[name], origin, row_stride)
        return rows

    def _own_rows(self, thread: Expr) -> dict[str, Rows]:
        strides = {name: stride for name, (stride, _) in self.tiling.row_strides.items()}
        rows = {
            name: Rows(self.buffers[name], thread * tensor.size, strides.get(name, 0))
            for name, tensor in self.tiling.own_buffers.items()
        }
        return {"powers": rows["scores"], **rows}

    def _write_head(self, part: Expr, parts: int) -> None:
        code, tiling = self.code, self.tiling
        copier, softmax = FactorCopier(code, tiling, self.rows), Softmax(code, tiling, self.rows)
        copier.pack_keys()
        copier.pack_values()
        queries = code.size(self.workload.rows)
        all_tiles = code.ceil_div(queries, tiling.tile_rows)
        turns = code.ceil_div(all_tiles, tiling.chunk_tiles * parts)
        with code.loop(turns) as turn:
            # Threads take turns at a head, since under a causal mask later chunks cost more.
            tiles, first_tile = code.share(turn * parts + part, turns * parts, all_tiles)
            first = code.let(first_tile * tiling.tile_rows)
            count = code.let(smaller(tiles * tiling.tile_rows, queries - first))
            with code.when(tiles > 0):
                keys = softmax.keys_needed(first, count)
                # Every tile is whole. The last query fills it up, and those rows are not stored.
                with code.loop(code.opaque(tiles * tiling.tile_rows)) as row:
                    copier.copy_query(smaller(first + row, queries - 1), row)
                self._score(tiles, keys)
                softmax.exponentiate(first, count, keys)
                self._mix(tiles, keys, first, count)

    def _score(self, tiles: Expr, keys: Expr) -> None:
        code, tiling, lanes = self.code, self.tiling, self.dot.lanes
        scores, width = self.rows["scores"], tiling.key_columns
        with code.loop(code.opaque(code.ceil_div(keys, width))) as tile:
            for row, sums in self._sweep(
                "panel",
                "packed_keys",
                tiles,
                first_weight=tile * (tiling.depth * width),
                tile_columns=width,
                vectors=tiling.tile_vectors,
                turns=ceil_div(self.workload.depth, tiling.turn),
            ):
                scale = splat(load(self.buffers["scale"], 0, 1), lanes)
                for number, values in enumerate(sums):
                    target = row.offset(scores.origin + tile * width, scores.stride)
                    code.store(scores.buffer, target + number * lanes, values * scale, lanes)

    def _mix(self, tiles: Expr, keys: Expr, first_query: Expr, count: Expr) -> None:
        code, tiling, lanes = self.code, self.tiling, self.dot.lanes
        output, inverses = self.rows["output"], self.rows["inverse_sums"]
        dtype = self.workload.output.dtype
        whole_tiles, last_width = divmod(self.workload.value_columns, tiling.value_columns)
        with code.loop(code.opaque(tiling.value_tiles)) as tile:
            for whole in code.cases(tile, whole_tiles, tiling.value_tiles):
                width = tiling.value_columns if whole else last_width
                origin = code.let(output.at(first_query) + tile * tiling.value_columns)
                for row, sums in self._sweep(
                    "powers",
                    "packed_values",
                    tiles,
                    first_weight=tile * (tiling.most_keys * tiling.value_columns),
                    tile_columns=tiling.value_columns,
                    vectors=ceil_div(width, lanes),
                    turns=code.ceil_div(keys, tiling.turn),
                ):
                    with code.when(row.offset(0, 1) < count):
                        inverse = load(inverses.buffer, row.offset(inverses.origin, 1), 1)
                        for at, vector in zip(range(0, width, lanes), sums, strict=True):
                            part = min(lanes, width - at)
                            result = narrowed(
                                code, self.dot, vector * splat(inverse, lanes), dtype, lanes
                            )
                            target = row.offset(origin, output.stride) + at
                            code.store(output.buffer, target, resized(result, lanes, part), part)

    def _sweep(
        self,
        left: str,
        right: str,
        tiles: Expr,
        *,
        first_weight: Expr,
        tile_columns: int,
        vectors: int,
        turns: Expr,
    ) -> Iterator[tuple[RowNumber, Sequence[Expr]]]:
        """Emits the loop body for each row of a chunk, with its sums for one packed tile."""
        code, tiling, rows = self.code, self.tiling, self.rows[left]
        with code.loop(code.opaque(tiles)) as tile:
            first = code.let(tile * tiling.tile_rows)
            product = TileProduct(
                code=code,
                dot=self.dot,
                rows=tiling.tile_rows,
                vectors=vectors,
                left=rows.buffer,
                first_row=code.let(rows.at(first)),
                row_stride=rows.stride,
                weights=self.rows[right].buffer,
                first_weight=code.let(self.rows[right].origin + first_weight),
                tile_columns=tile_columns,
                steps=turns * tiling.unroll,
                unroll=tiling.unroll,
                start=lambda row, vector: code.constant(0, self.dot.lanes),
            )
            for row, sums in product.sums():
                yield RowNumber(first, row), sums
