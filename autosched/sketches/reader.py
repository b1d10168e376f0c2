"""Reads an unscheduled PrimFunc as an expression.

Names, the order of parameters and loops, and the width of indices leave no trace in the result.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir.prim.expr import Let

from autosched.errors import InputError
from autosched.sketches.nodes import BINARY, UNARY
from autosched.sketches.reading import Block, Reading
from autosched.workloads.expression.terms import (
    GUARD,
    INTRINSICS,
    TYPES,
    Call,
    Index,
    Load,
    Partial,
    Stage,
    Term,
    call,
    constant,
    is_position,
)
from autosched.workloads.expression.workload import MOST_CHARACTERS, Expression
from autosched.workloads.tensor import Tensor

_BINARY = {kind: function for function, kind in BINARY.items()}
_UNARY = {kind: function for function, kind in UNARY.items()}
_INDEX_TYPES = ("int32", "int64")
_AS_TE_WRITES = "write it as `te.create_prim_func` does, with one block in each loop nest"


def read_function(function: Any) -> Reading:
    """Reads the function, or raises an `InputError` that says what no expression can hold."""
    root: Any = getattr(function.body, "block", None)
    has_root = isinstance(root, s_tir.SBlock) and not root.iter_vars and not _stores_in(root.body)
    nests = [_nest(statement) for statement in _sequence(root.body if has_root else function.body)]
    names = _Names(function.params, [realize.block for _, realize in nests])
    stages, blocks = [], {}
    for loops, realize in nests:
        try:
            reader = _BlockReader(realize.block, names)
            stages.append(reader.stage())
            blocks[stages[-1].name] = reader.spelling(loops, realize)
        except InputError as error:
            raise InputError(f"its block {realize.block.name_hint!r} {error}") from None
    parameters = tuple(map(names.of, function.params))
    return Reading(Expression(names.tensors, tuple(stages)), parameters, blocks)


def _sequence(statement: Any) -> list[Any]:
    if isinstance(statement, tirx.SeqStmt):
        return [inner for each in statement.seq for inner in _sequence(each)]
    return [statement]


def _stores_in(statement: Any) -> list[Any]:
    return [each for each in _sequence(statement) if isinstance(each, tirx.BufferStore)]


def _nest(statement: Any) -> tuple[list[Any], Any]:
    loops = []
    while isinstance(statement, tirx.For):
        if statement.kind != tirx.ForKind.SERIAL:
            raise InputError(
                "it is already scheduled, or is hand-written code such as a scan; "
                "give a function whose blocks are in plain loops"
            )
        loops.append(statement)
        statement = statement.body
    if not isinstance(statement, s_tir.SBlockRealize):
        raise InputError(f"it has a {type(statement).__name__} outside a block; {_AS_TE_WRITES}")
    return loops, statement


def _size(extent: Any, start: Any = 0) -> int:
    if not isinstance(extent, tirx.IntImm) or extent.value < 1:
        raise InputError(f"has the size {extent}; give every tensor a fixed size above zero")
    if getattr(start, "value", start) != 0:
        raise InputError(f"has an axis that starts at {start}; make it start at zero")
    return int(extent.value)


class _Names:
    """Names each buffer by its role, in the order in which the stages come to it."""

    def __init__(self, parameters: Sequence[Any], blocks: Sequence[Any]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.budget = MOST_CHARACTERS  # Shared terms are spelled out, which could take for ever.
        self._parameters = set(parameters)
        self._written = {store.buffer for block in blocks for store in _stores_in(block.body)}
        self._names: dict[Any, str] = {}

    def of(self, buffer: Any) -> str:
        if buffer not in self._names:
            kind = "y" if buffer in self._written else "x"
            kind = kind if buffer in self._parameters else "t"
            name = f"{kind}{sum(other.startswith(kind) for other in self.tensors)}"
            self.tensors[name] = _tensor(buffer)
            self._names[buffer] = name
        return self._names[buffer]


def _tensor(buffer: Any) -> Tensor:
    if not hasattr(buffer, "shape") or isinstance(buffer.ty, tvm.ir.PrimType):
        raise InputError(f"takes the scalar {buffer}; specialize the function to one value")
    if str(buffer.dtype) not in TYPES:
        raise InputError(f"has a tensor of {buffer.dtype}; the types are {', '.join(TYPES)}")
    if buffer.strides or getattr(buffer.elem_offset, "value", None) != 0:
        raise InputError(f"has strides or an offset in {buffer.name}; make it contiguous")
    return Tensor(tuple(map(_size, buffer.shape)), TYPES[str(buffer.dtype)])


class _BlockReader:
    def __init__(self, block: Any, names: _Names) -> None:
        self._block = block
        self._names = names
        self._stores = _stores_in(block.body)
        if not self._stores or block.match_buffers or block.alloc_buffers:
            raise InputError(f"does not simply store elements; {_AS_TE_WRITES}")
        self._sizes = {axis.var: _size(axis.dom.extent, axis.dom.min) for axis in block.iter_vars}
        self._reduced = [a.var for a in block.iter_vars if a.iter_type == tirx.IterVar.CommReduce]
        self._axes = {variable: f"k{number}" for number, variable in enumerate(self._reduced)}
        self._axes |= self._spatial_axes(self._stores[0])
        self._bound: dict[Any, Any] = {}

    def _spatial_axes(self, store: Any) -> dict[Any, str]:
        axes: dict[Any, str] = {}
        for number, (index, size) in enumerate(zip(store.indices, store.buffer.shape, strict=True)):
            if self._sizes.get(index) == _size(size) and index not in (self._axes | axes):
                axes[index] = f"i{number}"
            elif _size(size) > 1:
                raise InputError(f"writes {store.buffer.name} at {index}; write each element once")
        for variable, size in self._sizes.items():
            if variable not in (self._axes | axes) and size > 1:
                raise InputError(f"neither writes along {variable} nor reduces it; use `T.init()`")
        return axes

    def stage(self) -> Stage:
        block = self._block
        values = self._values(block.body)
        results = tuple(self._names.of(store.buffer) for store in self._stores)
        stage = Stage(results, self._names.tensors[results[0]].shape, tuple(values.values()))
        if not self._reduced:
            if any(isinstance(part, Partial) for part in stage.parts):
                raise InputError("updates a tensor in place; give it an output of its own")
            return stage
        starts = self._values(block.init) if block.init else {}
        if starts.keys() != values.keys():
            raise InputError("reduces with no start; set each result under `T.init()`")
        reduced = tuple(self._sizes[variable] for variable in self._reduced)
        return replace(stage, reduced=reduced, starts=tuple(starts[name] for name in values))

    def spelling(self, loops: Sequence[Any], realize: Any) -> Block:
        """Returns how the loops run over the axes. Each must run over one, and all of it."""
        extents = {loop.loop_var: _size(loop.extent, loop.min) for loop in loops}
        axis_of = dict.fromkeys(extents, "")
        for axis, binding in zip(self._block.iter_vars, realize.iter_values, strict=True):
            if extents.pop(binding, 1) != self._sizes[axis.var]:
                raise InputError("is already scheduled; give the function as it was before")
            if binding in axis_of:
                axis_of[binding] = self._axes.get(axis.var, "")
        if max(extents.values(), default=1) > 1 or not getattr(realize.predicate, "value", False):
            raise InputError(f"has a spare loop or a predicate; {_AS_TE_WRITES}")
        axes = tuple(self._axes.get(axis.var, "") for axis in self._block.iter_vars)
        return Block(self._block.name_hint, axes, tuple(axis_of.values()))

    def _values(self, body: Any) -> dict[Any, Term]:
        """Returns what the statements store, by buffer."""
        values: dict[Any, Term] = {}
        for statement in _sequence(body):
            if isinstance(statement, tirx.Bind) and not values:
                self._bound[statement.var] = statement.value
            elif not isinstance(statement, tirx.BufferStore) or statement.buffer in values:
                raise InputError(f"has a {type(statement).__name__} in it; {_AS_TE_WRITES}")
            elif not self._is_own_place(statement.indices):
                raise InputError("writes its results at different places; give each a block")
            elif any(buffer in values for buffer in _buffers_read(statement.value)):
                raise InputError("reads a result that it has just stored; give each a block")
            else:
                values[statement.buffer] = self._term(statement.value)
        return values

    def _is_own_place(self, indices: Sequence[Any]) -> bool:
        own = self._stores[0].indices
        return list(map(self._term, indices)) == list(map(self._term, own))

    def _term(self, node: Any) -> Term:
        self._names.budget -= 1
        if self._names.budget < 0:
            raise InputError(f"makes the definition over {MOST_CHARACTERS:,} characters; split it")
        if type(node) in _BINARY:
            return call(_BINARY[type(node)], self._term(node.a), self._term(node.b))
        if type(node) in _UNARY:
            return call(_UNARY[type(node)], self._term(node.a))
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return _number(node)
        if isinstance(node, tvm.ir.TensorLoad):
            return self._load(node)
        if isinstance(node, tirx.Cast) and str(node.ty) in TYPES:
            value = self._term(node.value)
            is_width = str(node.ty) in _INDEX_TYPES and is_position(value)
            return value if is_width else call(str(node.ty), value)
        if isinstance(node, tirx.Select):
            parts = node.condition, node.true_value, node.false_value
            return Call("select", tuple(map(self._term, parts)))
        if isinstance(node, Let):
            self._bound[node.var] = node.value
            return self._term(node.body)
        if isinstance(node, tvm.ir.Call):
            return self._intrinsic(node)
        if node in self._sizes:
            return Index(self._axes[node]) if node in self._axes else 0
        if node in self._bound:
            return self._term(self._bound[node])
        raise InputError(f"uses {node}, which is no axis, tensor or number; specialize it")

    def _load(self, load: Any) -> Term:
        if not any(load.source.same_as(store.buffer) for store in self._stores):
            return Load(self._names.of(load.source), tuple(map(self._term, load.indices)))
        if not self._is_own_place(load.indices):
            raise InputError("reads its own earlier elements, as a scan does; no sketch fits that")
        return Partial(self._names.of(load.source))

    def _intrinsic(self, node: Any) -> Term:
        name = str(getattr(node.op, "name", node.op)).rpartition(".")[2]
        if name not in (*INTRINSICS, GUARD, "likely"):
            raise InputError(f"calls {name}; use the functions that docs/any-operator.md lists")
        operands = tuple(map(self._term, node.args))
        return operands[0] if name == "likely" else Call(name, operands)


def _number(node: Any) -> Term:
    type_name = str(node.ty)
    if type_name not in TYPES:
        raise InputError(f"has a number of {type_name}; the types are {', '.join(TYPES)}")
    # TVM keeps a float32 with all the digits that it was written with.
    value = float(str(np.float32(node.value))) if type_name == "float32" else node.value
    return constant(value, type_name)


def _buffers_read(value: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(value, (tvm.ir.TensorLoad, lambda load: found.append(load.source)))
    return found
