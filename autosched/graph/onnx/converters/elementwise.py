"""Converts the operators that work on each element alone."""

from functools import reduce
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from autosched.graph.byte_range import byte_range
from autosched.graph.onnx.converters.node import (
    Node,
    constant,
    converts,
    dtype_of,
    fixed_shape,
    is_constant,
    is_float,
    like,
    shape_of,
)

_FOLDS = {"Sum": op.add, "Max": op.maximum, "Min": op.minimum}


@converts(*_FOLDS)
def _fold(node: Node) -> Any:
    """Combines the operands in pairs. TVM would stack them first, which does not fuse."""
    return reduce(_FOLDS[node.proto.op_type], map(node.tensor, range(len(node.inputs))))


@converts("Clip")
def _clip(node: Node) -> Any:
    result = node.inputs[0]
    for bound, limit in ((node.inputs[1], op.maximum), (node.inputs[2], op.minimum)):
        if bound is not None:
            result = limit(result, bound)
    return result


@converts("IsInf")
def _is_infinite(node: Node) -> Any:
    x = node.inputs[0]
    found = op.isinf(x)
    if not node.attributes.get("detect_negative", 1):
        found = op.logical_and(found, op.greater(x, like(0, x)))
    if not node.attributes.get("detect_positive", 1):
        found = op.logical_and(found, op.less(x, like(0, x)))
    return found


@converts("ThresholdedRelu")
def _thresholded_relu(node: Node) -> Any:
    x = node.inputs[0]
    return op.where(op.greater(x, like(node.attributes.get("alpha", 1.0), x)), x, like(0, x))


@converts("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Sinh")
def _from_c_library(node: Node) -> Any:
    """Calls the C library, since TVM's own formulas lose digits and do not all vectorize."""
    x = node.inputs[0]
    name = node.proto.op_type.lower()
    dtype, function = ("float64", name) if dtype_of(x) == "float64" else ("float32", f"{name}f")

    def element(at: list[Any], source: Any) -> Any:
        result = tirx.call_pure_extern(dtype, function, source(*at).astype(dtype))
        return result.astype(source.dtype)

    return node.compute(name, shape_of(x), element, x)


@converts("Sign")
def _sign(node: Node) -> Any:
    x = node.inputs[0]
    if is_float(x):
        return op.where(op.isnan(x), x, op.sign(x))
    return op.minimum(x, like(1, x)) if dtype_of(x).startswith("uint") else op.sign(x)


@converts("Equal")
def _equal(node: Node) -> Any:
    """Compares booleans by xor. TVM would compare them as floats, which LLVM refuses."""
    if any(isinstance(x.ty, relax.TensorType) and dtype_of(x) == "bool" for x in node.inputs):
        return op.logical_not(op.logical_xor(*node.inputs))
    return node.by_tvm()


@converts("DynamicQuantizeLinear")
def _quantize_by_range(node: Node) -> Any:
    """Quantizes to uint8, with a scale of one where TVM would divide by a range of zero."""
    x = node.inputs[0]
    both = node.emit(byte_range(x))
    scale, point = node.emit(both[0]), node.emit(both[1])
    return relax.Tuple([op.quantize(x, scale, point, axis=0, out_dtype="uint8"), scale, point])


@converts("Dropout")
def _dropout(node: Node) -> Any:
    x, ratio, training = node.inputs[:3]
    if training is not None:
        ratio = like(0.5, x) if ratio is None else ratio
        if not (is_constant(training) and is_constant(ratio)):
            message = "it is in training mode, which is not supported"
            node.require(
                message,
                lambda _, on, share: tirx.any(tirx.Not(on()), share() == 0),
                training,
                ratio,
            )
        elif training.value.numpy() and ratio.value.numpy():
            raise ValueError("it is in training mode")
    return relax.Tuple([x, op.ones_like(x, "bool")])


@converts("Pow")
def _power(node: Node) -> Any:
    base, exponent = node.tensor(0), node.tensor(1)
    if is_float(base):
        return op.power(base, _cast(exponent, dtype_of(base)))
    # A float64 holds too few digits for the squares and cubes of large integers.
    times = exponent.value.numpy() if is_constant(exponent) else None
    if fixed_shape(exponent) == () and times in (2, 3):
        return reduce(op.multiply, [base] * int(times))
    return op.astype(op.power(_cast(base, "float64"), _cast(exponent, "float64")), dtype_of(base))


def _cast(tensor: Any, dtype: str) -> Any:
    if dtype_of(tensor) == dtype:
        return tensor
    if is_constant(tensor):
        return constant(tensor.value.numpy().astype(dtype))
    return op.astype(tensor, dtype)


@converts("Div", "Mod")
def _divide(node: Node) -> Any:
    """Divides, and keeps from the processor the integer cases that it traps on.

    Those are any integer over zero, and the lowest one over minus one.
    """
    dividend, divisor = node.inputs
    if not isinstance(divisor.ty, relax.TensorType):
        return node.by_tvm()
    if is_float(divisor):
        is_floored = node.proto.op_type == "Mod" and not node.attributes.get("fmod")
        return _floored_remainder(node, dividend, divisor) if is_floored else node.by_tvm()
    if is_constant(divisor) and (divisor.value.numpy() > 0).all():
        return node.by_tvm()
    dividend = node.tensor(0)
    node.require("an integer is divided by zero", lambda at, x: x(*at) != 0, divisor)
    trapping = op.equal(divisor, like(0, divisor))
    if dtype_of(divisor).startswith("uint"):
        return node.by_tvm(dividend, node.emit(op.where(trapping, like(1, divisor), divisor)))
    negates = node.emit(op.equal(divisor, like(-1, divisor)))
    safe = node.emit(op.where(op.logical_or(trapping, negates), like(1, divisor), divisor))
    result = node.emit(node.by_tvm(dividend, safe))
    return op.where(negates, op.negative(result), result)


def _floored_remainder(node: Node, dividend: Any, divisor: Any) -> Any:
    zero = like(0, divisor)
    rest = node.emit(op.mod(dividend, divisor))
    signs_differ = op.logical_xor(op.less(rest, zero), op.less(divisor, zero))
    wraps = op.logical_and(signs_differ, op.not_equal(rest, zero))
    return op.where(wraps, op.add(rest, divisor), rest)


@converts("BitShift")
def _shift(node: Node) -> Any:
    """Bounds the distance, since a shift by the whole width or more is undefined in LLVM."""
    x, distance = node.inputs
    width = 8 * np.dtype(dtype_of(x)).itemsize
    within = op.logical_and(
        op.greater_equal(distance, like(0, x)), op.less(distance, like(width, x))
    )
    within = node.emit(within)
    bounded = op.where(within, distance, like(width - 1, x))
    if node.text("direction", "") == "LEFT":
        return op.where(within, op.left_shift(x, bounded), like(0, x))
    shifted = op.right_shift(x, bounded)
    return op.where(within, shifted, like(0, x)) if dtype_of(x).startswith("uint") else shifted
