"""Reads a Relax dataflow block into nodes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import relax

from autosched.backends.registry import is_served
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.graph.builder import GraphBuilder, constant
from autosched.graph.byte_operators import BYTE_READERS
from autosched.graph.conversions import shifted, unsigned_constant
from autosched.graph.isolation import operator_name
from autosched.graph.nodes import Export, Foreign, Node, Value, without_dead_nodes
from autosched.graph.operators import READERS, Call, Reader
from autosched.graph.resizing import is_resize, resized
from autosched.graph.symbols import Symbols
from autosched.workloads.byte_range import ByteRange
from autosched.workloads.ranges import UnknownSizeError
from autosched.workloads.tensor import FLOAT32, INT8, UINT8, DType, Tensor

_DTYPES = {dtype.name: dtype for dtype in (FLOAT32, UINT8, INT8)}


def read_block(
    block: Any, symbols: Symbols, machine: Machine, is_wanted: Callable[[Any], bool]
) -> list[Node]:
    """Returns the block's nodes. The bindings of variables that are not wanted are left to TVM."""
    reader = _BlockReader(symbols, machine)
    for binding in block.bindings:
        reader.read(binding, is_wanted=is_wanted(binding.var))
    return without_dead_nodes(reader.graph.nodes)


def tensor_of(relax_type: Any, symbols: Symbols) -> Tensor | None:
    """Returns the tensor, unless no workload takes its type, or a size is unbounded or zero."""
    if not isinstance(relax_type, relax.TensorType):
        return None
    dtype = _DTYPES.get(str(relax_type.dtype))
    if dtype is None or not isinstance(relax_type.shape, relax.ShapeExpr):
        return None
    try:
        shape = tuple(map(symbols.size, relax_type.shape.values))
    except UnknownSizeError:
        return None
    return Tensor(shape, dtype) if all(size > 0 for size in shape) else None


class _BlockReader:
    def __init__(self, symbols: Symbols, machine: Machine) -> None:
        self._symbols = symbols
        self._nan_tests: dict[Any, Any] = {}  # The binding of each `isnan`, until TVM needs it.
        self._serves = partial(is_served, machine=machine)
        self._takes_bytes = machine.precision.int8 and self._serves(ByteRange(size=1))
        self.graph = GraphBuilder()
        self._values: dict[Any, Value | list[Value]] = {}
        self._unexported: set[Any] = set()

    def read(self, binding: Any, *, is_wanted: bool) -> None:
        variable = binding.var
        if is_wanted and operator_name(binding) == "relax.isnan" and _is_inner(variable):
            self._nan_tests[variable] = binding
            return
        first_new = len(self.graph.nodes)
        is_read = is_wanted and isinstance(binding, relax.VarBinding)
        result = self._evaluate(binding.value) if is_read else None
        for node in self.graph.nodes[first_new:]:
            if node.output:
                node.output.origin = variable
        if result is None:
            self._leave_to_tvm(binding)
            return
        self._values[variable] = result
        self._unexported.add(variable)
        if not _is_inner(variable):
            self._export(variable)

    def _leave_to_tvm(self, binding: Any) -> None:
        for used in relax.analysis.free_vars(binding.value):
            self._export(used)
        self.graph.nodes.append(Foreign(binding))

    def _export(self, variable: Any) -> None:
        if variable in self._nan_tests:
            self._leave_to_tvm(self._nan_tests.pop(variable))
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
        if (tensor := tensor_of(expression.ty, self._symbols)) is None:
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
        if getattr(call.op, "name", "") == "relax.where" and call.args[0] in self._nan_tests:
            return self._replaced_nans(*call.args)
        if is_resize(call):
            return self._resized(*call.args[1].fields)
        reader = self._reader_of(call)
        parts = call.ty.fields if isinstance(call.ty, relax.TupleType) else [call.ty]
        result = tensor_of(parts[0], self._symbols) if reader else None
        if reader is None or result is None:
            return None
        if call.op.name == "relax.matmul" and _ends_empty(call.args[0].ty):
            # TVM leaves a sum of no terms unwritten.
            return constant(np.zeros(result.shape), result.dtype)
        tensors, extras = [], []
        for argument in call.args:
            if (value := self._evaluate(argument)) is not None:
                tensors += value if isinstance(value, list) else [value]
            elif _holds_tensor(argument.ty):
                return None
            else:
                extras.append(argument)
        try:
            extras = list(map(self._with_sizes_read, extras))
            arguments = tensors, extras, call.attrs
            return reader(Call(self.graph, *arguments, result.shape, result.dtype, self._serves))
        except InputError:  # A form that no workload describes, such as a window of padding.
            return None
        except UnknownSizeError:
            return None

    def _with_sizes_read(self, argument: Any) -> Any:
        """Returns an argument that is no tensor, with a `Size` for each symbolic size."""
        if isinstance(argument, relax.Tuple):
            return tuple(map(self._with_sizes_read, argument.fields))
        if isinstance(argument, relax.ShapeExpr):
            return tuple(map(self._symbols.size, argument.values))
        is_symbolic = tvm.ir.is_prim_expr(argument) and tvm.tirx.analysis.undefined_vars(argument)
        if is_symbolic or relax.analysis.free_vars(argument):
            return self._symbols.size(argument)
        return argument

    def _replaced_nans(self, test: Any, replacement: Any, otherwise: Any) -> Value | None:
        """Reads `where(isnan(x), y, x)`, although no node holds booleans."""
        if not self._nan_tests[test].value.args[0].same_as(otherwise):
            return None
        x, y = self._evaluate(otherwise), self._evaluate(replacement)
        if not (isinstance(x, Value) and isinstance(y, Value) and x.dtype == FLOAT32):
            return None
        with suppress(UnknownSizeError):
            return self.graph.apply("ifnan", x, y)
        return None

    def _resized(self, images: Any, *tables: Any) -> Value | None:
        x = self._evaluate(images)
        return resized(self.graph, x, tables, self._serves) if isinstance(x, Value) else None

    def _reader_of(self, call: Any) -> Reader | None:
        if not isinstance(call.op, tvm.ir.Op):
            return None
        if not any(map(_holds_bytes, [call.ty, *(argument.ty for argument in call.args)])):
            return READERS.get(call.op.name)
        # Weights that are held as bytes become a constant on any device.
        is_weights = call.op.name == "relax.dequantize" and not relax.analysis.free_vars(call)
        return BYTE_READERS.get(call.op.name) if self._takes_bytes or is_weights else None


def _is_inner(variable: Any) -> bool:
    return isinstance(variable, relax.DataflowVar)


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
