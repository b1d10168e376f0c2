"""Gives a converter one ONNX node, its inputs in Relax, and the means to add to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax, te, tirx
from tvm.relax.frontend.onnx import onnx_frontend
from tvm.sym import Analyzer

from autosched.graph.symbols import Symbols


@dataclass(frozen=True)
class Requirement:
    """States what must hold of a run's values, or the run ends with an error."""

    failures: Any  # An int64 tensor of one element, which is zero if it holds.
    message: str


@dataclass
class Node:
    proto: onnx.NodeProto
    inputs: Any  # An input that is absent is None, even past the end.
    attributes: dict[str, Any]
    builder: Any
    opset: int
    written_opset: int  # The file's own opset, before any upgrade.
    requirements: list[Requirement] = field(default_factory=list)
    symbols: Symbols = field(default_factory=lambda: Symbols([]))

    def text(self, name: str, default: str) -> str:
        return self.attributes[name].decode() if name in self.attributes else default

    def tensor(self, number: int) -> Any:
        """Returns an input as a tensor, though TVM may hold it as a symbolic shape."""
        value = self.inputs[number]
        if isinstance(value, relax.ShapeExpr):
            return self.emit(relax.op.shape_to_tensor(value))
        if tvm.ir.is_prim_expr(value):
            return self.emit(relax.op.reshape(relax.op.shape_to_tensor([value]), ()))
        return value

    def constant(self, number: int) -> np.ndarray | None:
        """Returns an input that must be constant, or None if it is absent."""
        value = self.inputs[number]
        if value is not None and not is_constant(value):
            name = self.proto.input[number]
            raise ValueError(
                f"its input {name!r} must be a constant, and is known only at run time"
            )
        return None if value is None else value.value.numpy()

    def emit(self, expression: Any) -> Any:
        return self.builder.emit(expression)

    def compute(self, name: str, shape: Sequence[Any], element: Callable, *tensors: Any) -> Any:
        """Adds a kernel. `element` gets a list of indices and the tensors, and gives one value."""

        def whole(sizes: Any, *sources: Any) -> Any:
            return te.compute(sizes, lambda *index: element(list(index), *sources), name=name)

        sizes = [tirx.IntImm("int64", size) if isinstance(size, int) else size for size in shape]
        return self.builder.emit_te(whole, sizes, *tensors, primfunc_name_hint=name)

    def require(self, message: str, holds: Callable, tensor: Any, *others: Any) -> None:
        """Makes a run fail unless `holds(index, tensor, *others)` is true at each index."""

        def count(source: Any, *rest: Any) -> Any:
            # TVM leaves a sum of no terms unwritten, so an axis that may be empty takes a step.
            unsure = [size for size in source.shape if not isinstance(size, tirx.IntImm)]
            axes = [te.reduce_axis((0, tirx.max(n, 1) if unsure else n)) for n in source.shape]
            failed = tirx.Not(holds([axis.var for axis in axes], source, *rest)).astype("int64")
            if unsure:
                has_values = tirx.all(*(size > 0 for size in source.shape))
                failed = tirx.if_then_else(has_values, failed, tirx.IntImm("int64", 0))
            return te.compute((1,), lambda _: te.sum(failed, axes) if axes else failed)

        failures = self.builder.emit_te(count, tensor, *others, primfunc_name_hint="check")
        self.requirements.append(Requirement(failures, f"{describe(self.proto)}: {message}"))

    def require_at_least(self, size: Any, least: Any, message: str) -> None:
        """Makes a run fail before any kernel unless a size with a range is this large."""
        self.symbols.require_at_least(size, least, f"{describe(self.proto)}: {message}")

    def by_tvm(self, *inputs: Any, **attributes: Any) -> Any:
        """Leaves the node to TVM's converter, with other inputs or attributes if any are given."""
        converter = onnx_frontend._get_convert_map()[self.proto.op_type].get_converter(self.opset)
        outputs = {"tvm_custom": {"num_outputs": len(self.proto.output)}}
        operands = onnx_frontend.onnx_input(inputs) if inputs else self.inputs
        # Some of TVM's converters take an attribute for a tensor unless it is a tuple.
        settings = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in (self.attributes | attributes).items()
        }
        return converter(self.builder, operands, settings | outputs, [{}, {}])


Converter = Callable[[Node], Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def describe(node: onnx.NodeProto) -> str:
    """Names a node so that its user can find it."""
    if node.name:
        return f"the {node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that writes {next(filter(None, node.output), '')!r}"


def constant(values: Any) -> Any:
    """Returns a constant of the values' own dtype. Relax would narrow 64 bits to 32."""
    array = np.asarray(values)
    return relax.const(array, array.dtype.name)


def is_constant(value: Any) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def dtype_of(tensor: Any) -> str:
    return str(tensor.ty.dtype)


def is_float(tensor: Any) -> bool:
    return "float" in dtype_of(tensor)


def shape_of(tensor: Any) -> list[Any]:
    """Returns each size as a Python integer, or as a symbol if only a run can tell it."""
    if not isinstance(tensor.ty.shape, relax.ShapeExpr):
        raise ValueError("the shape of one of its inputs is known only at run time")
    sizes = tensor.ty.shape.values
    return [size.value if isinstance(size, tirx.IntImm) else size for size in sizes]


def fixed_shape(value: Any) -> tuple[int, ...] | None:
    """Returns the shape of a tensor whose sizes are all known, and None for anything else."""
    kind = getattr(value, "ty", None)
    if isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr):
        sizes = shape_of(value)
        if all(isinstance(size, int) for size in sizes):
            return tuple(sizes)
    return None


def is_same_size(one: Any, other: Any) -> bool:
    """Tells whether two sizes are sure to be equal in every run."""
    difference = one - other
    if isinstance(difference, int):
        return difference == 0
    return bool(Analyzer().can_prove_equal(difference, tirx.IntImm("int64", 0)))


def like(number: float, tensor: Any) -> Any:
    """Returns a number as a constant of the tensor's dtype."""
    return relax.const(number, dtype_of(tensor))
