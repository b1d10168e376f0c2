"""Copies one head's queries, keys and values to where the products read them, in their type."""

from collections.abc import Iterator, Mapping

from tvm import tirx

from autosched.backends.cpu.conversions import from_float32, rounded_to_bfloat16, to_float32
from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.emitter import Emitter, Expr, load, reinterpret, resized, smaller
from autosched.backends.cpu.templates.low_precision.attention.tiling import Tiling
from autosched.backends.cpu.templates.low_precision.sweeps import Rows
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import BFLOAT16, FLOAT32, DType


def narrowed(code: Emitter, dot: DotInstruction, values: Expr, dtype: DType, lanes: int) -> Expr:
    if dtype == dot.vector == BFLOAT16:
        return rounded_to_bfloat16(code, values, lanes)
    return from_float32(code, values, dtype, lanes)


class FactorCopier:
    def __init__(self, code: Emitter, tiling: Tiling, rows: Mapping[str, Rows]) -> None:
        """Takes the rows of the head's tensors, and of the thread's own buffers."""
        self._code = code
        self._tiling = tiling
        self._dot = tiling.dot
        self._rows = rows
        self._length = code.size(tiling.workload.length)

    def copy_query(self, query: Expr, row: Expr) -> None:
        panel = self._rows["panel"]
        for at, width in self._stretches_of_depth():
            values = self._loaded("queries", query, at, width, self._tiling.vector_depth)
            self._code.store(panel.buffer, panel.at(row) + at, values, self._tiling.vector_depth)

    def pack_keys(self) -> None:
        """Packs them as [tile][group of the depth][key][value]. The last key pads a tile."""
        code, tiling, dot = self._code, self._tiling, self._dot
        packed, lanes, whole = self._rows["packed_keys"], dot.lanes, tiling.vector_depth
        tiles = code.ceil_div(self._length, tiling.key_columns)
        with code.loop(code.opaque(tiles * tiling.tile_vectors)) as vector:
            tile, place = code.divmod(vector, tiling.tile_vectors)
            keys = [code.let(smaller(vector * lanes + n, self._length - 1)) for n in range(lanes)]
            for at, width in self._stretches_of_depth():
                # The values that a lane sums travel as one element.
                loaded = (self._loaded("keys", key, at, width, whole) for key in keys)
                square = code.transposed([reinterpret(row, FLOAT32, lanes) for row in loaded])
                first = (tile * tiling.depth + at) * tiling.key_columns + place * whole
                for group, values in enumerate(square):
                    target = packed.origin + first + group * dot.depth * tiling.key_columns
                    code.store(packed.buffer, target, reinterpret(values, dot.vector, whole), whole)

    def pack_values(self) -> None:
        """Packs them as [tile of columns][group of keys][column][value]. Zeros pad a turn."""
        code, tiling, dot = self._code, self._tiling, self._dot
        packed, lanes = self._rows["packed_values"], dot.lanes
        columns = tiling.workload.value_columns
        vectors = ceil_div(columns, lanes)
        order = [key * lanes + column for column in range(lanes) for key in range(dot.depth)]
        turns = code.ceil_div(self._length, tiling.turn)
        with (
            code.loop(code.opaque(turns * (tiling.turn // dot.depth))) as group,
            code.loop(vectors) as vector,
        ):
            keys = [group * dot.depth + n for n in range(dot.depth)]
            tile, place = code.divmod(vector, tiling.value_vectors)
            first = (tile * tiling.most_keys + keys[0]) * tiling.value_columns + place * len(order)
            for whole in code.cases(vector, columns // lanes, vectors):
                width = lanes if whole else columns % lanes
                rows = [self._value_row(key, vector * lanes, width) for key in keys]
                code.store(
                    packed.buffer, packed.origin + first, tirx.Shuffle(rows, order), len(order)
                )

    def _value_row(self, key: Expr, at: Expr, width: int) -> Expr:
        """Returns a vector of a key's values. It is zero past the last key."""
        lanes = self._dot.lanes
        values = self._loaded("values", smaller(key, self._length - 1), at, width, lanes)
        zeros = self._code.constant(0, lanes, self._dot.vector)
        return self._code.let(tirx.Select(tirx.convert(key < self._length), values, zeros))

    def _stretches_of_depth(self) -> Iterator[tuple[Expr, int]]:
        """Emits the loop body for each vector of the padded depth, and its count of real values."""
        depth, whole = self._tiling.workload.depth, self._tiling.vector_depth
        with self._code.loop(self._code.opaque(depth // whole)) as vector:
            yield vector * whole, whole
        for at in range(depth - depth % whole, self._tiling.depth, whole):
            yield at, max(0, depth - at)

    def _loaded(self, name: str, row: Expr, at: Expr, width: int, lanes: int) -> Expr:
        """Returns `width` values of a row in the instruction's type, and zeros up to `lanes`."""
        code, rows, wanted = self._code, self._rows[name], self._dot.vector
        zeros = code.constant(0, lanes, wanted)
        if not width:
            return zeros
        values = resized(load(rows.buffer, rows.at(row) + at, width), width, lanes)
        if (stored := self._tiling.workload.view(name).dtype) != wanted:
            numbers = to_float32(code, values, stored, lanes)
            values = narrowed(code, self._dot, numbers, wanted, lanes)
        if width < lanes:
            values = tirx.Shuffle([values, zeros], [*range(width), *[lanes] * (lanes - width)])
        return code.let(values)
