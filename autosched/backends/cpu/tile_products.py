"""Multiplies a few rows by one tile of packed weights, with a dot instruction of any form.

The rows lie at an even distance, and the weights as [group of the depth][column][value].
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from autosched.backends.cpu.dot_instructions import MATRIX_ROWS, DotInstruction, Form
from autosched.backends.cpu.emitter import (
    Buffer,
    Emitter,
    Expr,
    address,
    index,
    joined,
    load,
    reinterpret,
    vector_type,
)
from autosched.backends.cpu.microkernel import DepthLoop, RegisterTile, dot_product
from autosched.devices.cpu import CACHE_LINE_BYTES
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import INT8, INT16, UINT8

# These are Linux's numbers for `arch_prctl`, for asking leave to use a state, and for AMX's state.
_AMX_REQUEST = (158, 0x1023, 18)
# AMX's eight registers hold up to four matrices of sums, two of rows and two of weights.
_FIRST_ROWS_REGISTER = 4
_FIRST_WEIGHTS_REGISTER = 6
_MATRIX_REGISTERS = 8

RowSums = tuple[Expr, Sequence[Expr]]  # A row's number in its tile, and its vectors of sums.


@dataclass(frozen=True, kw_only=True)
class TileProduct:
    code: Emitter
    dot: DotInstruction
    rows: int
    vectors: int
    left: Buffer
    first_row: Expr  # It is an offset in `left`, as `row_stride` is a distance there.
    row_stride: int
    weights: Buffer
    first_weight: Expr
    tile_columns: int  # The weights have so many, which may be more than `vectors` cover.
    steps: Expr
    unroll: int
    spreads: bool = False  # As for a `DepthLoop`.
    start: Callable[[Expr, int], Expr]  # It gives the first value of a row's vector of sums.
    before_turn: Callable[[Expr], None] | None = None

    def sums(self) -> Iterator[RowSums]:
        """Emits the product, and then the loop body for each row.

        The crossed form adds a surplus for each row and each column, and the form by magnitudes one
        for each column. `start` must take those off.
        The forms that take several rows at once read, and ignore, those up to the next multiple.
        """
        if self.dot.form is Form.ROW_PAIRS:
            return self._by_row_pairs()
        if self.dot.form is Form.MATRIX:
            return self._by_matrices()
        return self._by_vectors()

    def _row_at(self, row: int, group: Expr) -> Expr:
        return self.first_row + group * self.dot.depth + row * self.row_stride

    def _column_at(self, column: int, group: Expr) -> Expr:
        depth = self.dot.depth
        group_length = self.dot.weight_parts * self.tile_columns * depth
        return self.first_weight + group * group_length + column * depth

    @contextmanager
    def _each_step(self) -> Iterator[Expr]:
        with self.code.loop(DepthLoop(self.code, self.steps, self.unroll).turns) as turn:
            if self.before_turn:
                self.before_turn(turn)
            with self.code.loop(self.unroll, unroll=True) as step:
                yield turn * self.unroll + step

    def _by_vectors(self) -> Iterator[RowSums]:
        sums = RegisterTile(self.code, self.dot, self.rows, self.vectors)
        columns = range(0, self.vectors * self.dot.lanes, self.dot.lanes)

        def operands(group: Expr) -> tuple[list[Expr], list[Expr]]:
            return (
                [sums.load_broadcast(self.left, self._row_at(r, group)) for r in range(self.rows)],
                [sums.load_vector(self.weights, self._column_at(c, group)) for c in columns],
            )

        sums.fill(self.start)
        if self.dot.form is Form.CROSSED:
            with self._each_step() as step:
                self._add_crossed(sums, operands(2 * step), operands(2 * step + 1))
        elif self.dot.form is Form.MAGNITUDES:
            with self._each_step() as step:
                places = (self._column_at(self.tile_columns + c, step) for c in columns)
                masks = [sums.load_vector(self.weights, place) for place in places]
                self._add_by_magnitudes(sums, *operands(step), masks)
        else:
            depth = DepthLoop(self.code, self.steps, self.unroll, spreads=self.spreads)
            sums.multiply(depth, operands, before_turn=self.before_turn)
        for row in range(self.rows):
            yield row, [sums[row, vector] for vector in range(self.vectors)]

    def _add_crossed(
        self, sums: RegisterTile, first: Sequence[list[Expr]], second: Sequence[list[Expr]]
    ) -> None:
        """Adds (x0 + w1) * (x1 + w0), which is x0 * w0 + x1 * w1 and the two crossed terms.

        That takes as many instructions as two products do, but fewer of them need a multiplier.
        """
        code = self.code
        w0, w1 = ([code.let(values) for values in vectors] for _, vectors in (first, second))
        for row in range(self.rows):
            x0, x1 = code.let(first[0][row]), code.let(second[0][row])
            for vector in range(self.vectors):
                factors = x0 + w1[vector], x1 + w0[vector]
                sums[row, vector] = dot_product(code, self.dot, *factors, sums[row, vector])

    def _add_by_magnitudes(
        self, sums: RegisterTile, rows: list[Expr], magnitudes: list[Expr], masks: list[Expr]
    ) -> None:
        """Adds |w| * (x ^ mask), where the mask centres x, and inverts it for a negative weight.

        Two such products always fit 16 bits, which two products of whole bytes do not.
        """
        code, dot = self.code, self.dot
        call = tirx.call_llvm_pure_intrin
        ones = code.constant(1, 2 * dot.lanes, INT16)
        held = [code.let(reinterpret(m, UINT8, dot.lanes * dot.depth)) for m in magnitudes]
        for row, values in enumerate(rows):
            signed = code.let(reinterpret(values, INT8, dot.lanes * dot.depth))
            for vector, mask in enumerate(masks):
                pairs = call(
                    vector_type(INT16.name, 2 * dot.lanes),
                    str(dot.intrinsic),
                    held[vector],
                    signed ^ mask,
                )
                fours = call(vector_type(dot.sums.name, dot.lanes), str(dot.then), pairs, ones)
                sums[row, vector] = sums[row, vector] + fours

    def _by_row_pairs(self) -> Iterator[RowSums]:
        """Keeps two rows by two columns in each register, and sorts them into rows at the end."""
        code, dot = self.code, self.dot
        sums = RegisterTile(code, dot, ceil_div(self.rows, 2), 2 * self.vectors)

        def operands(step: Expr) -> tuple[list[Expr], list[Expr]]:
            rows = [load(self.left, self._row_at(r, step), dot.depth) for r in range(2 * sums.rows)]
            columns = (self._column_at(2 * pair, step) for pair in range(sums.vectors))
            return (
                [joined(rows[2 * n : 2 * n + 2], 2 * dot.depth) for n in range(sums.rows)],
                [load(self.weights, at, 2 * dot.depth) for at in columns],
            )

        sums.clear()
        depth = DepthLoop(code, self.steps, self.unroll)
        sums.multiply(depth, operands, before_turn=self.before_turn)
        for row in range(self.rows):
            pair, place = divmod(row, 2)
            picks = [2 * place + lane for lane in (0, 1, 4, 5)]
            halves = ([sums[pair, 2 * n], sums[pair, 2 * n + 1]] for n in range(self.vectors))
            yield (
                row,
                [tirx.Shuffle(two, picks) + self.start(row, n) for n, two in enumerate(halves)],
            )

    def _by_matrices(self) -> Iterator[RowSums]:
        code, dot = self.code, self.dot
        bands = ceil_div(self.rows, MATRIX_ROWS)
        places = [(band, vector) for band in range(bands) for vector in range(self.vectors)]
        left_stride = index(self.row_stride * dot.broadcast.itemsize)
        weight_stride = index(self.tile_columns * dot.depth * dot.vector.itemsize)
        for number in range(len(places)):
            _call(code, "llvm.x86.tilezero", number)
        with self._each_step() as step:
            group = step * MATRIX_ROWS
            for band in range(bands):
                rows = address(self.left, self._row_at(band * MATRIX_ROWS, group))
                _call(code, "llvm.x86.tileloadd64", _FIRST_ROWS_REGISTER + band, rows, left_stride)
            for vector in range(self.vectors):
                columns = address(self.weights, self._column_at(vector * dot.lanes, group))
                register = _FIRST_WEIGHTS_REGISTER + vector
                _call(code, "llvm.x86.tileloadd64", register, columns, weight_stride)
            for number, (band, vector) in enumerate(places):
                factors = _FIRST_ROWS_REGISTER + band, _FIRST_WEIGHTS_REGISTER + vector
                _call(code, str(dot.intrinsic), number, *factors)

        width = self.vectors * dot.lanes
        stored = code.stack_buffer(bands * MATRIX_ROWS * width, dot.sums)
        for number, (band, vector) in enumerate(places):
            target = address(stored, band * MATRIX_ROWS * width + vector * dot.lanes)
            _call(code, "llvm.x86.tilestored64", number, target, index(width * dot.sums.itemsize))
        with code.loop(code.opaque(self.rows)) as row:
            offsets = (row * width + vector * dot.lanes for vector in range(self.vectors))
            products = (load(stored, offset, dot.lanes) for offset in offsets)
            yield row, [sums + self.start(row, vector) for vector, sums in enumerate(products)]


def crossed_terms(code: Emitter, dot: DotInstruction, values: Expr, sums: Expr) -> Expr:
    """Adds to `sums` the x0 * x1 that the crossed form gets from one vector of a row's values."""
    wide = f"uint64x{dot.lanes // 2}"
    shift = tirx.Broadcast(tirx.const(8 * dot.sums.itemsize, "uint64"), dot.lanes // 2)
    seconds = reinterpret(tirx.reinterpret(wide, values) >> shift, dot.broadcast, 2 * dot.lanes)
    return dot_product(code, dot, values, seconds, sums)


def ask_for_unit(code: Emitter, dot: DotInstruction) -> None:
    """Emits what a process must do before any of its threads uses the instruction."""
    if dot.form is Form.MATRIX:
        code.emit(tirx.Evaluate(tirx.call_extern("int64", "syscall", *map(index, _AMX_REQUEST))))


@contextmanager
def using_unit(code: Emitter, dot: DotInstruction) -> Iterator[None]:
    """Emits what each thread must do before and after it uses the instruction."""
    if dot.form is not Form.MATRIX:
        yield
        return
    # The palette comes first. Then each register's bytes in a row take two, and its rows one.
    settings = [1, *[0] * 15]
    settings += [CACHE_LINE_BYTES, 0] * _MATRIX_REGISTERS + [0] * 16
    settings += [MATRIX_ROWS] * _MATRIX_REGISTERS + [0] * 8
    configuration = code.stack_buffer(len(settings), UINT8)
    for place, value in enumerate(settings):
        code.store(configuration, place, code.constant(value, 1, UINT8), 1)
    _call(code, "llvm.x86.ldtilecfg", address(configuration, 0))
    yield
    _call(code, "llvm.x86.tilerelease")


def _call(code: Emitter, intrinsic: str, *arguments: Expr) -> None:
    """Emits one of AMX's instructions. A Python number stands for the register of that number."""
    operands = (tirx.const(x, UINT8.name) if isinstance(x, int) else x for x in arguments)
    code.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", intrinsic, *operands)))
