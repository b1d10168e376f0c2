"""Writes TVM functions whose loops, vectors and registers are already explicit.

Such a function needs none of TVM's scheduling passes, which is why a candidate builds in tens
of milliseconds, and it can mix tile sizes in ways that schedule primitives cannot.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx

from autosched.devices.cpu import line_elements
from autosched.workloads.ranges import Dimension, Size, largest, quotient
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import DType

Expr = Any  # A TVM expression or a Python number.
Buffer = Any
# These hold a stretch of values as whole registers, the last of which may have lanes to spare.
# Between blocks, LLVM would take one long vector apart into scalars unless it is a power of two.
Vectors = Sequence[Expr]

_INDEX = "int64"
# These are the arguments of LLVM's prefetch: the access, the locality and the kind of cache.
_FOR_READING = 0
_INTO_L2 = 2
_AS_DATA = 1


class Emitter:
    """Writes one function. Its values have the type `dtype`, unless a call names another."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self._parameters: list[Buffer] = []
        self._scopes: list[list[Any]] = [[]]
        self._imported: set[str] = set()
        self._dimensions: dict[Dimension, Expr] = {}

    def parameter(self, name: str, elements: int | None, dtype: DType | None = None) -> Buffer:
        """Declares the next buffer. With None for `elements`, it may have any length."""
        dtype = dtype or self.dtype
        extent = tirx.Var("elements", _INDEX) if elements is None else index(largest(elements))
        # NumPy arrays are passed without a copy, and promise no more alignment than this.
        buffer = tirx.decl_buffer((extent,), dtype.name, name, data_alignment=dtype.itemsize)
        self._parameters.append(buffer)
        return buffer

    def size(self, size: Any) -> Expr:
        """Returns a size for use in expressions. Each dimension of a ranged one is a parameter."""
        if not isinstance(size, Size):
            return size
        for dimension in sorted(size.dimensions - self._dimensions.keys()):
            self._dimensions[dimension] = tirx.Var(dimension.name, _INDEX)
            self._parameters.append(self._dimensions[dimension])
        return size.given(self._dimensions)

    def require(self, condition: Expr, message: str) -> None:
        """Ends the call with a ValueError unless the condition holds."""
        text = tvm.ir.StringImm
        # TVM's Python class names its first two arguments the wrong way round.
        self.emit(tirx.AssertStmt(condition, text("ValueError"), [text(message)]))

    def inline(self, function: Any, addresses: Sequence[Expr]) -> None:
        """Emits the body of another emitter's function, with its buffers at these addresses."""
        sizes = {dimension.name: value for dimension, value in self._dimensions.items()}
        with self._scope() as body:
            for parameter in function.params:
                if not tirx.is_buffer_var(parameter):
                    self.emit(tirx.Bind(parameter, sizes[parameter.name]))
            for buffer, start in zip(buffers_of(function), addresses, strict=True):
                self.emit(tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, start)))
            self.emit(function.body)
        # It stays a function of its own, since LLVM takes buffers of two names to lie apart.
        self.emit(tirx.AttrStmt(0, "compute_scope", tvm.ir.StringImm("stage"), _sequence(body)))
        # Until its next statement, TVM would file debugging data under that function.
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.donothing")))

    def function(self) -> Any:
        body = _sequence(self._scopes[0])
        for text in sorted(self._imported):
            body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(text), body)
        function = tirx.PrimFunc(self._parameters, body)
        return function.with_attr({"tirx.noalias": True, "tirx.is_scheduled": True})

    def import_llvm(self, text: str) -> None:
        """Links in functions of LLVM's own text, for types that TVM cannot spell."""
        self._imported.add(text)

    @contextmanager
    def loop(
        self, extent: Expr, start: Expr = 0, *, parallel: bool = False, unroll: bool = False
    ) -> Iterator[Expr]:
        if _is_one(extent):
            yield start
            return
        variable = tirx.Var("i", _INDEX)
        with self._scope() as body:
            yield variable + start
        kinds = tirx.ForKind
        kind = kinds.PARALLEL if parallel else kinds.UNROLLED if unroll else kinds.SERIAL
        self.emit(tirx.For(variable, index(0), index(extent), kind, _sequence(body)))

    @contextmanager
    def tasks(self, *extents: Expr, parallel: bool) -> Iterator[list[Expr]]:
        """Yields the indices of one loop over all of `extents`, which threads divide equally."""
        with self.loop(math.prod(extents), parallel=parallel) as task:
            indices = []
            for extent in extents[:0:-1]:
                task, inner = self.divmod(task, extent)
                indices.append(inner)
            yield [0 if _is_one(extents[0]) else task, *indices[::-1]]

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._scope() as body:
            yield
        if not isinstance(condition, bool):
            self.emit(tirx.IfThenElse(condition, _sequence(body), None))
        elif condition:
            self._scopes[-1].extend(body)

    @contextmanager
    def as_long_as(self, condition: Expr) -> Iterator[None]:
        with self._scope() as body:
            yield
        self.emit(tirx.While(condition, _sequence(body)))

    def cases(self, value: Expr, first: int, total: int) -> Iterator[bool]:
        """Emits the loop body for `value < first` (True) and for the rest, up to `total`."""
        if first in (0, total):
            yield first == total
            return
        bodies = []
        for is_first in (True, False):
            with self._scope() as body:
                yield is_first
            bodies.append(_sequence(body))
        self.emit(tirx.IfThenElse(value < first, *bodies))

    def vectors(
        self, length: int | Size, lanes: int, part: Expr = 0, parts: int = 1
    ) -> Iterator[tuple[Expr, int]]:
        """Emits the loop body for the start and width of each vector that covers `length`.

        The last vector overlaps the one before it, which is cheaper than a scalar tail. With
        `parts`, the loop is one of that many shares of the vectors.
        """
        if isinstance(length, Size):
            yield from self._ranged_vectors(length, lanes, part, parts)
        elif width := min(length, lanes):
            with self.loop(*self.share(part, parts, ceil_div(length, width))) as vector:
                start = vector * width
                if length % width:
                    start = smaller(start, length - width)
                yield self.let(start), width

    def _ranged_vectors(
        self, length: Size, lanes: int, part: Expr, parts: int
    ) -> Iterator[tuple[Expr, int]]:
        """Ends with single elements, since the length may be less than one vector."""
        whole, rest = self.divmod(self.size(length), lanes)
        if largest(length) >= lanes:
            with self.loop(*self.share(part, parts, whole)) as vector:
                yield self.let(vector * lanes), lanes
        if quotient(length, lanes) is None:
            with self.when(part == parts - 1), self.loop(rest, whole * lanes) as element:
                yield element, 1

    def let(self, value: Expr) -> Expr:
        if isinstance(value, int | float):
            return value
        variable = tirx.Var("v", value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def hold(self, value: Expr) -> Expr:
        """Returns a name for a value, as `let` does, but one that TVM does not look through.

        TVM's analyzer writes out every `let` that an expression uses, and those that they use.
        In a chain of steps that each use their input twice, that takes exponential time.
        """
        cell = self._variables(1, value.ty)
        cell[0] = value
        return cell[0]

    def divmod(self, value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
        """Returns the quotient and the remainder of a value that is not negative."""
        if isinstance(value, int) and isinstance(divisor, int):
            return divmod(value, divisor)
        if _is_one(divisor):
            return value, 0
        whole = self.let(tirx.truncdiv(index(value), index(divisor)))
        return whole, self.let(value - whole * divisor)

    def ceil_div(self, value: Expr, divisor: Expr) -> Expr:
        return self.divmod(value + (divisor - 1), divisor)[0]

    def share(self, part: Expr, parts: Expr, total: Expr) -> tuple[Expr, Expr]:
        """Returns the extent and the start of one of `parts` nearly equal stretches of `total`."""
        if _is_one(parts):
            return total, self.let(part * total)
        if isinstance(total, int) and isinstance(parts, int) and total % parts == 0:
            return total // parts, self.let(part * (total // parts))
        start, _ = self.divmod(part * total, parts)
        end, _ = self.divmod((part + 1) * total, parts)
        return self.let(end - start), start

    def opaque(self, extent: Expr) -> Expr:
        """Returns a loop extent that LLVM cannot see.

        LLVM unrolls nests of short loops that it can count, which takes long to compile and then
        spills the registers. TVM has no way to pass on a request not to.
        """
        if _is_one(extent) or not isinstance(extent, int):
            return extent
        cell = tirx.decl_buffer((1,), _INDEX, "extent")
        self.emit(tirx.AllocBuffer(cell, {"tirx.volatile": True}))
        self.emit(tirx.BufferStore(cell, index(extent), [0]))
        return self.let(tirx.BufferLoad(cell, [0]))

    def registers(self, count: int, lanes: int, dtype: DType | None = None) -> "Registers":
        return self._variables(count, vector_type((dtype or self.dtype).name, lanes))

    def constant(self, value: float, lanes: int, dtype: DType | None = None) -> Expr:
        return splat(tirx.const(value, (dtype or self.dtype).name), lanes)

    def stack_buffer(self, elements: int, dtype: DType) -> Buffer:
        return self._on_stack(elements, dtype.name, "stack")

    def _variables(self, count: int, dtype: Any) -> "Registers":
        # TVM's own pipeline would reuse any other buffer for vectors of another width, and fail.
        return Registers(self, self._on_stack(count, dtype, "registers", scope="local"))

    def _on_stack(self, count: int, dtype: Any, name: str, scope: str = "") -> Buffer:
        buffer = tirx.decl_buffer((count,), dtype, name, scope=scope)
        # Without this, TVM takes all but the smallest buffers from its heap.
        self.emit(tirx.AllocBuffer(buffer, {"disable_lower_builtin": tirx.IntImm("bool", 1)}))
        return buffer

    def store(self, buffer: Buffer, offset: Expr, value: Expr, lanes: int) -> None:
        self.emit(tirx.BufferStore(buffer, value, [_lanes_at(offset, lanes, 1)]))

    def prefetch(self, buffer: Buffer, offset: Expr) -> None:
        """Fetches the cache line at the offset into the second-level cache."""
        how = (_FOR_READING, _INTO_L2, _AS_DATA)
        call = tirx.call_intrin("void", "tirx.prefetch", address(buffer, offset), *how)
        self.emit(tirx.Evaluate(call))

    def cache_lines(self, elements: int) -> range:
        """Returns the offset of each cache line in a stretch of so many elements."""
        return range(0, elements, line_elements(self.dtype))

    def transposed(self, rows: Sequence[Expr]) -> list[Expr]:
        """Transposes a square of vectors, with one machine shuffle for each vector and round."""
        lanes = len(rows)
        # The first two rounds stay inside groups of four lanes, where x86 shuffles are cheap.
        quads = [(lane & ~3, lane & 3) for lane in range(lanes)]
        rounds = [
            (1, 2, [quad + i // 2 + lanes * (i % 2) for quad, i in quads]),
            (2, 2, [quad + i % 2 + lanes * (i // 2) for quad, i in quads]),
        ]
        for width in (4, 8):
            if width < lanes:
                picks = [i - width + lanes if i & width else i for i in range(lanes)]
                rounds.append((width, width, picks))
        vectors = [self.let(row) for row in rows]
        for distance, shift, picks in rounds:
            for low in (i for i in range(lanes) if not i & distance):
                pair = [vectors[low], vectors[low + distance]]
                vectors[low] = self.let(tirx.Shuffle(pair, picks))
                vectors[low + distance] = self.let(tirx.Shuffle(pair, [i + shift for i in picks]))
        return [vectors[quad + (0, 2, 1, 3)[i]] for quad, i in quads]

    def across_lanes(self, vector: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combines the halves of a vector until one value is left. `lanes` is a power of two."""
        while lanes > 1:
            lanes //= 2
            halves = [tirx.Shuffle([vector], list(range(at, at + lanes))) for at in (0, lanes)]
            vector = self.hold(combine(*halves))
        return vector

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    @contextmanager
    def _scope(self) -> Iterator[list[Any]]:
        self._scopes.append([])
        yield self._scopes[-1]
        self._scopes.pop()


class Registers:
    """Holds vector variables, which LLVM keeps out of memory because every index is constant."""

    def __init__(self, emitter: Emitter, buffer: Buffer) -> None:
        self._emitter = emitter
        self._buffer = buffer

    def __getitem__(self, number: int) -> Expr:
        return tirx.BufferLoad(self._buffer, [number])

    def __setitem__(self, number: int, value: Expr) -> None:
        self._emitter.emit(tirx.BufferStore(self._buffer, value, [number]))


def index(value: Expr) -> Expr:
    return tirx.IntImm(_INDEX, value) if isinstance(value, int) else value


def buffers_of(function: Any) -> list[Buffer]:
    return list(filter(tirx.is_buffer_var, function.params))


def vector_type(scalar: str, lanes: int) -> str:
    return f"{scalar}x{lanes}" if lanes > 1 else scalar


def load(buffer: Buffer, offset: Expr, lanes: int, step: int = 1) -> Expr:
    if step == 0 and lanes > 1:
        return splat(load(buffer, offset, 1), lanes)
    return tirx.BufferLoad(buffer, [_lanes_at(offset, lanes, step)])


def load_vectors(buffer: Buffer, offset: Expr, width: int, lanes: int) -> list[Expr]:
    """Returns `width` elements as `Vectors`."""
    parts = ((at, min(lanes, width - at)) for at in range(0, width, lanes))
    return [resized(load(buffer, offset + at, part), part, lanes) for at, part in parts]


def address(buffer: Buffer, offset: Expr) -> Expr:
    return tirx.address_of(load(buffer, offset, 1))


def cast(vector: Expr, dtype: DType, lanes: int) -> Expr:
    return tirx.Cast(vector_type(dtype.name, lanes), vector)


def reinterpret(vector: Expr, dtype: DType, lanes: int) -> Expr:
    """Returns the same bits as so many lanes of another type."""
    return tirx.reinterpret(vector_type(dtype.name, lanes), vector)


def joined(vectors: Sequence[Expr], lanes: int) -> Expr:
    """Returns the first `lanes` lanes of the vectors, end to end. LLVM splits a long one again."""
    return tirx.Shuffle(list(vectors), list(range(lanes)))


def as_vectors(vector: Expr, width: int, lanes: int) -> list[Expr]:
    """Cuts a vector of `width` into `Vectors`. It is either whole ones, or less than one."""
    if width <= lanes:
        return [resized(vector, width, lanes)]
    return [tirx.Shuffle([vector], list(range(at, at + lanes))) for at in range(0, width, lanes)]


def splat(scalar: Expr, lanes: int) -> Expr:
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def resized(vector: Expr, lanes: int, new_lanes: int) -> Expr:
    """Returns the first lanes of a vector. Lanes that it does not have hold nothing of use."""
    if lanes == new_lanes:
        return vector
    if lanes == 1:
        return splat(vector, new_lanes)
    # TVM takes no more lanes out of a shuffle than go into it.
    copies = [vector] * ceil_div(new_lanes, lanes)
    return tirx.Shuffle(copies, [i if i < lanes else 0 for i in range(new_lanes)])


def smaller(first: Expr, second: Expr) -> Expr:
    if isinstance(first, int) and isinstance(second, int):
        return min(first, second)
    return tirx.min(index(first), index(second))


def larger(first: Expr, second: Expr) -> Expr:
    if isinstance(first, int) and isinstance(second, int):
        return max(first, second)
    return tirx.max(index(first), index(second))


def _is_one(extent: Expr) -> bool:
    return isinstance(extent, int) and extent == 1


def _lanes_at(offset: Expr, lanes: int, step: int) -> Expr:
    return tirx.Ramp(index(offset), index(step), lanes) if lanes > 1 else index(offset)


def _sequence(statements: list[Any]) -> Any:
    if not statements:
        return tirx.Evaluate(0)
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
