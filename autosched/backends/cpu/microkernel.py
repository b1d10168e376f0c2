"""Writes the register-tile product that every convolution and matrix product is built on.

    for step of the depth:
      sums[row, vector] += broadcast[row, step] * vectors[step, vector]

It is a batch-reduce GEMM: a template calls `multiply` inside loops of its own, such as those
over a window's taps, and the sums stay in registers throughout. A step takes as many values of
the depth as the dot instruction sums in a lane, and they lie side by side in both operands.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from string import Template

from tvm import tirx

from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.emitter import Buffer, Emitter, Expr, cast, load, splat, vector_type
from autosched.workloads.tensor import BFLOAT16, DType

# For one step, it returns a broadcast value for each row, and each of the vectors.
Operands = Callable[[Expr], tuple[Sequence[Expr], Sequence[Expr]]]

# The BF16 intrinsics take LLVM's `bfloat`, which TVM never emits.
_BFLOAT16_CALL = Template("""
declare <$lanes x float> @$intrinsic(<$lanes x float>, <$values x bfloat>, <$values x bfloat>)

define <$lanes x float> @autosched_dot_bf16(
    <$lanes x float> %sums, <$values x i16> %left, <$values x i16> %right) alwaysinline {
  %a = bitcast <$values x i16> %left to <$values x bfloat>
  %b = bitcast <$values x i16> %right to <$values x bfloat>
  %result = call <$lanes x float> @$intrinsic(
      <$lanes x float> %sums, <$values x bfloat> %a, <$values x bfloat> %b)
  ret <$lanes x float> %result
}
""")


class DepthLoop:
    """Describes the innermost loop of a product. Make it outside the loops that repeat it."""

    def __init__(self, code: Emitter, steps: Expr, unroll: int, *, spreads: bool = False) -> None:
        """One that `spreads` takes the steps of a turn from as many stretches of the depth.

        A core fetches several streams from memory far faster than one.
        """
        self.unroll = unroll
        self._gap = steps // unroll if spreads else None
        self.turns = code.opaque(code.divmod(steps, unroll)[0])

    def step(self, turn: Expr, place: Expr, first: Expr) -> Expr:
        return first + turn + place * self._gap if self._gap else first + turn * self.unroll + place


class RegisterTile:
    """Holds `rows` by `vectors` vectors of sums.

    Going through it gives each (row, vector): vector after vector, or with `by_row` row after row.
    """

    def __init__(
        self, code: Emitter, dot: DotInstruction, rows: int, vectors: int, *, by_row: bool = False
    ) -> None:
        self.rows = rows
        self.vectors = vectors
        self._code = code
        self._dot = dot
        self._by_row = by_row
        self._sums = code.registers(rows * vectors, dot.lanes, dot.sums)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        if self._by_row:
            return product(range(self.rows), range(self.vectors))
        return ((row, vector) for vector in range(self.vectors) for row in range(self.rows))

    def __getitem__(self, place: tuple[int, int]) -> Expr:
        row, vector = place
        return self._sums[vector * self.rows + row]

    def __setitem__(self, place: tuple[int, int], value: Expr) -> None:
        row, vector = place
        self._sums[vector * self.rows + row] = value

    def clear(self) -> None:
        self.fill(lambda row, vector: self._code.constant(0, self._dot.lanes, self._dot.sums))

    def fill(self, value: Callable[[int, int], Expr]) -> None:
        """Starts each sum from the value for its row and vector."""
        for row, vector in self:
            self[row, vector] = value(row, vector)

    def store(self, buffer: Buffer, offset: Callable[[int, int], Expr]) -> None:
        """Stores each sum as it is, at the offset for its row and vector."""
        for row, vector in self:
            self._code.store(buffer, offset(row, vector), self[row, vector], self._dot.lanes)

    def load_broadcast(self, buffer: Buffer, offset: Expr) -> Expr:
        dot = self._dot
        values = load(buffer, offset, dot.depth)
        if dot.depth == 1:
            return self._widened(splat(values, dot.lanes), dot.broadcast)
        # A lane's values travel as one element of the sums' size.
        lanes = splat(tirx.reinterpret(dot.sums.name, values), dot.lanes)
        return tirx.reinterpret(vector_type(dot.broadcast.name, dot.lanes * dot.depth), lanes)

    def load_vector(self, buffer: Buffer, offset: Expr) -> Expr:
        dot = self._dot
        return self._widened(load(buffer, offset, dot.lanes * dot.depth), dot.vector)

    def _widened(self, values: Expr, dtype: DType) -> Expr:
        dot = self._dot
        if dot.widened in (None, dtype):
            return values
        assert dot.widened
        return cast(values, dot.widened, dot.lanes * dot.depth)

    def multiply(
        self,
        depth: DepthLoop,
        operands: Operands,
        *,
        first_step: Expr = 0,
        before_turn: Callable[[Expr], None] | None = None,
    ) -> None:
        """Adds the products of every step. `before_turn` may emit prefetches for each turn."""
        code = self._code
        with code.loop(depth.turns) as turn:
            if before_turn:
                before_turn(turn)
            with code.loop(depth.unroll, unroll=True) as step:
                self._accumulate(*operands(depth.step(turn, step, first_step)))

    def _accumulate(self, broadcasts: Sequence[Expr], vectors: Sequence[Expr]) -> None:
        """Holds the shorter side in registers, and streams the longer one past it."""
        let = self._code.let
        if self.vectors <= self.rows:
            held = [let(values) for values in vectors]
            for row, broadcast in enumerate(map(let, broadcasts)):
                for vector, values in enumerate(held):
                    self[row, vector] = self._dot_product(broadcast, values, self[row, vector])
        else:
            held = [let(broadcast) for broadcast in broadcasts]
            for vector, values in enumerate(map(let, vectors)):
                for row, broadcast in enumerate(held):
                    self[row, vector] = self._dot_product(broadcast, values, self[row, vector])

    def _dot_product(self, broadcast: Expr, vector: Expr, sums: Expr) -> Expr:
        return dot_product(self._code, self._dot, broadcast, vector, sums)


def dot_product(
    code: Emitter, dot: DotInstruction, broadcast: Expr, vector: Expr, sums: Expr
) -> Expr:
    """Returns the sums after one instruction."""
    if dot.intrinsic is None:
        return broadcast * vector + sums
    result_type = vector_type(dot.sums.name, dot.lanes)
    if dot.vector == BFLOAT16:
        sizes = {"lanes": dot.lanes, "values": dot.lanes * dot.depth}
        code.import_llvm(_BFLOAT16_CALL.substitute(sizes, intrinsic=dot.intrinsic))
        return tirx.call_pure_extern(result_type, "autosched_dot_bf16", sums, broadcast, vector)
    named = {"broadcast": broadcast, "vector": vector, "sums": sums}
    arguments = (named[name] for name in dot.arguments)
    result = tirx.call_llvm_pure_intrin(result_type, dot.intrinsic, *arguments)
    return result if "sums" in dot.arguments else sums + result
