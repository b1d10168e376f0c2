"""Reads a Relax dataflow block into nodes."""

from collections.abc import Container
from typing import Any

import numpy as np
import tvm
from tvm import relax

from autosched.errors import InputError
from autosched.graph.builder import GraphBuilder, constant
from autosched.graph.byte_operators import BYTE_READERS
from autosched.graph.conversions import shifted, unsigned_constant
from autosched.graph.nodes import Export, Foreign, Node, Value, without_dead_nodes
from autosched.graph.operators import READERS, Call, Reader
from autosched.workloads.tensor import FLOAT32, INT8, UINT8, DType, Tensor

_DTYPES = {dtype.name: dtype for dtype in (FLOAT32, UINT8, INT8)}


def read_block(block: Any, *, takes_bytes: bool, only: Container[Any] | None = None) -> list[Node]:
    """Returns the block's nodes. Unless the device `takes_bytes`, work on them is left to TVM."""
    reader = _BlockReader(takes_bytes)
    for binding in block.bindings:
        reader.read(binding, is_wanted=only is None or binding.var in only)
    return without_dead_nodes(reader.graph.nodes)


def tensor_of(relax_type: Any) -> Tensor | None:
    """Returns the tensor, unless no workload takes its type, or a size is unknown or zero."""
    if not isinstance(relax_type, relax.TensorType):
        return None
    dtype = _DTYPES.get(str(relax_type.dtype))
    if dtype is None or not isinstance(relax_type.shape, relax.ShapeExpr):
        return None
    sizes = relax_type.shape.values
    known = all(isinstance(size, tvm.tirx.IntImm) and size.value > 0 for size in sizes)
    return Tensor(tuple(size.value for size in sizes), dtype) if known else None


class _BlockReader:
    def __init__(self, takes_bytes: bool) -> None:
        self._takes_bytes = takes_bytes
        self.graph = GraphBuilder()
        self._values: dict[Any, Value | list[Value]] = {}
        self._unexported: set[Any] = set()

    def read(self, binding: Any, *, is_wanted: bool) -> None:
        variable = binding.var
        first_new = len(self.graph.nodes)
        is_read = is_wanted and isinstance(binding, relax.VarBinding)
        result = self._evaluate(binding.value) if is_read else None
        for node in self.graph.nodes[first_new:]:
            if node.output:
                node.output.origin = variable
        if result is None:
            for used in relax.analysis.free_vars(binding.value):
                self._export(used)
            self.graph.nodes.append(Foreign(binding))
            return
        self._values[variable] = result
        self._unexported.add(variable)
        if not isinstance(variable, relax.DataflowVar):
            self._export(variable)

    def _export(self, variable: Any) -> None:
        if variable in self._unexported:
            self._unexported.remove(variable)
            held = self._values[variable]
            if isinstance(held, list):
                held = list(map(self._as_declared, held, variable.ty.fields))
            else:
                held = self._as_declared(held, variable.ty)
            self.graph.nodes.append(Export(variable, held))

    def _as_declared(self, value: Value, relax_type: Any) -> Value:
        """Returns the value with the sign that Relax gives its bytes."""
        return self._shifted(value, INT8) if str(relax_type.dtype) == INT8.name else value

    def _shifted(self, value: Value, dtype: DType) -> Value:
        node = shifted(value, dtype)
        self.graph.nodes.append(node)
        return node.output

    def _evaluate(self, expression: Any) -> Value | list[Value] | None:
        if expression in self._values:
            return self._values[expression]
        if isinstance(expression, relax.Call):
            return self._call(expression)
        if isinstance(expression, relax.TupleGetItem):
            parts = self._evaluate(expression.tuple_value)
            return parts[expression.index] if isinstance(parts, list) else None
        if isinstance(expression, relax.Tuple):
            fields = [self._evaluate(part) for part in expression.fields]
            values = [field for field in fields if isinstance(field, Value)]
            return values if values and len(values) == len(fields) else None
        if (tensor := tensor_of(expression.ty)) is None:
            return None
        if isinstance(expression, tvm.ir.GenericConst):
            array = expression.value.numpy()
            is_float = tensor.dtype == FLOAT32
            self._values[expression] = constant(array) if is_float else unsigned_constant(array)
        elif isinstance(expression, relax.Var) and (self._takes_bytes or tensor.dtype == FLOAT32):
            value = Value(tensor.shape, tensor.dtype, variable=expression)
            is_signed = tensor.dtype == INT8
            self._values[expression] = self._shifted(value, UINT8) if is_signed else value
        return self._values.get(expression)

    def _call(self, call: Any) -> Value | list[Value] | None:
        reader = self._reader_of(call)
        parts = call.ty.fields if isinstance(call.ty, relax.TupleType) else [call.ty]
        result = tensor_of(parts[0]) if reader else None
        if reader is None or result is None:
            return None
        if call.op.name == "relax.matmul" and _ends_empty(call.args[0].ty):
            # TVM leaves a sum of no terms unwritten.
            return constant(np.zeros(result.shape), result.dtype)
        tensors, extras = [], []
        for argument in call.args:
            if (value := self._evaluate(argument)) is not None:
                tensors += value if isinstance(value, list) else [value]
            elif _holds_tensor(argument.ty) or relax.analysis.free_vars(argument):
                return None
            else:
                extras.append(argument)
        try:
            return reader(Call(self.graph, tensors, extras, call.attrs, result.shape, result.dtype))
        except InputError:  # A form that no workload describes, such as a window of padding.
            return None

    def _reader_of(self, call: Any) -> Reader | None:
        if not isinstance(call.op, tvm.ir.Op):
            return None
        if not any(map(_holds_bytes, [call.ty, *(argument.ty for argument in call.args)])):
            return READERS.get(call.op.name)
        # Weights that are held as bytes become a constant on any device.
        is_weights = call.op.name == "relax.dequantize" and not relax.analysis.free_vars(call)
        return BYTE_READERS.get(call.op.name) if self._takes_bytes or is_weights else None


def _holds_bytes(value_type: Any) -> bool:
    if isinstance(value_type, relax.TupleType):
        return any(map(_holds_bytes, value_type.fields))
    is_tensor = isinstance(value_type, relax.TensorType)
    return is_tensor and str(value_type.dtype) in (UINT8.name, INT8.name)


def _ends_empty(tensor_type: Any) -> bool:
    last = tensor_type.shape.values[-1] if isinstance(tensor_type.shape, relax.ShapeExpr) else None
    return isinstance(last, tvm.tirx.IntImm) and last.value == 0


def _holds_tensor(value_type: Any) -> bool:
    if isinstance(value_type, relax.TupleType):
        return any(map(_holds_tensor, value_type.fields))
    return isinstance(value_type, relax.TensorType)
