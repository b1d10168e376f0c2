"""Writes an expression as an unscheduled PrimFunc, with one block for each stage."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx

from autosched.errors import InputError
from autosched.sketches.nodes import BINARY, UNARY
from autosched.workloads.expression.terms import (
    GUARD,
    TYPE_NAMES,
    TYPES,
    Call,
    Index,
    Load,
    Partial,
    Stage,
    Term,
    is_position,
)
from autosched.workloads.expression.workload import Expression

_INDEX = "int64"
_ROUNDING = {"//": tirx.floor, "%": tirx.floor, "fmod": tirx.trunc}
_IN_PRIM = "ceil", "log2"  # TVM registers these two intrinsics apart from the others.


def prim_func(
    expression: Expression, parameters: Sequence[str] = (), *, data_alignment: int = 0
) -> Any:
    """Returns the function. Its parameters are the inputs and then the outputs, unless given."""
    parameters = parameters or [*expression.inputs, *expression.outputs]
    buffers = {
        name: tirx.decl_buffer(
            list(map(_index, tensor.shape)),
            TYPE_NAMES[tensor.dtype],
            name,
            data_alignment=data_alignment if name in parameters else 0,
        )
        for name, tensor in expression.tensors.items()
    }
    try:
        nests = [_StageWriter(stage, buffers).nest() for stage in expression.stages]
    except (TypeError, ValueError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"the types in {expression.name} do not fit; cast them: {cause}") from None
    root = s_tir.SBlock(
        iter_vars=[],
        reads=[],
        writes=[],
        name_hint="root",
        body=tirx.SeqStmt(nests) if len(nests) > 1 else nests[0],
        alloc_buffers=[buffer for name, buffer in buffers.items() if name not in parameters],
    )
    body = s_tir.SBlockRealize(iter_values=[], predicate=True, block=root)
    function = tirx.PrimFunc([buffers[name] for name in parameters], body)
    return function.with_attr({"global_symbol": "main", "tirx.noalias": True, "s_tir": True})


def _index(number: int) -> Any:
    return tirx.IntImm(_INDEX, number)


class _StageWriter:
    def __init__(self, stage: Stage, buffers: Mapping[str, Any]) -> None:
        self._stage = stage
        self._buffers = buffers
        self._variables = {axis: tirx.Var(f"v_{axis}", _INDEX) for axis in stage.axes}
        self._place = [self._variables[axis] for axis in stage.spatial_axes]

    def nest(self) -> Any:
        stage = self._stage
        loops = {axis: tirx.Var(axis, _INDEX) for axis in stage.axes}
        body = s_tir.SBlockRealize(list(loops.values()), predicate=True, block=self._block())
        for axis, size in reversed(stage.axes.items()):
            body = tirx.For(loops[axis], _index(0), _index(size), tirx.ForKind.SERIAL, body)
        return body

    def _block(self) -> Any:
        stage = self._stage
        kinds = dict.fromkeys(stage.reduced_axes, tirx.IterVar.CommReduce)
        axes = [
            tirx.IterVar(
                tvm.ir.Range(_index(0), _index(size)),
                self._variables[axis],
                kinds.get(axis, tirx.IterVar.DataPar),
            )
            for axis, size in stage.axes.items()
        ]
        body = self._stores(stage.values)
        init = self._stores(stage.starts) if stage.starts else None
        bare = s_tir.SBlock(axes, [], [], stage.name, body, init)
        known = {buffer: buffer for buffer in self._buffers.values()}
        reads, writes = s_tir.analysis.get_sblock_read_write_region(bare, known)
        return s_tir.SBlock(axes, reads, writes, stage.name, body, init)

    def _stores(self, terms: Sequence[Term]) -> Any:
        """Stores each result. Several are all worked out first, since each may read the others."""
        buffers = [self._buffers[name] for name in self._stage.results]
        values = [_as_type(self._value(t), b.dtype) for t, b in zip(terms, buffers, strict=True)]
        if len(values) == 1:
            return tirx.BufferStore(buffers[0], values[0], self._place)
        binds = []
        if terms is not self._stage.starts:
            binds = [tirx.Bind(tirx.Var("next", value.ty), value) for value in values]
            values = [bind.var for bind in binds]
        stores = (tirx.BufferStore(b, v, self._place) for b, v in zip(buffers, values, strict=True))
        return tirx.SeqStmt([*binds, *stores])

    def _value(self, term: Term) -> Any:
        match term:
            case Index(axis):
                return self._variables[axis]
            case Partial(tensor):
                return tirx.BufferLoad(self._buffers[tensor], self._place)
            case Load(tensor, indices):
                return tirx.BufferLoad(self._buffers[tensor], list(map(self._value, indices)))
            case Call(type_name, (int(number) | float(number),)) if type_name in TYPES:
                return tirx.const(number, type_name)
            case Call(function, operands):
                return self._call(function, operands)
            case float(number):
                return tirx.const(float(np.float32(number)), "float32")
        return tirx.const(term, _INDEX)

    def _call(self, function: str, operands: Sequence[Term]) -> Any:
        if function in (GUARD, "select"):
            choose = tirx.if_then_else if function == GUARD else tirx.Select
            return choose(self._value(operands[0]), *self._alike(*operands[1:]))
        if function in _ROUNDING:
            left, right = self._alike(*operands)
            if "float" in str(left.ty):  # TVM has no code for these on floats.
                whole = _ROUNDING[function](left / right)
                return whole if function == "//" else left - whole * right
        if function in BINARY:
            return BINARY[function](*self._alike(*operands))
        values = list(map(self._value, operands))
        if function in TYPES:
            return _as_type(values[0], function)
        if function in UNARY:
            return UNARY[function](*values)
        result_type = "bool" if function == "isnan" else values[0].ty
        home = "prim" if function in _IN_PRIM else "tirx"
        return tirx.call_intrin(result_type, f"{home}.{function}", *values)

    def _alike(self, left: Term, right: Term) -> tuple[Any, Any]:
        """Returns two operands, of which an integer or an index has taken the other's type."""
        first, second = self._value(left), self._value(right)
        if is_position(left) and not is_position(right):
            return _as_type(first, second.ty), second
        return first, _as_type(second, first.ty) if is_position(right) else second


def _as_type(value: Any, wanted: Any) -> Any:
    if str(value.ty) == str(wanted):
        return value
    if isinstance(value, tirx.IntImm):
        return tirx.const(value.value, str(wanted))
    return tirx.Cast(str(wanted), value)
